"""Write a module's graph, with all its bodies, as one function in TorchScript's Python.

Names come from `Identifiers` and constants from `literal`, so no text from the file becomes code.
"""

import builtins
import keyword
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.modules import forward_hooks
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.errors import UnsupportedError
from onnx_fx.loops.reference import NO_LIMIT
from onnx_fx.ops import sequence
from onnx_fx.ops.precision import narrowed
from onnx_fx.pickles import torch_path
from onnx_fx.runtime.block import ROOT, Block
from onnx_fx.runtime.constants import ExactConstants
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.function_module import Operator
from onnx_fx.runtime.gradient import Gradient
from onnx_fx.runtime.signature import ANCHORS, HELD_AS, ROWS, Port
from onnx_fx.runtime.strings import OnHost
from onnx_fx.runtime.torchscript import support
from onnx_fx.runtime.torchscript.syntax import (
    NO_STRINGS,
    SYNTAX,
    annotation,
    literal,
    may_be_none,
    parameter_types,
    present,
)


class Value(NamedTuple):
    """An expression, and its type as TorchScript sees it, where that is known."""

    code: str
    holds: Any = None
    items: Sequence["Value"] = ()  # the results of a loop or branch


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


def _member(owner: str, path: str) -> str:
    if path.startswith(f"{ROOT}."):
        owner, path = "self", path.removeprefix(f"{ROOT}.")
    for name in path.split("."):
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        owner = f"{owner}.{name}" if is_plain else f"getattr({owner}, {literal(name)})"
    return owner


def _declared(node: fx.Node) -> Any:
    return node.meta.get("python_type", node.type)


def _repairs(buffer: Tensor) -> tuple[bool, bool]:
    """Whether a cast could make a mask in the buffer infinite, and an epsilon zero."""
    if buffer.dtype not in (torch.float32, torch.float64, torch.bfloat16) or buffer.is_meta:
        return False, False
    cast, kept = buffer.half(), narrowed(buffer, torch.float16)
    has_epsilon = bool((cast == 0).any()) and bool(buffer.all())
    return bool((cast.isinf() & kept.isfinite()).any()), has_epsilon


def _refuse_hooks(inlined: nn.Module) -> None:
    for part in [inlined, *inlined.children()]:
        if forward_hooks(part):
            raise UnsupportedError("it has a hook or a replaced forward, which would be lost")


class Writer:
    def __init__(self) -> None:
        self.functions: dict[str, Any] = {}  # what the source calls, by its name there
        self.place = ""  # what is being written, for errors
        self._function_names: dict[Any, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._blocks: dict[str, Block] = {}  # those that a branch is handed, by their code
        self._names = Identifiers()
        self._values: dict[fx.Node, Value] = {}

    def forward(self, module: fx.GraphModule, inputs: tuple[Port, ...]) -> str:
        self._root, parameters = module, module.graph.find_nodes(op="placeholder")
        self._names = Identifiers([str(node.target) for node in parameters])
        ports = {port.identifier: port for port in inputs}
        signature, given = [], []
        for index, node in enumerate(parameters):
            name, holds = str(node.target), _declared(node) or Tensor
            can_omit = all(may_be_none(_declared(later)) for later in parameters[index:])
            default = f" = {self._code(node.args[0])}" if node.args else " = None" * can_omit
            self.place = f"input {ports[name].name if name in ports else name!r}"
            signature.append(f"{name}: {annotation(holds)}{default}")
            given.append(Value(name, holds))
            if name in ports:
                self._check(given[-1], ports[name])
        self._check_sizes([port for port in inputs if port.required])
        results = self._graph(module, "self", given)
        self._line(f"return {self._code(results, unwrap=False)}")
        return "\n".join([f"def forward({', '.join(['self', *signature])}):", *self._lines, ""])

    def _check(self, value: Value, port: Port) -> None:
        if port.dtype == "STRING":
            raise UnsupportedError(NO_STRINGS)
        if port.dtype is None:
            return
        dtype = literal(HELD_AS[port.dtype])
        if port.dtype in ANCHORS and not port.exact:
            dtype = f"self._constants.{ANCHORS[port.dtype]}.dtype"
        check, args = support.checked_inputs, f"{value.code}, {literal(value.code)}, {dtype}"
        if port.kind == "tensor":
            check = support.checked_input  # type: ignore[assignment]
            args += f", {-1 if port.shape is None else len(port.shape)}"
        statement = f"{value.code} = {self._function(check)}({args})"
        self._line(f"if {value.code} is not None: {statement}" if port.optional else statement)

    def _check_sizes(self, ports: list[Port]) -> None:
        batches = (f"{port.identifier}.size(0)" for port in ports if ROWS in (port.required or ()))
        rows = next(batches, "")
        for port in ports:
            sizes = [
                rows if n == ROWS else str(-1 if n is None else n) for n in port.required or ()
            ]
            name, check = port.identifier, self._function(support.check_sizes)
            self._line(f"{check}({name}, {literal(name)}, [{', '.join(sizes)}])")

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self._line(f"{opening}:")
        self._depth += 1
        yield
        self._depth -= 1

    def _assign(self, hint: str, code: str, holds: Any = None, annotated: bool = False) -> Value:
        name = self._names.new(hint)
        self._line(f"{name}: {annotation(holds)} = {code}" if annotated else f"{name} = {code}")
        return Value(name, holds)

    def _function(self, function: Any) -> str:
        name = getattr(function, "__name__", "")
        if getattr(builtins, name, None) is function:
            return name
        if path := torch_path(getattr(function, "overloadpacket", function)):
            return path
        if function not in self._function_names:
            # `Identifiers` gives no variable this prefix.
            self._function_names[function] = f"onnx_fx__{self._names.new(name)}"
            self.functions[self._function_names[function]] = function
        return self._function_names[function]

    def _as(self, value: Value, wanted: Any) -> str:
        """TorchScript wants an optional unwrapped, where ONNX lets a later declaration drop it."""
        if not may_be_none(value.holds) or wanted is None or may_be_none(wanted):
            return value.code
        get = sequence.get_tensor if wanted is Tensor else sequence.get_sequence
        return f"{self._function(get)}({value.code})"

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, fx.Node):
            return self._values[argument]
        return Value(self._code(argument), type(argument))

    def _code(self, argument: Any, wanted: Any = None, unwrap: bool = True) -> str:
        if isinstance(argument, fx.Node):
            return self._as(self._values[argument], _declared(argument) if unwrap else None)
        if isinstance(argument, dict):
            pairs = (f"{literal(k)}: {self._code(v, None, unwrap)}" for k, v in argument.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(argument, slice):
            bounds = argument.start, argument.stop, argument.step
            return ":".join("" if n is None else self._code(n) for n in bounds).removesuffix(":")
        if not isinstance(argument, list | tuple):
            return literal(argument)
        if argument == [] and wanted is not None:  # or it would be a list of tensors
            return f"torch.jit.annotate({annotation(present(wanted))}, [])"
        items = [self._code(item, None, unwrap) for item in argument]
        return _tuple(items) if isinstance(argument, tuple) else f"[{', '.join(items)}]"

    def _call(self, callee: str, args: Any, kwargs: Any, types: dict[int | str, Any]) -> str:
        parts = [self._code(value, types.get(index)) for index, value in enumerate(args)]
        parts += [f"{key}={self._code(value, types.get(key))}" for key, value in kwargs.items()]
        return f"{callee}({', '.join(parts)})"

    def _call_function(self, function: Any, args: Any, kwargs: Any) -> str:
        if function is getattr and len(args) == 2:
            return _member(self._code(args[0]), args[1])
        if function is operator.getitem and isinstance(args[1], tuple) and args[1]:
            return f"{self._code(args[0])}[{', '.join(map(self._code, args[1]))}]"
        if function in SYNTAX:
            return SYNTAX[function].format(*map(self._code, args))
        types = parameter_types(function) if [] in [*args, *kwargs.values()] else {}
        return self._call(self._function(function), args, kwargs, types)

    def _graph(
        self,
        module: fx.GraphModule,
        path: str,
        given: Sequence[Value],
        form: fx.Graph | None = None,
    ) -> Any:
        """Write the nodes of the module at `path`, and return the argument of its output."""
        graph = form or module.graph
        self._values.update(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.place = node.meta.get("onnx_node") or repr(node.name)
                self._values[node] = self._node(module, path, node)
        return graph.output_node().args[0]

    def _node(self, module: fx.GraphModule, path: str, node: fx.Node) -> Value:
        target: Any = node.target
        args: Any = node.args
        if node.op == "get_attr":
            return self._attribute(module, path, node)
        if node.op == "call_module":
            return self._child(module.get_submodule(target), _member(path, target), node)
        if node.op == "call_method":
            owner = self._code(args[0])
            if target == "__call__" and owner in self._blocks:
                return self._inlined_block(self._blocks[owner], owner, node, args[1:])
            callee = owner if target == "__call__" else _member(owner, target)
            code = self._call(callee, args[1:], node.kwargs, {})
        elif target is operator.getitem and type(args[1]) is int and self._value(args[0]).items:
            return self._value(args[0]).items[args[1]]
        else:
            code = self._call_function(target, args, node.kwargs)
        return self._assign(node.name, code, _declared(node))

    def _attribute(self, module: nn.Module, path: str, node: fx.Node) -> Value:
        parent, _, name = str(node.target).rpartition(".")
        holder, code = module.get_submodule(parent), _member(path, str(node.target))
        held = getattr(holder, name)
        if isinstance(held, np.ndarray):
            raise UnsupportedError(NO_STRINGS)
        if isinstance(held, nn.Module):
            self._blocks |= {code: held} if isinstance(held, Block) else {}
            return Value(code, nn.Module)
        # A scripted module casts all of its buffers.
        if isinstance(holder, ExactConstants) and held.numel() == 1 and not held.is_meta:
            options = f"dtype={held.dtype}, device={code}.device"
            code = f"torch.full({list(held.shape)}, {literal(held.item())}, {options})"
        elif isinstance(holder, ExactConstants):
            code = f"{self._function(support.exact_constant)}({code}, {held.dtype})"
        elif name in holder._buffers and any(repairs := _repairs(held)):
            code = f"{self._function(support.as_if_narrowed)}({code}, {repairs[0]}, {repairs[1]})"
        return self._assign(node.name, code, _declared(node))

    def _body(self, owner: nn.Module, path: str, name: str, given: Sequence[Value]) -> list[Value]:
        body: Any = owner.get_submodule(name)
        return list(map(self._value, self._graph(body, _member(path, name), given)))

    def _child(self, child: nn.Module, path: str, node: fx.Node) -> Value:
        if isinstance(child, OnHost):
            raise UnsupportedError(NO_STRINGS)
        if isinstance(child, Gradient):
            raise UnsupportedError("TorchScript cannot take gradients inside a model")
        if isinstance(child, If | Loop):
            _refuse_hooks(child)
            write: Any = self._if if isinstance(child, If) else self._loop
            items = write(child, path, node.name, *node.args, **node.kwargs)
            return Value(_tuple([item.code for item in items]), tuple, items)
        if isinstance(child, Block):
            return self._inlined_block(child, path, node, node.args)
        if isinstance(child, Operator):
            _refuse_hooks(child)
            code = self._call_function(child.function, node.args, node.kwargs)
        else:
            code = self._call(path, node.args, node.kwargs, {})
        return self._assign(node.name, code, _declared(node))

    def _inlined_block(self, block: Block, path: str, node: fx.Node, args: Any) -> Value:
        if forward_hooks(block):
            raise UnsupportedError(
                f"{node.target!r} has a hook or a new forward, which would be lost"
            )
        if vars(block).get(ROOT, self._root) is not self._root:
            raise UnsupportedError(f"{node.target!r} shares weights with another model")
        form: Any = node.kwargs.get("form", 0)
        results = self._graph(block, path, list(map(self._value, args)), block._forms()[form].graph)
        if not isinstance(results, tuple):
            return self._value(results)
        items = list(map(self._value, results))
        return Value(_tuple([item.code for item in items]), tuple, items)

    def _if(self, module: If, path: str, hint: str, condition: Any, captured: Any) -> list[Value]:
        given = list(map(self._value, captured))
        count = len(module.then_branch.graph.output_node().args[0])  # type: ignore[arg-type]
        names = [self._names.new(hint) for _ in range(count)]
        openings = {"then_branch": f"if bool({self._code(condition)})", "else_branch": "else"}
        results = []
        for branch, opening in openings.items():
            with self._block(opening):
                results.append(self._body(module, path, branch, given))
                for name, result in zip(names, results[-1]):
                    self._line(f"{name} = {result.code}")
                if not names:
                    self._line("pass")
        return [Value(name, _either(a.holds, b.holds)) for name, a, b in zip(names, *results)]

    def _loop(
        self,
        module: Loop,
        path: str,
        hint: str,
        count: Any,
        start: Any,
        state: Any,
        scanned: Any,
        captured: Any,
        empties: Any,
    ) -> list[Value]:
        parameters = module.body.graph.find_nodes(op="placeholder")[1:]
        returned: Any = module.body.graph.output_node().args[0]
        carried = []
        for parameter, initial, result in zip(parameters, map(self._value, state), returned[1:]):
            last = type(None) if result is None else _declared(result)
            holds = _either(_declared(parameter), initial.holds, last)
            carried.append(self._assign(parameter.name, initial.code, holds, annotated=True))
        # The gradient of each `x[step]` would be as large as all of `x`.
        sources = [
            self._assign(rows.name, self._code(rows) + ".unbind(0)" * (_declared(rows) is Tensor))
            for rows in scanned
        ]
        collected = [self._assign("rows", "[]", list[Tensor], annotated=True) for _ in empties]
        limit = self._assign("limit", f"int({self._code(NO_LIMIT if count is None else count)})")
        go_on = self._assign("go_on", f"bool({self._code(start)})")
        step = self._assign("step", "0", int)
        with self._block(f"while {go_on.code} and {step.code} < {limit.code}"):
            rows = [self._assign("row", f"{rows.code}[{step.code}]", Tensor) for rows in sources]
            given = [step, *carried, *rows, *map(self._value, captured)]
            condition, *results = self._body(module, path, "body", given)
            self._line(f"{go_on.code} = bool({condition.code})")
            for target, row in zip(collected, results[len(carried) :]):
                self._line(f"{target.code}.append({self._as(row, Tensor)})")
            if carried:  # all at once, since a body may return its inputs swapped
                new = [self._as(result, old.holds) for result, old in zip(results, carried)]
                self._line(f"{_tuple([old.code for old in carried])} = {_tuple(new)}")
            self._line(f"{step.code} += 1")
        for index, empty in enumerate(empties):
            if empty is not None:
                args = f"{collected[index].code}, {self._code(empty)}"
                code = f"{self._function(support.stacked)}({args})"
                collected[index] = self._assign(hint, code, Tensor)
        return carried + collected


def _either(*kinds: Any) -> Any:
    """The type of a variable that is given values of these types."""
    known = [present(kind) for kind in kinds if kind not in (None, type(None))]
    holds = known[0] if known else Tensor
    return holds | None if any(map(may_be_none, kinds)) else holds
