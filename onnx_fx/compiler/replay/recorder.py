"""Write down the calls of kernels and of aten that one run makes.

Views need no call, and neither does work on constants alone.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from onnx_fx._torch.tracing import intercepting, is_mutating, shapes_depend_on_values
from onnx_fx.compiler.replay.calls import Buffer, Call, View, layout_of, views_in
from onnx_fx.compiler.replay.lowering import Lowered, Lowering
from onnx_fx.compiler.replay.placing import check_size
from onnx_fx.compiler.replay.program import Program
from onnx_fx.fallbacks import Refused

# These see a tensor's values without a call of aten.
_READS = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "tensor", "as_tensor"}


class Recorder(TorchFunctionMode):
    def __init__(self, weights: Sequence[Tensor], constants: Sequence[Tensor]) -> None:
        super().__init__()
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._calls: list[Call] = []
        self._lowering = Lowering()
        self._given = {self._add("constant", x) for x in constants}
        self._folded: set[Buffer] = set()
        for x in weights:
            self._add("weight", x)

    def _add(self, kind: Any, x: Tensor) -> Buffer:
        held = x.detach() if kind in ("weight", "constant") else None
        buffer = self._buffers[x.untyped_storage()] = Buffer(kind, layout_of(x), held)
        return buffer

    def _view(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        buffer = self._buffers.get(x.untyped_storage())
        if buffer is None or buffer.layout.dtype != x.dtype or x.is_conj() or x.is_neg():
            raise Refused("an operator reads a tensor of unknown origin, or as another type")
        return View(buffer, layout_of(x))

    def _views(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, self._view)

    def _folds(self, operands: Any) -> bool:
        """Whether these are all constants. The program will then check that they stay so."""
        buffers = {view.buffer for view in views_in(self._views(operands))}
        if any(buffer.kind != "constant" for buffer in buffers):
            return False
        self._folded |= buffers
        return True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS and not self._folds(args):
            raise Refused(f"an operator reads values, with {name}")
        return func(*args, **(kwargs or {}))

    def _by_kernels(self, lowered: Lowered) -> Any:
        check_size(lowered.y.numel())
        self._add("arena", lowered.y)
        for x in lowered.constants:
            self._add("constant", x)
        for launch, y, tensors in lowered.calls:
            views = [self._view(y)], self._views(tensors)
            self._calls.append(Call(launch, *views, is_part=y is not lowered.y))
            launch.into(y, tensors)
        return (lowered.y, *lowered.unused) if lowered.unused else lowered.y

    def _by_torch(self, operator: Any, args: Any, kwargs: dict[str, Any], kind: str) -> Any:
        """`kind` is that of the buffers that it makes."""
        if kind == "torch" and shapes_depend_on_values(operator, args):
            raise Refused(f"values decide what {operator.name()} makes")
        if is_mutating(operator) and (kwargs or self._view(args[0]).buffer.kind != "torch"):
            raise Refused(f"{operator.name()} changes a tensor in place")
        operands = self._views((args, kwargs))
        found = operator(*args, **kwargs)
        self._lowering.note(operator, args, found)
        results = list(
            filter(torch.is_tensor, found if isinstance(found, list | tuple) else [found])
        )
        new = [self._add(kind, x) for x in results if x.untyped_storage() not in self._buffers]
        if kind == "torch" and (new or is_mutating(operator)):
            if 0 < len(new) < len(results) or not all(x.is_cpu for x in results):
                raise Refused(f"the results of {operator.name()} are not plain tensors")
            self._calls.append(Call(operator, list(map(self._view, results)), *operands))
        return found

    def _handle(self, _: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:  # a literal
            self._add("constant", args[0])
        if operator.is_view:
            return operator(*args, **kwargs)
        if self._folds((args, kwargs)):
            return self._by_torch(operator, args, kwargs, "constant")
        lowered = self._lowering.of(operator, args, kwargs)
        return (
            self._by_kernels(lowered)
            if lowered
            else self._by_torch(operator, args, kwargs, "torch")
        )

    def _returned(self, x: Any) -> Any:
        """The caller may change a result, so it gets a copy of one that the program holds."""
        if isinstance(x, Tensor) and self._view(x).buffer.held is not None:
            x = self._by_torch(torch.ops.aten.clone.default, [x], {}, "torch")
        return self._view(x)

    def program(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Program:
        # Inference mode would leave composite operators whole.
        with torch.inference_mode(False), torch.no_grad():
            copies = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            buffers = [self._add("input", x) for x in copies]
            with self, intercepting(self._handle, hides_from_dynamo=False):
                results = function(*copies)
            results = fx.node.map_aggregate(results, self._returned)
        return Program(buffers, self._calls, results, self._given & self._folded)
