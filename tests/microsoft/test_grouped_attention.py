"""GroupQueryAttention and RotaryEmbedding."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.microsoft import microsoft_model
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.modes import compile_whole

HEADS, SHARED, WIDTH = 4, 2, 16
NAMES = "query key value past_key past_value seqlens_k total cos sin position_ids attention_bias"
NAMES += " head_sink k_scale v_scale q_norm_weight k_norm_weight query_seqlens"
SIZES = {"num_heads": HEADS, "kv_num_heads": SHARED}


def tables(width=WIDTH):
    angles = Draw(1).floats(12, width // 2)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def operands(length, ends, past=None, **others):
    """`ends` counts each entry's tokens after the step, and `past` the rows of the cache."""
    draw, batch = Draw(), len(ends)
    given = {"seqlens_k": np.int32(ends) - 1, "total": np.int32(max(ends))}
    for name, heads in ("query", HEADS), ("key", SHARED), ("value", SHARED):
        given[name] = draw.floats(batch, length, heads * WIDTH)
    if past is not None:
        given["past_key"], given["past_value"] = draw.floats(2, batch, SHARED, past, WIDTH)
    inputs = [(given | others).get(name) for name in NAMES.split()]
    while inputs[-1] is None:
        inputs.pop()
    return inputs


def check(check_operator, inputs, **attributes):
    """Rows past each entry's end are unspecified, in the result and in the cache."""
    ends = inputs[5] + 1
    counts = inputs[16] if len(inputs) > 16 else ends

    def compare(actual, expected):
        assert [tuple(x.shape) for x in actual] == [x.shape for x in expected]
        for entry, rows in enumerate(zip(counts, ends, ends)):
            for ours, theirs, count in zip(actual, expected, rows):
                assert_same(ours[entry][..., :count, :], theirs[entry][..., :count, :])

    check_operator("GroupQueryAttention", inputs, compare, outputs=3, **SIZES, **attributes)


STEPS = {
    "prompt": (4, [4, 2], None),
    "prompt with an empty past": (4, [4, 4], 0),
    "token": (1, [5, 3], 4),
    "token in a buffer": (1, [5, 3], 8),
    "later prompt": (3, [7], 4),
}


@pytest.mark.parametrize("step", STEPS)
def test_steps_of_generation(check_operator, step):
    check(check_operator, operands(*STEPS[step], **tables()), do_rotary=1)


@pytest.mark.parametrize(
    "attributes",
    [
        {"local_window_size": 2},
        {"softcap": 1.5, "scale": 0.6},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_attributes(check_operator, attributes):
    check(
        check_operator,
        operands(3, [7], 4, **(tables() if "do_rotary" in attributes else {})),
        **attributes,
    )


def test_packed_projections(check_operator):
    packed = Draw().floats(2, 1, (HEADS + 2 * SHARED) * WIDTH)
    check(
        check_operator,
        operands(1, [5, 3], 4, query=packed, key=None, value=None, **tables()),
        do_rotary=1,
    )


@pytest.mark.parametrize("step", [(3, [3, 3], None), (1, [5, 3], 4)])
def test_given_positions(check_operator, step):
    positions = np.int64([[2, 7, 1], [5, 0, 9]])[:, : step[0]]
    check(check_operator, operands(*step, position_ids=positions, **tables()), do_rotary=1)


def test_bias_and_sinks(check_operator):
    draw = Draw(2)
    extras = {"attention_bias": draw.floats(1, HEADS, 3, 7), "head_sink": draw.floats(HEADS)}
    check(check_operator, operands(3, [7], 4, **extras), softcap=2.0)


def test_padded_chunks(check_operator):
    counts = {"query_seqlens": np.int32([3, 1]), "total": np.int32(9)}
    check(check_operator, operands(3, [7, 3], 9, **counts, **tables()), do_rotary=1)


def test_normalised_heads_equal_normalising_first():
    weights = dict(zip(["q_norm_weight", "k_norm_weight"], Draw(3).floats(2, WIDTH)))
    plain = operands(3, [3])
    for index, weight in enumerate(weights.values()):
        heads = torch.from_numpy(plain[index]).unflatten(2, [-1, WIDTH])
        plain[index] = torch.rms_norm(heads, [WIDTH], torch.tensor(weight), 0.1).flatten(2).numpy()
    expected = run_onnxruntime(*microsoft_model("GroupQueryAttention", plain, outputs=3, **SIZES))
    model, feeds = microsoft_model(
        "GroupQueryAttention", operands(3, [3], **weights), outputs=3, qk_norm_epsilon=0.1, **SIZES
    )
    assert_same(run_module(onnx_fx.load(model), feeds), expected)


def test_one_compiled_graph_serves_a_growing_cache():
    """As in exported decoders, the total length is the width of the attention mask."""
    model = parse(f"""
        step (float[B, 1, 64] q, float[B, 1, 32] k, float[B, 1, 32] v, float[B, 2, P, 16] past_k,
              float[B, 2, P, 16] past_v, int32[B] last, int64[B, T] mask)
        => (float[B, 1, 64] y, float[B, 2, T, 16] keys, float[B, 2, T, 16] values)
        <int64 one = {{1}}> {{
            shape = Shape(mask)
            width = Gather(shape, one)
            total = Cast<to = 6>(width)
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {SHARED}>(q, k, v, past_k, past_v, last, total)
        }}""")
    run = compile_whole(onnx_fx.load(model))
    for past, stance in (5, "default"), (9, "fail_on_recompile"):
        feeds = [*operands(1, [past + 1] * 3, past)[:6], np.ones((3, past + 1), np.int64)]
        with torch.compiler.set_stance(stance):
            assert_same(run_module(run, feeds), run_onnxruntime(model, feeds))


def test_gradients_are_right_and_the_cache_is_left_alone():
    inputs = operands(1, [3, 2], 2, **tables())
    model, feeds = microsoft_model(
        "GroupQueryAttention", inputs, outputs=3, constant=range(5, 9), do_rotary=1, **SIZES
    )
    module = onnx_fx.load(model).double()
    assert not list(module.parameters())
    tensors = [x.double().requires_grad_() for x in to_torch([*feeds.values()])]
    assert torch.autograd.gradcheck(module, tensors, fast_mode=True)
    assert_same(tensors[3].float(), inputs[3], 0, 0)


@pytest.mark.parametrize("attributes", [{"k_quant_type": "PER_TENSOR"}, {"qk_output": 1}])
def test_refusals(attributes):
    model, _ = microsoft_model("GroupQueryAttention", operands(1, [1]), **SIZES, **attributes)
    with pytest.raises(onnx_fx.UnsupportedError, match=next(iter(attributes))):
        onnx_fx.load(model)


@pytest.mark.parametrize(
    "positions", [np.int64([4]), np.int64([[2, 7, 1], [5, 0, 9]])], ids=["start", "each"]
)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 2 * WIDTH), {}),
        ((2, 2, 3, WIDTH), {"interleaved": 1}),
        ((2, 3, 3 * WIDTH), {"num_heads": 2, "rotary_embedding_dim": WIDTH}),
    ],
)
def test_rotary_embedding(check_operator, positions, shape, attributes):
    inputs = [Draw().floats(*shape), positions, *tables().values()]
    check_operator("RotaryEmbedding", inputs, **attributes)


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize(("length", "ends"), [(8, [8, 8]), (1, [9, 3]), (1, [6, 7]), (6, [11])])
def test_a_windowed_cache_slides(check_operator, capacity, length, ends):
    bias = Draw(2).floats(1, HEADS, length, max(ends))
    inputs = operands(length, ends, capacity, attention_bias=bias, **tables())
    step = capacity - 3 + 1
    kept = [end if end <= capacity else end - step * -((capacity - end) // step) for end in ends]

    def compare(actual, expected):
        assert [tuple(x.shape) for x in actual] == [x.shape for x in expected]
        for entry, rows in enumerate(zip(ends, kept, kept)):
            for ours, theirs, count in zip(actual, expected, rows):
                assert_same(ours[entry][..., :count, :], theirs[entry][..., :count, :])

    options = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    check_operator("GroupQueryAttention", inputs, compare, outputs=3, **SIZES, **options)


def test_a_position_past_the_table_of_angles_is_an_error():
    model, feeds = microsoft_model(
        "GroupQueryAttention", operands(1, [13], 12, **tables()), **SIZES, do_rotary=1
    )
    with pytest.raises(Exception, match="out of bounds"):
        run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mrope_section": [3, 3, 2]},
        {"mrope_section": [4, 2, 2], "mrope_layout": 1, "interleaved": 1, "scale": 0.5},
        {"mrope_section": [2, 1, 1], "mrope_layout": 1, "rotary_embedding_dim": 8},
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 64), (2, 4, 5, 16)])
def test_multimodal_rotary_embedding(check_operator, attributes, shape):
    positions = Draw().rng.integers(0, 12, (3, 2, 5))
    cos, sin = tables(2 * sum(attributes["mrope_section"])).values()
    attributes = attributes | {"num_heads": 4}
    check_operator("MRotaryEmbedding", [Draw().floats(*shape), positions, cos, sin], **attributes)
