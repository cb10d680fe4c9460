"""Operators that draw random numbers.

Without a `seed` they draw from torch's generator. With one, a node has a stream of its own, as in
onnxruntime: calls differ, and each load gives the same series. ONNX names no generator, so no seed
can give another runtime's numbers.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx._torch.modes import is_exporting, is_in_backward
from onnx_fx.errors import UnsupportedError
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.registry import first_output_by, ignores, op, prepared_by, random

# The parameter, and so the buffer, that holds a node's seed plus the number of its calls.
STREAM = "random_stream"


def new_stream(seed: float) -> np.ndarray:
    bits = np.float64(seed).view(np.int64)
    return _mixed(torch.tensor([int(bits)], device="cpu")).numpy()


def _seeded(seed: float | None = None, **others: Any) -> dict[str, Any]:
    return others if seed is None else others | {STREAM: new_stream(seed)}


def _mixed(x: Tensor) -> Tensor:
    """SplitMix64's output for the states `x`. The masks make torch's shifts logical ones."""
    x = (x + 1) * -0x61C8864680B583EB
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & 0x1FFFFFFFF)


def _usable(stream: Tensor | None) -> Tensor | None:
    if not torch.jit.is_scripting():
        if stream is None or is_exporting():  # a traced ONNX graph cannot count its calls
            return None
        if not torch.compiler.is_compiling() and is_in_backward():
            raise UnsupportedError(
                "activation checkpointing would draw other numbers for an operator with a seed; "
                "leave its block out, or remove the seed from the file"
            )
    return stream


def _next_uniform(stream: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Numbers strictly between 0 and 1, in at least float32. This advances the stream."""
    count = 1
    for size in shape:
        count *= size
    bits = _mixed(_mixed(stream) + torch.arange(count, device=stream.device)).reshape(shape)
    stream.add_(1)
    if dtype == torch.float64:
        return ((bits & 0xFFFFFFFFFFFFF).double() + 0.5) * 2.0**-52
    return ((bits & 0x7FFFFF).float() + 0.5) * 2.0**-23


def _uniform_like(x: Tensor, stream: Tensor | None) -> Tensor:
    stream = _usable(stream)
    return torch.rand_like(x) if stream is None else _next_uniform(stream, list(x.shape), x.dtype)


@op("RandomNormal")
@ignores("dtype")
@prepared_by(_seeded)
@random
def random_normal(
    shape: list[int],
    output_dtype: torch.dtype,
    device: torch.device,
    mean: float = 0.0,
    scale: float = 1.0,
    random_stream: Tensor | None = None,
) -> Tensor:
    stream = _usable(random_stream)
    if stream is None:
        return torch.randn(shape, dtype=output_dtype, device=device) * scale + mean
    drawn = torch.erfinv(2 * _next_uniform(stream, shape, output_dtype) - 1)
    return (drawn * (math.sqrt(2.0) * scale) + mean).to(output_dtype)


@op("RandomUniform")
@ignores("dtype")
@prepared_by(_seeded)
@random
def random_uniform(
    shape: list[int],
    output_dtype: torch.dtype,
    device: torch.device,
    high: float = 1.0,
    low: float = 0.0,
    random_stream: Tensor | None = None,
) -> Tensor:
    stream = _usable(random_stream)
    if stream is None:
        return torch.rand(shape, dtype=output_dtype, device=device) * (high - low) + low
    return (_next_uniform(stream, shape, output_dtype) * (high - low) + low).to(output_dtype)


@op("RandomNormalLike")
@prepared_by(_seeded)
@random
def random_normal_like(
    input: Tensor,
    dtype: torch.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    random_stream: Tensor | None = None,
) -> Tensor:
    dtype = input.dtype if dtype is None else dtype
    return random_normal(list(input.shape), dtype, input.device, mean, scale, random_stream)


@op("RandomUniformLike")
@prepared_by(_seeded)
@random
def random_uniform_like(
    input: Tensor,
    dtype: torch.dtype | None = None,
    high: float = 1.0,
    low: float = 0.0,
    random_stream: Tensor | None = None,
) -> Tensor:
    dtype = input.dtype if dtype is None else dtype
    return random_uniform(list(input.shape), dtype, input.device, high, low, random_stream)


@op("Bernoulli", since=15)
@prepared_by(_seeded)
@random
def bernoulli(
    input: Tensor, dtype: torch.dtype | None = None, random_stream: Tensor | None = None
) -> Tensor:
    drawn = _uniform_like(at_least_float32(input), random_stream) < input
    return drawn.to(input.dtype if dtype is None else dtype)


@op("Multinomial", since=7)
@prepared_by(_seeded)
@random
def multinomial(
    input: Tensor,
    dtype: torch.dtype = torch.int32,
    sample_size: int = 1,
    random_stream: Tensor | None = None,
) -> Tensor:
    probabilities, stream = at_least_float32(input).softmax(-1), _usable(random_stream)
    if stream is None:
        return torch.multinomial(probabilities, sample_size, replacement=True).to(dtype)
    sums = probabilities.cumsum(-1)
    drawn = _next_uniform(stream, [input.size(0), sample_size], sums.dtype)
    return torch.searchsorted(sums, drawn * sums[:, -1:]).to(dtype)


def _drop(
    data: Tensor, ratio: Tensor | None, training_mode: bool, stream: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not training_mode:
        return data, torch.ones_like(data, dtype=torch.bool)
    wide = at_least_float32(data)
    rate = wide.new_full([], 0.5) if ratio is None else ratio.to(wide.dtype).reshape([])
    kept = _uniform_like(wide, stream) >= rate
    return (wide * kept / (1 - rate)).to(data.dtype), kept


def dropout(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: bool = False,
    random_stream: Tensor | None = None,
) -> Tensor:
    return _drop(data, ratio, True, random_stream)[0] if training_mode else data


@op("Dropout", since=10)
@prepared_by(_seeded)
@first_output_by(random(dropout))
@random
def dropout_with_mask(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: bool = False,
    random_stream: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _drop(data, ratio, training_mode, random_stream)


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
