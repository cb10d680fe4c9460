"""The normalisations.

Statistics are always taken in float32 or better, which is all that `stash_type` can ask for but
float64.
"""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.ops.guards import guard_or_false, statically_known_true
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, first_output_by, op


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    double = 11
    return x.double() if stash_type == double else at_least_float32(x)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(list(values.shape) + [1 for _ in range(x.dim() - 1 - values.dim())])


def _normalise_batch(
    x: Tensor, scale: Tensor, b: Tensor, mean: Tensor, var: Tensor, epsilon: float
) -> Tensor:
    if guard_or_false(scale.numel() == 0):
        return x
    # torch's kernel takes one type, and gives the statistics no gradient.
    fused = x.dim() > 1 and scale.dim() == 1 and not (mean.requires_grad or var.requires_grad)
    if fused and all([x.dtype == other.dtype for other in [scale, b, mean, var]]):  # noqa: C419
        return torch.batch_norm(x, scale, b, mean, var, False, 0.0, epsilon, True)
    factor = scale * (at_least_float32(var) + epsilon).rsqrt()
    centred = at_least_float32(x) - _by_channel(mean, x)
    return (centred * _by_channel(factor, x) + _by_channel(b, x)).to(x.dtype)


def _batch_statistics(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    axes = [0] + list(range(1 + like.dim(), x.dim()))
    var, mean = torch.var_mean(at_least_float32(x), axes, correction=0)
    return mean, var


def _blend(running: Tensor, current: Tensor, momentum: float) -> Tensor:
    return (running * momentum + current * (1 - momentum)).to(running.dtype)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    epsilon: float = 1e-5,
    training_mode: bool = False,
) -> Tensor:
    if training_mode:
        input_mean, input_var = _batch_statistics(x, scale)
    return _normalise_batch(x, scale, b, input_mean, input_var, epsilon)


@op("BatchNormalization", since=14)
@first_output_by(batch_norm)
def batch_norm_with_statistics(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if not training_mode:
        return _normalise_batch(x, scale, b, input_mean, input_var, epsilon), input_mean, input_var
    mean, var = _batch_statistics(x, scale)
    y = _normalise_batch(x, scale, b, mean, var, epsilon)
    return y, _blend(input_mean, mean, momentum), _blend(input_var, var, momentum)


def old_batch_norm(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    mean: Tensor,
    var: Tensor,
    output_count: int,
    epsilon: float = 1e-5,
    is_test: bool = False,
) -> Tensor:
    return batch_norm(x, scale, b, mean, var, epsilon, output_count > 1 and not is_test)


@op("BatchNormalization")
@first_output_by(old_batch_norm)
def old_batch_norm_with_statistics(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    is_test: bool = False,
    momentum: float = 0.9,
    spatial: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Before opset 14 a node with several outputs trains. `spatial` shows in the scale's shape."""
    if is_test:
        return _normalise_batch(x, scale, b, mean, var, epsilon), mean, var, mean, var
    saved_mean, saved_var = _batch_statistics(x, scale)
    y = _normalise_batch(x, scale, b, saved_mean, saved_var, epsilon)
    mean, var = _blend(mean, saved_mean, momentum), _blend(var, saved_var, momentum)
    return y, mean, var, saved_mean.to(x.dtype), saved_var.to(x.dtype)


def _normalise_groups(x: Tensor, groups: int, scale: Tensor, b: Tensor, epsilon: float) -> Tensor:
    if guard_or_false(x.size(1) == 0):
        return x
    scale, b = scale.to(x.dtype).expand([x.size(1)]), b.to(x.dtype).expand([x.size(1)])
    return torch.group_norm(x, groups, scale, b, epsilon)


@op("InstanceNormalization")
def instance_norm(input: Tensor, scale: Tensor, b: Tensor, epsilon: float = 1e-5) -> Tensor:
    return _normalise_groups(input, scale.size(0), scale, b, epsilon)


@op("GroupNormalization", since=18)
def group_norm_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    repeats = x.size(1) // scale.size(0)
    scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return _normalise_groups(x, num_groups, scale, bias, epsilon)


@op("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return _normalise_groups(_stashed(x, stash_type), num_groups, scale, bias, epsilon).to(x.dtype)


def _has_shape(x: Tensor, shape: list[int]) -> bool:
    same = x.dim() == len(shape)
    for size, wanted in zip(x.shape, shape):
        same = same and statically_known_true(size == wanted)
    return same


def _last_axes(x: Tensor, axis: int) -> list[int]:
    if axis < -x.dim() or axis >= x.dim():
        raise ValueError(f"axis {axis} is out of range for a tensor of rank {x.dim()}")
    return list(range(axis % x.dim(), x.dim()))


def layer_norm(
    x: Tensor,
    scale: Tensor,
    b: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = [x.size(index) for index in _last_axes(x, axis)]
    fused = stash_type == 1 and x.dtype == scale.dtype and _has_shape(scale, shape)
    if fused and (b is None or (b.dtype == x.dtype and _has_shape(b, shape))):
        return torch.layer_norm(x, shape, scale, b, epsilon)
    y = torch.layer_norm(_stashed(x, stash_type), shape, None, None, epsilon)
    y = y.to(scale.dtype) * scale
    return y if b is None else y + b


@op("LayerNormalization")  # onnxruntime's optimiser also writes it into models older than opset 17
@first_output_by(layer_norm)
def layer_norm_with_statistics(
    x: Tensor,
    scale: Tensor,
    b: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    var, mean = torch.var_mean(at_least_float32(x), _last_axes(x, axis), correction=0, keepdim=True)
    bfloat16 = 16
    dtype = torch.bfloat16 if stash_type == bfloat16 else torch.float32
    y = layer_norm(x, scale, b, axis, epsilon, stash_type)
    return y, mean.to(dtype), (var + epsilon).rsqrt().to(dtype)


@op("RMSNormalization", since=23)
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = _stashed(x, stash_type)
    mean_square = wide.square().mean(_last_axes(x, axis), keepdim=True)
    return ((wide * (mean_square + epsilon).rsqrt()).to(x.dtype) * scale).to(scale.dtype)


@op("LpNormalization")
@choices(p=(1, 2))
def lp_norm(input: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(at_least_float32(input), p, [axis], keepdim=True)
    return (input / norm.masked_fill(norm == 0, 1)).to(input.dtype)


@op("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Tensor, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    wide = at_least_float32(x)
    std, mean = torch.std_mean(
        wide, [0, 2, 3] if axes is None else axes, correction=0, keepdim=True
    )
    return ((wide - mean) / (std + epsilon)).to(x.dtype)


@op("MeanVarianceNormalization")
def experimental_mean_variance_norm(
    input: Tensor, across_channels: bool = False, normalize_variance: bool = True
) -> Tensor:
    axes = list(range(input.dim()))
    axes = axes if across_channels else axes[:1] + axes[2:]
    if normalize_variance:
        return mean_variance_norm(input, axes)
    wide = at_least_float32(input)
    return (wide - wide.mean(axes, keepdim=True)).to(input.dtype)


@op("LRN")
def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if guard_or_false(x.numel() == 0):
        return x
    squares = at_least_float32(x).square().reshape([x.size(0), 1, x.size(1), -1])
    squares = functional.pad(squares, [0, 0, (size - 1) // 2, size // 2])
    means = functional.avg_pool2d(squares, [size, 1], [1, 1]).reshape(x.shape)
    return (x / (bias + alpha * means).pow(beta)).to(x.dtype)
