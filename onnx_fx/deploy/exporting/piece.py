"""The part of a module that is traced: all but the calls of its unedited models.

What those models return enters the piece as further inputs, and what they are given leaves it as
further outputs. So sizes that they compute are as symbolic as those of the real inputs.
"""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx._torch import pytree
from onnx_fx._torch.operators import check
from onnx_fx.deploy.exporting.example import Call, Example, as_outputs, eagerly, is_data, replacing
from onnx_fx.deploy.exporting.opaque_values import is_opaque, opaque
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.runtime.control import If
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port, bind

_KINDS = {"sequence": list, "map": dict, "opaque": object}


class OtherCalls(UnsupportedError):
    """The module does not call its models as it did for the example."""


class Entering(NamedTuple):
    example: Any
    stand_in: Any  # None for a tensor that is traced
    port: Port | None  # the model's output that it is, or the input that it is passed to


class Label(NamedTuple):
    """What a model's file says of a size."""

    size: Any
    model: OnnxModule
    declared: int | str | None


def _kind(port: Port) -> type:
    return _KINDS.get(port.kind, np.ndarray if port.dtype == "STRING" else Tensor)


def _as_declared(port: Port, value: ir.Value) -> Port:
    """The port with the shape that the graph to be written gives it, perhaps after a new layer."""
    dims = [n if isinstance(n, int) else n.value for n in value.shape or ()]
    return replace(port, shape=None if value.shape is None else tuple(dims))


def _model_output(model: OnnxModule, port: Port, value: Any) -> Entering:
    has_rank = port.shape is not None and len(port.shape) == getattr(value, "ndim", None)
    if port.optional:
        what = "optional"
    elif _kind(port) is not Tensor:
        what = "strings" if port.kind == "tensor" else port.kind
    elif not has_rank and any(isinstance(child, If) for child in model.modules()):
        what = "tensor of undeclared rank"
    else:
        return Entering(value, None, port)
    return Entering(value, opaque(_kind(port), f"the {what} {port.name!r}"), port)


def _argument(example: Example, index: int) -> Entering | None:
    """None for a setting, which the file fixes."""
    value = example.leaves[index]
    passed = [pair for call in example.calls for pair in zip(call.model._inputs, call.given)]
    port = next((port for port, given in passed if given is example.passed[index]), None)
    if port is not None and port.optional:
        return Entering(value, opaque(_kind(port), f"the optional {port.name!r}"), port)
    if not is_data(value):
        return None
    what = f"the argument of type {type(value).__name__}"
    return Entering(value, None if isinstance(value, Tensor) else opaque(type(value), what), port)


def is_fixed(declared: int | str | None, size: int) -> bool:
    """An example may depart from a size that the file fixes, and that makes the size dynamic."""
    return isinstance(declared, int) and declared == size


def _dynamic_dims(item: Entering, is_output: bool) -> list[int]:
    shape = item.example.shape
    declared = item.port.shape if item.port and len(item.port.shape or ()) == len(shape) else None
    # Files that were made dynamic afterwards often still declare a batch of 1 for their outputs.
    return [
        dim
        for dim, size in enumerate(shape)
        if not (declared and is_fixed(declared[dim], size)) or (is_output and (dim, size) == (0, 1))
    ]


def resized(x: Tensor, dim: int, size: int) -> Tensor:
    """The tensor, cut or repeated along an axis."""
    if x.size(dim) == 0:
        return x.new_zeros([*x.shape[:dim], size, *x.shape[dim + 1 :]])
    return x.index_select(dim, torch.arange(size, device=x.device) % x.size(dim))


class Piece:
    """`entering` has the module's arguments, then the outputs of each call that is cut out."""

    def __init__(self, example: Example, spliced: Mapping[OnnxModule, ir.Model]) -> None:
        self.module, self.example, self.spliced = example.module, example, spliced
        self.calls = [call for call in example.calls if call.model in spliced]
        found = [_argument(example, index) for index in range(len(example.leaves))]
        self.positions = [index for index, item in enumerate(found) if item is not None]
        self.entering = [item for item in found if item is not None] + [
            _model_output(call.model, _as_declared(port, declared), value)
            for call in self.calls
            for port, declared, value in zip(
                call.model._outputs, spliced[call.model].graph.outputs, call.outputs
            )
        ]
        self.last = Passage()
        traced = [(i, item) for i, item in enumerate(self.entering) if item.stand_in is None]
        self.tensors = tuple(item.example for _, item in traced)
        self.dynamic = [_dynamic_dims(item, i >= len(self.positions)) for i, item in traced]
        self.samples = self._without_empty_axes()

    def _without_empty_axes(self) -> tuple[Tensor, ...]:
        """The tensors to trace with. Torch fails on many symbolic sizes that happen to be 0."""
        grown = list(self.tensors)
        for index, dims in enumerate(self.dynamic):
            for dim in dims:
                grown[index] = (
                    resized(grown[index], dim, 2) if grown[index].size(dim) == 0 else grown[index]
                )
        if all(map(operator.is_, grown, self.tensors)):
            return self.tensors
        try:
            with eagerly():
                self(*grown)
        except Exception:
            return self.tensors
        return tuple(grown)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        # Copies, since the wrapper may change them in place.
        return self.run(
            [
                next(given).clone() if item.stand_in is None else item.stand_in
                for item in self.entering
            ]
        )

    def run(self, values: list[Any]) -> tuple[Tensor, ...]:
        passage = self.last
        passage.begin(self, values)
        leaves = list(self.example.leaves)
        for position, value in zip(self.positions, values):
            leaves[position] = value
        with (
            replacing(list(self.spliced), "_call_impl", _check_inputs),
            replacing(self.example.models, "forward", passage.call_model),
        ):
            passage.end(self.example.call(leaves))
        return tuple(passage.leaving)


def _check_inputs(model: OnnxModule, _: Any, *args: Any) -> Any:
    checked = [
        value if is_opaque(value) else bind(model, (port,), (value,), {})[0]
        for port, value in zip(model._inputs, args)
    ]
    return nn.Module._call_impl(model, *checked)


class Passage:
    """What one call of a piece met.

    `results` and `arguments` say where each value comes from that the module returns or gives to a
    model: a position in `leaving`, a list of such, a stand-in or None.
    """

    def begin(self, piece: Piece, values: list[Any]) -> None:
        self._spliced = piece.spliced
        self._calls: Iterator[Call] = iter(piece.example.calls)
        self._outputs = iter(values[len(piece.positions) :])
        self.sizes = [x.shape for x, item in zip(values, piece.entering) if item.stand_in is None]
        self.labels: list[Label] = []
        self.leaving: list[Tensor] = []
        self.arguments: list[list[Any]] = []

    def _leave(self, value: Any) -> Any:
        if value is None or is_opaque(value):
            return value
        if isinstance(value, list):
            return [self._leave(item) for item in value]
        if not isinstance(value, Tensor):
            raise InputError(f"a file cannot hold the {type(value).__name__} that the module makes")
        self.leaving.append(value.clone())
        return len(self.leaving) - 1

    def _label(self, model: OnnxModule, port: Port, value: Any, example: Any, fix: bool) -> None:
        if is_opaque(value) or not isinstance(value, Tensor) or not isinstance(example, Tensor):
            return
        shape = port.shape if port.shape and len(port.shape) == value.dim() else ()
        for size, seen, declared in zip(value.shape, example.shape, shape):
            if is_fixed(declared, seen) and fix:
                check(size == declared)
            self.labels.append(Label(size, model, declared))

    def call_model(self, model: OnnxModule, forward: Any, *args: Any) -> Any:
        call = next(self._calls, None)
        if call is None or call.model is not model:
            raise OtherCalls("the module calls its models differently than for the example")
        for port, value, example in zip(model._inputs, args, call.given):
            self._label(model, port, value, example, fix=True)
        if model in self._spliced:
            self.arguments.append([self._leave(value) for value in args])
            outputs = [next(self._outputs) for _ in call.outputs]
        else:
            outputs = as_outputs(model, forward(*args))
        for port, value, example in zip(model._outputs, outputs, call.outputs):
            self._label(model, port, value, example, fix=False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def end(self, results: Any) -> None:
        if next(self._calls, None) is not None:
            raise OtherCalls("the module calls its models less often than for the example")
        found, _ = pytree.tree_flatten_with_path(results, is_opaque)
        self.paths = [path for path, _ in found]
        self.results = [self._leave(value) for _, value in found]
