"""Run the calls of a recording again."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_fx.compiler.replay.calls import Buffer, Call, View, layout_of, views_in
from onnx_fx.compiler.replay.placing import placed
from onnx_fx.library import library
from onnx_fx.library.series import Address, Series

_ARENA = library.Memory()
# A call of torch's costs about as much as writing so many elements does.
_CALL_COST = 40_000


def _needed(calls: Sequence[Call], returned: Iterable[Buffer]) -> list[Call]:
    read, kept = set(returned), []
    for call in reversed(calls):
        if any(view.buffer in read for view in call.results):
            read.update(view.buffer for view in call.operands)
            kept.append(call)
    return kept[::-1]


def _resolved(values: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(values, View):
        return values.among(tensors)
    if isinstance(values, list | tuple):
        return (list if isinstance(values, list) else tuple)(_resolved(x, tensors) for x in values)
    return values


class _ByTorch:
    def __init__(self, call: Call) -> None:
        self.operator: Any = call.target
        self.cost = 1 + sum(view.layout.shape.numel() for view in call.results) / _CALL_COST
        self._call = call

    def run(self, tensors: list[Any]) -> bool:
        kwargs = {name: _resolved(x, tensors) for name, x in self._call.kwargs.items()}
        found = self.operator(*_resolved(self._call.args, tensors), **kwargs)
        results = [found] if isinstance(found, Tensor) else found
        for view, x in zip(self._call.results, results):
            if layout_of(x) != view.layout:  # a global setting of torch has changed
                return False
            if view.is_whole:
                tensors[view.buffer.base] = x
        return True


class _ByKernels:
    def __init__(self, calls: Sequence[Any]) -> None:
        views = [[*call.results, *call.args] for call in calls]
        self._views = views  # which keep alive the weights and constants at these addresses
        rows = [[view.address() for view in row] for row in views]
        self._bases = bases = [*{base for row in rows for _, base in row if base is not None}]
        rows = [[Address(n, b if b is None else bases.index(b)) for n, b in row] for row in rows]
        self._series = Series([(call.target, row) for call, row in zip(calls, rows)])

    def run(self, tensors: list[Any]) -> bool:
        return self._series.run([tensors[base].data_ptr() for base in self._bases])


def _bytes_of(x: Any) -> memoryview:
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage())
    return whole.numpy().data


class Program:
    def __init__(
        self, inputs: Sequence[Buffer], calls: Sequence[Call], results: Any, folded: set[Buffer]
    ) -> None:
        """The calls were recorded for the present values of the `folded` constants."""
        self._folded = [_bytes_of(buffer.held) for buffer in folded]
        self._values = list(map(bytes, self._folded))
        returned = dict.fromkeys(view.buffer for view in views_in(results))
        self._results, self._returned = results, [x for x in returned if x.kind == "arena"]
        for buffer in self._returned:
            buffer.kind = "returned"
        calls, self._arena_size = placed(_needed(calls, returned))
        made = {x.buffer for call in calls for x in call.results if x.buffer.kind == "torch"}
        for base, buffer in enumerate([*inputs, *self._returned, *made], 1):
            buffer.base = base
        self._not_yet_made = [None] * len(made)
        self.steps: list[_ByKernels | _ByTorch] = []
        for are_ours, group in itertools.groupby(calls, lambda x: type(x.target) is library.Launch):
            run = list(group)
            self.steps += [_ByKernels(run)] if are_ours else map(_ByTorch, run)

        self.left_to_torch = [step for step in self.steps if isinstance(step, _ByTorch)]

    def is_outdated(self) -> bool:
        return list(map(bytes, self._folded)) != self._values

    def run(self, inputs: Sequence[Tensor]) -> tuple[Any] | None:
        """The results in a tuple, or None if a step gave up."""
        _ARENA.reserve(self._arena_size)
        tensors: list[Any] = [_ARENA.floats, *map(Tensor.contiguous, inputs)]
        tensors += [tensors[0].new_empty(buffer.layout.shape) for buffer in self._returned]
        tensors += self._not_yet_made
        for step in self.steps:
            if not step.run(tensors):
                return None
        return (_resolved(self._results, tensors),)
