"""Linear layers whose weights stay quantised. They are `nn.Linear`s, so that peft accepts them."""

from typing import Any, Self

import torch
from onnx_ir import DataType
from torch import Tensor, nn
from torch.nn import functional

from onnx_fx.common import dtypes
from onnx_fx.ops.cast import integer_limits
from onnx_fx.ops.quantisation.blockwise import block_linear, dequantise_blocks, zero_levels
from onnx_fx.ops.quantisation.dynamic import dynamic_linear
from onnx_fx.ops.quantisation.linear import dequantise, dequantize_linear, laid_over
from onnx_fx.ops.quantisation.packed import unpack_bits
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.constants import Change, changed_buffer
from onnx_fx.runtime.residual import Widenable, nearest_exact
from onnx_fx.runtime.weight_view import WeightView


class QuantisedLinear(Widenable, nn.Linear):
    """Holds `levels`, `scales` and `zero_points` as the file does. `weight` is a view of them."""

    __jit_unused_properties__ = ["weight", "scale_dtype", "zero_point_dtype"]
    is_pure = True
    levels: Tensor
    scales: Tensor

    def _hold(self, levels: Tensor, scales: Tensor, zeros: Tensor | None, bias: bool) -> None:
        self.register_buffer("levels", levels)
        self.register_buffer("scales", scales)
        self.register_buffer("zero_points", zeros)
        self.register_buffer("residual", None)
        # It follows `.half()`, which the scales do not.
        self.register_buffer("like", scales.new_empty(0, device="cpu"), persistent=False)
        biases = nn.Parameter(scales.new_zeros(self.out_features)) if bias else None
        self.register_parameter("bias", biases)

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def zero_point_dtype(self) -> torch.dtype | None:
        return getattr(self.zero_points, "dtype", None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, dtype = (self.out_features, self.in_features), self._buffers["like"].dtype  # type: ignore[union-attr]
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._whole_weight().to(dtype)
        # Whatever reads past `__torch_function__` gets NaN, not a plausible number.
        like = torch.full([], torch.nan, dtype=dtype, device=self.levels.device).expand(shape)
        return WeightView.of(like, self._whole_weight, self._store)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.weight.data = value
        else:
            super().__setattr__(name, value)

    def _finished(self, y: Tensor, input: Tensor) -> Tensor:
        bias, residual = self.bias, self.residual
        if bias is not None:
            y = y + bias
        if residual is None:
            return y
        return y + functional.linear(input, residual.to(input.dtype))  # type: ignore[arg-type]

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        def change(x: Tensor) -> Tensor:
            is_stored = x is self.levels or x is self.scales or x is self.zero_points
            return changed_buffer(fn, x, True) if is_stored else fn(x)

        return super()._apply(change, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Checkpoints of release 0.1.0 have the file's shapes, which may be flat."""
        for name, own in self.named_buffers(recurse=False):
            given = state_dict.get(prefix + name)
            if (
                isinstance(given, Tensor)
                and given.dim() != own.dim()
                and given.numel() == own.numel()
            ):
                state_dict[prefix + name] = given.reshape(own.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


@pickled_as("BlockQuantisedLinear")
class BlockQuantisedLinear(QuantisedLinear):
    """MatMulNBits: packed levels of a few bits, with a scale for each block of a row."""

    __constants__ = ["in_features", "out_features", "bits", "block_size", "accuracy_level"]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        bits: int = 4,
        block_size: int = 32,
        accuracy_level: int = 0,
        scale_dtype: torch.dtype = torch.float32,
        zero_point_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.bits, self.block_size, self.accuracy_level = bits, block_size, accuracy_level
        blocks = -(-in_features // block_size)
        scales = torch.zeros(out_features, blocks, dtype=scale_dtype, device=device)
        levels = scales.new_zeros([out_features, blocks, block_size * bits // 8], dtype=torch.uint8)
        zeros = None
        if zero_point_dtype is not None:
            count = blocks if zero_point_dtype.is_floating_point else -(-blocks * bits // 8)
            zeros = scales.new_zeros([out_features, count], dtype=zero_point_dtype)
        self._hold(levels, scales, zeros, bias)

    def forward(self, input: Tensor) -> Tensor:
        y = block_linear(
            input,
            self.levels,
            self.scales,
            self.zero_points,  # type: ignore[arg-type]
            None,
            self.out_features,
            self.in_features,
            self.block_size,
            self.bits,
            self.accuracy_level,
        )
        return self._finished(y, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, block_size={self.block_size}"

    def _stored_weight(self) -> Tensor:
        zeros, sizes = self._buffers["zero_points"], (self.in_features, self.block_size, self.bits)
        return dequantise_blocks(self.levels, self.scales, zeros, None, *sizes)

    def _take(self, weight: Tensor) -> Tensor:
        values = functional.pad(weight, [0, -self.in_features % self.block_size])
        zeros = zero_levels(self._buffers["zero_points"], self.scales, self.bits).unsqueeze(2)
        grid = self.scales.unsqueeze(2), zeros, 0, 2**self.bits - 1
        own = unpack_bits(self.levels, self.bits)
        levels, is_exact = nearest_exact(values.reshape(own.shape), *grid)
        levels = torch.where(is_exact, levels, own).to(torch.uint8)
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=weight.device)
        fields = levels.unflatten(2, [-1, len(shifts)]) << shifts
        self.levels.copy_(fields.sum(3, dtype=torch.uint8))
        return self.scales.repeat_interleave(self.block_size, 1)[:, : self.in_features]


@pickled_as("DynamicInt8Linear")
class DynamicInt8Linear(QuantisedLinear):
    """8-bit levels of shape `[in_features, out_features]`. Each call quantises its input too."""

    __constants__ = ["in_features", "out_features", "per_channel", "signed"]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        per_channel: bool = False,
        signed: bool = True,
        scale_dtype: torch.dtype = torch.float32,
        zero_point_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.per_channel, self.signed = per_channel, signed
        scales = torch.zeros(
            [out_features] if per_channel else [], dtype=scale_dtype, device=device
        )
        level_dtype = torch.int8 if signed else torch.uint8
        levels = scales.new_zeros([in_features, out_features], dtype=level_dtype)
        zeros = None if zero_point_dtype is None else torch.zeros_like(scales, dtype=level_dtype)
        self._hold(levels, scales, zeros, bias)

    def forward(self, input: Tensor) -> Tensor:
        y = dynamic_linear(input, self.levels, self.scales, self.zero_points)  # type: ignore[arg-type]
        return self._finished(y, input)

    def _stored_weight(self) -> Tensor:
        return dequantise(self.levels, self.scales, self._buffers["zero_points"]).t()

    def _take(self, weight: Tensor) -> Tensor:
        limits = torch.iinfo(self.levels.dtype)
        lowest, highest = limits.min, limits.max
        # A file of 7-bit levels stays one: larger ones saturate onnxruntime's AVX2 kernels.
        if self.levels.int().abs().max() <= (64 if self.signed else 127):
            lowest, highest = (-64, 64) if self.signed else (0, 127)
        grid = self.scales, self._buffers["zero_points"], lowest, highest
        levels, is_exact = nearest_exact(weight.t(), *grid)
        self.levels.copy_(torch.where(is_exact, levels, self.levels))
        return self.scales.reshape(-1, 1)


@pickled_as("DequantisedLinear")
class DequantisedLinear(QuantisedLinear):
    """Levels behind a DequantizeLinear, with a scale for all, along `axis` or for blocks of it.

    `levels` has the shape `[in_features, out_features]` if `transposed`, and the reverse if not.
    """

    __constants__ = [
        "in_features",
        "out_features",
        "level_type",
        "transposed",
        "axis",
        "block_size",
    ]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        level_type: int = int(DataType.INT8),
        transposed: bool = True,
        axis: int | None = None,
        block_size: int = 0,
        scale_dtype: torch.dtype = torch.float32,
        zero_point_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.level_type, self.transposed = level_type, transposed
        self.axis, self.block_size = axis, block_size
        shape = [in_features, out_features] if transposed else [out_features, in_features]
        levels = torch.zeros(shape, dtype=dtypes.torch_dtype(DataType(level_type)), device=device)
        if axis is not None and block_size:
            shape[axis] = -(-shape[axis] // block_size)
        else:
            shape = [] if axis is None else [shape[axis]]
        scales = torch.zeros(shape, dtype=scale_dtype, device=device)
        zeros = None if zero_point_dtype is None else levels.new_zeros(shape)
        self._hold(levels, scales, zeros, bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self._stored_weight().to(input.dtype)
        return self._finished(functional.linear(input, weight), input)

    def _stored_weight(self) -> Tensor:
        axis, size = 0 if self.axis is None else self.axis, self.block_size
        zeros = self.zero_points
        weight = dequantize_linear(self.levels, self.scales, zeros, torch.float32, axis, size)  # type: ignore[arg-type]
        return weight.t() if self.transposed else weight

    def _take(self, weight: Tensor) -> Tensor:
        layout, zeros = (self.levels, self.axis or 0, self.block_size), self._buffers["zero_points"]
        scales = laid_over(self.scales, *layout)
        if not self.levels.is_floating_point():
            limits = integer_limits(self.levels.dtype, self.level_type)
            zeros = None if zeros is None else laid_over(zeros, *layout)
            values = weight.t() if self.transposed else weight
            levels, is_exact = nearest_exact(values, scales, zeros, *limits)
            self.levels.copy_(torch.where(is_exact, levels, self.levels))
        return scales.t() if self.transposed else scales
