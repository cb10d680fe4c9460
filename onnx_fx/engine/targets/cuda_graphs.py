"""Capture a function of tensors as a CUDA graph, and replay it on other tensors of their shapes."""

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
        try:
            # Unlike the graph's own context, this one restores the stream after a failure too.
            with torch.cuda.device(self._device), torch.cuda.stream(self._warming):
                run()  # compiles, tunes and makes the libraries' handles, which a capture cannot
                with torch.cuda.graph(graph, self._pool, self._capturing, "thread_local"):
                    results = run()
        finally:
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
        self._recorder, self._lock = Recorder(device), threading.Lock()
        self._inputs: dict[Hashable, Tensor] = {}
        self._graphs: dict[Hashable, tuple[Callable[[], None], Results]] = {}

    def _copied(self, kinds: list[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        for kind, x in zip(kinds, tensors):
            if kind not in self._inputs:
                self._inputs[kind] = torch.empty_like(x)
        return [self._inputs[kind].copy_(x) for kind, x in zip(kinds, tensors)]

    def run(
        self, key: Hashable, function: Callable[[list[Tensor]], Results], tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """`function(tensors)`, without gradients. The key holds all else that it depends on.

        Weights are copied in like all inputs, so a change to one takes effect at the next call.
        """
        kinds = [(i, x.shape, x.dtype) for i, x in enumerate(tensors)]
        key = key, _precision(), *kinds
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._recorder.take_turn()
            if key not in self._graphs and len(self._graphs) >= MAX_GRAPHS:
                raise Refused(f"it has needed more than {MAX_GRAPHS} graphs")
            inputs = self._copied(kinds, tensors)
            if key not in self._graphs:
                self._graphs[key] = self._recorder.capture(partial(function, inputs))
            replay, results = self._graphs[key]
            replay()
            return [None if x is None else x.clone() for x in results]
