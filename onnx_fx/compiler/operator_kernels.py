"""Kernels for an operator that holds a loop, such as LSTM, inside a compiled graph."""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnx_fx._torch.modes import ordinary_dispatch
from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import Recorder, Route
from onnx_fx.loops.operands import Layout, Packed, unpack
from onnx_fx.loops.spec import Values
from onnx_fx.ops.opaque import Run


class _Operator(Region):
    def __init__(self, run: Run, options: str, layout: Layout) -> None:
        super().__init__(Recorder(json.loads(options)[0]), layout, has_seed=False)
        self._run, self._options = run, options

    def staged(self, stager: Any, args: Any) -> Values:
        return self.in_python(args)

    def in_python(self, args: Any) -> Values:
        return tuple(self._run(self._options, *args))


@cache
def _region(run: Run, options: str, layout: Layout) -> _Operator | None:
    """The first option is the operator's name, and the last says whether it may build kernels."""
    return _Operator(run, options, layout) if json.loads(options)[-1] else None


def in_kernel(
    run: Run, options: str, tensors: list[Tensor], indices: Any, grads: Any = None
) -> list[Tensor] | None:
    """An `opaque.Shortcut`."""
    packed = Packed((tensors, indices))
    region, context = _region(run, options, packed.layout), ordinary_dispatch()
    if region is None or context is None:
        return None
    with context, torch.no_grad():
        if grads is not None:
            wanted = [i < len(tensors) for i in range(len(packed.tensors))]
            found = region.gradients(packed.tensors, (), None, wanted, grads)
            return [
                x.new_zeros(x.shape) if g is None else g.contiguous().clone()
                for g, x in zip(found, tensors)
            ]

        def as_written() -> list[Tensor]:
            results = region.in_python(unpack(packed.layout, packed.tensors, ()))
            return [x.clone(memory_format=torch.contiguous_format) for x in results]

        kernel = Route.KERNEL, lambda: region.kernels.run(packed.tensors, (), None)[0]
        return region.recorder.first_of([kernel], as_written)
