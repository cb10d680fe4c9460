"""The bundled cases give their stored outputs from a built library, in a process of their own."""

import pytest

import onnx_fx
from tests.support.built import build_case, run_alone
from tests.support.cases import CASES, UNTIDY, assert_same, data_sets, model_path, tolerance_of

_QUICK = {
    "bench/viterbi",
    "corners/optional_empty_sequence_is_not_none",
    "corners/sequence_map_with_tensor_input_and_capture",
    "exported/skl2onnx_random_forest",
    "exported/tf2onnx_scan_returns",
    "exported/torchscript_detection_lists",
}
# They have calls that no variation of a generated one is like.
_NEED_INPUTS = {
    "untidy/concat_skips_empty_input_of_other_width",
    "untidy/group_query_attention_float16_head_sink_large_scores",
    "untidy/pool_window_larger_than_input",
}
# No program takes all their data sets whole, under torch.compile either.
_REFUSED = {
    "corners/category_mapper_strings_to_ids_with_default": "strings",
    "corners/sequence_insert_at_end_and_negative_positions": "changed other than at its end",
    "corners/sequence_used_again_after_insert_and_erase": "changed other than at its end",
    "corners/slice_negative_steps_and_int64_extremes": "test of a size",
    "corners/split_to_sequence_uneven_and_keepdims": "needs a fixed size",
    "exported/handmade_bidaf": "strings",
    "exported/skl2onnx_category_pipeline": "strings",
    "exported/torchscript_optional_cache": "there only at times",
    "generation/microsoft_word_timestamps": "DynamicTimeWarping",
    "reported/pad_with_runtime_amounts": "test of a size",
    "reported/resize_asymmetric_with_runtime_scales": "a float that the data decides",
    "untidy/microsoft_inverse": "Inverse",
    "untidy/microsoft_moe": "MoE",
    "untidy/microsoft_murmur_hash3": "strings",
    "untidy/microsoft_qmoe": "QMoE",
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, marks=[] if x in _QUICK else pytest.mark.slow)
        for x in CASES + UNTIDY
        if x not in _REFUSED
    ],
)
def test_stored_outputs(case, tmp_path):
    inputs = model_path(case).parent if case in _NEED_INPUTS else None
    calls, expected = zip(*data_sets(case))
    actual = run_alone(build_case(case, tmp_path, inputs=inputs), calls)
    assert_same(actual, expected, **tolerance_of(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", _REFUSED)
def test_the_others_are_refused(case, tmp_path):
    with pytest.raises(onnx_fx.UnsupportedError, match=_REFUSED[case]):
        build_case(case, tmp_path, inputs=model_path(case).parent)
    assert not [*tmp_path.iterdir()]
