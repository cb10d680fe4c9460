"""Exported files are right for every data set, though traced on the first, or export raises."""

import pytest

import onnx_fx
from tests.support import real_models
from tests.support.cases import CASES, assert_same, to_torch
from tests.support.exporting import check_export, edited, model_and_inputs, op_types, wrapped
from tests.support.models import run_onnxruntime

REFUSED = {"exported/torchscript_optional_cache": "looks into the optional"}
QUICK = {
    "corners/optional_empty_sequence_is_not_none",
    "corners/reshape_zero_and_expand_broadcasts_both_ways",
    "corners/sequence_used_again_after_insert_and_erase",
    "exported/onnxscript_function_loops",
    "exported/skl2onnx_category_pipeline",
    "exported/torchscript_kv_cache_decoder",
    "exported/torchscript_optional_cache",
    "generation/microsoft_whisper_beam_search",
    "reported/batchnorm_opset7_weights_listed_as_inputs",
    "reported/if_branches_differ_in_rank",
}
MARKED = [pytest.param(case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in CASES]


@pytest.mark.parametrize("case", MARKED)
def test_wrapped_case(case, tmp_path):
    module, inputs = model_and_inputs(case)
    if case in REFUSED:
        with pytest.raises(onnx_fx.UnsupportedError, match=REFUSED[case]):
            check_export(wrapped(module), inputs, tmp_path / "wrapped.onnx")
        return
    model = check_export(wrapped(module), inputs, tmp_path / "wrapped.onnx", atol=1e-3)
    assert [value.name for value in model.graph.input] == module.input_names
    assert [value.name for value in model.graph.output] == module.output_names


@pytest.mark.parametrize(
    ("case", "kept"),
    [
        ("corners/topk_and_argmax_ties", {"TopK"}),
        ("reported/if_branches_hold_own_weights", {"If"}),
        ("reported/loop_with_if_passing_state_through", {"If", "Loop"}),
        ("reported/loop_zero_trips_empty_scan_output", {"Scan"}),
    ],
)
def test_edited_case(case, kept, tmp_path):
    module, inputs = model_and_inputs(case)
    assert kept <= op_types(check_export(edited(module), inputs, tmp_path / "edited.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.MODELS)
def test_wrapped_real_model(name, tmp_path, caplog):
    caplog.set_level("INFO", "onnx_fx")
    module, input_sets = model_and_inputs(name)
    onnx_fx.export(wrapped(module), tuple(to_torch(input_sets[0])), tmp_path / "wrapped.onnx")
    assert "traces a loaded model whole" not in caplog.text
    for inputs in input_sets:
        original = run_onnxruntime(real_models.path(name), inputs)
        expected = [2 * y + 1 if y.dtype.kind == "f" else y for y in original]
        actual = run_onnxruntime(tmp_path / "wrapped.onnx", inputs)
        if name == "kokoro":  # its samples change with the optimisations that onnxruntime finds
            assert actual[0].shape == expected[0].shape
        else:
            assert_same(actual, expected, atol=1e-3)
