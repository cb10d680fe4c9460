"""Attention, QAttention and MultiHeadAttention."""

import numpy as np
import pytest

import onnx_fx
from tests.support.arrays import Draw
from tests.support.microsoft import microsoft_model
from tests.support.models import run_onnxruntime

BATCH, LENGTH, HEADS, WIDTH = 2, 3, 2, 4
HIDDEN = HEADS * WIDTH


def mask(form, keys):
    padded = (np.arange(keys) < [[keys], [keys - 1]]).astype(np.int32)
    return {
        "none": None,
        "lengths": np.int32([keys, keys - 1]),
        "ends and starts": np.int32([keys, keys - 1, 1, 0]),
        "keys": padded,
        "keys, one row empty": padded * np.int32([[1], [0]]),
        "pairs": np.stack([np.tri(LENGTH, keys, 1, np.int32), np.tri(LENGTH, keys, 0, np.int32)]),
    }[form]


MASKS = ["none", "lengths", "ends and starts", "keys", "keys, one row empty", "pairs"]


def projection(draw, width=3 * HIDDEN):
    return [draw.floats(BATCH, LENGTH, 5), draw.floats(5, width, size=0.5), draw.floats(width)]


@pytest.mark.parametrize("form", MASKS)
def test_attention_masks(check_operator, form):
    inputs = [*projection(Draw()), mask(form, LENGTH)]
    check_operator("Attention", inputs, num_heads=HEADS, mask_filter_value=-50.0)


@pytest.mark.parametrize("form", ["none", "keys"])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_past(check_operator, form, unidirectional):
    draw = Draw()
    inputs = [*projection(draw), mask(form, LENGTH + 2), draw.floats(2, BATCH, HEADS, 2, WIDTH)]
    check_operator("Attention", inputs, outputs=2, num_heads=HEADS, unidirectional=unidirectional)


def test_attention_with_wider_values_a_bias_and_a_scale(check_operator):
    draw = Draw()
    inputs = [*projection(draw, 28), None, None, draw.floats(1, HEADS, LENGTH, LENGTH)]
    check_operator("Attention", inputs, num_heads=HEADS, qkv_hidden_sizes=[8, 8, 12], scale=0.3)


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer"])
def test_attention_refuses_what_only_gpu_kernels_define(attribute):
    model, _ = microsoft_model("Attention", projection(Draw()), num_heads=HEADS, **{attribute: 1})
    with pytest.raises(onnx_fx.UnsupportedError, match=attribute):
        onnx_fx.load(model)


@pytest.mark.parametrize("columns", [(), (3 * HIDDEN,)])
def test_quantised_attention(check_operator, columns):
    draw = Draw()
    inputs = [draw.levels(np.uint8, BATCH, LENGTH, 5), draw.levels(np.uint8, 5, 3 * HIDDEN)]
    inputs += [draw.floats(3 * HIDDEN), draw.scales(size=0.01), draw.scales(*columns, size=0.005)]
    inputs += [mask("keys", LENGTH + 2), np.uint8(120), draw.levels(np.uint8, *columns)]
    inputs += [draw.floats(2, BATCH, HEADS, 2, WIDTH)]
    check_operator("QAttention", inputs, outputs=2, num_heads=HEADS, unidirectional=1)


def separate(draw, keys, length=LENGTH):
    return [draw.floats(BATCH, n, HIDDEN) for n in (length, keys, keys)] + [draw.floats(3 * HIDDEN)]


@pytest.mark.parametrize("form", ["none", "lengths", "keys", "pairs"])
def test_cross_attention(check_operator, form):
    draw = Draw()
    inputs = [*separate(draw, 5), mask(form, 5), draw.floats(BATCH, 1, LENGTH, 5)]
    check_operator("MultiHeadAttention", inputs, num_heads=HEADS, scale=0.4)


@pytest.mark.parametrize("length", [1, LENGTH])
@pytest.mark.parametrize("outputs", [3, 4])
def test_decoding_with_a_cache(check_model, length, outputs):
    draw = Draw()
    inputs = [*separate(draw, length, length), mask("keys", length + 2), None]
    inputs += [draw.floats(BATCH, HEADS, 2, WIDTH) for _ in range(2)]
    causal = int(outputs == 3)
    model, feeds = microsoft_model(
        "MultiHeadAttention", inputs, outputs=outputs, num_heads=HEADS, unidirectional=causal
    )
    model.graph.output[-1].type.tensor_type.elem_type = 1  # onnxruntime infers none for the scores
    check_model(model, feeds)


def test_keys_and_values_that_are_already_split(check_operator):
    draw = Draw()
    query, _, _, bias = separate(draw, 5)
    inputs = [query, *(draw.floats(BATCH, HEADS, 5, WIDTH) for _ in range(2)), bias]
    check_operator("MultiHeadAttention", inputs, num_heads=HEADS)


@pytest.mark.parametrize("beams", [None, np.int32([[[1, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0]]])])
def test_a_cache_with_room_to_spare(check_operator, beams):
    draw = Draw()
    inputs = [*separate(draw, 1, 1)[:3], None, None, None]
    inputs += [draw.floats(BATCH, HEADS, 6, WIDTH) for _ in range(2)] + [np.int32([3]), beams]
    check_operator("MultiHeadAttention", inputs, outputs=3, constant=[8], num_heads=HEADS)


@pytest.mark.parametrize("together", [2, 3])
def test_packed_operands_equal_separate_ones(check_model, together):
    parts = separate(Draw(), LENGTH)[:3]
    heads = [part.reshape(BATCH, LENGTH, HEADS, WIDTH) for part in parts]
    packed = [*parts[:-together], np.stack(heads[-together:], 3)]
    expected = run_onnxruntime(*microsoft_model("MultiHeadAttention", parts, num_heads=HEADS))
    model, feeds = microsoft_model("MultiHeadAttention", packed, num_heads=HEADS)
    check_model(model, feeds, lambda *_: expected)
