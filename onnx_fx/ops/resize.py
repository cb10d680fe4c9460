"""Resize and Upsample. Each axis is resampled on its own.

Sizes and coordinates are rounded to float32 as in onnxruntime, because the rounding decides the
output's shape and which neighbour is nearest.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import choices, op
from onnx_fx.ops.widening import is_wide_unsigned


def _to_float32(value: float) -> float:
    # Adding 2**29 times the value pushes out the bits that float32 lacks. The division keeps
    # symbolic arithmetic from cancelling the two terms.
    return (value * 536870913.0) / 1.0 - value * 536870912.0


def _scaled_size(size: int, scale: float) -> int:
    if not scale > 0:
        raise ValueError(f"scales must be positive, but one is {scale}")
    # Integer arithmetic keeps a symbolic size simple enough to reason about.
    if scale == int(scale):
        return size * int(scale)
    divisor = int(1 / scale + 0.5)
    if -2.9e-8 < scale * divisor - 1 < 6e-8:
        return size // divisor
    return int(_to_float32(size * scale))


def _source_positions(
    size: int, new_size: int, scale: Tensor, transformation: str, start: Tensor, end: Tensor
) -> Tensor:
    """Where along the input's axis each element of the output lies."""
    target = torch.arange(new_size, dtype=scale.dtype, device=scale.device)
    last = scale.new_full([], new_size - 1)
    if transformation == "asymmetric":
        return target / scale
    if transformation == "tf_half_pixel_for_nn":
        return (target + 0.5) / scale
    if transformation == "align_corners":
        return target * (size - 1) / last.clamp(min=1)
    if transformation == "tf_crop_and_resize":
        spread = start * (size - 1) + target * (end - start) * (size - 1) / last.clamp(min=1)
        return torch.where(last > 0, spread, 0.5 * (start + end) * (size - 1))
    centred = (target + 0.5) / scale - 0.5
    if transformation == "pytorch_half_pixel":
        return centred * (last > 0)
    if transformation == "half_pixel_symmetric":
        return centred + (1 - (last + 1) / (scale * size)) * size / 2
    return centred


def _nearest(positions: Tensor, scale: Tensor, rule: str) -> Tensor:
    if rule == "round_prefer_floor":
        return (positions - 0.5).ceil()
    if rule == "round_prefer_ceil":
        return (positions + 0.5).floor()
    if rule == "floor":
        return positions.floor()
    if rule == "ceil":
        return positions.ceil()
    # Before opset 11.
    return torch.where(scale < 1, positions.ceil(), positions.floor())


def filter_weights(distance: Tensor, cubic: bool, a: float) -> Tensor:
    if not cubic:
        return (1 - distance).clamp(min=0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far * (distance < 2))


def _interpolate(
    x: Tensor,
    axis: int,
    positions: Tensor,
    stretch: float,
    cubic: bool,
    cubic_coeff_a: float,
    exclude_outside: bool,
) -> Tensor:
    """Weigh the neighbours of each position, by a filter of `stretch` times the usual width."""
    size = x.size(axis)
    radius = math.ceil((2 if cubic else 1) * stretch)
    offsets = torch.arange(1 - radius, radius + 1, device=x.device).unsqueeze(1)
    neighbours = positions.floor().long() + offsets
    weights = filter_weights((neighbours - positions).abs() / stretch, cubic, cubic_coeff_a)
    if exclude_outside:
        weights = weights * ((neighbours >= 0) & (neighbours < size))
    weights = weights / weights.sum(0).clamp(min=1e-30)
    values = x.index_select(axis, neighbours.clamp(0, size - 1).flatten())
    values = values.unflatten(axis, weights.shape)
    return (values * _trailing(weights, x.dim() - axis - 1)).sum(axis)


def _blendable(x: Tensor) -> Tensor:
    """float32, or float64 for a type whose values float32 cannot hold."""
    return x.double() if x.element_size() > 4 else at_least_float32(x)


def _saturated(y: Tensor, like: Tensor) -> Tensor:
    """In the integer type of `like`. A cubic filter overshoots, and a plain cast would wrap."""
    is_signed = like.dtype != torch.uint8 and not is_wide_unsigned(like)
    above = 2.0 ** (8 * like.element_size() - (1 if is_signed else 0))
    lowest = -above if is_signed else 0.0
    if like.element_size() <= 2:
        return y.clamp(lowest, above - 1).to(like.dtype)
    return y.double().clamp(lowest, above * (1 - 2.0**-53)).to(like.dtype)


def _trailing(x: Tensor, count: int) -> Tensor:
    return x.reshape(list(x.shape) + [1 for _ in range(count)])


def targets(
    x: Tensor, scales: list[float] | None, sizes: list[int] | None, axes: list[int], policy: str
) -> tuple[list[int], list[float] | None]:
    """The output's shape, and the scale of each axis unless it is the ratio of the sizes."""
    shape, factors = list(x.shape), [1.0 for _ in range(x.dim())]
    if sizes is not None and len(sizes) > 0:
        if len(sizes) != len(axes):
            raise ValueError(f"expected {len(axes)} sizes, but found {len(sizes)}")
        if policy == "stretch":
            for axis, size in zip(axes, sizes):
                shape[axis] = size
            return shape, None
        ratios = [size / x.size(axis) for axis, size in zip(axes, sizes)]
        scale = _to_float32(min(ratios) if policy == "not_larger" else max(ratios))
        for axis in axes:
            shape[axis], factors[axis] = int(_to_float32(shape[axis] * scale) + 0.5), scale
        return shape, factors
    if scales is None or len(scales) != len(axes):
        raise ValueError(f"Resize needs {len(axes)} scales or {len(axes)} sizes")
    for axis, scale in zip(axes, scales):
        shape[axis], factors[axis] = _scaled_size(shape[axis], scale), scale
    return shape, factors


def fused_mode(
    x: Tensor,
    shape: list[int],
    factors: list[float] | None,
    mode: str,
    transformation: str,
    nearest_mode: str,
) -> str:
    """The mode of torch's `interpolate` that does the same to a batch of images, or ""."""
    if x.dim() != 4 or not x.is_floating_point() or statically_known_true(x.numel() == 0):
        return ""
    if not (
        statically_known_true(shape[0] == x.size(0))
        and statically_known_true(shape[1] == x.size(1))
    ):
        return ""
    if factors is not None:
        for factor in factors:
            if not statically_known_true(factor == int(factor)):
                return ""
    if transformation == "pytorch_half_pixel" and statically_known_true(
        min(shape[2], shape[3]) > 1
    ):
        transformation = "half_pixel"
    if mode != "nearest":
        return "bilinear" if transformation in ["half_pixel", "align_corners"] else ""
    # Whole factors repeat each element under both of these rules.
    repeats = transformation == "asymmetric" and nearest_mode in ["floor", "old"]
    repeats = repeats or (transformation == "half_pixel" and nearest_mode.startswith("round"))
    return "nearest-exact" if repeats and factors is not None else ""


@op("Resize", since=11)
@choices(
    coordinate_transformation_mode=(
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    mode=("nearest", "linear", "cubic"),
    nearest_mode=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    chosen = list(range(x.dim())) if axes is None or len(axes) == 0 else axes
    shape, factors = targets(x, scales, sizes, chosen, keep_aspect_ratio_policy)
    if mode != "cubic" and not antialias:
        fused = fused_mode(x, shape, factors, mode, transformation, nearest_mode)
        if fused != "":
            corners = (transformation == "align_corners") if fused == "bilinear" else None
            return functional.interpolate(x, shape[2:], mode=fused, align_corners=corners)

    crops = transformation == "tf_crop_and_resize"
    work = torch.float64 if x.dtype == torch.float64 and mode != "nearest" else torch.float32
    y = x if mode == "nearest" else _blendable(x)
    outside = torch.zeros([], dtype=torch.bool, device=x.device)
    for index, given_axis in enumerate(chosen):
        size, new_size = x.size(given_axis), shape[given_axis]
        axis = given_axis % x.dim()
        kept = (
            statically_known_true(size == new_size)
            if factors is None
            else statically_known_true(factors[axis] == 1)
        )
        if kept and not crops:
            continue
        one = torch.ones([], dtype=work, device=x.device)
        scale = one * new_size / (one * size) if factors is None else one * factors[axis]
        start, end = one - 1, one
        if crops and roi is not None and roi.numel() > 0:
            start, end = roi[index].to(work), roi[len(chosen) + index].to(work)
        positions = _source_positions(size, new_size, scale, transformation, start, end)
        if crops:
            beyond = (positions < 0) | (positions > size - 1)
            outside = outside | _trailing(beyond, x.dim() - axis - 1)
        if mode == "nearest":
            nearest = _nearest(positions, scale, nearest_mode).long()
            y = y.index_select(axis, nearest.clamp(0, size - 1))
        else:
            stretch = 1.0
            if antialias:
                stretch = max(
                    size / max(new_size, 1) if factors is None else 1 / factors[axis], 1.0
                )
            cubic = mode == "cubic"
            y = _interpolate(y, axis, positions, stretch, cubic, cubic_coeff_a, exclude_outside)
    if crops:
        y = torch.where(outside, y.new_full([], extrapolation_value), y)
    if mode != "nearest" and not x.is_floating_point():
        # onnxruntime rounds only under antialiasing.
        return _saturated(y.round() if antialias else y, x)
    return y.to(x.dtype)


@op("Resize", since=10)
@op("Upsample", since=7)
@choices(mode=("nearest", "linear", "bilinear"))
def upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    return resize(
        x, scales=scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="old"
    )


@op("Upsample")
@choices(mode=("nearest", "linear", "bilinear"))
def old_upsample(
    x: Tensor, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample(x, [1.0, 1.0, height_scale, width_scale], mode)
