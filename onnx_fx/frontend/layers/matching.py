"""What a matcher is given, and what it offers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from onnx_fx.frontend.layers.stored import Stored, View, collect, keeps_value, views
from onnx_fx.frontend.layers.training import Kind, Rule
from onnx_fx.frontend.rewrite.editing import Writer
from onnx_fx.ops.registry import is_standard

# Writes nodes that turn a value into another.
Step = Callable[[Writer, ir.Value], ir.Value]


def step(op_type: str, *operands: ir.Value | list[int] | None, **attributes: Any) -> Step:
    def write(writer: Writer, value: ir.Value) -> ir.Value:
        others = [writer.constant(item) if isinstance(item, list) else item for item in operands]
        return writer.value(op_type, [value, *others], value.type, **attributes)

    return write


@dataclass(frozen=True)
class Gates:
    """An ONNX tensor that stacks several of a recurrent layer's parameters."""

    view: View
    order: tuple[int, ...]


@dataclass(frozen=True)
class Match:
    """A layer that computes `outputs` from `inputs`, with `before` and `after` around it."""

    kind: str
    node: ir.Node
    build: partial[Any]  # makes the layer, given `device`
    # By the layer's attribute, or by the attributes that a stack of gates holds.
    tensors: dict[str, View]
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    before: Sequence[Step] = ()
    after: Sequence[Step] = ()
    stacks: dict[tuple[str, ...], Gates] = field(default_factory=dict)
    # Applied to the inputs and outputs beyond the first.
    around_states: Sequence[Step] = ()

    @property
    def views(self) -> list[View]:
        return [*self.tensors.values(), *(gates.view for gates in self.stacks.values())]

    def with_bias(self, bias: View, **changes: Any) -> "Match":
        build = partial(self.build, bias=True)
        return replace(self, build=build, tensors=self.tensors | {"bias": bias}, **changes)


# Offers the best match first. Later ones serve where another layer already holds a tensor.
Matcher = Callable[["Context", ir.Node], Iterator[Match]]


def unaliased(value: ir.Value | None) -> ir.Value | None:
    """The value behind nodes that change nothing."""
    while value is not None and keeps_value(node := value.producer()) and node is not None:
        value = node.inputs[0]
    return value


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    value = unaliased(value)
    node = None if value is None else value.producer()
    return node if is_standard(node, *op_types) else None


def only_reader(value: ir.Value, *op_types: str) -> tuple[ir.Node, ir.Value | None] | None:
    """The one node that reads a value, in the same graph, and its other operand."""
    while len(value.uses()) == 1 and not value.is_graph_output():
        ((node, index),) = value.uses()
        if node.graph is not value.graph:
            break
        if keeps_value(node):
            value = node.outputs[0]
        elif is_standard(node, *op_types) and "broadcast" not in node.attributes:
            return node, node.inputs[1 - index] if len(node.inputs) == 2 else None
        else:
            break
    return None


def rank_of(value: ir.Value | None) -> int | None:
    """The rank in every call, if it is certain. Reading keeps declared shapes out of `shape`."""
    return None if value is None or value.shape is None else len(value.shape)


def expected_shape(value: ir.Value | None) -> list[Any]:
    """What the file leads one to expect. It may choose between matches that are both right."""
    return [] if value is None else list(value.meta.get("expected_shape") or value.shape or [])


def raised_to(rank: int, x: ir.Value | None) -> list[Step]:
    """What broadcasting against a tensor of this rank does to a result with the rank of `x`."""
    return [step("Expand", [1] * rank)] if rank > (rank_of(x) or 1) else []


def trimmed(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without its leading ones, but for the last size."""
    start = next((index for index, size in enumerate(shape) if size != 1), len(shape) - 1)
    return tuple(shape[start:])


class Context:
    def __init__(
        self, graph: ir.Graph, in_file: Sequence[ir.TensorProtocol], trainable: Collection[str]
    ) -> None:
        self.stored = collect(graph, in_file)
        self.rule = Rule(graph, self.stored, trainable)
        self._views = views(graph, self.stored)

    def view(self, value: ir.Value | None, *kinds: Kind) -> View | None:
        view = None if value is None else self._views.get(value)
        return view if view and self.rule.kind(view.stored) in (kinds or Kind) else None

    def weight(self, value: ir.Value | None) -> View | None:
        """A tensor that makes its reader a layer."""
        return self.view(value, Kind.WEIGHT)

    def member(self, value: ir.Value | None) -> View | None:
        """A tensor that trains if a layer holds it, such as a bias that is still all zeros."""
        return self.view(value, Kind.WEIGHT, Kind.PATTERN)

    def number(self, value: ir.Value | None) -> float | None:
        """A scalar that does not train, and does not raise the rank of what it meets."""
        item = self.stored.get(unaliased(value))  # type: ignore[arg-type]
        cast = producer(value, "Cast", "CastLike")
        if item is None and cast is not None:  # exporters cast an exponent, rounding nothing
            number = self.number(cast.inputs[0])
            return number if number in (1, 2) else None
        if item is None or item.shape not in ((), (1,)) or self.rule.kind(item) is Kind.WEIGHT:
            return None
        return float(item.tensor.numpy().item())

    def added_bias(self, value: ir.Value) -> tuple[View, ir.Node] | None:
        """The stored tensor that is added to a value before anything else reads it."""
        add, operand = only_reader(value, "Add") or (None, None)
        bias = self.member(operand)
        return (bias, add) if add is not None and bias is not None and bias.shape else None

    def final_readers(self, stored: Stored) -> Counter[ir.Node | None]:
        """Who reads the tensor in any arrangement, and how often. None is a graph's output."""
        found: Counter[ir.Node | None] = Counter()
        pending = list(stored.values)
        for value in pending:
            found.update([None] if value.is_graph_output() else [])
            for node, _ in value.uses():
                if node.outputs[0] in self._views:
                    pending.append(node.outputs[0])
                else:
                    found[node] += 1
        return found
