"""Seeded models for each hand-written kernel, with sizes around the edges of its tiles and blocks.

A model holds several unrelated nodes, and for an even seed its axes are free, so that one build
meets many sizes. The last calls hold NaN and infinities.
"""

import math
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from onnx import helper, numpy_helper

from onnx_fx.library import toolchain
from tests.support.cases import assert_same
from tests.support.models import IR_VERSION, run_module, run_onnxruntime, run_reference

SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 49, 64, 65)
WILD = (math.inf, -math.inf, math.nan)
_DOMAINS = {"MatMulNBits": "com.microsoft", "TreeEnsembleRegressor": "ai.onnx.ml"}


class Input(NamedTuple):
    shape: list[int | str]
    make: Callable[[list[int], bool], np.ndarray]  # given its sizes, and whether it may be wild


class Problem:
    """A model under construction, and the calls that it is to be given."""

    def __init__(self, kind, seed, processor=None):
        self.processor = processor or toolchain.this_processor()
        self.kind, self.is_free = kind, seed % 2 == 0
        self.rng, self.numbers = random.Random(f"{kind} {seed}"), np.random.default_rng(seed)
        self._nodes, self._weights, self._inputs, self._outputs = [], [], {}, []
        self._axes: dict[str, list[int]] = {}
        self.oracle = None  # for what eager mode would give to the same kernel
        self.kernels = {kind.removesuffix("_rounded")}
        KINDS[kind](self)

    def choose(self, *options):
        return self.rng.choice(options)

    def axis(self, name, sizes):
        """A free axis that takes these sizes, or else one of them."""
        if not self.is_free:
            return self.rng.choice(sizes)
        self._axes.setdefault(name, [size for size in sizes if size > 1])
        return name

    def floats(self, shape, is_wild=False):
        x = self.numbers.standard_normal(shape).astype(np.float32)
        for number in WILD if is_wild else ():
            x.flat[self.choose(0, x.size - 1, *self.numbers.integers(x.size, size=4))] = number
        return x

    def levels(self, shape, dtype):
        """Of all sizes, with many at the ends of the range."""
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return self.numbers.integers(low - 64, high + 64, shape).clip(low, high).astype(dtype)

    def input(self, shape, make=None):
        self._inputs[name := f"x{len(self._inputs)}"] = Input(shape, make or self.floats)
        return name

    def weight(self, array):
        self._weights.append(numpy_helper.from_array(array, name := f"w{len(self._weights)}"))
        return name

    def node(self, op_type, *inputs, **attributes):
        name, domain = f"y{len(self._nodes)}", _DOMAINS.get(op_type)
        self._nodes.append(helper.make_node(op_type, inputs, [name], domain=domain, **attributes))
        return name

    def output(self, name):
        self._outputs.append(helper.make_empty_tensor_value_info(name))

    def with_epilogue(self, sums, bias_shape):
        if self.choose(True, False):
            sums = self.node("Add", sums, self.weight(self.floats(bias_shape)))
        return self.node("Relu", sums) if self.choose(True, False, False) else sums

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.make([1] * len(x.shape), False).dtype),
                x.shape,
            )
            for name, x in self._inputs.items()
        ]
        graph = helper.make_graph(self._nodes, self.kind, inputs, self._outputs, self._weights)
        versions = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}
        imports = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)

    def calls(self, count):
        """In the first, no two free axes are equal, which a program would assume to stay so."""
        for call in range(count := count if self.is_free else 2):
            sizes: dict[str, int] = {}
            for name, options in self._axes.items():
                unused = [n for n in options if n not in sizes.values()]
                sizes[name] = self.rng.choice(options if call else unused)
            yield {
                name: x.make([sizes.get(n, n) for n in x.shape], 3 * call >= 2 * count - 1)
                for name, x in self._inputs.items()
            }

    def check(self, module, feeds, actual):
        expected = self.oracle(feeds) if self.oracle else run_module(module, feeds)
        slack = 0 if self.kind == "levels" else 1e-5
        assert_same(list(actual), list(expected), rtol=slack, atol=2 * slack)

    def assert_kernel_in(self, sources):
        called = {*re.findall(r"\bkernel_([a-z]+(?:_one_filter|_pools|_dot\d)?)", "".join(sources))}
        assert self.kernels <= called, called


def _images(p, channels, kernel, dilations, pads, longest):
    """An input that is at least as large as the window."""
    reaches = [(k - 1) * gap + 1 for k, gap in zip(kernel, dilations)]
    least = [max(n - pads[i] - pads[i + len(kernel)], 1) for i, n in enumerate(reaches)]
    least = [13] * len(kernel) if p.is_free else [*least[:-1], least[-1] + 7]
    heights, widths = SIZES[:13], (*SIZES, longest)
    axes = [("height", heights), ("width", widths)][-len(kernel) :]
    sizes = [p.axis(name, [n + low - 1 for n in ns]) for (name, ns), low in zip(axes, least)]
    return p.input([p.axis("batch", (1, 1, 2, 3)), channels, *sizes])


def _convolution(p, groups, channels, filters, kernel, strides, dilations, longest=700):
    pads = [p.choose(0, k // 2, k // 2, 3) for k in 2 * kernel]
    x = _images(p, groups * channels, kernel, dilations, pads, longest)
    weight = p.floats([groups * filters, channels, *kernel]) / (channels * math.prod(kernel)) ** 0.5
    sliding = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
    sums = p.node("Conv", x, p.weight(weight), **sliding)
    p.output(p.with_epilogue(sums, [groups * filters, *[1] * len(kernel)]))


def _windows(p):
    """Lengths, strides and dilations. The last length is even, which few kernels take."""
    kernel = [*p.choose([], [1], [2], [3], [5]), p.choose(2, 4)]
    return kernel, *([p.choose(1, 1, 1, 2, 2, 3) for _ in kernel] for _ in range(2))


def _patches(p):
    for _ in range(6):
        groups, channels = p.choose((1, 1), (1, 3), (1, 9), (1, 40), (2, 4), (5, 1))
        _convolution(p, groups, channels, p.choose(*SIZES[1:9], 4), *_windows(p))


def _one_filter(p):
    for _ in range(6):
        kernel, strides, dilations = _windows(p)
        if len(kernel) == 2:
            kernel[0], dilations[0] = p.choose((2, 3), (4, 2), (6, 1), (11, 1), (7, 2))
        groups, channels = p.choose((1, 5), (3, 2), (7, 1), (40, 1))
        _convolution(p, groups, channels, 1, kernel, strides, dilations)


def _depthwise(p):
    forms = [(3, 1, 1), (3, 2, 2), (5, 1, 1), (5, 2, 2), (7, 1, 1), (3, 2, 1), (3, 1, 2), (5, 2, 1)]
    for height, *strides in 3 * p.rng.sample(forms, 2):
        kernel = [height, p.choose(height, height, 1, 2, 4)]
        _convolution(p, p.choose(5, 16, 41), 1, 1, kernel, strides, [1, 1], 1100)


def _winograd(p):
    for _ in range(6):
        channels, filters = p.choose(16, 19, 33, 72), p.choose(16, 19, 20, 25)
        pads = [p.choose(0, 1, 1, 2) for _ in range(4)]
        sizes = p.axis("height", (6, 9, 10, 15, 16, 37)), p.axis("width", (17, 18, 33, 41, 64, 461))
        sizes = sizes if p.is_free else p.choose(sizes, sizes[::-1], (14, 14))
        x = p.input([p.axis("batch", (1, 1, 2, 3)), channels, *sizes])
        weight = p.weight(p.floats([filters, channels, 3, 3]) / (9 * channels) ** 0.5)
        p.output(p.with_epilogue(p.node("Conv", x, weight, pads=pads), [filters, 1, 1]))


def _unfolded(p):
    for _ in range(4):
        kernel, strides, dilations = _windows(p)
        strides[-1] = min(strides[-1], 2)
        channels, filters = p.choose(16, 19, 70), p.choose(96, 97, 104)
        _convolution(p, 1, channels, filters, kernel, strides, dilations, 200)


def _pools(p):
    for _ in range(6):
        kernel, strides, dilations = _windows(p)
        kernel[-1] -= p.choose(0, kernel[-1] // 4)
        pads = [p.rng.randrange(k) for k in 2 * kernel]
        x = _images(p, p.choose(3, 8, 21), kernel, dilations, pads, 3300)
        sliding = {"strides": strides, "dilations": dilations, "pads": pads}
        p.output(p.node("MaxPool", x, kernel_shape=kernel, ceil_mode=p.choose(0, 1), **sliding))


def _turned(p, shape, is_transposed, make=None):
    """An input of this shape, which may lie in memory with its last two axes swapped."""
    if not is_transposed:
        return p.input(shape, make)
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return p.node("Transpose", p.input([shape[i] for i in order], make), perm=order)


def _products(p):
    def small(shape, is_wild):
        return p.floats(shape, is_wild) / 8

    for i in range(6):
        rows = p.axis("rows", (*SIZES[:8], *SIZES, 270, 800))
        depth, columns = p.axis("depth", (*SIZES, 390, 1100)), p.axis("columns", (*SIZES[3:], 600))
        if i == 0:  # with less work in all, no product goes to the kernel
            many, depth, columns = p.choose((4, 260, 2100), (49, 1100, 200), (800, 49, 1400))
            rows = rows if p.is_free else many
        batch = p.choose([], [], [p.axis("batch", (1, 2, 3))])
        a = _turned(p, [*batch, rows, depth], i % 3 == 2, small)
        b = _turned(p, [*p.choose([], batch), depth, columns], i % 2, small)
        sums = p.node("MatMul", a, b)
        p.output(p.with_epilogue(sums, [columns if isinstance(columns, int) else 1]))


def _attention(p):
    def hiding(lowest):
        def mask(shape, _):
            """The first keys are hidden, and from the first query all."""
            x = p.floats(shape)
            x[..., : shape[-1] * 2 // 3], x[0, 0, : shape[2] > 1] = lowest, lowest
            return x

        return mask

    def sometimes_wild(shape, is_wild):
        return p.floats(shape, is_wild and p.choose(True, False))

    for i in range(5):
        batch, heads = p.axis("batch", (1, 2, 3)), p.choose(1, 2, 3)
        queries = p.axis("queries", (1, 1, 2, 2, 2, *SIZES[:12], 790))
        keys = p.axis("keys", (*SIZES[1:], 257, 600))
        width, value_width = (p.choose(16, 64, 80) if i % 2 else p.choose(*SIZES[1:]) for _ in "kv")
        q = p.input([batch, heads, queries, width], sometimes_wild)
        k = _turned(p, [batch, heads, width, keys], i != 2, sometimes_wild)
        scores = p.node("Mul", p.node("MatMul", q, k), p.weight(np.float32(width**-0.5)))
        if lowest := p.choose(None, -math.inf, np.finfo(np.float32).min):
            shape = [p.choose(1, batch), p.choose(1, heads), p.choose(1, queries), keys]
            scores = p.node("Add", scores, p.input(shape, hiding(lowest)))
        v = _turned(p, [batch, heads, keys, value_width], i == 4, sometimes_wild)
        p.output(p.node("MatMul", p.node("Softmax", scores, axis=-1), v))
    # torch's own kernel hides some NaN that the file's steps give.
    p.oracle = lambda feeds: np.errstate(invalid="ignore")(run_reference)(p.model(), feeds)


def _rounded(x, block):
    """Each block of a row, on 255 levels."""
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    scale = abs(padded).max(2, keepdims=True) / np.float32(127)
    return (np.rint(padded * (1 / scale)) * scale).reshape(len(x), -1)[:, : x.shape[1]]


def _packed(levels, bits):
    padded = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
    parts = padded.reshape(len(levels), -1, 8 // bits) << np.arange(0, 8, bits)
    return parts.sum(2).astype(np.uint8)


def _blockwise(p, rounds=False):
    bits, block, weights = p.choose(2, 4, 4, 8), p.choose(16, 32, 32, 64, 128, 256), []
    zero_points = p.choose("none", "packed", "float")
    for _ in range(6):
        depth, columns = p.choose(*SIZES, 96, 256, 530, 1100), p.choose(*SIZES, 600, 1100)
        blocks = -(-depth // block)
        levels = p.numbers.integers(2**bits, size=(columns, blocks * block))
        scales = p.floats([columns, blocks]) / (2**bits * depth**0.5)
        zeros = p.numbers.integers(2**bits, size=scales.shape)
        given = {"none": [], "packed": [_packed(zeros, bits)], "float": [zeros.astype("f")]}
        tensors = [_packed(levels, bits).reshape(columns, blocks, -1), scales, *given[zero_points]]
        x = p.input([p.axis("rows", (*SIZES[:12], 4)), depth])
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        p.output(
            p.node("MatMulNBits", x, *map(p.weight, tensors), accuracy_level=4 * rounds, **sizes)
        )
        zeros = np.full_like(zeros, 2 ** (bits - 1)) if zero_points == "none" else zeros
        weights.append(((levels - zeros.repeat(block, 1)) * scales.repeat(block, 1))[:, :depth])

    def product(x, weight):
        with np.errstate(invalid="ignore"):
            return ((_rounded(x, block) if rounds else x) @ weight.T).astype(np.float32)

    p.oracle = lambda feeds: list(map(product, feeds.values(), weights))


def _bytes(p):
    operands = []
    for _ in range(6):
        depth, columns = p.choose(*SIZES, 130, 1100), p.choose(*SIZES, 200, 600)
        a_type, b_type = (p.choose(np.uint8, np.int8) for _ in "ab")
        b, a_zero = p.levels([depth, columns], b_type) // p.choose(1, 1, 2), p.levels([], a_type)
        b_zero = p.levels(p.choose([], [columns]), b_type) * p.choose(0, 1)
        rows = p.axis("rows", (*SIZES, 300))
        a = p.input([rows, depth], lambda shape, _, dtype=a_type: p.levels(shape, dtype))
        p.output(p.node("MatMulInteger", a, *map(p.weight, (b, a_zero, b_zero))))
        operands.append((a_zero.astype(float), b - b_zero.astype(float)))
    p.oracle = lambda feeds: [
        ((a.astype(float) - zero) @ b).astype(np.int32)
        for a, (zero, b) in zip(feeds.values(), operands)
    ]


class _Quantised:
    """An operand behind DequantizeLinear. Its scales are powers of two, so that nothing rounds."""

    def __init__(self, p, make, axis=None, count=None):
        self.dtype, shape = p.choose(np.uint8, np.int8), p.choose([], [count]) if count else []
        self.zero, self.scale = p.levels(shape, self.dtype), 2.0 ** p.numbers.integers(-3, 3, shape)
        self.names = make(self.dtype), p.weight(np.float32(self.scale)), p.weight(self.zero)
        self.axis, self.name = axis, p.node("DequantizeLinear", *self.names, axis=axis or 0)

    def values(self, levels):
        shape = [-1 if i == self.axis else 1 for i in range(levels.ndim)]
        return (levels - self.zero.astype(float).reshape(shape)) * np.reshape(self.scale, shape)


def _levels(p):
    dot, oracles = p.processor.dot, []
    names = ["patches", "products", "unfolded", *["winograd"] * (dot == toolchain.Dot.SHORTS)]
    p.kernels = {f"{name}_dot{dot}" for name in names}

    def given(shape):
        return lambda dtype: p.input(shape, lambda sizes, _: p.levels(sizes, dtype))

    def convolution(groups, channels, filters, kernel, strides, dilations, is_integer=False):
        pads, rank = [p.choose(0, k // 2, k - 1) for k in 2 * kernel], len(kernel)
        sizes = [p.axis("height", (17, 18, 21)), p.axis("width", (19, 22, 33, 70))][-rank:]
        shape = [groups * filters, channels, *kernel]
        x = _Quantised(p, given([p.axis("batch", (1, 2, 3)), groups * channels, *sizes]))
        weights = []
        make = lambda dtype: weights.append(p.levels(shape, dtype)) or p.weight(weights[0])  # noqa: E731
        w = _Quantised(p, make, 0, shape[0])
        sliding = {"strides": strides, "dilations": dilations, "pads": pads, "group": groups}
        if is_integer:
            x.scale = w.scale = 1
        integers = "ConvInteger", x.names[0], w.names[0], x.names[2], w.names[2]
        p.output(p.node(*(integers if is_integer else ("Conv", x.name, w.name)), **sliding))

        def oracle(feeds):
            pairs = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])]
            operands = np.pad(x.values(feeds[x.names[0]]), pairs), w.values(weights[0])
            convolve = getattr(torch, f"conv{rank}d")
            y = convolve(*map(torch.from_numpy, operands), None, strides, 0, dilations, groups)
            return y.numpy().astype(np.int32 if is_integer else np.float32)

        oracles.append(oracle)

    def product(batch, is_transposed):
        rows, depth = p.axis("rows", (*SIZES[:8], 49, 270)), p.choose(130, 131, 1101, 2200)
        columns, order = p.choose(65, 97, 600), [*range(len(batch)), len(batch) + 1, len(batch)]
        a = _Quantised(p, given([*p.choose([], batch), rows, depth]))
        shape = [*batch, *([columns, depth] if is_transposed else [depth, columns])]
        b = _Quantised(p, given(shape), len(shape) - 1 - is_transposed, columns)
        right = p.node("Transpose", b.name, perm=order) if is_transposed else b.name
        p.output(p.node("MatMul", a.name, right))

        def oracle(feeds):
            left, right = (x.values(feeds[x.names[0]]) for x in (a, b))
            return np.float32(left @ (right.transpose(order) if is_transposed else right))

        oracles.append(oracle)

    convolution(p.choose(2, 3), p.choose(2, 3, 9), p.choose(1, 5, 13), *_windows(p), True)
    convolution(1, p.choose(3, 40), p.choose(7, 16), [3, 2], [2, 1], [1, 2])
    convolution(1, p.choose(64, 67), 97, [2, 3], [1, p.choose(1, 2)], [1, 1])
    convolution(1, p.choose(32, 37), p.choose(16, 19), [3, 3], [1, 1], [1, 1], p.choose(0, 1))
    convolution(1, p.choose(16, 19), 20, [1, 1], [p.choose(1, 2)] * 2, [1, 1])
    convolution(16, 1, p.choose(1, 2), [3, 3], [1, 1], [1, 1], p.choose(0, 1))
    product([], False), product(p.choose([], [2]), True)
    p.oracle = lambda feeds: [oracle(feeds) for oracle in oracles]


def _trees(p):
    for aggregate in "SUM", "MIN", "MAX":
        inner, trees = 2 ** p.choose(1, 3, 6) - 1, range(p.choose(1, 7))
        nodes = [(tree, node) for tree in trees for node in range(2 * inner + 1)]
        leaves = [pair for pair in nodes if pair[1] >= inner]
        modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT")]
        tables = {
            "nodes_treeids": [tree for tree, _ in nodes],
            "nodes_nodeids": [node for _, node in nodes],
            "nodes_modes": [p.choose(*modes) if node < inner else "LEAF" for _, node in nodes],
            "nodes_featureids": [p.rng.randrange(5) for _ in nodes],
            "nodes_values": p.floats(len(nodes)).tolist(),
            "nodes_truenodeids": [(2 * node + 1) * (node < inner) for _, node in nodes],
            "nodes_falsenodeids": [(2 * node + 2) * (node < inner) for _, node in nodes],
            "nodes_missing_value_tracks_true": [p.choose(0, 1) for _ in nodes],
            "target_treeids": [tree for tree, _ in leaves],
            "target_nodeids": [node for _, node in leaves],
            "target_ids": [p.rng.randrange(3) for _ in leaves],
            "target_weights": p.floats(len(leaves)).tolist(),
        }
        x = p.input([p.axis("rows", (1, 2, 65, 512, 513, 1300)), 5])
        p.output(
            p.node("TreeEnsembleRegressor", x, n_targets=3, aggregate_function=aggregate, **tables)
        )
    p.oracle = lambda feeds: run_onnxruntime(p.model(), feeds)


KINDS = {
    "attention": _attention,
    "blockwise": _blockwise,
    "blockwise_rounded": lambda p: _blockwise(p, rounds=True),
    "bytes": _bytes,
    "depthwise": _depthwise,
    "levels": _levels,
    "patches": _patches,
    "patches_one_filter": _one_filter,
    "patches_pools": _pools,
    "products": _products,
    "trees": _trees,
    "unfolded": _unfolded,
    "winograd": _winograd,
}
