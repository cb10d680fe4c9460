"""Whether two results are the same, and if not, how they differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from onnx_fx.backend import to_numpy, to_torch, without_tf32
from onnx_fx.checking.reference import Feeds
from onnx_fx.errors import InputError
from onnx_fx.runtime.module import OnnxModule

# Both the relative and the absolute tolerance, where the user sets none.
_DEFAULT_TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if not all(0 <= (bound or 0) < np.inf for bound in (self.rtol, self.atol)):
            raise InputError("rtol and atol must be finite, and not negative")

    def bounds(self, expected: np.ndarray, half: bool) -> tuple[float, float]:
        default = _HALF_TOLERANCE if half else _DEFAULT_TOLERANCE
        # Against a fixed absolute tolerance, any two small outputs would match.
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0).clip(1e-3, 1)
        return (
            default if self.rtol is None else self.rtol,
            default * float(scale) if self.atol is None else self.atol,
        )


class Difference(NamedTuple):
    problem: str | None  # None if the results match
    largest: float = 0.0  # among the finite numbers


def outputs_of(
    module: OnnxModule, feeds: Feeds, call: Callable[..., Any] | None = None, device: str = "cpu"
) -> list:
    """Run the module, or its compiled form `call`, with NumPy in and out."""
    call = module if call is None else call
    with torch.no_grad(), without_tf32(device):
        results = call(*to_torch([feeds[name] for name in module.input_names], device))
    results = [results] if len(module._outputs) == 1 else results
    return [to_numpy(result, port.dtype) for result, port in zip(results, module._outputs)]


def explained(error: Exception) -> str:
    """The first line of a failure, with the node's place also where that is in a note."""
    message = str(error).strip().partition("\n")[0] or type(error).__name__
    return " ".join([message, *getattr(error, "__notes__", ())])


def summary(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}" + (f", first {summary(value[0])}" if value else "")
    if value is None or isinstance(value, dict):
        return "absent" if value is None else f"a map of {len(value)}"
    array = np.asarray(value)
    text = f"{'string' if array.dtype.kind in 'OSU' else array.dtype}{list(array.shape)}"
    return f"{text} = {array.item()!r}" if array.size == 1 else text


def arrays_in(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.asarray([*value.values()] if isinstance(value, dict) else value)


def _form(value: Any) -> Any:
    if isinstance(value, list):
        return len(value)
    if value is None or isinstance(value, dict):
        return value if value is None else set(value)
    array = np.asarray(value)
    return "string" if array.dtype.kind in "OSU" else array.dtype.name, array.shape


def _compare_arrays(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> Difference:
    wrong, largest = np.asarray(ours != theirs), 0.0
    if theirs.dtype.kind not in "OSU":
        wide = complex if theirs.dtype.kind == "c" else float
        actual, expected = ours.astype(wide), theirs.astype(wide)
        with np.errstate(all="ignore"):
            gaps = np.asarray(np.abs(actual - expected))
            if wide is complex or "float" in theirs.dtype.name:
                bounds = tolerance.bounds(expected, half=theirs.itemsize <= 2)
                wrong = np.asarray(~np.isclose(actual, expected, *bounds, equal_nan=True))
        largest = float(gaps[np.isfinite(gaps)].max(initial=0))
    if not wrong.any():
        return Difference(None, largest)
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return Difference(
        f"{wrong.sum()} of {wrong.size} elements differ; the first, at {list(index)}, is "
        f"{ours[index]!s} where onnxruntime has {theirs[index]!s}",
        largest,
    )


def compare(ours: Any, theirs: Any, tolerance: Tolerance) -> Difference:
    """Structure, types, shapes, integers and strings must be equal; floats must be close."""
    if _form(ours) != _form(theirs):
        return Difference(f"it is {summary(ours)} where onnxruntime has {summary(theirs)}")
    if theirs is None:
        return Difference(None)
    if isinstance(theirs, dict):
        ours, theirs = (np.array([side[key] for key in theirs]) for side in (ours, theirs))
    if not isinstance(theirs, list):
        return _compare_arrays(np.asarray(ours), np.asarray(theirs), tolerance)
    parts = [compare(*pair, tolerance) for pair in zip(ours, theirs)]
    problems = (f"in item {i}, {part.problem}" for i, part in enumerate(parts) if part.problem)
    return Difference(next(problems, None), max((part.largest for part in parts), default=0.0))
