"""Kernels for an operator that holds a loop, such as LSTM, inside a compiled graph."""

import json
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.modes import ordinary_dispatch
from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import Recorder, Route
from onnx_fx.loops.operands import Layout, Packed, unpack
from onnx_fx.loops.spec import Values
from onnx_fx.ops.opaque import Run
from onnx_fx.ops.tickets import Gradients, by_autograd


class _Operator(Region):
    def __init__(self, run: Run, options: str, layout: Layout) -> None:
        super().__init__(Recorder(json.loads(options)[0]), layout, has_seed=False)
        self._run, self._options = run, options

    def identity(self) -> Any:
        return self._run.__qualname__, self._options

    def staged(self, stager: Any, args: Any) -> Values:
        return self.in_python(args)

    def in_python(self, args: Any) -> Values:
        return tuple(self._run(self._options, *args))


@cache
def _region(run: Run, options: str, layout: Layout) -> _Operator | None:
    """The first option is the operator's name, and the last says whether it may build kernels."""
    return _Operator(run, options, layout) if json.loads(options)[-1] else None


def _by_kernel(region: _Operator, given: list[Tensor], wanted: list[bool]) -> tuple[Any, Any]:
    results, tape = region.in_kernel(given, (), None, wanted)
    indices = given[sum(wanted) :]

    def pull_back(tensors: list[Tensor], grads: Gradients) -> Gradients:
        with ordinary_dispatch(), torch.no_grad():  # type: ignore[union-attr]
            return region.gradients([*tensors, *indices], (), None, wanted, grads, tape)

    return results, pull_back


def _as_written(region: _Operator, given: list[Tensor], wanted: list[bool]) -> tuple[Any, Any]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_(want) for x, want in zip(given, wanted)]
        return by_autograd(region.in_python(unpack(region.layout, leaves, ())), leaves)


def in_kernel(
    run: Run, options: str, tensors: list[Tensor], indices: Any, trains: bool
) -> tuple[list[Tensor], Any] | None:
    """An `opaque.Shortcut`."""
    packed = Packed((tensors, indices))
    region, context = _region(run, options, packed.layout), ordinary_dispatch()
    if region is None or context is None:
        return None
    wanted = [trains and i < len(tensors) for i in range(len(packed.tensors))]
    kernel, written = (
        partial(f, region, packed.tensors, wanted) for f in (_by_kernel, _as_written)
    )
    with context, torch.no_grad():
        return region.recorder.first_of([(Route.KERNEL, kernel)], written)
