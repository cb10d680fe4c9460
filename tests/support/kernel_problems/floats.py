"""Problems for the kernels on floats."""

import math

import numpy as np

from tests.support.kernel_problems.sizes import SIZES, windows
from tests.support.models import run_onnxruntime, run_reference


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


def _patches(p):
    for _ in range(6):
        groups, channels = p.choose((1, 1), (1, 3), (1, 9), (1, 40), (2, 4), (5, 1))
        _convolution(p, groups, channels, p.choose(*SIZES[1:9], 4), *windows(p))


def _one_filter(p):
    for _ in range(6):
        kernel, strides, dilations = windows(p)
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
        kernel, strides, dilations = windows(p)
        strides[-1] = min(strides[-1], 2)
        channels, filters = p.choose(16, 19, 70), p.choose(96, 97, 104)
        _convolution(p, 1, channels, filters, kernel, strides, dilations, 200)


def _pools(p):
    for _ in range(6):
        kernel, strides, dilations = windows(p)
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
    "depthwise": _depthwise,
    "patches": _patches,
    "patches_one_filter": _one_filter,
    "patches_pools": _pools,
    "products": _products,
    "trees": _trees,
    "unfolded": _unfolded,
    "winograd": _winograd,
}
