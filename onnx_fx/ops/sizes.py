"""Arithmetic on sizes, which are Python integers and lists of them rather than tensors.

The list functions serve shapes whose length is unknown until the model runs.
"""

import torch
from torch import Tensor


def divide(a: int, b: int) -> int:
    """Division that truncates, as ONNX's does."""
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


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


def only(values: list[int]) -> int:
    if len(values) != 1:
        raise ValueError(f"expected one size, but found {len(values)}")
    return values[0]
