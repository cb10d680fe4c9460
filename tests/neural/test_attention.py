import numpy as np
import pytest
import torch

import onnx_fx
from tests.neural.support import draw, ints, normal, pick, versions
from tests.support.cases import to_torch
from tests.support.models import check_node, node_model, run_reference


def _packed(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize(("op_type", "opset"), versions("Attention"))
def test_attention(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset])
    (queries, keys), heads, past = draw(rng, 1, 5, 2), pick(rng, 1, 2, 4), pick(rng, 0, 0, 3)
    inputs = [
        normal(2, 4, queries, 6),
        normal(2, heads, keys, 6, seed=1),
        normal(2, heads, keys, 3),
    ]
    attributes = {
        "is_causal": pick(rng, 0, 1),
        "softcap": pick(rng, 0.0, 0.0, 1.5),
        "qk_matmul_output_mode": pick(rng, 1, 2, 3),
        **pick(rng, {}, {"scale": 0.7}),
    }
    if rng.random() < 0.5:
        inputs = list(map(_packed, inputs))
        attributes |= {"q_num_heads": 4, "kv_num_heads": heads}
    width = past + keys - (opset > 23 and past + keys > 2 and pick(rng, 0, 1))
    mask = normal(*pick(rng, (), (4,), (2, 1), (2, 4)), queries, width)
    inputs.append(pick(rng, None, mask, mask > 0))
    if past:
        inputs += [normal(2, heads, past, 6, seed=2), normal(2, heads, past, 3, seed=2)]
    elif opset > 23 and rng.random() < 0.5:
        inputs += [None, None, ints(*draw(rng, 1, width, 2))]
    if opset > 24:
        attributes |= {"left_window_size": pick(rng, -1, 0, 2)}
        attributes |= {"right_window_size": 0 if attributes["is_causal"] else pick(rng, -1, 0, 1)}
    outputs = 1 if len(inputs) == 7 else pick(rng, 1, 3, 4)
    check_node(op_type, inputs, opset, outputs=outputs, oracle=run_reference, **attributes)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_query_that_sees_no_key_gives_zeros_and_finite_gradients(softcap):
    mask = np.array([[False, False], [True, False]])
    inputs = [*(normal(1, 1, 2, 4, seed=seed) for seed in range(3)), mask]
    model, _ = node_model("Attention", inputs, 23, softcap=softcap)
    q, *rest = to_torch(inputs)
    y = onnx_fx.load(model)(q.requires_grad_(), *rest)
    assert not y[0, 0, 0].any()
    assert torch.autograd.grad(y.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary_embedding(interleaved, width, packed):
    x, angles = normal(2, 3, 4, 8), normal(9, (width or 8) // 2)
    positions = ints([0, 3, 8, 1], [5, 5, 2, 7])
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": width}
    if packed:
        x, attributes["num_heads"] = _packed(x), 3
    cos, sin = np.cos(angles), np.sin(angles)
    check_node("RotaryEmbedding", [x, cos, sin, positions], 23, **attributes)
    check_node("RotaryEmbedding", [x, cos[positions], sin[positions]], 23, **attributes)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("op_type", "opset"), versions("LinearAttention"))
def test_linear_attention(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset])
    rule, tokens = ("linear", "gated", "delta", "gated_delta")[seed % 4], pick(rng, 0, 1, 5, 5)
    attributes = {"q_num_heads": pick(rng, 2, 4), "kv_num_heads": 2, "update_rule": rule}
    heads = 2
    if opset >= 29 and attributes["q_num_heads"] == 2:
        attributes["v_num_heads"] = heads = 6
    inputs = [
        normal(2, tokens, attributes["q_num_heads"] * 3, seed=1),
        normal(2, tokens, 6, scale=0.5),
        normal(2, tokens, heads * 4, seed=2),
        pick(rng, None, normal(2, heads, 3, 4)),
        -abs(normal(2, tokens, heads * pick(rng, 1, 3))) if "gated" in rule else None,
        normal(2, tokens, pick(rng, 1, heads), scale=0.5) if "delta" in rule else None,
    ]
    outputs = pick(rng, 2, 3) if opset >= 29 else 2
    check_node(op_type, inputs, opset, outputs=outputs, oracle=run_reference, **attributes)


@pytest.mark.parametrize(("length", "kernel"), [(5, 3), (1, 4), (0, 2), (3, 1)])
@pytest.mark.parametrize(("opset", "dilation"), [(27, {}), (29, {"dilation": 2})])
def test_causal_conv(opset, dilation, length, kernel):
    history = normal(2, 3, (kernel - 1) * dilation.get("dilation", 1), seed=1)
    inputs = [normal(2, 3, length), normal(3, 1, kernel), normal(3), history]
    options = {"outputs": 2, "oracle": run_reference, **dilation}
    check_node("CausalConvWithState", inputs, opset, activation="silu", **options)
    check_node("CausalConvWithState", inputs[:2], opset, **options)
