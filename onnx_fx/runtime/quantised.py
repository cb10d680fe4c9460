"""Linear layers whose weights stay quantised. They are `nn.Linear`s, so that peft accepts them."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnx_fx.errors import InputError
from onnx_fx.ops.quantisation.blockwise import block_linear, dequantise_blocks, zero_levels
from onnx_fx.ops.quantisation.dynamic import dynamic_linear
from onnx_fx.ops.quantisation.linear import dequantise
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.constants import Change, changed_buffer
from onnx_fx.runtime.weight_view import WeightView


def _refit(
    values: Tensor, scales: Tensor, zeros: Tensor, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    """The levels and scales of groups of values along the last axis.

    A scale grows only if a value no longer fits, so that the others keep their levels.
    """
    unit = torch.where(scales == 0, 1.0, scales.float())
    steps = values / unit
    rooms = torch.where(steps > 0, highest - zeros, zeros - lowest)
    fits = (rooms < 1) | ((scales != 0) & (steps.abs() <= rooms + 0.5))
    growth = torch.where(fits, 0.0, steps.abs() / rooms).amax(-1, keepdim=True)
    scales = torch.where(growth > 0, (unit * growth).to(scales.dtype), scales)
    levels = (values / torch.where(scales == 0, 1.0, scales.float()) + zeros).round()
    return levels.clamp(lowest, highest), scales


class QuantisedLinear(nn.Linear):
    """Holds `levels`, `scales` and `zero_points` as the file does. `weight` is a view of them."""

    __jit_unused_properties__ = ["weight", "scale_dtype", "zero_point_dtype"]
    is_pure = True
    levels: Tensor
    scales: Tensor

    def _hold(self, levels: Tensor, scales: Tensor, zeros: Tensor | None, bias: bool) -> None:
        self.register_buffer("levels", levels)
        self.register_buffer("scales", scales)
        self.register_buffer("zero_points", zeros)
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
        if torch.compiler.is_compiling():
            return self._dequantised().to(dtype)
        return WeightView.of(shape, dtype, self.levels.device, self._dequantised, self._store)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.weight.data = value
        else:
            super().__setattr__(name, value)

    def _dequantised(self) -> Tensor:
        raise NotImplementedError

    def _quantise(self, weight: Tensor) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def _store(self, weight: Tensor) -> None:
        before = self._dequantised()
        if weight.shape != before.shape or not weight.isfinite().all():
            raise InputError(f"a quantised weight takes finite values of shape {[*before.shape]}")
        weight = weight.to(before)
        if change := (weight - before).norm().item():
            self._quantise(weight)
            error = (self._dequantised() - weight).norm().item() / change
            warnings.warn(
                "a changed weight was quantised again in its file's format, with a rounding error "
                f"of about {round(error, 1):.0%} of the change; to lose nothing of an adapter, "
                "write it unmerged with onnx_fx.export or save_pretrained",
                stacklevel=1,  # so that equal warnings are shown once
            )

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
        bias = self.bias
        return y if bias is None else y + bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, block_size={self.block_size}"

    def _dequantised(self) -> Tensor:
        zeros, sizes = self._buffers["zero_points"], (self.in_features, self.block_size, self.bits)
        return dequantise_blocks(self.levels, self.scales, zeros, None, *sizes)

    def _quantise(self, weight: Tensor) -> None:
        values = functional.pad(weight, [0, -self.in_features % self.block_size])
        zeros = zero_levels(self._buffers["zero_points"], self.scales, self.bits).float()
        values, zeros = values.unflatten(1, [-1, self.block_size]), zeros.unsqueeze(2)
        levels, scales = _refit(values, self.scales.unsqueeze(2), zeros, 0, 2**self.bits - 1)
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=weight.device)
        fields = levels.to(torch.uint8).unflatten(2, [-1, len(shifts)]) << shifts
        self.levels.copy_(fields.sum(3, dtype=torch.uint8))
        self.scales.copy_(scales.squeeze(2))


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
        bias = self.bias
        return y if bias is None else y + bias

    def _dequantised(self) -> Tensor:
        return dequantise(self.levels, self.scales, self._buffers["zero_points"]).t()

    def _quantise(self, weight: Tensor) -> None:
        scales, zeros = self.scales.reshape(-1, 1), self._buffers["zero_points"]
        zeros = weight.new_zeros([]) if zeros is None else zeros.reshape(-1, 1).float()
        limits = torch.iinfo(self.levels.dtype)
        lowest, highest = limits.min, limits.max
        # A file of 7-bit levels stays one: larger ones saturate onnxruntime's AVX2 kernels.
        if self.levels.int().abs().max() <= (64 if self.signed else 127):
            lowest, highest = (-64, 64) if self.signed else (0, 127)
        levels, scales = _refit(weight.reshape(len(scales), -1), scales, zeros, lowest, highest)
        self.levels.copy_(levels.reshape(weight.shape).t())
        self.scales.copy_(scales.reshape(self.scales.shape))
