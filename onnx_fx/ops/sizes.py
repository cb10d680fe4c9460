"""Arithmetic on sizes, which are Python integers and lists of them rather than tensors.

The list functions serve shapes whose length is unknown until the model runs.
"""

import torch
from torch import Tensor

from onnx_fx.ops.guards import guard_or_false


def divide(a: int, b: int) -> int:
    """Division that truncates, as ONNX's does."""
    if b < 0:
        a, b = -a, -b
    return a // b if guard_or_false(a >= 0) else max(a, 0) // b - max(-a, 0) // b


def negate(condition: bool) -> bool:
    if not torch.jit.is_scripting() and condition is not True and condition is not False:
        return torch.sym_not(condition)
    return not condition


def wrap(value: int, bits: int) -> int:
    """The value as a signed integer of so many bits holds it."""
    highest = 9223372036854775807 >> (64 - bits)
    if guard_or_false(value > highest) or guard_or_false(value < -highest - 1):
        return (value + highest + 1) % (2 * highest + 2) - highest - 1
    return value


def divide_up(a: int, b: int) -> int:
    return (a + b - 1) // b if b > 0 else (a + b + 1) // b


def choose(condition: bool, a: int, b: int) -> int:
    return a if condition else b


def shape(x: Tensor) -> list[int]:
    return list(x.shape)


def product(values: list[int]) -> int:
    result = 1
    for value in values:
        result = result * value
    return result


def part(values: list[int], start: int, end: int) -> list[int]:
    return values[start:end]


def repeat(value: int, count: int) -> list[int]:
    return [value for _ in range(count)]


def _stretch(values: list[int], others: list[int]) -> list[int]:
    if len(values) == 1:
        return repeat(values[0], len(others))
    if len(others) != 1 and len(others) != len(values):
        raise ValueError(f"cannot broadcast vectors of {len(values)} and {len(others)} elements")
    return values


def combine(operation: str, left: list[int], right: list[int]) -> list[int]:
    """An elementwise operator on two lists. Truth values are 0 and 1."""
    result: list[int] = []
    for a, b in zip(_stretch(left, right), _stretch(right, left)):
        if operation == "Add":
            result.append(a + b)
        elif operation == "Sub":
            result.append(a - b)
        elif operation == "Mul":
            result.append(a * b)
        elif operation == "Div":
            result.append(divide(a, b))
        elif operation == "Mod":
            result.append(a % b)
        elif operation == "Max":
            result.append(max(a, b))
        elif operation == "Min":
            result.append(min(a, b))
        elif operation == "Less":
            result.append(1 if a < b else 0)
        elif operation == "Greater":
            result.append(1 if a > b else 0)
        else:
            result.append(1 if a == b else 0)
    return result


def where(conditions: list[int], left: list[int], right: list[int]) -> list[int]:
    conditions = _stretch(_stretch(conditions, left), right)
    chosen = zip(conditions, _stretch(left, conditions), _stretch(right, conditions))
    return [a if condition != 0 else b for condition, a, b in chosen]


def scalar_tensor(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full([], value, dtype=dtype, device=device)


def vector_tensor(values: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # `torch.tensor` would fix symbolic sizes at the values that a trace happened to see.
    if len(values) == 0:
        return torch.empty([0], dtype=dtype, device=device)
    return torch.cat([torch.full([1], value, dtype=dtype, device=device) for value in values])


def read_int(x: Tensor) -> int:
    value: int = x.reshape([]).long().tolist()  # type: ignore[assignment]
    return value


def read_float(x: Tensor) -> float:
    value: float = x.reshape([]).double().tolist()  # type: ignore[assignment]
    return value


def read_bool(x: Tensor) -> bool:
    return read_int(x != 0) != 0


def read_ints(x: Tensor) -> list[int]:
    values: list[int] = x.reshape(-1).long().tolist()
    return values


def read_floats(x: Tensor) -> list[float]:
    values: list[float] = x.reshape(-1).double().tolist()
    return values


def common_length(lengths: list[int]) -> int:
    """The length of inputs that are scanned together."""
    for length in lengths:
        if length != lengths[0]:
            raise ValueError(f"inputs that are scanned together differ in length: {lengths}")
    return lengths[0]


def exactly(values: list[int], count: int) -> list[int]:
    if len(values) != count:
        raise ValueError(f"expected {count} sizes, but found {len(values)}")
    return values


def share(values: list[int], index: int, count: int) -> list[int]:
    """One of `count` parts, cut as Split cuts them."""
    length = divide_up(len(values), count)
    return values[index * length : (index + 1) * length]


def common_size(sizes: list[int], name: str) -> int:
    """The size of the inputs' axes that have this name."""
    for size in sizes:
        if size != sizes[0]:
            raise ValueError(f"the inputs differ in the size of the axis '{name}': {sizes}")
    return sizes[0]


# These take and give sizes, and never read a tensor.
ARITHMETIC = (divide, divide_up, negate, wrap, choose, product, part, repeat, combine, where)
ARITHMETIC += (common_length, exactly, share, scalar_tensor, vector_tensor)  # type: ignore[assignment]
