"""Activation functions."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.ops import opaque
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import is_wide_unsigned, ordered, precise, restored, unordered

op("Relu")(torch.relu)
op("Sigmoid")(torch.sigmoid)
op("Tanh")(torch.tanh)


@op("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.009999999776482582) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if is_wide_unsigned(x):
        return x
    return torch.where(x < 0, x * slope, x)


@op("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    if slope.dim() == 1 and x.dim() > 2 and slope.size(0) == x.size(1):
        slope = slope.reshape([-1] + [1 for _ in range(x.dim() - 2)])
    return prelu(x, slope)


@op("ThresholdedRelu", since=10)
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0.0)


@op("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@op("Celu", since=12)
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return torch.celu(x, alpha)


@op("Selu", since=6)
def selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * functional.elu(x, alpha)


@op("Selu")
def selu_with_short_defaults(x: Tensor, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return selu(x, alpha, gamma)


def _accurate_gelu(x: Tensor) -> Tensor:
    return x * torch.erfc(x * -0.7071067811865476) * 0.5


@op("Gelu", since=20)
@choices(approximate=("none", "tanh"))
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    is_cpu_kernel = x.is_cpu and not torch.compiler.is_compiling()
    if approximate == "none" and x.dtype == torch.float32 and is_cpu_kernel:
        # That kernel is off by 0.2% at -4, and more below.
        return _accurate_gelu(x)
    return functional.gelu(x, approximate=approximate)


@op("Swish", since=24)
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1.0 else x * torch.sigmoid(alpha * x)


def _gate(gate: Tensor, value: Tensor) -> Tensor:
    if guard_or_false(gate.shape != value.shape):
        raise ValueError(f"the gate has shape {gate.shape}, but the value has {value.shape}")
    return gate * value


@op("SwiGLU", since=28)
def swiglu(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    return _gate(swish(a, alpha), b)


@op("GeGLU", since=29)
@choices(approximate=("none", "tanh"))
def geglu(a: Tensor, b: Tensor, approximate: str = "none") -> Tensor:
    gate = _accurate_gelu(precise(a)) if approximate == "none" else gelu(precise(a), approximate)
    return restored(_gate(gate, precise(b)), a)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0.0, 1.0)


@op("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    return functional.hardswish(x)


@op("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    return functional.mish(x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    # torch returns x above the threshold. Its default of 20 is too early for float64.
    return functional.softplus(x, 1.0, 40.0 if x.dtype == torch.float64 else 20.0)


@op("Softsign")
def softsign(input: Tensor) -> Tensor:
    return input / (1 + input.abs())


@op("Shrink", since=9)
def shrink(input: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    x = precise(input)
    return restored(torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0.0)), input)


def _bound(x: Tensor) -> Tensor:
    """Exporters give a bound the shape [1], which must not raise the result's rank."""
    return ordered(x.reshape([]) if guard_or_false(x.numel() == 1) else x)


@op("Clip", since=11)
def clip(input: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    if min is None and max is None:
        return input
    low = None if min is None else _bound(min)
    high = None if max is None else _bound(max)
    return unordered(ordered(input).clamp(low, high), input)


@op("Clip")
def clip_by_attributes(
    input: Tensor, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38
) -> Tensor:
    return restored(precise(input).clamp(min, max), input)


def kept_from_fusing(probabilities: Tensor) -> Tensor:
    """The same values, which inductor no longer takes for a part of attention.

    Its patterns overlook the axes of permutations and of the softmax. With keys permuted in one
    step, as exporters write them, it then fails, or computes something else.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only such a block)
        if opaque.may_reach_inductor():
            return probabilities.clamp(min=0)
    return probabilities


@op("Softmax", since=13)
def softmax(input: Tensor, axis: int = -1) -> Tensor:
    if input.dtype == torch.float16 and input.is_cpu and 0 < input.size(axis) <= 65504:
        # ONNX's definition rounds each step to float16. A longer sum could overflow.
        powers = (input - input.detach().amax(axis, True)).exp()
        return powers / powers.sum(axis, True)
    return kept_from_fusing(input.softmax(axis))


@op("LogSoftmax", since=13)
def log_softmax(input: Tensor, axis: int = -1) -> Tensor:
    result = precise(input).log_softmax(axis)
    # torch rounds the logarithm of a probability near 1 to zero. The other ones tell what it is.
    dominant = result > -0.1
    others = result.exp().masked_fill(dominant, 0.0).sum(axis, True).clamp(max=0.5)
    return restored(torch.where(dominant, torch.log1p(-others), result), input)


@op("Hardmax", since=13)
def hardmax(input: Tensor, axis: int = -1) -> Tensor:
    if guard_or_false(input.numel() == 0):
        return input
    return torch.zeros_like(input).scatter(axis, input.argmax(axis, keepdim=True), 1.0)


@op("Softmax")
def softmax_flattened(input: Tensor, axis: int = 1) -> Tensor:
    return softmax(input.flatten(axis)).reshape(input.shape)


@op("LogSoftmax")
def log_softmax_flattened(input: Tensor, axis: int = 1) -> Tensor:
    return log_softmax(input.flatten(axis)).reshape(input.shape)


@op("Hardmax")
def hardmax_flattened(input: Tensor, axis: int = 1) -> Tensor:
    return hardmax(input.flatten(axis)).reshape(input.shape)
