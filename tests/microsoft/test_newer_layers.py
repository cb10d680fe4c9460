"""GatedDeltaNet, Engram, hyper-connections and their neighbours in the newest language models."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module, run_onnxruntime

OFFSETS = np.array([0, 4, 5, 8], np.int32)
CAPTURED = np.array([2, 3, 0], np.int32)


def delta_net_inputs(tokens, rule="gated_delta", decay_width=(), requests=3):
    draw = Draw()
    q, k, v = (draw.floats(*tokens, *sizes, size=0.4) for sizes in [(2, 8), (2, 8), (4, 6)])
    decay = -draw.scales(*tokens, 4, *decay_width, size=0.3) if "gated" in rule else None
    beta = draw.scales(*tokens, 4, size=0.5) if "delta" in rule else None
    return [q, k, v, None, decay, beta, draw.floats(requests, 4, 6, 8)]


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("layout", ["batch", "uniform", "ragged", "ragged from zeros", "joined"])
def test_delta_net(check_operator, rule, layout):
    inputs = delta_net_inputs({"batch": (3, 2), "uniform": (9,)}.get(layout, (8,)), rule)
    if layout not in ("batch", "uniform"):
        inputs[3] = OFFSETS
    if layout == "ragged from zeros":
        inputs.pop()
    if layout == "joined":
        inputs[:3] = np.concatenate([x.reshape(8, -1) for x in inputs[:3]], 1), None, None
    check_operator("GatedDeltaNet", inputs, outputs=2, update_rule=rule)


@pytest.mark.parametrize(
    ("activation", "width", "bias"),
    [("qwen", (), (4,)), ("softplus", (8,), (4, 8)), ("sigmoid", (8,), (32,)), ("kda", (8,), (4,))],
)
def test_delta_net_activations(check_operator, activation, width, bias):
    draw, inputs = Draw(1), delta_net_inputs((3, 4), decay_width=width)
    inputs[1][0] *= 1e-4  # where the epsilon of the norm shows
    inputs[1][1] *= 1e-6
    options = {
        "beta_activation": "sigmoid",
        "qk_l2_norm": 1,
        "scale": 0.7,
        "gate_lower_bound": -2.0,
    }
    inputs += [draw.floats(4), draw.floats(*bias)]
    check_operator("GatedDeltaNet", inputs, outputs=2, gate_activation=activation, **options)


@pytest.mark.parametrize(
    ("rule", "width"), [("gated_delta", ()), ("gated_delta", (8,)), ("linear", ())]
)
@pytest.mark.parametrize("active", [0, 1])
def test_delta_net_captures_its_first_steps(check_operator, rule, width, active):
    """onnxruntime need not write the steps that were not asked for, so all are."""
    inputs = delta_net_inputs((8,), rule, width, requests=2)
    inputs[3] = np.array([0, 5, 8], np.int32)
    inputs += [None, None, np.array([2, 7], np.int32), np.array([active], np.int32)]
    check_operator("GatedDeltaNet", inputs, outputs=3, update_rule=rule, state_update_capacity=2)


def test_offsets_must_cover_the_tokens():
    inputs = delta_net_inputs((9,))
    inputs[3] = OFFSETS
    model, feeds = microsoft_model("GatedDeltaNet", inputs)
    with pytest.raises(RuntimeError, match="offsets must rise from 0 to the number of tokens"):
        run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize(
    ("taps", "dilation", "activation", "capacity"),
    [(4, 1, "silu", 0), (3, 2, "none", 3), (1, 1, "none", 0)],
)
def test_packed_convolution(check_operator, taps, dilation, activation, capacity):
    draw = Draw()
    state = draw.floats(3, 6, (taps - 1) * dilation)
    bias = None if capacity else draw.floats(6)
    inputs = [draw.floats(8, 6), draw.floats(6, 1, taps), OFFSETS, bias, state]
    inputs += [CAPTURED] if capacity else []
    options = {"activation": activation, "dilation": dilation, "state_update_capacity": capacity}
    check_operator("VarlenCausalConvWithState", inputs, outputs=len(inputs) - 3, **options)


def hash_inputs(dtype, tokens, requests, given):
    """The multipliers are so large that their products wrap."""
    draw = Draw()
    inputs = {
        "ids": draw.rng.integers(0, 5, tokens).astype(dtype),
        "multipliers": draw.levels(dtype, 4),
        "sizes": np.array([101, 103, 107, 109, 113, 127], dtype),
        "past": draw.rng.integers(0, 5, (requests, 3)).astype(dtype),
        "offsets": np.arange(6, dtype=dtype) * 1000,
        "eos": np.array(2, dtype),
        "segments": draw.rng.integers(0, 2, tokens).astype(np.int32),
        "past_segments": draw.rng.integers(0, 2, (requests, 3)).astype(np.int32),
    }
    wanted = ["ids", "multipliers", "sizes", *given.split()]
    return [x if name in wanted else None for name, x in inputs.items()]


HASHES = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 9}
GIVEN = ["", "past offsets", "eos", "past eos", "past segments", "past eos segments past_segments"]


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(("dtype", "resets"), [(np.int32, 0), (np.int64, 1)])
def test_hashes(check_operator, given, dtype, resets):
    inputs = hash_inputs(dtype, (3, 7), 3, given)[:7]
    check_operator("NGramHashMapping", inputs, outputs=2, reset_on_eos=resets, **HASHES)


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(("dtype", "resets"), [(np.int32, 0), (np.int64, 1)])
def test_packed_hashes(check_operator, given, dtype, resets):
    inputs = [*hash_inputs(dtype, (8,), 3, given), CAPTURED]
    inputs.insert(3, OFFSETS)
    options = {"reset_on_eos": resets, "state_update_capacity": 3, **HASHES}
    model, feeds = microsoft_model("VarlenNGramHashMapping", inputs, outputs=4, **options)
    if "segments" not in given:
        model.graph.node[0].output[2] = ""
        del model.graph.output[2]
    assert_same(run_module(onnx_fx.load(model), feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("outputs", [1, 2])
def test_engram_gate(check_operator, outputs):
    draw = Draw()
    inputs = [draw.floats(2, 3, 4, 8), draw.floats(2, 3, 4, 8), draw.floats(2, 3, 8)]
    inputs += [draw.floats(4, 8) for _ in range(1 + outputs)]
    inputs[0][0, 0] = 0
    check_operator("EngramGate", inputs, outputs=outputs, epsilon=0.01)


def test_gated_add(check_operator):
    draw = Draw()
    check_operator("GatedAdd", [draw.floats(2, 3, 4), draw.floats(2, 3, 4), draw.floats(2, 3, 1)])


def test_gated_add_projects_its_gate():
    """onnxruntime has this form only on CUDA."""
    x, y, gate, weight = (
        Draw(n).floats(*s) for n, s in enumerate([(3, 4), (3, 4), (3, 5), (5, 1)])
    )
    model, feeds = microsoft_model("GatedAdd", [x, y, gate, weight])
    assert_same(run_module(onnx_fx.load(model), feeds), [x + y / (1 + np.exp(-gate @ weight))])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("scale", [[], [np.array(0.3, np.float32)]])
def test_scaled_silu(check_operator, dtype, scale):
    check_operator("ScaledSiLU", [Draw().floats(3, 4).astype(dtype), *scale], alpha=1.7)


@pytest.mark.parametrize("scale", [None, (12,), (3, 4), (4,)])
@pytest.mark.parametrize(("shape", "branches"), [((2, 3, 4), 0), ((2, 12), 3)])
def test_branchwise_norm(check_operator, scale, shape, branches):
    draw = Draw()
    inputs = [draw.floats(*shape), scale and draw.floats(*scale)]
    check_operator("BranchwiseRMSNorm", inputs, num_branches=branches, epsilon=0.1)


@pytest.mark.parametrize("gates", [(3,), (3, 1), (3, 4)])
@pytest.mark.parametrize(("shape", "branches"), [((2, 3, 4), 0), ((2, 12), 3)])
def test_hyper_connections(check_operator, gates, shape, branches):
    draw = Draw()
    streams, mix = draw.floats(*shape), draw.floats(2, *gates)
    options = {"num_branches": branches}
    check_operator("HyperConnectionPreMix", [streams, mix], reduction_scale=0.4, **options)
    for between in None, draw.floats(2, 3, 3):
        check_operator(
            "HyperConnectionPostMix", [streams, draw.floats(2, 4), mix, between], **options
        )


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3},
        {"top_k": 3, "n_group": 4, "topk_group": 2, "router_sentinel": -50.0},
        {"top_k": 2, "n_group": 6, "topk_group": 3, "group_topk": 5},
    ],
)
def test_group_router(check_operator, options):
    draw = Draw()
    logits, bias = draw.floats(2, 5, 12), draw.floats(12, size=0.2)
    check_operator("MoEGroupRouter", [logits, bias], **options)
    check_operator("MoEGroupRouter", [logits.round(), 0 * bias], **options)  # with ties


@pytest.mark.parametrize("projects", [False, True])
def test_group_router_with_all_scores(check_model, projects):
    draw = Draw()
    inputs = [draw.floats(5, 256 if projects else 12), draw.floats(12)]
    inputs += [draw.floats(12, 256, size=0.1)] * projects
    model, feeds = microsoft_model("MoEGroupRouter", inputs, outputs=3, top_k=2)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    check_model(model, feeds)


@pytest.mark.parametrize("ragged", [False, True])
def test_delta_net_has_gradients(ragged):
    inputs = delta_net_inputs((8,) if ragged else (3, 2))
    inputs[3] = OFFSETS if ragged else None
    model, feeds = microsoft_model("GatedDeltaNet", inputs, outputs=2, qk_l2_norm=1)
    given = to_torch(list(feeds.values()))
    given = [x.double().requires_grad_() if x.is_floating_point() else x for x in given]
    assert torch.autograd.gradcheck(onnx_fx.load(model).double(), given, fast_mode=True)


@pytest.mark.slow
def test_qwen_as_the_builder_writes_it_with_delta_net(tmp_path, monkeypatch):
    """The builder writes the operator only for CUDA, and then needs keys in the first layer."""
    builder = pytest.importorskip("tests.support.builder")
    layers = ["full_attention", "linear_attention"]
    monkeypatch.setitem(builder.FAMILIES["qwen3_5"][1], "layer_types", layers)
    options = "linear_attn_op=gated_delta_net", "exclude_embeds=false"
    folder = builder.build("qwen3_5", "fp32", tmp_path, *options, provider="cuda")
    assert b"GatedDeltaNet" in (folder / "model.onnx").read_bytes()
    tokens = torch.tensor([[5, 9, 33, 7, 21]])
    original, model = builder.original("qwen3_5"), onnx_fx.from_pretrained(folder)
    with torch.no_grad():
        assert_same(model(tokens).logits, original(tokens).logits, atol=1e-3)


def test_a_convolution_whose_taps_change_with_each_token():
    """onnxruntime has this form only on CUDA."""
    draw = Draw()
    x, weight, state = draw.floats(8, 6), draw.floats(6, 1, 2), draw.floats(3, 6, 1)
    deltas, mask = draw.floats(8, 4, 2), draw.floats(8, 1)
    inputs = [x, weight, OFFSETS, None, state, None, deltas, mask]
    options = {"outputs": 2, "delta_offset": 2, "group_size": 3}
    model, feeds = microsoft_model("VarlenCausalConvWithState", inputs, **options)
    previous = np.roll(x, 1, 0)
    previous[OFFSETS[:-1]] = state[:, :, 0]
    taps = weight[:, 0].T + deltas[:, [3, 2]][:, :, np.arange(6) // 3]
    expected = [taps[:, 0] * previous * mask + taps[:, 1] * x, x[OFFSETS[1:] - 1, :, None]]
    assert_same(run_module(onnx_fx.load(model), feeds), expected)
