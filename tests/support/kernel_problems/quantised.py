"""Problems for the kernels on levels."""

import numpy as np
import torch

from onnx_fx.library import toolchain
from tests.support.kernel_problems.sizes import SIZES, windows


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
        sizes = [p.axis("height", (17, 18, 21)), p.axis("width", (19, 22, 33, 70))]
        sizes = [5, *sizes][-rank:]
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

    def product(batch, is_transposed, rows=None):
        rows, depth = rows or p.axis("rows", (*SIZES[:8], 49, 270)), p.choose(130, 131, 1101, 2200)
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

    convolution(p.choose(2, 3), p.choose(2, 3, 9), p.choose(1, 5, 13), *windows(p), True)
    convolution(1, p.choose(3, 40), p.choose(7, 16), [3, 2], [2, 1], [1, 2])
    convolution(1, p.choose(64, 67), 97, [2, 3], [1, p.choose(1, 2)], [1, 1])
    convolution(1, p.choose(32, 37), p.choose(16, 19), [3, 3], [1, 1], [1, 1], p.choose(0, 1))
    convolution(1, p.choose(16, 19), 20, [1, 1], [p.choose(1, 2)] * 2, [1, 1])
    convolution(16, 1, p.choose(1, 2), [3, 3], [1, 1], [1, 1], p.choose(0, 1))
    convolution(
        p.choose(1, 2),
        p.choose(3, 18),
        16,
        [2, 3, 3],
        [p.choose(1, 2), 1, 1],
        [1] * 3,
        p.choose(0, 1),
    )
    product([], False), product(p.choose([], [2]), True)
    product([], False, rows=1)  # which may hold its levels in another form than the others
    p.oracle = lambda feeds: [oracle(feeds) for oracle in oracles]


KINDS = {
    "blockwise": _blockwise,
    "blockwise_rounded": lambda p: _blockwise(p, rounds=True),
    "bytes": _bytes,
    "levels": _levels,
}
