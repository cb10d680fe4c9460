"""Stand-ins for single calls. Each takes its faster form only in inference."""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import not_a_frame
from onnx_fx.compiler.feed_forward.conditions import are_plain_values, is_compiled_inference
from onnx_fx.library.attention import attention
from onnx_fx.library.convolution import convolution, max_pool
from onnx_fx.library.resampling import bilinear
from onnx_fx.ops import compounds, pooling, resize
from onnx_fx.ops.guards import guard_or_false, statically_known_true

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d)


@constant_result
def _as_text(*options: Any) -> str:
    return json.dumps(options)


@not_a_frame
def _may_bypass(layer: Any, kinds: tuple[type, ...], x: Tensor) -> bool:
    if not is_compiled_inference(x) or type(layer) not in kinds or has_hooks(layer):
        return False
    return is_compiled_inference(layer.weight, x if layer.bias is None else layer.bias)


def _stored(x: Tensor) -> Tensor:
    """Make inductor compute `x` once, in row-major order, and not at each place that reads it."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


@not_a_frame
def linear_of_one_hot(layer: Any, x: Tensor, positions: Tensor) -> Any:
    """Look the product up. `x` is `positions == arange(n)`; unused, it is never computed."""
    if not (
        _may_bypass(layer, (nn.Linear,), x)
        and statically_known_true(x.size(-1) == layer.weight.size(1))
        and positions.dim() == x.dim()
        and positions.size(-1) == 1
    ):
        return layer(x)
    count, positions = layer.weight.size(1), positions.squeeze(-1).long()
    table = nn.functional.pad(layer.weight.t(), [0, 0, 0, 1])
    # In the product, the zeros meet all other weights, and make NaN of those that are not finite.
    wild = (~table.isfinite()).to(table.dtype)
    table = torch.where(wild.sum(0) > wild, torch.nan, table)
    rows = torch.where((positions >= 0) & (positions < count), positions, count)
    return nn.functional.embedding(
        rows, _stored(table if layer.bias is None else table + layer.bias)
    )


def _has_phases(layer: Any) -> bool:
    """Whether each phase of the stride has as many taps, and the result is a part of the whole."""
    for size, stride, dilation, pad, extra in zip(
        layer.weight.shape[2:], layer.stride, layer.dilation, layer.padding, layer.output_padding
    ):
        if size % stride or dilation != 1 or extra > pad:
            return False
    return layer.groups == 1


@not_a_frame
def conv_transpose(layer: Any, x: Tensor) -> Any:
    """Compute each phase of the stride as a channel of an ordinary convolution."""
    if not (
        _may_bypass(layer, TRANSPOSED, x) and x.dim() == layer.weight.dim() and _has_phases(layer)
    ):
        return layer(x)
    is_line = x.dim() == 3
    x, weight = (x.unsqueeze(2), layer.weight.unsqueeze(2)) if is_line else (x, layer.weight)
    down, across = [guard_scalar(n) for n in (1, *layer.stride)[-2:]]
    taps = weight.unflatten(3, [-1, across]).unflatten(2, [-1, down]).flip(2, 4)
    filters = taps.permute(1, 3, 5, 0, 2, 4).flatten(0, 2).contiguous()
    pads = tuple([guard_scalar(n) - 1 for n in filters.shape[2:]])  # noqa: C409 (dynamo traces this)
    y = convolution(_as_text(((1, 1), (1, 1), pads + pads, 1), ()), [x, filters])
    y = y.unflatten(1, [-1, down, across]).permute(0, 1, 4, 2, 5, 3)
    if layer.bias is not None:
        y = y + layer.bias.reshape(-1, 1, 1, 1, 1)
    y = y.flatten(4).flatten(2, 3)
    y = y.squeeze(2) if is_line else y
    for axis, (pad, extra) in enumerate(zip(layer.padding, layer.output_padding), 2):
        y = y.narrow(axis, pad, y.size(axis) - 2 * pad + extra)
    return y


@not_a_frame
def _windows(
    x: Tensor,
    kernel: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> tuple[tuple[int, ...], ...] | None:
    """Return the strides, dilations and pads of a pool, with any overhang, if a kernel takes it."""
    if len(kernel) not in (1, 2) or min([*kernel, *(strides or ()), *(dilations or ())]) < 1:
        return None
    steps, gaps, _, outer, shortfalls = pooling.geometry(
        x, kernel, auto_pad, ceil_mode, dilations, pads, strides
    )
    if max(shortfalls) > 0 or min(outer) < 0:
        return None
    return tuple(steps), tuple(gaps), tuple([int(guard_scalar(n)) for n in outer])  # noqa: C409


def _max_pooling(may_take: Callable[[Tensor], bool]) -> Callable[..., Tensor]:
    @not_a_frame
    def pool(x: Tensor, kernel_shape: list[int], **settings: Any) -> Tensor:
        if not may_take(x) or (geometry := _windows(x, kernel_shape, **settings)) is None:
            return pooling.max_pool(x, kernel_shape, **settings)
        return max_pool(_as_text((*geometry, 1), tuple(kernel_shape)), [x])

    return pool


max_pooling, eager_max_pooling = _max_pooling(is_compiled_inference), _max_pooling(are_plain_values)


@not_a_frame
def _bilinear_sizes(
    x: Tensor,
    _: Tensor | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    **settings: Any,
) -> list[int] | None:
    """Return the height and width after Resize, if that is torch's bilinear one."""
    if settings.get("mode") != "linear" or settings.get("antialias"):
        return None
    axes = settings.get("axes") or list(range(x.dim()))
    policy = settings.get("keep_aspect_ratio_policy", "stretch")
    shape, factors = resize.targets(x, scales, sizes, axes, policy)
    transformation = settings.get("coordinate_transformation_mode", "half_pixel")
    if not resize.fused_mode(x, shape, factors, "linear", transformation, ""):
        return None
    return shape[2:] if guard_or_false(shape[2] * shape[3] > 0) else None


def _resizing(may_take: Callable[[Tensor], bool]) -> Callable[..., Tensor]:
    @not_a_frame
    def resized(x: Tensor, *operands: Any, **settings: Any) -> Tensor:
        if not may_take(x) or (sizes := _bilinear_sizes(x, *operands, **settings)) is None:
            return resize.resize(x, *operands, **settings)
        options = _as_text(settings.get("coordinate_transformation_mode") == "align_corners")
        return bilinear(options, [x, torch.empty(sizes, dtype=x.dtype, device=x.device)])

    return resized


resizing, eager_resizing = _resizing(is_compiled_inference), _resizing(are_plain_values)


def _before_sharing(x: Tensor, source: Tensor | None, repeated: Tensor | None) -> Tensor | None:
    """Return `source`, if `repeated` repeats each of its heads and `x` joins the two axes."""
    if source is None or repeated is None or (x.dim(), source.dim(), repeated.dim()) != (4, 4, 5):
        return None
    batch, heads, repeats, rows, columns = repeated.shape
    wanted = batch, heads, rows, columns, batch, heads * repeats, rows, columns
    found = *source.shape, *x.shape
    return source if all([guard_or_false(a == b) for a, b in zip(found, wanted)]) else None  # noqa: C419


@not_a_frame
def attend(
    shared: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *masks: Any, **options: Any
) -> Tensor:
    """`shared` may hold the keys before and after their heads were repeated, and the values too."""
    if is_compiled_inference(q, k, v):
        bias, condition, fill = (*masks, None, None, None)[:3]
        condition, fill = options.get("condition", condition), options.get("fill", fill)
        mask = compounds.as_one_mask(bias, condition, fill, options.get("fills_where", False))
        if (mask is None or is_compiled_inference(mask)) and compounds.suits_a_kernel(
            q, k, v, mask
        ):
            keys, values = _before_sharing(k, *shared[:2]), _before_sharing(v, *shared[2:])
            if keys is None or values is None or keys.size(1) != values.size(1):
                keys, values = k, v
            root = math.sqrt(guard_scalar(q.size(-1))) if options.get("by_width") else 1
            text = _as_text(options.get("scale", 1.0) / root, options.get("nan_to_zero", False))
            given = [q, keys, values] if mask is None else [q, keys, values, mask]
            y = attention(text, [compounds.as_heads(x) for x in given]).transpose(1, 2)
            return y if q.dim() == 4 else y.reshape(*q.shape[:-1], v.size(-1))
    return compounds.attend(q, k, v, *masks, **options)


@not_a_frame
def tanh(x: Tensor) -> Tensor:
    """Within a few units in the last place, at a fraction of the cost of the library's."""
    if not is_compiled_inference(x):
        return torch.tanh(x)
    square = x * x
    # Near zero the subtraction below would cancel, and the Taylor series needs few terms.
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    far = 1 - 2 / (torch.exp(2 * x) + 1)
    return torch.where(square < 0.09, x * (1 + square * series), far)


@not_a_frame
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """A sigmoid is the same function as the tanh here, and cheaper."""
    if approximate == "tanh" and is_compiled_inference(x):
        return x / (1 + torch.exp(x * (x * x * -0.0713548163 - 1.5957691216)))
    return compounds.gelu(x, approximate)
