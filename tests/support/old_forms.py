"""Nodes for the operator versions that ONNX's node tests do not fit.

A row runs in each version from `first` to `last`. Its oracle is onnxruntime unless it names
onnx.reference, or, where neither runs the version as specified, gives the result itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from tests.support.models import node_model, parse, run_onnxruntime, run_reference

NEWEST = 1000


@dataclass
class Row:
    name: str
    first: int
    last: int
    build: Callable[[int], Any]
    oracle: Any

    def at(self, version):
        model, feeds = self.build(version)
        return model, feeds, self.oracle(model, feeds) if callable(self.oracle) else [self.oracle]


def node(name, first, last, inputs, oracle=run_onnxruntime, **options):
    return Row(name, first, last, lambda v: node_model(name, inputs, v, **options), oracle)


def graph(name, first, last, body, oracle=run_onnxruntime):
    """`body` computes `y` from `x`, which is `X`."""
    text = f"g (float[2, 3, 4] x) => (float[?, ?, ?] y) {{ {body} }}"
    return Row(name, first, last, lambda v: (parse(text, v), {"x": X}), oracle)


def onnxruntime_at(opset, name, inputs, **options):
    """The result of the same node in the form of a later opset."""
    return lambda *_: run_onnxruntime(*node_model(name, inputs, opset, **options))


def floats(*shape):
    return np.random.default_rng(shape).uniform(-2, 2, shape).astype(np.float32)


X, IMAGE, CHANNELS = floats(2, 3, 4), floats(1, 4, 4, 6), floats(3)
BITS = X > 0
SCALES = np.float32([1, 1, 2, 1.5])
UNIT = np.zeros((2, 1, 3, 1), np.float32)
STATISTICS = [floats(4), floats(4) + 1, floats(4) - 1, floats(4) ** 2]
PLACES, UPDATES = np.array([[1, 1, 0], [0, 2, 2]]), floats(2, 3)

_BROADCAST = [
    node(name, 1, 6, [a, b], function(a, b[:, None]), broadcast=1, axis=1)
    for name, function, a, b in [
        ("Add", np.add, X, CHANNELS),
        ("Sub", np.subtract, X, CHANNELS),
        ("Mul", np.multiply, X, CHANNELS),
        ("Div", np.divide, X, CHANNELS),
        ("Pow", np.power, abs(X), CHANNELS),
        ("Less", np.less, X, CHANNELS),
        ("Greater", np.greater, X, CHANNELS),
        ("Equal", np.equal, X.astype(np.int32), np.int32([0, 1, -1])),
        ("And", np.logical_and, BITS, BITS[0, :, 0]),
        ("Or", np.logical_or, BITS, BITS[0, :, 0]),
        ("Xor", np.logical_xor, BITS, BITS[0, :, 0]),
    ]
]

_REDUCTIONS = [
    node(f"Reduce{kind}", 1, 11 if kind == "Sum" else 13, [abs(X)], **attributes)
    for kind in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
    for attributes in ({}, {"axes": [2, 0], "keepdims": 0}, {"axes": [-2]})
]

_SCATTERS = [
    node(name, first, 18, inputs, reduction=reduction, **attributes)
    for name, inputs, attributes in [
        ("ScatterElements", [X[:, :, 0], PLACES, UPDATES], {"axis": 1}),
        ("ScatterND", [X[0], np.array([[1], [-2], [0]]), X[1]], {}),
    ]
    for first, reduction in [(16, "add"), (16, "mul"), (18, "max"), (18, "min")]
]

_GENERAL = [
    *(
        node(name, 1, 11, [X], **attributes)
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for attributes in ({}, {"axis": 0}, {"axis": -1})
    ),
    node("Cast", 1, 1, [X], X.astype(np.int32), to="INT32"),
    node("Gemm", 1, 1, [X[0], X[1].T, CHANNELS], X[0] @ X[1].T + CHANNELS, broadcast=1),
    node("Clip", 1, 6, [X], X.clip(-0.5, 1), min=-0.5, max=1.0),
    node("Clip", 6, 6, [X], max=1.0),
    node("Concat", 1, 1, [X, -X], np.concatenate([X, -X], 1)),
    node("DepthToSpace", 1, 1, [IMAGE], blocksize=2),
    # onnxruntime and onnx.reference count a negative index from the end, as only opset 11 does.
    node(
        "OneHot",
        9,
        9,
        [np.array([1, -1, 2]), np.array(2), np.float32([3, 5])],
        np.float32([[3, 5], [3, 3], [3, 3]]),
    ),
    node("PRelu", 1, 6, [X, CHANNELS], np.where(X < 0, X * CHANNELS[:, None], X)),
    node(
        "Pad",
        1,
        1,
        [X],
        np.pad(X, [(0, 1), (1, 0), (2, 3)], constant_values=1.5),
        paddings=[0, 1, 2, 1, 0, 3],
        value=1.5,
    ),
    *(
        node("Pad", 2, 2, [X], pads=[0, 1, 2, 1, 0, 3], value=1.5, mode=mode)
        for mode in ("constant", "edge", "reflect")
    ),
    node("Reshape", 1, 1, [X], X.reshape(2, 2, 6), shape=[0, 2, -1]),
    node(
        "Scatter",
        9,
        11,
        [X[0], PLACES, UPDATES],
        onnxruntime_at(11, "ScatterElements", [X[0], PLACES, UPDATES]),
    ),
    node("Slice", 1, 1, [X], starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    node("Slice", 1, 1, [X], starts=[1, 0], ends=[2, 2]),
    node("Split", 2, 11, [X], outputs=2, axis=2, split=[1, 3]),
    node("Split", 2, 11, [X], outputs=2),
    node(
        "Split",
        1,
        1,
        [X, np.float32([1, 3])],
        onnxruntime_at(2, "Split", [X], outputs=2, axis=2, split=[1, 3]),
        outputs=2,
        axis=2,
    ),
    node("Squeeze", 1, 11, [UNIT], axes=[3]),
    node("Squeeze", 1, 11, [UNIT]),
    node("Tile", 1, 1, [X, np.float32(2), np.float32(1)], np.tile(X, [1, 2, 1])),
    node("TopK", 1, 1, [X], outputs=2, k=2, axis=1),
    node("Unsqueeze", 1, 11, [X], axes=[4, 0]),
]

_LAYERS = [
    node(
        "BatchNormalization",
        1,
        1,
        [IMAGE, *STATISTICS],
        onnxruntime_at(15, "BatchNormalization", [IMAGE, *STATISTICS]),
        is_test=1,
        consumed_inputs=[0, 0, 0, 1, 1],
    ),
    node("Dropout", 1, 6, [X], X, is_test=1, ratio=0.3),
    node("Dropout", 12, 13, [X, np.float32(0.3)], outputs=2),
    node("Dropout", 12, 13, [X, np.float32(0), np.array(True)], outputs=2),
    node("GroupNormalization", 18, 18, [IMAGE, floats(2), floats(2) + 1], num_groups=2),
    node(
        "LpPool",
        1,
        1,
        [IMAGE],
        onnxruntime_at(2, "LpPool", [IMAGE], kernel_shape=[2, 3], p=3),
        kernel_shape=[2, 3],
        p=3.0,
    ),
    node(
        "MaxRoiPool",
        1,
        NEWEST,
        [IMAGE, np.float32([[0, 1, 0, 5, 3]])],
        onnxruntime_at(
            21, "MaxRoiPool", [IMAGE, np.float32([[0, 1, 0, 5, 3]])], pooled_shape=[2, 2]
        ),
        pooled_shape=[2, 2],
    ),
    node("MeanVarianceNormalization", 9, 13, [IMAGE]),
    node("MeanVarianceNormalization", 9, 13, [IMAGE], axes=[1, 2, 3]),
    *(node("Resize", 10, 10, [IMAGE, SCALES], mode=mode) for mode in ("nearest", "linear")),
    *(
        node("Resize", 11, 11, [IMAGE, np.float32([]), SCALES], **attributes)
        for attributes in (
            {"mode": "cubic"},
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        )
    ),
    node(
        "RoiAlign",
        10,
        10,
        [IMAGE, np.float32([[0.5, 0, 4, 2.5]]), np.array([0])],
        output_height=2,
        output_width=3,
    ),
    node(
        "Upsample",
        1,
        1,
        [IMAGE],
        IMAGE.repeat(2, 2).repeat(3, 3),
        height_scale=2.0,
        width_scale=3.0,
    ),
    *(node("Upsample", 7, 7, [IMAGE], scales=SCALES, mode=mode) for mode in ("nearest", "linear")),
    node("Upsample", 10, 10, [IMAGE, SCALES], onnxruntime_at(9, "Upsample", [IMAGE, SCALES])),
]

# Distributions so narrow that every generator draws the same.
_NORMAL, _UNIFORM = {"mean": 3.0, "scale": 1e-6}, {"low": 2.0, "high": 2.00001}
_RANDOM = [
    node("Bernoulli", 15, 15, [BITS.astype(np.float32)], run_reference),
    *(
        node(name, first, NEWEST, inputs, onnxruntime_at(21, name, inputs, **options), **options)
        for name, first, inputs, options in [
            ("Multinomial", 7, [np.eye(3, dtype=np.float32) * 90], {"sample_size": 2}),
            ("RandomNormal", 1, [], {"shape": [2, 3], "dtype": TensorProto.DOUBLE, **_NORMAL}),
            ("RandomNormalLike", 1, [X], _NORMAL),
            ("RandomUniform", 1, [], {"shape": [2, 3], **_UNIFORM}),
            ("RandomUniformLike", 1, [X], {"dtype": TensorProto.DOUBLE, **_UNIFORM}),
        ]
    ),
]

_PAIR = "n = Neg(x) pair = SequenceConstruct(x, n) first = Constant<value = int64 {-2}>()"
_CONTAINERS = [
    graph("SequenceConstruct", 11, 11, f"{_PAIR} y = ConcatFromSequence<axis = 0>(pair)"),
    graph("ConcatFromSequence", 11, 11, f"{_PAIR} y = ConcatFromSequence<axis = -1>(pair)"),
    graph("SequenceAt", 11, 11, f"{_PAIR} y = SequenceAt(pair, first)"),
    graph(
        "SequenceErase",
        11,
        11,
        f"{_PAIR} rest = SequenceErase(pair, first) y = ConcatFromSequence<axis = 0>(rest)",
    ),
    graph("Optional", 15, NEWEST, "held = Optional(x) y = OptionalGetElement(held)", X),
    graph(
        "Loop",
        1,
        1,
        """count = Constant<value = int64 {3}>() go = Constant<value = bool {1}>()
        y = Loop(count, go, x) <body = b (int64 i, bool c, float[2, 3, 4] s) =>
            (bool d, float[2, 3, 4] t) { d = Identity(c) t = Sum(s, x) }>""",
        4 * X,
    ),
]

ROWS = [*_BROADCAST, *_REDUCTIONS, *_SCATTERS, *_GENERAL, *_LAYERS, *_RANDOM, *_CONTAINERS]
