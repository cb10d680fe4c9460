"""Every bundled model gives the expected outputs, eagerly and compiled."""

import pytest
import torch

import onnx_fx
from tests.support.cases import CASES, check_case, model_path

# Why each cannot be one graph.
IN_SEVERAL_GRAPHS = {
}


def _whole_or_expected_to_break(case):
    reason = IN_SEVERAL_GRAPHS.get(case)
    breaks = pytest.mark.xfail(reason=reason, raises=torch._dynamo.exc.TorchDynamoException)
    return pytest.param(case, marks=[breaks] if reason else [])


@pytest.mark.parametrize("case", CASES)
def test_eager(case):
    check_case(onnx_fx.load(model_path(case)), case)


@pytest.mark.parametrize("case", map(_whole_or_expected_to_break, CASES))
def test_compiled_as_one_graph(case):
    torch.compiler.reset()
    module = onnx_fx.load(model_path(case))
    with torch.no_grad():
        check_case(torch.compile(module, backend="eager", fullgraph=True), case)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_compiled_with_gradients_enabled(case, backend):
    torch.compiler.reset()
    check_case(torch.compile(onnx_fx.load(model_path(case)), backend=backend), case)
