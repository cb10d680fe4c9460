"""docs/operators.md lists what the registry holds."""

import onnx
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as state

from docs import generate_operators
from onnx_fx.frontend.conversion.audit import STRUCTURAL
from onnx_fx.frontend.rewrite.searches.node import SEARCHES
from onnx_fx.ops import registry


def test_page_is_current():
    advice = "run python docs/generate_operators.py"
    assert generate_operators.PAGE.read_text() == generate_operators.page(), advice


def test_every_version_but_gradient_has_a_definition():
    missing = [
        (schema.domain, schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if registry.find(schema.domain, schema.name, schema.since_version) is None
        and schema.name not in STRUCTURAL | {"FlexAttention"}
    ]
    # Training goes through torch's autograd instead.
    assert missing == [("ai.onnx.preview.training", "Gradient", 1)]


@pytest.mark.skipif(
    not onnxruntime.__version__.startswith(f"{generate_operators.ONNXRUNTIME}."),
    reason="the page describes another release of onnxruntime",
)
def test_the_page_accounts_for_all_of_onnxruntimes_operators():
    def names(registered, name):
        return {getattr(x, name) for x in registered if x.domain == "com.microsoft"}

    kernels = [k for k in state.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
    defined, on_cpu = names(state.get_all_operator_schema(), "name"), names(kernels, "op_name")
    ours = {name for domain, name in registry.BUILT_IN if domain == "com.microsoft"} | SEARCHES
    left_out = {why: set(listed.split()) for why, listed in generate_operators.LEFT_OUT.items()}
    assert left_out.pop(generate_operators.NO_CPU_KERNEL) == defined - on_cpu - ours
    assert set().union(*left_out.values()) == on_cpu - ours
