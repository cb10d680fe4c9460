"""Write nodes into one fx graph, capturing whatever comes from an enclosing one."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import DataType
from torch import Tensor, fx, nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.common.identifiers import Identifiers, name_of_member
from onnx_fx.errors import ModelError
from onnx_fx.frontend.conversion.axes import axis_name
from onnx_fx.frontend.conversion.names import local_name
from onnx_fx.frontend.conversion.symbols import Constant, IntList, Quotients, Scalars, Symbol
from onnx_fx.frontend.conversion.types import python_type_of
from onnx_fx.ops import precision, sequence, sizes
from onnx_fx.runtime.constants import Constants, ExactConstants
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.strings import hidden

HOST_TYPES = (int, bool, list[int], torch.dtype, torch.device)


def python_type(node: fx.Node) -> Any:
    """What the node holds at run time: Tensor, int, list[Tensor], nn.Module and so on."""
    return node.meta["python_type"]


class Scope:
    def __init__(self, owned: nn.Module, parent: "Scope | None" = None) -> None:
        self.graph = fx.Graph()
        self.owned = owned
        self.parent = parent
        self.root: Scope = parent.root if parent else self
        # Outer nodes, and the parameters of this graph that stand for them.
        self.captures: dict[fx.Node, fx.Node] = {}
        # The ONNX node being converted: its place, a name for results, and whether its floats
        # keep the file's dtype.
        self.place = ""
        self.hint: str | None = None
        self.pinned = False
        self._names = Identifiers()
        self._child_names = Identifiers([*dir(owned), *dir(OnnxModule), "meta", "shape_env"])
        self._last_parameter: fx.Node | None = None
        self._known: dict[Any, Any] = {}

    def parameter(self, name: str | None, holds: Any) -> fx.Node:
        last = self._last_parameter
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            identifier = self._names.new(name)
            node = self.graph.create_node(
                "placeholder", identifier, name=identifier, type_expr=holds
            )
        node.meta["python_type"] = holds
        self._last_parameter = node
        return node

    def local(self, node: fx.Node) -> fx.Node:
        """The node itself, or the parameter through which this graph sees it."""
        if node.graph is self.graph:
            return node
        if node not in self.captures:
            self.captures[node] = self.parameter(node.name, python_type(node))
            self.captures[node].meta.update(
                {k: v for k, v in node.meta.items() if k in ("axes", "axis")}
            )
        return self.captures[node]

    def order_captures(self, outer: Sequence[fx.Node]) -> None:
        """Take exactly these outer nodes, in this order, as the only parameters."""
        for parameter in reversed([self.local(node) for node in outer]):
            first = next(iter(self.graph.nodes))
            if first is not parameter:
                first.prepend(parameter)

    def emit(self, kind: str, target: Any, args: Any, kwargs: Any, returns: Any) -> fx.Node:
        args, kwargs = fx.map_arg((tuple(args), kwargs), self.local)
        name = self._names.new(self._name_for(kind, target, args))
        node = self.graph.create_node(kind, target, args, kwargs, name)
        node.meta.update(python_type=returns, onnx_node=self.place)
        if kind == "call_method" and target == "size":
            node.meta["axis"] = axis_name(*args)
        return node

    def _name_for(self, kind: str, target: Any, args: Any) -> str | None:
        if kind in ("get_attr", "call_module"):
            return name_of_member(target)
        if target == "__call__":
            return re.sub(r"_\d+$", "", args[0].name)
        if kind == "call_method" and target == "size":
            return axis_name(*args) or "size"
        return args[1] if target is getattr else self.hint

    def call(self, target: Callable[..., Any] | str, *args: Any, returns: Any = Tensor) -> fx.Node:
        """Call a function, or the named method of the first argument."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        if returns not in HOST_TYPES:
            return self.emit(kind, target, args, {}, returns)
        # Exporters repeat size arithmetic, and equal sizes should be the same node.
        key = (target, *[tuple(arg) if isinstance(arg, list) else arg for arg in args])
        return self._once(key, lambda: self.emit(kind, target, args, {}, returns))

    def item(self, node: fx.Node, index: Any, returns: Any = Tensor) -> fx.Node:
        return self.call(operator.getitem, node, index, returns=returns)

    def unpack(self, results: fx.Node, outputs: Sequence[ir.Value]) -> list[Symbol]:
        """The elements of a tuple that something reads."""
        unpacked: list[Symbol] = []
        results.meta["length"] = len(outputs)
        for index, output in enumerate(outputs):
            self.hint = local_name(output)
            used = graphs.is_used(output)
            unpacked.append(self.item(results, index, python_type_of(output)) if used else None)
        return unpacked

    def attribute(self, path: str, holds: Any = Tensor) -> fx.Node:
        """A weight, constant or layer of the root module."""
        root = self.root
        return root._once(path, lambda: root.emit("get_attr", path, (), {}, holds))

    def call_child(self, name: str, child: nn.Module, *args: Any) -> fx.Node:
        """Give this graph's module a new child, and call it."""
        path = self._child_names.new(name)
        self.owned.add_module(path, child)
        return self.emit("call_module", path, args, {}, tuple)

    def device(self) -> fx.Node:
        anchor = self._anchor(DataType.BOOL)
        return self.call(getattr, anchor, "device", returns=torch.device)

    def dtype(self, dtype: DataType) -> fx.Node | torch.dtype:
        """The torch dtype for an ONNX type. Floats follow the module."""
        return self._dtype(dtype, self.pinned)

    def value(self, symbol: Symbol) -> fx.Node | None:
        """The symbol as operators see it: a tensor, a list of them or None."""
        return None if symbol is None else self.tensor(symbol)

    def pin(self, symbol: Symbol) -> fx.Node | None:
        """Like `value`, but what is not yet a tensor becomes one that keeps the file's dtype."""
        pinned, self.pinned = self.pinned, True
        tensor = self.value(symbol)
        self.pinned = pinned
        return tensor

    def recast(self, floats: fx.Node, dtype: DataType, pinned: bool) -> fx.Node:
        """Floats in the file's dtype, or else in the one that the module has made of it."""

        def cast() -> fx.Node:
            to = self._dtype(dtype, pinned)
            if python_type(floats) == list[Tensor]:
                return self.call(precision.each_narrowed, floats, to, returns=list[Tensor])
            return self.call("to" if pinned else precision.narrowed, floats, to)

        return self._once((floats, pinned), cast)

    def listed(self, symbol: Symbol) -> Symbol:
        """For code that is not ours, which must not get a sequence as one stacked tensor."""
        holds = python_type(symbol) if isinstance(symbol, fx.Node) else None
        if holds == list[Tensor]:
            return self.call(sequence.as_list, symbol, returns=holds)
        if holds == list[Tensor] | None:
            return self.call(sequence.as_optional_list, symbol, returns=holds)
        return symbol

    def tensor(self, symbol: Symbol) -> fx.Node:
        if isinstance(symbol, fx.Node):
            return symbol
        if symbol is None:
            raise ModelError("an input that must be a tensor is an empty optional")
        if isinstance(symbol, Constant):
            pinned = (self.pinned or symbol.pinned) and symbol.dtype in dtypes.FLOATS
            return self.root._once(
                (symbol, pinned), lambda: self._store(symbol.name, symbol.value(), pinned)
            )
        return self._once((symbol, self.pinned), lambda: self._build(symbol))

    def host_array(self, name: str, array: np.ndarray) -> fx.Node:
        """An array that stays in NumPy, wherever the module moves."""
        return self._store(name, array.astype(object) if array.dtype.kind == "U" else array)

    def finish(self, results: Any) -> None:
        self.graph.output(fx.map_arg(results, self.local))
        for node in reversed(self.graph.nodes):
            unused = not node.users and node.op not in ("placeholder", "output")
            if unused and (node.op == "get_attr" or python_type(node) in HOST_TYPES):
                self.graph.erase_node(node)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _dtype(self, dtype: DataType, pinned: bool) -> fx.Node | torch.dtype:
        # `.float()` widens even the pinned floats of 16 bits.
        if dtype not in dtypes.FLOATS or (pinned and dtype.bitwidth > 16):
            return dtypes.torch_dtype(dtype)
        return self.call(getattr, self._anchor(dtype, pinned), "dtype", returns=torch.dtype)

    def _anchor(self, dtype: DataType, pinned: bool = False) -> fx.Node:
        """An empty buffer, from which code learns what `.to()` has done to the module."""
        anchor, name = torch.empty(0, dtype=dtypes.torch_dtype(dtype)), f"like_{dtype.name}"
        return self.root._once((anchor.dtype, pinned), lambda: self._store(name, anchor, pinned))

    def _store(self, name: str | None, value: Tensor | np.ndarray, pinned: bool = False) -> fx.Node:
        root = self.root
        path, holder_type = ("_exact", ExactConstants) if pinned else ("_constants", Constants)
        if not hasattr(root.owned, path):
            root.owned.add_module(path, holder_type())
        holder = root.owned.get_submodule(path)
        name = root._once(holder_type, lambda: Identifiers(dir(holder))).new(name or "constant")
        if isinstance(value, Tensor):
            holder.register_buffer(name, value, persistent=False)
        else:
            setattr(holder, name, hidden(value))
        return self.attribute(f"{path}.{name}", type(value))

    def _build(self, symbol: Scalars | Quotients | IntList) -> fx.Node:
        if isinstance(symbol, Quotients):
            # Divided in the file's dtype, since a half may hold the result but not its parts.
            parts = self.pin(symbol.numerators), self.pin(symbol.denominators)
            return self.call("to", self.call(operator.truediv, *parts), self.dtype(symbol.dtype))
        options = self.dtype(symbol.dtype), self.device()
        if isinstance(symbol, IntList):
            return self.call(sizes.vector_tensor, symbol.node, *options)
        items = [self.as_int(item) for item in symbol.items.flat]
        if symbol.items.ndim == 0:
            return self.call(sizes.scalar_tensor, items[0], *options)
        vector = self.call(sizes.vector_tensor, items, *options)
        return (
            vector
            if symbol.items.ndim == 1
            else self.call("reshape", vector, list(symbol.items.shape))
        )

    def as_int(self, item: Any) -> int | fx.Node:
        if not isinstance(item, fx.Node):
            return int(item)
        return (
            self.call(sizes.choose, item, 1, 0, returns=int) if python_type(item) is bool else item
        )
