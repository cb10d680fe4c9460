"""CausalConvWithState, LinearAttention and their gates."""

import pytest

from tests.support.arrays import Draw


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize(("last", "dilation", "activation"), [(0, 1, "silu"), (1, 2, "none")])
def test_causal_convolution(check_operator, has_past, last, dilation, activation):
    draw = Draw()
    x, past = (draw.floats(2, n, 2, 3) if last else draw.floats(2, 6, n) for n in (5, 2 * dilation))
    inputs = [x, draw.floats(6, 1, 3), draw.floats(6), *[past] * has_past]
    options = {"channels_last": last, "dilation": dilation, "activation": activation}
    check_operator("CausalConvWithState", inputs, outputs=2, **options)


@pytest.mark.parametrize(
    ("queries", "keys", "states"), [(2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 1, 2)]
)
@pytest.mark.parametrize("rule", ["linear", "gated", "gated_delta"])
def test_linear_attention(check_operator, queries, keys, states, rule):
    draw = Draw()
    inputs = [draw.floats(2, 5, n, size=0.4) for n in (queries * 8, keys * 8, states * 4)]
    inputs.append(draw.floats(2, states, 8, 4))
    if "gated" in rule:
        inputs.append(-draw.scales(2, 5, states * (8 if rule == "gated" else 1), size=0.3))
    if "delta" in rule:
        inputs.append(draw.scales(2, 5, states, size=0.5))
    options = {"q_num_heads": queries, "kv_num_heads": states, "update_rule": rule}
    check_operator("LinearAttention", inputs, outputs=2, **options)


@pytest.mark.parametrize("outputs", [1, 2])
def test_gates(check_operator, outputs):
    draw = Draw()
    inputs = [draw.floats(2, 3, 4, size=15), draw.floats(4), draw.floats(4), draw.floats(2, 3, 4)]
    check_operator("LinearAttentionGate", inputs[: 2 + outputs], outputs=outputs)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norm(check_operator, activation):
    draw = Draw()
    inputs = [draw.floats(2, 3, 12), draw.floats(4), draw.floats(2, 3, 12)]
    check_operator("GatedRMSNorm", inputs, activation=activation, epsilon=0.01)
