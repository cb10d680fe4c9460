"""Whether a library gives what the module does."""

import runpy
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.building.samples import MAX_LOOP_SECONDS, Sample
from onnx_fx.checking.comparing import Tolerance, arrays_in, compare, outputs_of, summary
from onnx_fx.errors import UnsupportedError
from onnx_fx.runtime.module import OnnxModule

# Relative errors in the weights and inputs, from that of a sum in another order upwards.
_NOISES = (1e-6, 1e-5, 1e-5, 1e-4, 1e-4)
# That of activations which a kernel rounds to 8 bits, as a file's `accuracy_level` allows.
_ROUNDING_NOISE = 2**-7
_MARGIN = 4


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    @property
    def terminate(self) -> bool:
        return time.thread_time() > self._end


def session_of(folder: Path) -> Any:
    """None if this machine cannot run the library."""
    try:
        return runpy.run_path(str(folder / "__init__.py"))["Session"](torch.get_num_threads())
    except (OSError, RuntimeError):
        return None


def describe(sample: Sample) -> str:
    shown = [f"{name}: {summary(x)}" for name, x in sample.feeds.items()]
    return ", ".join([*shown[:4], *["..."] * (len(shown) > 4)])


def _disturbed(
    module: OnnxModule, sample: Sample, noise: float, generator: torch.Generator
) -> list[Any]:
    def disturb(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1):
            return x
        # A whole number may be a size or a count.
        size = max(noise, torch.finfo(x.dtype).eps) * (x != x.round())
        return x * (1 + size * torch.randn(x.shape, generator=generator)).to(x.dtype)

    def call(*inputs: Any) -> Any:
        weights = {name: disturb(x) for name, x in module.named_parameters()}
        weights |= {name: disturb(x) for name, x in module.named_buffers()}
        return torch.func.functional_call(module, weights, tuple(map(disturb, inputs)))

    return outputs_of(module, sample.feeds, call)


def _outline(value: Any) -> Any:
    """What a measure of the differences between numbers does not see."""
    return [(x.dtype, x.shape, np.isfinite(x).tobytes()) for x in arrays_in(value)]


def _is_unstable(
    module: OnnxModule, sample: Sample, position: int, result: Any, rounds: bool
) -> bool:
    """Whether tiny errors move the module's own output as far, as in a quantised model."""
    expected, generator = sample.outputs[position], torch.Generator().manual_seed(0)
    gap, outline = compare(result, expected, Tolerance()).largest, _outline(expected)
    for noise in *_NOISES, *[_ROUNDING_NOISE] * rounds:
        moved = _disturbed(module, sample, noise, generator)[position]
        own = compare(moved, expected, Tolerance())
        is_as_far = own.problem and _MARGIN * own.largest >= gap
        if is_as_far and (_outline(result) == outline or _outline(moved) != outline):
            return True
    return False


def why_not_served(module: OnnxModule, session: Any, sample: Sample, rounds: bool) -> str | None:
    """The library's error, if it gives one. A wrong result raises."""
    try:
        results = session.run(
            None, sample.feeds, None if sample.is_base else _Deadline(MAX_LOOP_SECONDS)
        )
    except (ValueError, MemoryError, RuntimeError) as error:
        return str(error)
    for position, pair in enumerate(zip(results, sample.outputs)):
        found = compare(*pair, Tolerance())
        if found.problem and not _is_unstable(module, sample, position, pair[0], rounds):
            problem = found.problem.replace("onnxruntime", "the module")
            raise UnsupportedError(
                f"the library is wrong for {describe(sample)}, so nothing was written. "
                f"Output {module.output_names[position]!r}: {problem}"
            )
    return None
