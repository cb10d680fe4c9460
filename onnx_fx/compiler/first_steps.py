"""Trust a route on a device only once it has given what the loop as written gives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from onnx_fx import fallbacks
from onnx_fx.engine.staging.program import Backward, Traced
from onnx_fx.engine.targets.interface import Launch, Stopped
from onnx_fx.fallbacks import Refused

# From a kernel's inputs to its results, with None for one that only kernels have.
Reference: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]

# A tolerance, and the relative change of the inputs that stands for another order of rounding.
_FOR_FLOATS, _FOR_HALVES = (1e-3, 2.0**-19), (2.0**-4, 2.0**-7)
_NUDGED_RUNS = 3


def _differs(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """For each element. The largest one sets the scale, since small ones may be differences."""
    if actual.shape != expected.shape:
        return torch.ones(expected.shape, dtype=torch.bool, device="cpu")
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.is_floating_point() or not expected.numel():
        return actual != expected
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return ~actual.double().isclose(expected.double(), tolerance, tolerance * scale, equal_nan=True)


def _nudged(x: Tensor, size: float, generator: torch.Generator) -> Tensor:
    if not x.is_floating_point():
        return x
    noise = torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
    return x.clone().mul_(1 + size * noise)


def _first_difference(
    results: Sequence[Any], inputs: Sequence[Tensor], reference: Reference, has_halves: bool
) -> str | None:
    """A loop that amplifies rounding counts only for the steps where it agrees with itself."""
    tolerance, nudge = _FOR_HALVES if has_halves else _FOR_FLOATS
    expected = {i: x for i, x in enumerate(reference(inputs)) if x is not None}
    for i, x in expected.items():
        if results[i].shape != x.shape:
            return f"result {i} has the shape {list(results[i].shape)}, not {list(x.shape)}"
    wrong = {i: _differs(results[i], x, tolerance) for i, x in expected.items()}
    generator = torch.Generator().manual_seed(0)
    for _ in range(_NUDGED_RUNS if any(x.any() for x in wrong.values()) else 0):
        for i, other in enumerate(reference([_nudged(x, nudge, generator) for x in inputs])):
            if other is not None and i in wrong and other.shape == expected[i].shape:
                wrong[i] &= ~_differs(other, expected[i], tolerance / 8)
    found = (
        f"result {i} differs at {x.nonzero()[0].tolist()}" for i, x in wrong.items() if x.any()
    )
    return next(found, None)


def compare(
    results: Sequence[Any], inputs: Sequence[Tensor], reference: Reference, is_autocast: bool
) -> None:
    """Raise if a route's results are not those of the reference."""
    floats = [x for x in (*inputs, *results) if isinstance(x, Tensor) and x.is_floating_point()]
    has_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    has_halves = is_autocast or has_tf32 or any(x.itemsize < 4 for x in floats)
    if found := _first_difference(results, inputs, reference, has_halves):
        raise ArithmeticError(f"against the loop as written, {found}")


class Probation:
    """One for each kernel. Its reference runs on the CPU, which has no TF32 and no fatal checks."""

    def __init__(self) -> None:
        self._has_passed, self._refusal = False, ""

    def around(self, launch: Launch, reference: Reference, is_autocast: bool) -> Launch:
        """Each device has its own rules for autocast, so under it the reference stays there."""

        def compared(inputs: Sequence[Tensor]) -> list[Tensor]:
            results = launch(inputs)
            if not self._has_passed:
                given = [x.detach() if is_autocast else x.detach().cpu() for x in inputs]
                compare(results, given, reference, is_autocast)
                self._has_passed = True
            return results

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            if self._refusal:
                raise Refused(self._refusal)
            try:
                return compared(inputs)
            except Refused:
                raise
            except Stopped as stop:
                if not stop.reason.is_error:
                    raise
                error: Exception = stop
            except Exception as other:
                error = other
            if isinstance(error, Stopped):
                # This raises the model's own error. On the device that could end the context.
                reference([x.detach().cpu() for x in inputs])
            self._refusal = fallbacks.failed("a kernel on the device", error)
            raise Refused(self._refusal)

        return run


def _gradients_in(traced: Traced, run: Reference, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradients that a kernel's layout holds, with zeros where autograd has none."""
    triples = zip(run(inputs), inputs, traced.layout[1:])
    return [
        torch.zeros_like(x) if g is None else g for g, x, part in triples if part == ("tensor",)
    ]


def on_probation(
    probations: Sequence[Probation],
    launches: Sequence[Launch],
    traced: Traced,
    reference: Callable[[Backward | None, Any], Any],
    autocast: torch.dtype | None,
    backward: Backward | None,
) -> list[Launch]:
    """The launches of a call's one or two passes, each checked at its first call."""
    if traced.is_random:
        raise Refused("its random masks cannot be compared with those of the loop as written")
    references: list[Reference] = [partial(reference, None)]
    if traced.backward:
        references.append(partial(_gradients_in, traced.backward, partial(reference, backward)))
    triples = zip(probations, launches, references)
    return [
        probation.around(launch, run, autocast is not None) for probation, launch, run in triples
    ]
