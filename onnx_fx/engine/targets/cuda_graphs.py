"""Capture a function of tensors as a CUDA graph, and replay it on other tensors of their shapes."""

import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from onnx_fx.fallbacks import Refused
from onnx_fx.library import cuda

Results: TypeAlias = Sequence[Tensor | None]

MAX_GRAPHS = 160
# A capture takes about as long as this many replays save.
REPLAYS_FOR_A_CAPTURE = 16


class Recorder:
    """Every call of torch's graphs. Tests put a stand-in for the CPU in its place."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._warming: Any = torch.cuda.Stream(device)
        # cuBLAS keeps a workspace for each stream, which any other graph's end may free. On a
        # stream that only captures, it lies in our pool, which lives as long as our graphs.
        self._capturing = cuda.device_at(device).new_stream()
        self._last = torch.cuda.current_stream(device)

    def take_turn(self) -> None:
        """Order what follows after the last replay, which may have been on another stream."""
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise Refused("the caller is capturing a graph of its own")
        if (current := torch.cuda.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current

    def capture(self, run: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """A function that replays the run, and the tensors in which it leaves the results."""
        graph = torch.cuda.CUDAGraph()
        self._warming.wait_stream(self._last)
        collects = gc.isenabled()
        try:
            # Unlike the graph's own context, this one restores the stream after a failure too.
            with torch.cuda.device(self._device), torch.cuda.stream(self._warming):
                run()  # compiles, tunes and makes the libraries' handles, which a capture cannot
                gc.disable()  # another loop's graphs must not end during a capture
                with torch.cuda.graph(graph, self._pool, self._capturing, "thread_local"):
                    results = run()
        finally:
            if collects:
                gc.enable()
            self._last.wait_stream(self._warming)
        return graph.replay, results


def _precision() -> tuple[str, ...]:
    """A graph keeps the kernels that these switches chose."""
    backends: Any = torch.backends
    parts = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return tuple(part.fp32_precision for part in parts)


class Graphs:
    """The graphs of one loop on one device. They share their inputs and their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._graphs: dict[Hashable, tuple[Callable[[], None], Results]] = {}
        self._inputs: dict[Hashable, Tensor] = {}
        self._holders: dict[Hashable, object] = {}
        self._recorder, self._replays = Recorder(self._device), 0

    def _make_room(self) -> None:
        """Only the end of all graphs gives their memory back."""
        if self._replays < REPLAYS_FOR_A_CAPTURE * MAX_GRAPHS:
            raise Refused(f"it has needed {MAX_GRAPHS} graphs, and has seldom replayed them")
        self._start_afresh()

    def _copied(self, kind: Hashable, x: Tensor, holder: object) -> Tensor:
        if kind not in self._inputs:
            self._inputs[kind] = torch.empty_like(x)
        if holder is None or self._holders.get(kind) is not holder:
            self._inputs[kind].copy_(x)
        self._holders[kind] = holder
        return self._inputs[kind]

    def run(
        self,
        key: Hashable,
        function: Callable[[list[Tensor]], Results],
        tensors: Sequence[Tensor],
        holders: Sequence[object],
        check: Callable[[Results], None],
    ) -> list[Tensor | None]:
        """`function(tensors)`, without gradients. The key holds all else that it depends on.

        Weights are copied in like all inputs, so a change to one takes effect at the next call. A
        tensor whose holder is not None, and is the one that it had last time, is still in place.
        `check` is given the results of each graph's first replay.
        """
        kinds = [(i, x.shape, x.dtype) for i, x in enumerate(tensors)]
        key = key, _precision(), *kinds
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._recorder.take_turn()
            if (is_new := key not in self._graphs) and len(self._graphs) >= MAX_GRAPHS:
                self._make_room()
            inputs = list(map(self._copied, kinds, tensors, holders))
            graph = (
                self._recorder.capture(partial(function, inputs)) if is_new else self._graphs[key]
            )
            graph[0]()
            results = [None if x is None else x.clone() for x in graph[1]]
            if is_new:
                check(results)
                self._graphs[key] = graph
            self._replays += 1
            return results
