"""Find the kernels that do what a call of aten does, on real tensors."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx.library import convolution, dense, elementwise, library, resampling
from onnx_fx.library.epilogue import Step
from onnx_fx.library.library import Launch

aten = torch.ops.aten

# The step of each function of one tensor, given its further arguments.
_ACTIVATIONS: dict[Any, Any] = {
    aten.relu.default: lambda: Step("clamp", 0, math.inf),
    aten.clamp.default: lambda min=None, max=None: Step(
        "clamp", -math.inf if min is None else min, math.inf if max is None else max
    ),
    aten.leaky_relu.default: lambda slope=0.01: Step("leaky_relu", slope),
    aten.hardswish.default: lambda: Step("hard_swish"),
    aten.sigmoid.default: lambda: Step("sigmoid"),
    aten.silu.default: lambda: Step("swish", 1),
    aten.gelu.default: lambda approximate="none": Step(
        "gelu" if approximate == "none" else "gelu_by_tanh"
    ),
}
# The steps of arithmetic with a tensor and with a number. Both round as torch does.
_ARITHMETIC = {
    aten.add.Tensor: ("add", "shift"),
    aten.mul.Tensor: ("mul", "scale"),
    aten.sub.Tensor: ("sub", None),
    aten.div.Tensor: ("div", None),
}


class Lowered(NamedTuple):
    """A new tensor, and each kernel with the part that it writes and the tensors that it reads."""

    y: Tensor
    calls: list[tuple[Launch, Tensor, Sequence[Tensor]]]
    unused: Sequence[Tensor] = ()  # further results of the operator
    constants: Sequence[Tensor] = ()  # made for the kernels


def _one(launch: Any, shape: Sequence[int], tensors: Sequence[Tensor]) -> Lowered | None:
    if type(launch) is not Launch:
        return None
    y = tensors[0].new_empty(shape)
    return Lowered(y, [(launch, y, tensors)])


def _of_ours(operator: Any, options: str, tensors: Sequence[Tensor]) -> Lowered | None:
    run = library.plan_of(operator, options, tensors)
    return _one(run, getattr(run, "shape", ()), tensors)


def _product(x: Tensor, matrix: Tensor, *bias: Tensor) -> Lowered | None:
    options = json.dumps([Step("add")] * len(bias))
    return _of_ours(dense.linear, options, [x, matrix.t(), *bias])


def _mean(x: Tensor, axes: Sequence[int] | None, keepdim: bool = False) -> Lowered | None:
    first = x.dim() - len(axes or ())
    if not axes or not x.dim() or {axis % x.dim() for axis in axes} != {*range(first, x.dim())}:
        return None
    return _one(
        elementwise.averaging(x, first), [*x.shape[:first], *[1] * len(axes) * keepdim], [x]
    )


def _average_pool(x: Tensor, kernel: Sequence[int], *settings: Any) -> Lowered | None:
    """A depthwise convolution sums each window."""
    defaults: list[Any] = [kernel, [0, 0], False]
    strides, starts, ceil_mode = [*settings, *defaults[len(settings) :]][:3]
    if x.dim() != 4 or {len(kernel), len(strides), len(starts)} != {2}:
        return None
    ones = x.new_ones(1, 1, *x.shape[2:])
    inside = aten.avg_pool2d(ones, kernel, strides, starts, ceil_mode, True, 1)
    counts = (inside / aten.avg_pool2d(ones, kernel, *settings)).round()
    axes = zip(counts.shape[2:], strides, kernel, x.shape[2:], starts)
    ends = [max((n - 1) * stride + taps - size - pad, 0) for n, stride, taps, size, pad in axes]
    options = json.dumps([(strides, [1, 1], [*starts, *ends], x.size(1)), [Step("div")]])
    constants = x.new_ones(x.size(1), 1, *kernel), counts
    lowered = _of_ours(convolution.convolution, options, [x, *constants])
    return lowered and lowered._replace(constants=constants)


def _concatenation(parts: Sequence[Tensor], axis: int = 0) -> Lowered | None:
    y = torch.cat(list(parts), axis).contiguous()
    places = y.split([x.size(axis) for x in parts], axis)
    calls: list[Any] = [(elementwise.copying(x, to), to, [x]) for x, to in zip(parts, places)]
    return Lowered(y, calls) if all(call[0] for call in calls) else None


def _copy(x: Tensor, memory_format: torch.memory_format | None = None) -> Lowered | None:
    if memory_format != torch.contiguous_format and not x.is_contiguous():
        return None
    return _one(elementwise.copying(x, x.new_empty(x.shape)), x.shape, [x])


_RULES: dict[Any, Callable[..., Lowered | None]] = {
    aten.mm.default: _product,
    aten.addmm.default: lambda bias, x, matrix: _product(x, matrix, bias),
    aten.mean.dim: _mean,
    aten.avg_pool2d.default: _average_pool,
    aten.cat.default: _concatenation,
    aten.clone.default: _copy,
}


def _takes(args: Sequence[Any]) -> bool:
    flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    return all(x.dtype == torch.float32 and x.numel() for x in flat if isinstance(x, Tensor))


class Lowering:
    """A kernel may repeat the call just before it, which then drops out unless others read it."""

    def __init__(self) -> None:
        self._last_map: tuple[Tensor, list[Step], list[Tensor]] | None = None
        self._last_pad: tuple[Tensor, Tensor, Sequence[int]] | None = None

    def note(self, operator: Any, args: Sequence[Any], result: Any) -> None:
        """Take note of a call that torch has made."""
        self._last_map = self._last_pad = None
        if operator is aten.constant_pad_nd.default and not any(args[2:]):
            self._last_pad = result, args[0], args[1]

    def _map(self, steps: list[Step], tensors: list[Tensor]) -> Lowered | None:
        x, *operands = tensors
        if lowered := _one(elementwise.mapping(steps, x, operands), x.shape, tensors):
            self._last_map = lowered.y, steps, tensors
        return lowered

    def _activation(self, step: Step, x: Tensor) -> Lowered | None:
        if not all(abs(a) < 1e38 or math.isinf(a) for a in step[1:]):
            return None
        if self._last_map and self._last_map[0] is x:
            return self._map([*self._last_map[1], step], self._last_map[2])
        return self._map([step], [x])

    def _arithmetic(self, kind: str, with_number: str | None, x: Any, y: Any) -> Lowered | None:
        if not isinstance(x, Tensor):
            return None
        if not isinstance(y, Tensor):
            is_taken = with_number and not isinstance(y, complex) and abs(y) < 1e38
            return self._map([Step(str(with_number), y)], [x]) if is_taken else None
        is_swapped = with_number and (y.numel(), y.dim()) > (x.numel(), x.dim())
        return self._map([Step(kind)], [y, x] if is_swapped else [x, y])

    def _batch_norm(self, x: Tensor, *rest: Any) -> Lowered | None:
        weight, bias, mean, variance, is_training, _, epsilon = rest
        if is_training or any(part is None for part in rest):
            return None
        lowered = self._map([Step("batch_norm", epsilon)], [x, mean, variance, weight, bias])
        return lowered and lowered._replace(unused=[x.new_empty(0), x.new_empty(0)])

    def _convolution(self, options: str, tensors: list[Tensor]) -> Lowered | None:
        x, *others = tensors
        if self._last_pad and self._last_pad[0] is x:
            _, source, pairs = self._last_pad
            if (wider := convolution.with_padding(options, pairs)) is not None:
                options, x = wider, source
        return _of_ours(convolution.convolution, options, [x, *others])

    def of(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Lowered | None:
        if not _takes(args) or set(kwargs) - {"approximate", "memory_format"}:
            return None
        if operator is convolution.convolution:
            return self._convolution(*args)
        if operator in (convolution.max_pool, resampling.bilinear):
            return _of_ours(operator, *args)
        if operator in _ACTIVATIONS:
            return self._activation(_ACTIVATIONS[operator](*args[1:], **kwargs), args[0])
        if operator in _ARITHMETIC:
            return self._arithmetic(*_ARITHMETIC[operator], *args)
        if operator is aten.native_batch_norm.default:
            return self._batch_norm(*args)
        return _RULES[operator](*args, **kwargs) if operator in _RULES else None
