# mypy: disable-error-code="arg-type, attr-defined, misc, operator"
"""The layers of statically quantised models: torch's own, with weights rounded at each call.

`weight` and `bias` are float parameters. The rounding of activations stays outside a layer, but for
two places that belong to its weights: between the product and the bias, and after the last layer of
a model, so that a new head is not confined to the range of the old one.
"""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, Self

import torch
from onnx_ir import DataType
from torch import Tensor, nn
from torch.nn import functional

from onnx_fx.common import dtypes
from onnx_fx.ops.cast import integer_limits
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.quantisation.linear import fake_quantise
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.constants import Change, changed_buffer
from onnx_fx.runtime.residual import NOISE, Widenable, nearest_exact, wanted_values
from onnx_fx.runtime.weight_view import WeightView

# Scales, zero points, the axis along which they vary, and ONNX's number for the type of the levels.
GridFields = tuple[Sequence[float], Sequence[int], int, int]

_ROLES = ("weight", "bias", "product", "output")


def _rounded(x: Tensor, scale: Tensor | None, zero_point: Tensor | None, level_type: int) -> Tensor:
    if scale is None or zero_point is None:
        return x
    return fake_quantise(x, scale, zero_point, level_type)


def _is_merging(reader: FrameType) -> bool:
    """peft merges by writing to `.data`, which a parameter cannot tell from a step of training."""
    is_peft = reader.f_globals.get("__name__", "").startswith("peft.")
    return is_peft and "merge" in reader.f_code.co_name


class QDQLayer(Widenable):
    """For each role in `grids` it has the buffers `<role>_scale` and `<role>_zero_point`.

    They broadcast to what they round. Like the scales of activations, they are constants of the
    model, and no part of the `state_dict`. `bias_residual` is to the bias what `residual` is to the
    weight, and broadcasts to the result.
    """

    __jit_unused_properties__ = ["grids"]
    is_pure = widens = True
    residuals = ("residual", "bias_residual")
    copies = tuple(f"{role}_{name}" for role in _ROLES for name in ("scale", "zero_point"))

    def __init_subclass__(cls) -> None:
        if options := getattr(cls.__bases__[-1], "__constants__", None):
            cls.__constants__ = [*options, *(f"{role}_type" for role in _ROLES)]

    def __init__(
        self, *args: Any, grids: Mapping[str, GridFields] | None = None, **options: Any
    ) -> None:
        """Without `grids` it rounds nothing. peft makes its adapters of a convolution so."""
        super().__init__(*args, **options)
        self._set_grids(grids or {})

    def _set_grids(self, grids: Mapping[str, GridFields]) -> None:
        for name in self.residuals:
            self.register_buffer(name, None)
        for role in _ROLES:
            scale = zero_point = None
            scales, zero_points, axis, level_type = grids.get(role, ((), (), 0, 0))
            if scales:
                rank = self._own_weight().dim() if role == "weight" else 1
                shape = [-1] + [1] * (rank - 1 - axis) if len(scales) > 1 else []
                dtype = dtypes.torch_dtype(DataType(level_type))
                scale = torch.tensor(scales, dtype=torch.float32, device="cpu").reshape(shape)
                zero_point = torch.tensor(zero_points, dtype=dtype, device="cpu").reshape(shape)
            self.register_buffer(f"{role}_scale", scale, persistent=False)
            self.register_buffer(f"{role}_zero_point", zero_point, persistent=False)
            setattr(self, f"{role}_type", level_type)

    @property
    def grids(self) -> dict[str, GridFields]:
        """How the layer rounds its `weight`, `bias`, `product` and `output`, if it does."""
        found: dict[str, GridFields] = {}
        for role in _ROLES:
            scale, zero_point = (getattr(self, f"{role}_{n}") for n in ("scale", "zero_point"))
            if scale is not None:
                rank = self._own_weight().dim() if role == "weight" else 1
                numbers = tuple(scale.flatten().tolist()), tuple(zero_point.flatten().tolist())
                found[role] = *numbers, (rank - scale.dim()) % rank, getattr(self, f"{role}_type")
        return found

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._own_weight(), self._own_bias()
        weight = _rounded(weight, self.weight_scale, self.weight_zero_point, self.weight_type)
        weight = weight.to(input.dtype)
        if bias is None:
            y = self._compute(input, weight, None)
        else:
            bias = _rounded(bias, self.bias_scale, self.bias_zero_point, self.bias_type)
            if self.product_scale is None:
                y = self._compute(input, weight, bias.to(input.dtype))
            else:
                y = self._compute(input, weight, None)
                y = _rounded(y, self.product_scale, self.product_zero_point, self.product_type)
                y = y + bias.to(y.dtype).reshape([-1] + [1 for _ in range(weight.dim() - 2)])
        y = _rounded(y, self.output_scale, self.output_zero_point, self.output_type)
        residual, bias_residual = self.residual, self.bias_residual
        if residual is not None:
            y = y + self._compute(input, residual.to(input.dtype), None)
        return y if bias_residual is None else y + bias_residual.to(y.dtype)

    @torch.jit.unused
    def _own(self, name: str) -> Tensor:
        """Past `__getattr__`, which would give a view with the residual in it."""
        for held in (self._parameters, self._buffers):
            if name in held:
                return held[name]  # type: ignore[return-value]
        return getattr(self, name)  # type: ignore[no-any-return]

    def _own_weight(self) -> Tensor:
        return self.weight if torch.jit.is_scripting() else self._own("weight")  # type: ignore[return-value]

    def _own_bias(self) -> Tensor | None:
        return self.bias if torch.jit.is_scripting() else self._own("bias")  # type: ignore[return-value]

    def _residual_shape(self, name: str) -> Sequence[int]:
        shape = self._own_weight().shape
        return shape if name == "residual" else [len(self._own_bias()), *[1] * (len(shape) - 2)]

    def _whole_bias(self) -> Tensor:
        residual = self._buffers["bias_residual"]
        own = at_least_float32(self._own_bias().detach())  # type: ignore[union-attr]
        return own + (0 if residual is None else residual.flatten())

    @torch.no_grad()
    def _store_bias(self, bias: Tensor) -> None:
        own = at_least_float32(self._own_bias())
        residual = wanted_values(bias, self._whole_bias()) - own
        step = own.abs().max() / 256 if self.bias_scale is None else self.bias_scale
        # A level of an int32 bias is so fine that float32's own error can exceed a share of it.
        noise = torch.maximum(NOISE * step.abs(), 1e-6 * self._whole_bias().abs())
        self._keep("bias_residual", residual, noise)

    def _stored_weight(self) -> Tensor:
        return self._own_weight().detach()

    def _take(self, weight: Tensor) -> Tensor:
        own, scale, zero_point = self._stored_weight(), self.weight_scale, self.weight_zero_point
        limits = integer_limits(zero_point.dtype, self.weight_type)
        own.copy_(torch.where(nearest_exact(weight, scale, zero_point, *limits)[1], weight, own))
        return scale  # type: ignore[return-value]

    def _is_rounded(self, name: str) -> bool:
        roles = ("weight",) if name == "weight" else ("bias", "output")
        return any([self._buffers.get(f"{role}_scale") is not None for role in roles])  # noqa: C419

    def __getattr__(self, name: str) -> Any:
        """A merge, or a change to a frozen tensor, is no training, and must not be rounded away."""
        value = super().__getattr__(name)
        if name not in ("weight", "bias") or value is None:
            return value
        if not (self.widens and self._is_rounded(name)):
            return value
        is_weight = name == "weight"
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if value.requires_grad and (is_traced or not _is_merging(sys._getframe(1))):
            return value
        if is_traced or type(value) not in (Tensor, nn.Parameter):
            residual = self.residual if is_weight else self.bias_residual
            return value if residual is None else value + residual.reshape(value.shape)
        if is_weight:
            view = WeightView.of(value, self._whole_weight, self._store)
        else:
            view = WeightView.of(value, self._whole_bias, self._store_bias)
        # With this mark, torch takes a subclass for a parameter.
        vars(view).update(parameter=value, _is_param=isinstance(value, nn.Parameter))
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        is_view = isinstance(value, WeightView) and value.parameter is not None
        super().__setattr__(name, value.parameter if is_view else value)

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        fixed = [self._buffers[name] for name in self._non_persistent_buffers_set]

        def change(x: Tensor) -> Tensor:
            return changed_buffer(fn, x, True) if any(x is own for own in fixed) else fn(x)

        return super()._apply(change, recurse)


@pickled_as("QDQLinear")
class QDQLinear(QDQLayer, nn.Linear):
    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


class _Convolution(QDQLayer):
    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)


@pickled_as("QDQConv1d")
class QDQConv1d(_Convolution, nn.Conv1d):
    pass


@pickled_as("QDQConv2d")
class QDQConv2d(_Convolution, nn.Conv2d):
    pass


@pickled_as("QDQConv3d")
class QDQConv3d(_Convolution, nn.Conv3d):
    pass


class _TransposedConvolution(QDQLayer):
    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        steps, extra = self.stride, self.output_padding
        return torch.convolution(
            x, weight, bias, steps, self.padding, self.dilation, True, extra, self.groups
        )


@pickled_as("QDQConvTranspose1d")
class QDQConvTranspose1d(_TransposedConvolution, nn.ConvTranspose1d):
    pass


@pickled_as("QDQConvTranspose2d")
class QDQConvTranspose2d(_TransposedConvolution, nn.ConvTranspose2d):
    pass


@pickled_as("QDQConvTranspose3d")
class QDQConvTranspose3d(_TransposedConvolution, nn.ConvTranspose3d):
    pass


@pickled_as("QDQEmbedding")
class QDQEmbedding(QDQLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        """Rounds only the rows that it picks."""
        scale, zero_point, residual = self.weight_scale, self.weight_zero_point, self.residual
        y = functional.embedding(input, self._own_weight(), self.padding_idx)
        if scale is not None and zero_point is not None and scale.dim() == 2:
            scale = functional.embedding(input, scale)
            zero_point = functional.embedding(input, zero_point)
        y = _rounded(y, scale, zero_point, self.weight_type)
        return y if residual is None else y + functional.embedding(input, residual)


class _Norm(QDQLayer):
    widens = False


@pickled_as("QDQLayerNorm")
class QDQLayerNorm(_Norm, nn.LayerNorm):
    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class _InstanceNorm(_Norm):
    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.instance_norm(x, weight=weight, bias=bias, eps=self.eps)


@pickled_as("QDQInstanceNorm1d")
class QDQInstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


@pickled_as("QDQInstanceNorm2d")
class QDQInstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


@pickled_as("QDQInstanceNorm3d")
class QDQInstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass


class _BatchNorm(_Norm):
    is_pure_in_eval, is_pure = True, False

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        share = 0.0
        if self.training:
            self.num_batches_tracked.add_(1)
            share = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean, variance = self.running_mean, self.running_var
        return functional.batch_norm(
            x, mean, variance, weight, bias, self.training, share, self.eps
        )


@pickled_as("QDQBatchNorm1d")
class QDQBatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


@pickled_as("QDQBatchNorm2d")
class QDQBatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


@pickled_as("QDQBatchNorm3d")
class QDQBatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


# Each class by the one of torch's that it extends.
CLASSES: dict[type, type[QDQLayer]] = {
    kind.__bases__[-1]: kind
    for kind in (
        *(QDQLinear, QDQEmbedding, QDQLayerNorm, *_Convolution.__subclasses__()),
        *(*_TransposedConvolution.__subclasses__(), *_InstanceNorm.__subclasses__()),
        *_BatchNorm.__subclasses__(),
    )
}


def with_grids(layer: nn.Module, grids: Mapping[str, GridFields]) -> nn.Module:
    """Turn one of torch's layers into the one that rounds."""
    layer.__class__ = CLASSES[type(layer)]
    layer._set_grids(grids)
    return layer
