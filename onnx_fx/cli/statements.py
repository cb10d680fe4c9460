"""A graph as the lines of a `forward` that a person would edit.

A value that is read once becomes part of its reader's expression, where that keeps the order of
evaluation and fits the line. A variable that is read for the last time may take the result.
"""

import itertools
import operator
import re
import textwrap
import typing
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_fx.cli.codegen import LINE_LENGTH, Code, CodeGenerator, path_to, wrapped
from onnx_fx.cli.expressions import Expression, Expressions, Operand
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.frontend.conversion.attributes import signature_of
from onnx_fx.frontend.conversion.scope import python_type
from onnx_fx.pickles import name_of
from onnx_fx.runtime.block import Block
from onnx_fx.runtime.control import If, Loop

INDENT = " " * 8
_GLOBALS = ("ops", "nn", "np", "rt", "load", "block")
# A long `forward` lets go of its tensors in batches of this many.
_TENSORS_PER_DEL = 24
# This leaves room for the indent and for a variable.
_MAX_EXPRESSION = 72
_SIGNATURES = {
    If: "(condition, captured)",
    Loop: "(trip limit, first condition, state, scanned, captured, results of zero trips)",
}
_VIEWS = (torch.reshape, torch.permute, torch.unsqueeze, operator.getitem, "to")
_CALL_OF_ITEM = re.compile(r" *(\w+) = ([\w.\[\]]+)\[(\d+)\]\(\1\b(.*)\)")


class _Pending(NamedTuple):
    """An expression that is not yet a statement, with all the nodes in it, its own last."""

    nodes: list[fx.Node]
    expression: Expression
    hint: str


def _stem(node: fx.Node) -> str:
    is_numbered = node.op != "call_module" and not node.meta.get("is_named")
    return re.sub(r"(_\d+)+$", "", node.name) if is_numbered else node.name


def _is_named(node: fx.Node) -> bool:
    """Whether the variable has a name that the authors chose."""
    return node.op != "call_module" and bool(node.meta.get("is_named"))


def _is_item(node: fx.Node) -> bool:
    """Whether the node calls an item of a list."""
    return node.op == "call_module" and str(node.target).rpartition(".")[2].isdigit()


def _uses(node: fx.Node) -> list[fx.Node]:
    """The nodes that this one reads, as often and in the order that its expression does."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return found


def _packages(graph: fx.Graph) -> set[str]:
    """The names by which a graph reaches its functions, and which no variable may take."""
    functions = [node.target for node in graph.nodes if node.op == "call_function"]
    return {(getattr(f, "__module__", None) or "").partition(".")[0] for f in functions}


class _Forward:
    def __init__(
        self, codegen: CodeGenerator, module: nn.Module, graph: fx.Graph, is_traced: bool
    ) -> None:
        self._module, self._graph, self._codegen = module, graph, codegen
        self._expressions = Expressions(codegen, module, is_traced)
        self._identifiers = Identifiers([*_GLOBALS, *_packages(graph)])
        self._last_reader = {read: node for node in graph.nodes for read in node.all_input_nodes}
        self._names: dict[fx.Node, Code] = {}
        self._pending: list[_Pending] = []
        self._dead: dict[str, None] = {}
        self._lines: list[str] = []
        # The lengths of the lists whose items are called, by their spelling.
        self._lists: dict[str, int] = {}

    def _called(self, node: fx.Node) -> nn.Module | None:
        return self._module.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _stands_alone(self, node: fx.Node) -> bool:
        return _is_item(node) or isinstance(self._called(node), If | Loop)

    def _dying(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """The variables that these nodes read for the last time, and that hold tensors."""
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        return [
            source
            for source in read
            if source not in nodes and self._last_reader[source] in nodes
            if source.op != "get_attr" and python_type(source) in (Tensor, tuple, list[Tensor])
        ]

    def _variable(self, pending: _Pending) -> str:
        """The name for a result. The main line of the computation goes through `x`."""
        *_, node = nodes = pending.nodes
        if python_type(node) is not Tensor or _is_named(node):
            return self._identifiers.new(pending.hint)
        dying = {str(self._names[source]): source for source in self._dying(nodes)}
        consumed = [
            name
            for name, source in dying.items()
            if all(user in nodes or python_type(user) is int for user in source.users)
        ]
        if "x" in consumed or ("x" in dying and node.target is operator.add):
            return "x"
        is_main = any(_is_item(user) and user.args[:1] == (node,) for user in node.users)
        if is_main or (node.op == "call_module" and len(node.users) == 1):
            if "x" in self._dead or "x" in dying:
                return "x"
            return self._identifiers.new("x" if is_main else pending.hint)
        source = dying[consumed[0]] if len(dying) == len(consumed) == 1 else None
        if source and source.op != "placeholder" and not _is_named(source):
            return consumed[0]
        return self._identifiers.new(pending.hint)

    def _write(self, targets: str, pending: _Pending) -> None:
        if len(self._dead) >= _TENSORS_PER_DEL:
            names = textwrap.wrap(", ".join(self._dead), LINE_LENGTH - len(f"{INDENT}del "))
            self._lines += [f"{INDENT}del {line.rstrip(',')}" for line in names]
            self._dead.clear()
        expression = pending.expression
        if (kind := type(self._called(pending.nodes[-1]))) in _SIGNATURES:
            self._lines.append(f"{INDENT}# {_SIGNATURES[kind]}")
        if expression.items is None:
            self._lines.append(f"{INDENT}{targets}{expression}")
        else:
            self._lines.append(
                wrapped(f"{targets}{expression.callee}(", expression.items, ")", INDENT)
            )
        self._dead |= dict.fromkeys(
            self._names[n] for n in self._dying(pending.nodes) if n.op != "placeholder"
        )
        for name in re.findall(r"\w+", targets):
            self._dead.pop(name, None)

    def _flush(self, count: int) -> None:
        """Make statements of the oldest expressions."""
        for pending in self._pending[:count]:
            node = pending.nodes[-1]
            self._names[node] = Code(self._variable(pending))
            self._write(f"{self._names[node]} = ", pending)
        del self._pending[:count]

    def _absorb(self, node: fx.Node, write: typing.Callable[..., Expression]) -> _Pending:
        """The node's expression, with as many of the newest pending ones in it as fit."""
        order = [source for source in _uses(node) if source not in self._names]
        roots = [pending.nodes[-1] for pending in self._pending]
        count = 0
        while count < len(order) and not self._stands_alone(node):
            if roots[-count - 1 :] != order[-count - 1 :]:
                break
            count += 1
        while True:
            outside = order[: len(order) - count]
            roots = [pending.nodes[-1] for pending in self._pending]
            self._flush(max((roots.index(n) + 1 for n in outside if n in roots), default=0))
            inner = self._pending[len(self._pending) - count :]
            operands = {pending.nodes[-1]: Operand.of(pending.expression) for pending in inner}
            expression = write(node, lambda n, operands=operands: operands.get(n) or self._names[n])
            if not count or len(str(expression)) <= _MAX_EXPRESSION:
                break
            count -= 1
        del self._pending[len(self._pending) - count :]
        is_view = node.target in _VIEWS or name_of(node.target) == "Reshape-1"
        keeps_hint = (
            is_view
            and inner
            and inner[0].nodes[-1] is node.args[0]
            and not node.meta.get("is_named")
        )
        hint = inner[0].hint if keeps_hint else _stem(node)
        return _Pending([*(n for pending in inner for n in pending.nodes), node], expression, hint)

    def _length(self, node: fx.Node) -> int | None:
        """How many results a call gives, if that is certain."""
        called = self._called(node)
        if isinstance(called, Block):
            return len(node.users)
        signature = signature_of(node.target) if callable(node.target) else None
        parts = typing.get_args(signature.returns) if signature else ()
        if typing.get_origin(signature and signature.returns) is tuple and ... not in parts:
            return len(parts)
        return node.meta.get("length") if signature or isinstance(called, If | Loop) else None

    def _unpack(self, pending: _Pending) -> None:
        node = pending.nodes[-1]
        items = {typing.cast(int, user.args[1]): user for user in node.users}
        for index, item in sorted(items.items()):
            is_main = index == 0 and isinstance(self._called(node), Block)
            dying = [self._names[source] for source in self._dying(pending.nodes)]
            is_reused = (
                is_main
                and python_type(item) is Tensor
                and "x" in dying
                and not item.meta.get("is_named")
            )
            self._names[item] = Code("x" if is_reused else self._identifiers.new(_stem(item)))
        length = self._length(node)
        targets = [
            self._names[items[i]] if i in items else "_" for i in range(length or max(items) + 1)
        ]
        targets += ["*_"] * (length is None)
        text = ", ".join(targets) if targets[1:] else f"({targets[0]},)"
        if len(f"{INDENT}{text} = {pending.expression.callee}(") > LINE_LENGTH:
            text = wrapped("(", targets, ")", INDENT, LINE_LENGTH // 2).lstrip()
        self._write(f"{text} = ", pending)

    def _add(self, node: fx.Node) -> None:
        pending = self._absorb(node, self._expressions.of)
        self._pending.append(pending)
        if _is_item(node):
            parent = str(node.target).rpartition(".")[0]
            self._lists[path_to(self._module, parent)] = len(
                self._module.get_submodule(parent)._modules
            )
        indices = [user.args[1] for user in node.users if user.target is operator.getitem]
        is_unpacked = len({i for i in indices if type(i) is int and i >= 0}) == len(node.users) > 0
        if python_type(node) is tuple and is_unpacked:
            self._flush(len(self._pending) - 1)
            self._unpack(self._pending.pop())
            return
        is_read_once = len(node.users) == 1 and _uses(next(iter(node.users))).count(node) == 1
        is_named = _is_named(node) or node.meta.get("axis")
        if is_named or not is_read_once or self._stands_alone(node):
            self._flush(len(self._pending))

    def _return(self, node: fx.Node, refer: typing.Callable[[fx.Node], Code]) -> Expression:
        results = fx.map_arg(node.args[0], refer)
        if not isinstance(results, tuple) or len(results) < 2:
            return Expression(self._codegen.value(results))
        items = self._codegen.arguments(results, {})
        return (
            Expression("", items)
            if len(", ".join(items)) > _MAX_EXPRESSION
            else Expression(", ".join(items))
        )

    def _with_loops(self) -> Iterator[str]:
        """The lines, with a loop in place of a call of each item of a list in turn."""

        def shape(line: str) -> object:
            call = _CALL_OF_ITEM.fullmatch(line)
            return call and (call[1], call[2], call[4])

        for key, group in itertools.groupby(self._lines, shape):
            lines = list(group)
            numbers = [int(call[3]) for call in map(_CALL_OF_ITEM.fullmatch, lines) if call]
            if isinstance(key, tuple) and numbers[1:]:
                x, items, others = key
                is_whole = numbers == [*range(self._lists.get(items, 0))]
                if is_whole and not re.search(rf"\b{x}\b", others):
                    lines = [f"for block in {items}:", f"    {x} = block({x}{others})"]
                    lines = [INDENT + line for line in lines]
            yield from lines

    def write(self, name: str) -> list[str]:
        parameters = self._graph.find_nodes(op="placeholder")
        self._names = {node: Code(self._identifiers.new(node.name)) for node in parameters}
        for node in self._graph.nodes:
            if node.op == "get_attr":
                self._names[node] = path_to(self._module, str(node.target))
            elif node.target is getattr and node.args[0].op in ("get_attr", "placeholder"):
                self._names[node] = Code(self._expressions.of(node, self._names.__getitem__))
            elif node.op == "output":
                pending = self._absorb(node, self._return)
                self._flush(len(self._pending))
                self._dead.clear()
                self._write("return ", pending)
            elif node not in self._names:
                self._add(node)
        names = ["self", *(self._names[node] for node in parameters)]
        return [wrapped(f"def {name}(", names, "):", "    "), *self._with_loops()]


def method(
    codegen: CodeGenerator, module: nn.Module, graph: fx.Graph, name: str, is_traced: bool
) -> list[str]:
    """The lines of a method of the module's class that computes the graph."""
    return _Forward(codegen, module, graph, is_traced).write(name)
