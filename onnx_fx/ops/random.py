"""Operators that draw random numbers.

All draw from torch's generator, so `torch.manual_seed` makes a run repeatable. The `seed`
attribute has no effect: ONNX names no generator, so no seed can give another runtime's numbers.
"""

import torch
from torch import Tensor

from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import first_output_by, ignores, op, random


@op("RandomNormal")
@ignores("seed", "dtype")
@random
def random_normal(
    shape: list[int],
    output_dtype: torch.dtype,
    device: torch.device,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    return torch.randn(shape, dtype=output_dtype, device=device) * scale + mean


@op("RandomUniform")
@ignores("seed", "dtype")
@random
def random_uniform(
    shape: list[int],
    output_dtype: torch.dtype,
    device: torch.device,
    high: float = 1.0,
    low: float = 0.0,
) -> Tensor:
    return torch.rand(shape, dtype=output_dtype, device=device) * (high - low) + low


@op("RandomNormalLike")
@ignores("seed")
@random
def random_normal_like(
    input: Tensor, dtype: torch.dtype | None = None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    dtype = input.dtype if dtype is None else dtype
    return random_normal(list(input.shape), dtype, input.device, mean, scale)


@op("RandomUniformLike")
@ignores("seed")
@random
def random_uniform_like(
    input: Tensor, dtype: torch.dtype | None = None, high: float = 1.0, low: float = 0.0
) -> Tensor:
    dtype = input.dtype if dtype is None else dtype
    return random_uniform(list(input.shape), dtype, input.device, high, low)


@op("Bernoulli", since=15)
@ignores("seed")
@random
def bernoulli(input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    drawn = torch.rand_like(at_least_float32(input)) < input
    return drawn.to(input.dtype if dtype is None else dtype)


@op("Multinomial", since=7)
@ignores("seed")
@random
def multinomial(input: Tensor, dtype: torch.dtype = torch.int32, sample_size: int = 1) -> Tensor:
    probabilities = at_least_float32(input).softmax(-1)
    return torch.multinomial(probabilities, sample_size, replacement=True).to(dtype)


def _drop(data: Tensor, ratio: Tensor | None, training_mode: bool) -> tuple[Tensor, Tensor]:
    if not training_mode:
        return data, torch.ones_like(data, dtype=torch.bool)
    wide = at_least_float32(data)
    rate = wide.new_full([], 0.5) if ratio is None else ratio.to(wide.dtype).reshape([])
    kept = torch.rand_like(wide) >= rate
    return (wide * kept / (1 - rate)).to(data.dtype), kept


def dropout(data: Tensor, ratio: Tensor | None = None, training_mode: bool = False) -> Tensor:
    return _drop(data, ratio, True)[0] if training_mode else data


@op("Dropout", since=10)
@ignores("seed")
@first_output_by(random(dropout))
@random
def dropout_with_mask(
    data: Tensor, ratio: Tensor | None = None, training_mode: bool = False
) -> tuple[Tensor, Tensor]:
    return _drop(data, ratio, training_mode)


@op("Dropout", since=7)
@ignores("ratio")
@first_output_by(dropout)
def dropout_with_float_mask(data: Tensor) -> tuple[Tensor, Tensor]:
    return data, torch.ones_like(data)


@op("Dropout")
@random
def old_dropout(
    data: Tensor, ratio: Tensor | None = None, is_test: bool = False
) -> tuple[Tensor, Tensor]:
    output, kept = _drop(data, ratio, not is_test)
    return output, kept.to(data.dtype)
