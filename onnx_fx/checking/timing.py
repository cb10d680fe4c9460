"""Time several functions in turns, so that a busy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

# A turn is long enough for the caches to warm up again after the others' turns.
_TURN_SECONDS = 0.03
_MIN_CALLS_PER_TURN = 2


def finishing(function: Callable[[], object], device: str) -> Callable[[], object]:
    """The function, followed by a wait for the work that it has left to a GPU."""

    def run() -> object:
        results = function()
        torch.cuda.synchronize(device)
        return results

    return run if device.startswith("cuda") else function


def _turn(function: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _MIN_CALLS_PER_TURN or sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def race(functions: Mapping[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Seconds for a call of each: the median over rounds of the median in its turn."""
    turns = [{name: _turn(function) for name, function in functions.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in functions}
