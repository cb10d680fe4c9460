"""The kernels against torch in float64, on sizes around the edges of their tiles and blocks."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from onnx_fx.library import epilogue, library, toolchain
from onnx_fx.library.attention import attention
from onnx_fx.library.convolution import convolution, max_pool
from onnx_fx.library.dense import linear
from onnx_fx.library.epilogue import Step
from onnx_fx.library.resampling import bilinear
from tests.support.products import assert_close, kernels_run, random_epilogue, strided

SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 16, 17, 33, 64, 65)
WILD = torch.tensor([math.inf, -math.inf, math.nan])


def _doubles(tensors):
    return [x.double() for x in tensors]


def test_linear():
    rng = random.Random(0)
    with kernels_run() as names:
        for _ in range(120):
            rows = rng.choice([(), (2, 3), (800,), *((n,) for n in SIZES)])
            depth, columns = rng.choice([*SIZES, 530, 1100]), rng.choice([*SIZES, 200, 600])
            x, weight = strided(rng, *rows, depth), strided(rng, columns, depth).div_(depth**0.5)
            steps, operands = random_epilogue(rng, (*rows, columns))
            sums = functional.linear(x.double(), weight.double())
            expected = epilogue.apply(sums, steps, _doubles(operands))
            assert_close(linear(json.dumps(steps), [x, weight, *operands]), expected)
    assert len(names) == 120 and set(names) == {"linear", "transposed", "few_rows"}


def _windows(rng, rank):
    kernel = [rng.choice([1, 1, 2, 3, 3, 5]) for _ in range(rank)]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 2, 3]) for _ in kernel] for _ in range(2))
    pads = [rng.choice([0, 0, 0, 1, 2, 3]) for _ in 2 * kernel]
    sizes = [rng.choice(SIZES) + (k - 1) * d for k, d in zip(kernel, dilations)]
    sizes[-1] = rng.choice([sizes[-1]] * 9 + [3300 if rank == 1 else 700])
    return kernel, sizes, [strides, dilations, pads]


def _padded(x, pads, value=0.0):
    rank = x.dim() - 2
    return functional.pad(x, [n for a in range(rank)[::-1] for n in pads[a::rank]], value=value)


def _check_convolution(rng, x, weight, strides, dilations, pads, groups):
    convolve = torch.conv1d if x.dim() == 3 else torch.conv2d
    sums = convolve(_padded(x.double(), pads), weight.double(), None, strides, 0, dilations, groups)
    steps, operands = random_epilogue(rng, sums.shape) if x.isfinite().all() else ([], [])
    options = json.dumps([[strides, dilations, pads, groups], steps])
    expected = epilogue.apply(sums, steps, _doubles(operands))
    assert_close(convolution(options, [x, weight, *operands]), expected)


def _filters(rng, *shape):
    return strided(rng, *shape).div_(math.prod(shape[1:]) ** 0.5)


def test_bilinear():
    rng = random.Random(9)
    for _ in range(100):
        x = strided(rng, rng.randint(1, 2), rng.randint(1, 5), *rng.choices(SIZES, k=2))
        sizes, aligns = rng.choices([*SIZES, 130], k=2), rng.random() < 0.5
        expected = functional.interpolate(x, sizes, mode="bilinear", align_corners=aligns)
        assert_close(bilinear(json.dumps([aligns]), [x, torch.empty(sizes)]), expected)


@pytest.mark.parametrize(
    ("strides", "dilations", "pads", "taps"),
    [
        ([1, 1], [20, 20], [20] * 4, 9),
        ([1, 1], [36, 20], [36, 20] * 2, 3),
        ([2, 1], [35, 24], [41, 24, 50, 30], 9),
    ],
)
def test_taps_that_fall_into_the_padding_are_left_out(strides, dilations, pads, taps):
    rng = random.Random(taps)
    x, weight = strided(rng, 2, 140, 30, 33), _filters(rng, 130, 140, 3, 3)
    with kernels_run() as names:
        _check_convolution(rng, x, weight, strides, dilations, pads, 1)
    assert len(names) == taps


def test_convolution():
    rng = random.Random(1)
    with kernels_run() as names:
        for _ in range(150):
            kernel, sizes, geometry = _windows(rng, rng.choice([1, 2, 2]))
            groups, channels = rng.choice([(1, 1), (1, 3), (1, 9), (1, 40), (2, 4), (7, 1)])
            x = strided(rng, rng.choice([1, 1, 2]), groups * channels, *sizes)
            weight = _filters(rng, groups * rng.choice(SIZES[:9]), channels, *kernel)
            _check_convolution(rng, x, weight, *geometry, groups)
    assert len(names) == 150 and "convolution" in names


def test_convolution_with_many_filters():
    rng = random.Random(8)
    with kernels_run() as names:
        for _ in range(60):
            kernel, sizes, (strides, dilations, pads) = _windows(rng, rng.choice([1, 2, 2]))
            strides[-1], kernel[-1] = min(strides[-1], 2), rng.choice([2, 4])
            sizes[-1] = min(sizes[-1] + 3 * dilations[-1], 300)
            x = torch.randn(rng.choice([1, 1, 2]), rng.choice([16, 19, 70]), *sizes)
            weight = _filters(rng, rng.choice([96, 97, 104]), x.size(1), *kernel)
            _check_convolution(rng, x, weight, strides, dilations, pads, 1)
    assert names == ["unfolded"] * 60


def test_many_tiny_images_are_one_product():
    rng = random.Random(9)
    with kernels_run() as names:
        for _ in range(20):
            kernel, _, (strides, dilations, _) = _windows(rng, rng.choice([1, 2, 2]))
            sizes = [(k - 1) * d + s for k, d, s in zip(kernel, dilations, strides)]
            pads = [1] * len(kernel) + [0] * len(kernel)
            x, weight = strided(rng, 9, 5, *sizes), _filters(rng, 130, 5, *kernel)
            _check_convolution(rng, x, weight, strides, dilations, pads, 1)
    assert len(names) == 20 and set(names) <= {"linear", "transposed"}


def test_depthwise_convolution():
    rng = random.Random(7)
    with kernels_run() as names:
        for _ in range(60):
            kernel, channels = [rng.choice([3, 3, 5, 7, 11])] * 2, rng.choice([1, 5, 40])
            x = strided(rng, rng.choice([1, 2]), channels, *rng.choices([7, 8, 14, 29, 57], k=2))
            strides, dilations = [rng.choice([1, 1, 2])] * 2, [rng.choice([1, 1, 1, 2])] * 2
            pads = [kernel[0] // 2 * dilations[0] - rng.choice([0, 0, 1]) for _ in range(4)]
            weight = _filters(rng, channels, 1, *kernel)
            _check_convolution(rng, x, weight, strides, dilations, pads, channels)
    assert len(names) == 60


def test_pointwise_convolution_is_a_product():
    rng = random.Random(2)
    with kernels_run() as names:
        for _ in range(30):
            channels = rng.choice([*SIZES, 530])
            x = torch.randn(rng.choice([1, 3]), channels, rng.choice(SIZES), rng.choice(SIZES))
            x = x.to(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
            weight = _filters(rng, rng.choice(SIZES), channels, 1, 1)
            _check_convolution(rng, x, weight, [1, 1], [1, 1], [0] * 4, 1)
    assert len(names) == 30 and set(names) <= {"linear", "few_rows"}


@pytest.mark.parametrize("clamps", [[], [Step("clamp", -0.5, 1)]])
def test_a_bias_and_a_clamp_in_the_tiles(clamps):
    steps = [Step("add_by_channel"), *clamps]
    options = json.dumps([[[1, 1], [1, 1], [0] * 4, 1], steps])
    for channels, size in (5, 16), (5, 9), (500, 7), (500, 14), (40, 33):
        x, weight = torch.randn(2, channels, size, size), torch.randn(13, channels, 1, 1) / 20
        x[0, 0, 0, :3], bias = WILD, torch.randn(13)
        expected = epilogue.apply(torch.conv2d(*_doubles([x, weight])), steps, [bias])
        assert_close(convolution(options, [x, weight, bias]), expected)


def test_winograd():
    rng = random.Random(3)
    with kernels_run() as names:
        for sizes in [(10, 10), (9, 11), (15, 14), (37, 41), (6, 901), (131, 5)] * 3:
            x = strided(rng, rng.choice([1, 2]), rng.choice([16, 19, 72]), *sizes)
            pads = [rng.choice([0, 1, 1, 2]) for _ in range(4)]
            weight = _filters(rng, rng.choice([16, 19, 25]), x.size(1), 3, 3)
            _check_convolution(rng, x, weight, [1, 1], [1, 1], pads, 1)
    assert names == ["winograd"] * 18


@pytest.mark.parametrize(("channels", "kernels"), [(3, []), (16, ["winograd"])])
def test_infinities_reach_only_their_windows(channels, kernels):
    rng, x = random.Random(4), torch.randn(1, channels, 12, 12)
    x[0, 1, [0, 5, 11], [11, 4, 0]] = WILD
    with kernels_run() as names:
        _check_convolution(rng, x, torch.randn(16, channels, 3, 3) / 9, [1, 1], [1, 1], [1] * 4, 1)
    assert names == [*kernels, "convolution"]


def test_max_pool():
    rng = random.Random(5)
    for _ in range(60):
        kernel, sizes, (strides, dilations, pads) = _windows(rng, rng.choice([1, 2, 2]))
        x = strided(rng, 2, rng.choice([1, 5]), *sizes)
        x[0, 0].index_fill_(-1, torch.tensor([0]), rng.choice(WILD))
        pool = torch.max_pool1d_with_indices if len(kernel) == 1 else torch.max_pool2d
        expected = pool(_padded(x, pads, -math.inf), kernel, strides, 0, dilations)
        actual = max_pool(json.dumps([[strides, dilations, pads, 1], kernel]), [x])
        assert_close(actual, expected[0] if len(kernel) == 1 else expected)


def test_attention():
    rng = random.Random(6)
    with kernels_run() as names:
        for _ in range(60):
            batch, heads, sharing = rng.choice([(1, 1, 1), (2, 3, 1), (1, 2, 3)])
            queries, keys = rng.choice([*SIZES, 800]), rng.choice([*SIZES, 300, 600])
            width, nan_to_zero = rng.choice(SIZES), rng.random() < 0.5
            q, k = (
                strided(rng, batch, heads * sharing, queries, width),
                strided(rng, batch, heads, keys, width),
            )
            v = strided(rng, batch, heads, keys, rng.choice(SIZES))
            mask = strided(rng, *(rng.choice([1, n]) for n in q.shape[:3]), keys)
            lowest = rng.choice([-math.inf, torch.finfo().min])
            mask[..., : keys * 2 // 3], mask[0, 0, 0] = lowest, lowest
            masks = rng.choice([[], [mask], [mask]])
            shared = [x.double().repeat_interleave(sharing, 1) for x in (k, v)]
            weights = sum(masks, q.double() @ shared[0].mT * 0.25).softmax(-1)
            expected = (weights.nan_to_num() if nan_to_zero else weights) @ shared[1]
            actual = attention(json.dumps([0.25, nan_to_zero]), [q, k, v, *masks])
            assert_close(actual, expected.transpose(1, 2))
    assert names == ["attention"] * 60


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize(("keys", "width"), [(1, 16), (65, 64), (603, 80), (258, 128)])
def test_attention_of_a_decoder(queries, keys, width):
    q, mask = torch.randn(2, 6, queries, width), torch.randn(2, 1, queries, keys)
    k, v = torch.randn(2, 2, 2, keys + 9, width)[..., :keys, :]
    mask[0, ..., : keys // 2] = -math.inf
    expected = functional.scaled_dot_product_attention(
        *_doubles([q, k, v, mask]), scale=0.25, enable_gqa=True
    )
    assert_close(attention("[0.25, false]", [q, k, v, mask]), expected.transpose(1, 2))


@pytest.mark.parametrize(
    "step",
    [
        *map(Step, ("sigmoid", "gelu", "gelu_by_tanh", "hard_swish")),
        *(Step("swish", 1.702), Step("leaky_relu", 0.1), Step("clamp", -1, 6)),
    ],
    ids=lambda step: step.kind,
)
def test_activations_over_their_range(step):
    x = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 100, 20000), WILD[2:]])
    x = torch.cat([x, -x, WILD[:1]]).unsqueeze(1)
    actual = linear(json.dumps([step]), [torch.ones(1), x])
    expected = epilogue.apply(x[:, 0].double(), [step], []).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=2e-7, equal_nan=True)


def test_an_operand_may_enlarge_the_result():
    x, weight, large = torch.randn(1, 5), torch.randn(3, 5), torch.randn(2, 4, 3)
    steps = json.dumps([Step("add"), Step("mul"), Step("sigmoid")])
    expected = ((x @ weight.T + large[0, 0]) * large).sigmoid()
    assert_close(linear(steps, [x, weight, large[0, 0], large]), expected)
    torch.library.opcheck(linear, (steps, [x, weight, large[0, 0], large]))


def test_empty_and_wrong_shapes_are_left_to_torch():
    assert_close(linear("[]", [torch.ones(2, 0), torch.ones(3, 0)]), torch.zeros(2, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear("[]", [torch.ones(2, 4), torch.ones(3, 5)])
    options, weight = json.dumps([[[1, 1], [1, 1], [0] * 4, 1], []]), torch.ones(4, 2, 3, 3)
    assert convolution(options, [torch.ones(0, 2, 5, 5), weight]).shape == (0, 4, 3, 3)
    for shape, message in ((1, 3, 5, 5), "channels"), ((1, 2, 2, 5), "Kernel size"):
        with pytest.raises(RuntimeError, match=message):
            convolution(options, [torch.ones(shape), weight])


def test_callers_on_several_threads_share_no_memory():
    weight, inputs = torch.randn(200, 300) / 17, torch.randn(24, 100, 300)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: linear("[]", [x, weight]), inputs))
    assert_close(torch.stack(results), inputs @ weight.T)


def test_without_a_compiler_there_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.delenv("ONNX_FX_STRICT")
    monkeypatch.setattr(toolchain, "macros", toolchain.macros.__wrapped__)
    for name in "build", "obstacle":
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    with pytest.warns(RuntimeWarning, match="cannot run the C compiler"):
        assert not library.is_available.__wrapped__()
