"""Check a model's conversion against onnxruntime."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from onnx_fx.backend import require_device
from onnx_fx.checking.comparing import Tolerance, arrays_in, compare, explained, outputs_of, summary
from onnx_fx.checking.compiling import compile_module
from onnx_fx.checking.exact_reference import ROUNDS, exact_form
from onnx_fx.checking.generating import Wishes, candidates
from onnx_fx.checking.locating import first_difference
from onnx_fx.checking.reference import Feeds, NoReference, OutOfTime, Reference, onnxruntime
from onnx_fx.checking.user_inputs import Inputs, data_sets
from onnx_fx.errors import InputError
from onnx_fx.frontend.loading import load
from onnx_fx.frontend.read.source import Source, describe
from onnx_fx.runtime.control import Loop
from onnx_fx.runtime.module import OnnxModule

# On generated inputs, a loop may never end.
MAX_LOOP_SECONDS = 10.0
_OTHER_SEEDS = 8
_GIVE_INPUTS = "the inputs were generated, so set their shapes or give real ones"
_MAGNIFIES = (
    "\nOn onnxruntime's own operands, the first node that differs is right, so it magnifies small "
    "differences from earlier nodes. That is usual in quantised and in unstable models."
)
_NOT_LOCATED = (
    "\nNo node could be named. One cause is a layer that stands for several nodes and rounds "
    "differently, which a quantised or unstable model magnifies."
)
_ROUNDING_MARGIN = 2
_ROUNDS_ALIKE = (
    "both sides round activations, as the file's accuracy_level allows, and the module's error is "
    f"at most {_ROUNDING_MARGIN} times onnxruntime's"
)
_MAY_BE_INEXACT = "\nonnxruntime may be the inexact side. In the form that would tell, "

progress = logging.getLogger(__name__).info


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true only if the outputs were compared and match."""

    status: Literal["match", "mismatch", "inconclusive"]
    reason: str
    node: str | None = None  # the place of the first node that differs
    inputs: dict[str, str] = field(default_factory=dict)  # the type and shape of each
    differences: dict[str, float] = field(default_factory=dict)  # the largest in each output

    def __bool__(self) -> bool:
        return self.status == "match"

    def __str__(self) -> str:
        located = f"\nThe first node that differs is {self.node}" if self.node else ""
        return f"{self.status}: {self.reason}{located}"


def _share_of_numbers(outputs: list[Any]) -> float:
    """How much of the outputs is not NaN. Empty ones have no share."""
    arrays = list(arrays_in(outputs))
    return sum(int(np.sum(x == x)) for x in arrays) / max(1, sum(x.size for x in arrays))


def _generated(module: OnnxModule, reference: Reference, wishes: Wishes) -> tuple[Feeds, list]:
    """The first candidate that gives numbers throughout, or else the one that gives the most."""
    loops = any(isinstance(child, Loop) for child in module.modules())
    best, most, refusal = None, 0.0, None
    for feeds in candidates(module, wishes):
        try:
            expected = reference.run(feeds, MAX_LOOP_SECONDS if loops else None)
        except NoReference as error:
            refusal = refusal or error
            if isinstance(error, OutOfTime):
                break
            continue
        if (share := _share_of_numbers(expected)) > most:
            best, most = (feeds, expected), share
        if share == 1:
            break
    if best is None:
        raise NoReference(f"{refusal or 'every output is empty or NaN'}\n{_GIVE_INPUTS}")
    return best


class Trial:
    """A module, and what onnxruntime gives for some sets of inputs. Raises `NoReference`."""

    def __init__(
        self,
        source: Source,
        inputs: Inputs | None,
        wishes: Wishes,
        optimise: bool = False,
        device: str = "cpu",
    ) -> None:
        if inputs is not None and (wishes.shapes or wishes.values):
            raise InputError("shapes and values are for generated inputs, not for given ones")
        require_device(device)
        onnxruntime()  # to say that it is missing before any long work
        progress("Loading %s", describe(source))
        self.source: Source = source.read() if hasattr(source, "read") else source
        self.module = module = load(self.source)
        given = [] if inputs is None else data_sets(module, inputs)
        progress("Running onnxruntime")
        self.reference = reference = Reference(self.source, optimise)
        self.sets = [(feeds, reference.run(feeds)) for feeds in given]
        self.sets = self.sets or [_generated(module, reference, wishes)]
        self._device, self._gpus = device, [torch.device(device)] * device.startswith("cuda")
        module.to(device)

    def _outputs(self, feeds: Feeds, call: Any = None) -> list:
        return outputs_of(self.module, feeds, call, self._device)

    def _random_state(self) -> torch.Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)])

    def _is_random(self, feeds: Feeds) -> bool:
        """Whether the outputs depend on the numbers drawn. Inputs may turn a model's noise off."""
        ours, exactly = self._outputs(feeds), Tolerance(0, 0)
        return any(
            compare(self._outputs(feeds), ours, exactly).problem for _ in range(_OTHER_SEEDS)
        )

    def _judge(
        self, feeds: Feeds, expected: list, tolerances: list[Tolerance], call: Any
    ) -> Verification:
        """Compare each output within its own tolerance."""
        before = self._random_state()
        try:
            ours = self._outputs(feeds, call)
        except Exception as error:
            return Verification(
                "mismatch", f"onnxruntime runs, but the module fails: {explained(error)}"
            )
        drew = not torch.equal(before, self._random_state())
        if drew and self._is_random(feeds):
            reason = "the outputs depend on random numbers, and onnxruntime draws other ones"
            return Verification("inconclusive", reason)
        names = self.module.output_names
        found = dict(zip(names, map(compare, ours, expected, tolerances)))
        largest = {name: difference.largest for name, difference in found.items()}
        for name, difference in found.items():
            if difference.problem:
                reason = f"output {name!r}: {difference.problem}"
                return Verification("mismatch", reason, differences=largest)
        if any(x.size for x in arrays_in(expected)) and not _share_of_numbers(expected):
            return Verification("inconclusive", "every output is NaN, on both sides")
        return Verification("match", "the outputs are those of onnxruntime", differences=largest)

    @cached_property
    def _exact(self) -> tuple[Reference, list[str]] | None:
        """onnxruntime without its shortcuts, and what they are."""
        if (form := exact_form(self.source)) is None:
            return None
        folder = Path(self.source).parent if isinstance(self.source, str | os.PathLike) else None
        return Reference(form.model, optimise=False, folder=folder), form.causes

    def _judge_fairly(
        self, feeds: Feeds, expected: list, tolerance: Tolerance, call: Any
    ) -> Verification:
        """Where the outputs differ, onnxruntime may be the side that is less precise."""
        usual = [tolerance] * len(expected)
        result = self._judge(feeds, expected, usual, call)
        if result.status != "mismatch" or not result.differences:
            return result
        try:
            if self._exact is None:
                return result
            reference, causes = self._exact
            exact = reference.run(feeds)
        except NoReference as error:
            return replace(result, reason=f"{result.reason}{_MAY_BE_INEXACT}{error}")
        result, cause = self._judge(feeds, exact, usual, call), " and ".join(causes)
        if result:
            reason = f"the outputs are those of onnxruntime without shortcuts; otherwise {cause}"
            return replace(result, reason=reason)
        if call is not None and ROUNDS in causes:
            # Compiled code rounds too, and two ways of rounding do not agree with each other.
            allowed = [
                replace(tolerance, atol=_ROUNDING_MARGIN * own.largest)
                if own.problem
                else tolerance
                for own in map(compare, expected, exact, usual)
            ]
            if rounded := self._judge(feeds, exact, allowed, call):
                return replace(rounded, reason=_ROUNDS_ALIKE)
        return result

    def check(self, tolerance: Tolerance, call: Callable[..., Any] | None = None) -> Verification:
        """Check the module, or its compiled form, up to the first set that does not match."""
        largest: dict[str, float] = {}
        for feeds, expected in self.sets:
            with torch.random.fork_rng(devices=self._gpus):
                result = self._judge_fairly(feeds, expected, tolerance, call)
            largest = {k: max(gap, largest.get(k, 0)) for k, gap in result.differences.items()}
            if not result:
                break
        if result.status == "mismatch" and call is not None:
            result = replace(result, reason=f"only when compiled, {result.reason}")
        elif result.status == "mismatch" and result.differences:
            progress("Looking for the first node that differs")
            if culprit := first_difference(self.source, [*feeds.values()], tolerance):
                reason = result.reason + _MAGNIFIES * culprit.magnifies
                result = replace(result, node=culprit.place, reason=reason)
            else:
                result = replace(result, reason=result.reason + _NOT_LOCATED)
        described = {name: summary(value) for name, value in feeds.items()}
        return replace(result, inputs=described, differences=largest)


def run_check(
    source: Source,
    inputs: Inputs | None,
    wishes: Wishes,
    compiled: bool,
    tolerance: Tolerance,
    device: str = "cpu",
) -> Verification:
    try:
        trial = Trial(source, inputs, wishes, device=device)
    except NoReference as error:
        return Verification("inconclusive", str(error))
    progress("Running the module")
    result = trial.check(tolerance)
    if not (result and compiled):
        return result
    progress("Compiling, which can take minutes the first time")
    return trial.check(tolerance, compile_module(trial.module))


def verify(
    source: Source,
    inputs: Inputs | None = None,
    *,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    compiled: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compare `load(source)` with onnxruntime: `assert onnx_fx.verify("model.onnx")`.

    Args:
        source: What `load` takes.
        inputs: Arrays or tensors, by name or in order, or the path of an .npz file or of a test
            data folder. Without them, inputs are generated.
        shapes: For generated inputs, shapes by the input's name and sizes by the axis's name.
        compiled: Whether to check the module under `torch.compile` as well.
        rtol: The relative tolerance for floats. By default 1e-3, and 1e-2 for 16-bit floats.
        atol: The absolute one. By default the same, but less for an output that stays below 1.

    Returns:
        An object that is true for a match. Its `status` is "match", "mismatch" or "inconclusive",
        `reason` says why, and `node` names the first node that differs.
    """
    return run_check(source, inputs, Wishes(shapes or {}), compiled, Tolerance(rtol, atol))
