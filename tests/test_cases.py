"""Every bundled model gives the expected outputs, eagerly and compiled."""

import pytest
import torch

import onnx_fx
from tests.support.cases import CASES, check_case, model_path

# Why each cannot be one graph.
_STRINGS = "strings are NumPy arrays"
_RAGGED = "a loop reads or makes a sequence whose elements differ in shape"
_POSITIONS = "the layout of a list depends on the data"
_PROMPT = "attention in a loop gets a whole prompt at first, and then single tokens"
IN_SEVERAL_GRAPHS = {
    "corners/category_mapper_strings_to_ids_with_default": _STRINGS,
    "corners/if_untaken_branch_would_fail": "a branch on data reads sizes from a tensor",
    "corners/loop_append_leaves_initial_sequence_alone": "a loop carries a sequence",
    "corners/sequence_insert_at_end_and_negative_positions": _POSITIONS,
    "corners/sequence_map_with_tensor_input_and_capture": _RAGGED,
    "corners/split_to_sequence_uneven_and_keepdims": _POSITIONS,
    "exported/handmade_bidaf": _STRINGS,
    "exported/onnxscript_sequence_map_resize": _RAGGED,
    "exported/skl2onnx_category_pipeline": _STRINGS,
    "exported/torchscript_detection_lists": _RAGGED,
    "exported/torchscript_optional_cache": "the data decides whether an optional is present",
    "generation/microsoft_beam_search": _PROMPT,
    "generation/microsoft_greedy_search": _PROMPT,
    "reported/loop_appends_ragged_sequence": _RAGGED,
    "reported/resize_asymmetric_with_runtime_scales": "sizes are computed from float inputs",
    "reported/sequence_map_resize_then_stack": _RAGGED,
}


def _whole_or_expected_to_break(case):
    reason = IN_SEVERAL_GRAPHS.get(case)
    breaks = pytest.mark.xfail(reason=reason, raises=torch._dynamo.exc.TorchDynamoException)
    return pytest.param(case, marks=[breaks] if reason else [])


@pytest.mark.every_torch
@pytest.mark.parametrize("case", CASES)
def test_eager(case):
    check_case(onnx_fx.load(model_path(case)), case)


@pytest.mark.every_torch
@pytest.mark.parametrize("case", map(_whole_or_expected_to_break, CASES))
def test_compiled_as_one_graph(case):
    torch.compiler.reset()
    module = onnx_fx.load(model_path(case))
    with torch.no_grad():
        check_case(torch.compile(module, backend="eager", fullgraph=True), case)


@pytest.mark.parametrize("case", IN_SEVERAL_GRAPHS)
def test_compiled_in_several_graphs(case):
    torch.compiler.reset()
    check_case(torch.compile(onnx_fx.load(model_path(case)), backend="aot_eager"), case)


@pytest.mark.every_torch
@torch.no_grad()
def test_a_branch_between_two_graphs_returns_a_view_of_a_size_that_varies():
    torch.compiler.reset()
    case = "exported/torchscript_optional_cache"
    check_case(torch.compile(onnx_fx.load(model_path(case)), backend="aot_eager"), case)


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_through_inductor(case, gradients):
    torch.compiler.reset()
    with torch.set_grad_enabled(gradients):
        check_case(torch.compile(onnx_fx.load(model_path(case))), case)
