"""Activations, fused products and normalisations."""

import numpy as np
import pytest

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.microsoft import microsoft_model
from tests.support.models import node_model, parse, run_module, run_onnxruntime


def floats(*shapes):
    draw = Draw()
    return [None if shape is None else draw.floats(*shape) for shape in shapes]


@pytest.mark.parametrize(
    ("op_type", "bias", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [(9,)], {}),
        ("FastGelu", [], {}),
        ("FastGelu", [(9,)], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
    ],
)
def test_activations(check_operator, op_type, bias, attributes):
    def tightly(actual, expected):  # the two forms of Gelu differ by less than the usual tolerance
        assert_same(actual, expected, 1e-5, 1e-6)

    check_operator(op_type, floats((5, 9), *bias), tightly, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(check_operator, activation, parameters):
    inputs = floats((2, 4, 5, 5), (6, 2, 3, 3), (6,), (2, 6, 4, 3))
    given = {"activation_params": parameters} if parameters else {}
    check_operator("FusedConv", inputs, activation=activation, group=2, pads=[1, 0, 0, 0], **given)


def test_an_unknown_activation_is_refused():
    model, _ = microsoft_model("FusedConv", floats((1, 1, 3), (1, 1, 3)), activation="Sine")
    with pytest.raises(onnx_fx.UnsupportedError, match="Sine"):
        onnx_fx.load(model)


@pytest.mark.parametrize(
    ("activation", "names"),
    [
        *[(name, "") for name in ("Sigmoid", "Softplus", "Softsign")],
        *[(name, "alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu")],
        *[(name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh")],
        ("Selu", "alpha gamma"),
    ],
)
def test_fused_gemm(check_operator, activation, names):
    given = {f"activation_{name}": value for name, value in zip(names.split(), (0.3, 0.6))}
    inputs = floats((4, 3), (5, 4), (5,))
    check_operator(
        "FusedGemm", inputs, activation=activation, transA=1, transB=1, beta=2.0, **given
    )


@pytest.mark.parametrize(
    ("shapes", "flags"),
    [
        ([(2, 3, 4), (5, 4)], "transB"),
        ([(4,), (2, 4, 5)], "transA"),
        ([(3, 2, 6, 4), (2, 6, 4, 5)], "transBatchA"),
        ([(4, 2, 6, 3), (5, 2, 6, 4)], "transA transB transBatchA transBatchB"),
    ],
)
def test_fused_matmul(check_operator, shapes, flags):
    check_operator("FusedMatMul", floats(*shapes), alpha=0.5, **dict.fromkeys(flags.split(), 1))


@pytest.mark.parametrize("skip", [(2, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [("SkipLayerNormalization", n) for n in (1, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
def test_skip_normalisations(check_model, op_type, vectors, skip):
    model, feeds = microsoft_model(
        op_type, floats((2, 3, 8), skip, *[(8,)] * vectors), outputs=4, epsilon=0.1
    )
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    check_model(model, feeds)


@pytest.mark.parametrize(("axis", "shape"), [(-1, (8,)), (1, (3, 8))])
def test_simplified_layer_normalization(check_model, axis, shape):
    inputs = floats((2, 3, 8), shape)
    check_model(*node_model("SimplifiedLayerNormalization", inputs, 14, axis=axis, outputs=2))


IDS = np.int32([[1, 4, 2], [0, 3, 3]])


@pytest.mark.parametrize("full", [False, True])
def test_embed_layer_normalization(check_operator, full):
    inputs = [
        IDS,
        IDS % 2 if full else None,
        *floats((5, 8), (6, 8), (2, 8) if full else None, (8,), (8,)),
    ]
    inputs += [np.int32([[1, 1, 1], [1, 1, 0]]), IDS[::-1].copy()] if full else []
    check_operator("EmbedLayerNormalization", inputs, outputs=3, epsilon=0.01)


def test_quantised_embed_layer_normalization(check_operator):
    draw = Draw()
    tables = [draw.levels(np.uint8, *shape) for shape in [(5, 8), (6, 8), (2, 8), (8,), (8,)]]
    inputs = [IDS, IDS % 2, *tables, np.int32([[1, 1, 1], [1, 1, 0]])]
    inputs += [*draw.scales(5), *draw.levels(np.uint8, 5)]
    check_operator("QEmbedLayerNormalization", inputs, outputs=2)


def test_types_are_inferred_through_these_operators():
    model = parse(
        """typed (float[N, 4] x) => (float[N, 4] y) <float s = {0.1}, uint8 z = {0}> {
            g = com.microsoft.Gelu(x)
            q = com.microsoft.QuantizeLinear(g, s)
            sum = com.microsoft.QLinearAdd(q, s, z, q, s, z, s)
            half = Cast<to = 10>(s)
            d = com.microsoft.DequantizeLinear(sum, half)
            y = Relu(d)
        }""",
        21,
    )
    model.graph.output[0].ClearField("type")
    x = Draw().floats(2, 4)
    (y,) = run_module(onnx_fx.load(model), [x])
    model.graph.node[3].attribute[0].i = 1
    assert_same(y, run_onnxruntime(model, [x])[0].astype(np.float16), rtol=2e-3)
