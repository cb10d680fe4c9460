"""Mixtures of experts, with float or packed weights."""

import json
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx._torch.modes import is_exporting, may_be_transformed
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.errors import UnsupportedError
from onnx_fx.ops import c_kernels, opaque
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.quantisation.blockwise import block_linear
from onnx_fx.ops.quantisation.packed import unpack_bits
from onnx_fx.ops.registry import checked_by, choices, fixed, ignores, op
from onnx_fx.ops.traits import MAY_WAIT

_SHARED_CHOICES = {
    "activation_type": ("relu", "relu2", "gelu", "silu", "swiglu", "geglu", "identity"),
    "swiglu_fusion": (0, 1, 2),
    "swiglu_limit_after_activation": [0],
    "use_sparse_mixer": [0],
}
_BITS = (2, 4, 8)


class Options(NamedTuple):
    activation: str
    fusion: int
    alpha: float
    beta: float
    limit: float | None
    bits: list[int]  # for each of the three projections, if they are packed


def _project(
    x: Tensor, tensors: list[Tensor | None], layer: int, expert: int, options: Options
) -> Tensor:
    """`tensors` has the weights, scales, zero points and biases of each projection in turn."""
    weights, scales, zeros, biases = tensors[4 * layer : 4 * layer + 4]
    assert weights is not None
    if weights.is_floating_point():
        # Older files declare the last two axes swapped, for the same order in memory.
        y = functional.linear(x, weights[expert].reshape([-1, x.size(1)]))
    else:
        if scales is None:
            raise ValueError("packed experts need scales")
        if scales.size(1) != weights.size(1):
            raise ValueError(
                "the experts' weights are prepacked for CUDA, or do not fit their scales"
            )
        bits, columns, depth = options.bits[layer], weights.size(1), x.size(1)
        scale, zero = scales[expert], None if zeros is None else zeros[expert]
        if scale.dim() == 1:  # one for each row, which equal blocks stand in for
            blocks = depth // 32 if depth % 32 == 0 else 1
            scale = scale.unsqueeze(1).expand([columns, blocks])
            if zero is not None:
                zero = unpack_bits(zero, bits)[:columns].float().unsqueeze(1).expand_as(scale)
        size = depth // scale.size(1)
        y = block_linear(x, weights[expert], scale, zero, None, columns, depth, size, bits, 0)
    return y if biases is None else y + biases[expert]


def _activated(x: Tensor, activation: str) -> Tensor:
    if activation == "gelu" or activation == "geglu":
        return functional.gelu(x, approximate="tanh")
    if activation == "relu" or activation == "relu2":
        return x.relu() if activation == "relu" else x.relu().square()
    return functional.silu(x) if activation == "silu" else x


def _expert(x: Tensor, tensors: list[Tensor | None], expert: int, options: Options) -> Tensor:
    gate, linear = _project(x, tensors, 0, expert, options), x.new_ones([])
    if tensors[8] is not None:
        linear = _project(x, tensors, 2, expert, options)
    elif options.activation.endswith("glu"):
        if options.fusion == 0:
            raise ValueError("a gated activation needs swiglu_fusion or a third projection")
        gate, linear = [gate[:, 0::2], gate[:, 1::2]] if options.fusion == 1 else gate.chunk(2, 1)
    if options.activation == "swiglu":
        limit = options.limit
        if limit is not None:
            gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
        gate, linear = gate * torch.sigmoid(options.alpha * gate), linear + options.beta
    return _project(_activated(gate, options.activation) * linear, tensors, 1, expert, options)


def _routed(
    x: Tensor, chosen: Tensor, shares: Tensor, tensors: list[Tensor | None], options: Options
) -> Tensor:
    """Each expert runs on the tokens that chose it."""
    y = at_least_float32(x.new_zeros(x.shape))
    experts: list[int] = torch.unique(chosen).tolist()
    for expert in experts:
        rows, ranks = (chosen == expert).nonzero().unbind(1)
        results = _expert(x[rows], tensors, expert, options)
        y.index_add_(0, rows, results * shares[rows, ranks].unsqueeze(1))
    return y


@torch.library.custom_op("onnx_fx::routed_experts", mutates_args=(), tags=MAY_WAIT)
def _routed_opaquely(
    x: Tensor, chosen: Tensor, shares: Tensor, tensors: list[Tensor | None], options: str
) -> Tensor:
    with torch.no_grad():
        return _routed(x, chosen, shares, tensors, Options(*json.loads(options)))


_routed_opaquely.register_fake(lambda x, *_: at_least_float32(x.new_empty(x.shape)))


@torch.jit.unused
def _without_reading_choices(
    x: Tensor, chosen: Tensor, shares: Tensor, tensors: list[Tensor | None], options: Options
) -> Tensor | None:
    """The mixture for a tracer, which cannot follow sizes that depend on values. Else None."""
    if opaque.is_needed():
        if c_kernels.may_be_opaque() and not c_kernels.needs_gradient(x, shares, *tensors):
            return _routed_opaquely(x, chosen, shares, tensors, opaque.encode(*options))
    elif not (is_exporting() or torch.jit.is_tracing() or may_be_transformed() or x.is_meta):
        return None
    y, first = at_least_float32(torch.zeros_like(x)), tensors[0]
    assert first is not None
    for expert in range(first.size(0)):
        is_chosen = chosen == expert
        weighed = _expert(x, tensors, expert, options) * (shares * is_chosen).sum(1, keepdim=True)
        y = y + torch.where(is_chosen.any(1, keepdim=True), weighed, 0.0)
    return y


def _mix(
    input: Tensor, chosen: Tensor, shares: Tensor, tensors: list[Tensor | None], options: Options
) -> Tensor:
    x = input.reshape([chosen.size(0), input.size(-1)])
    y: Tensor | None = None
    if not torch.jit.is_scripting():
        y = _without_reading_choices(x, chosen, shares, tensors, options)
    if y is None:
        y = _routed(x, chosen, shares, tensors, options)
    return y.reshape(input.shape).to(input.dtype)


def _best(router_probs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The logits of each token's `k` best experts, and those experts."""
    return at_least_float32(router_probs).flatten(0, -2).topk(k, 1)


@op("MoE", MICROSOFT)
@choices(**_SHARED_CHOICES)
@ignores("swiglu_limit_after_activation", "use_sparse_mixer")
def mixture_of_experts(
    input: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_bias: Tensor | None,
    fc3_weights: Tensor | None,
    fc3_bias: Tensor | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float | None = None,
) -> Tensor:
    """Despite their name, `router_probs` are logits."""
    logits, chosen = _best(router_probs, k)
    if normalize_routing_weights:
        shares = logits.softmax(1)
    else:
        shares = at_least_float32(router_probs).flatten(0, -2).softmax(1).gather(1, chosen)
    tensors: list[Tensor | None] = [fc1_weights, None, None, fc1_bias]
    tensors += [fc2_weights, None, None, fc2_bias, fc3_weights, None, None, fc3_bias]
    options = Options(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, [0]
    )
    return _mix(input, chosen, shares, tensors, options)


def _refuse_prepacked(node: ir.Node) -> None:
    """CUDA's layout needs no attribute. Its weights have a row for each input, not each output."""
    for pair in node.inputs[2:4], node.inputs[5:7], node.inputs[8:10]:
        rows = [x.shape[1] for x in pair if x is not None and x.shape and len(x.shape) > 1]
        if all(isinstance(count, int) for count in rows) and len(set(rows)) > 1:
            raise UnsupportedError(
                f"the experts have {rows[0]} rows for {rows[1]} scales, as weights that are "
                "prepacked for CUDA do; build for the CPU, or with qmoe_weights_prepacked=0"
            )


@op("QMoE", MICROSOFT)
@checked_by(_refuse_prepacked)
@choices(
    **_SHARED_CHOICES,
    **{f"{prefix}expert_weight_bits": _BITS for prefix in ("", "fc1_", "fc2_", "fc3_")},
    quant_type=["int"],
    weights_prepacked=(-1, 0),
)
@ignores(
    *("quant_type", "swiglu_limit_after_activation", "use_sparse_mixer", "weights_prepacked"),
    "block_size",  # the shape of the scales gives it
    "accuracy_level",  # the least that is allowed, and these products have all of it
)
@fixed("fc1_scales", "fc2_scales", "fc3_scales")
def quantised_mixture_of_experts(
    input: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_scales: Tensor,
    fc2_bias: Tensor | None,
    fc3_weights: Tensor | None,
    fc3_scales: Tensor | None,
    fc3_bias: Tensor | None,
    fc1_zero_points: Tensor | None,
    fc2_zero_points: Tensor | None,
    fc3_zero_points: Tensor | None,
    router_weights: Tensor | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float | None = None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
) -> Tensor:
    """Without `router_weights` the shares always sum to 1, as in onnxruntime's CPU kernel."""
    logits, chosen = _best(router_probs, k)
    if router_weights is None:
        shares = logits.softmax(1)
    else:
        shares = at_least_float32(router_weights).gather(1, chosen)
        if normalize_routing_weights:
            total = shares.sum(1, keepdim=True)
            shares = shares / torch.where(total == 0, 1.0, total)
    tensors: list[Tensor | None] = [fc1_weights, fc1_scales, fc1_zero_points, fc1_bias]
    tensors += [fc2_weights, fc2_scales, fc2_zero_points, fc2_bias]
    tensors += [fc3_weights, fc3_scales, fc3_zero_points, fc3_bias]
    own = [fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits]
    bits = [count if count > 0 else expert_weight_bits for count in own]
    options = Options(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, bits
    )
    return _mix(input, chosen, shares, tensors, options)
