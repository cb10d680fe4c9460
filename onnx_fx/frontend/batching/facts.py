"""What holds for a model's values in every call on one row.

A size is a number only if no input can change it, and otherwise an expression in symbols. So two
sizes that compare equal are always equal, and others may or may not be. A run on an example gives
the numbers, once it is known that they are the same for all calls.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import sympy
from onnx.shape_inference import InferenceError, infer_node_outputs

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching import elements, running
from onnx_fx.frontend.batching.elements import any_size, plain
from onnx_fx.frontend.batching.rows import Rows, Shape, are_numbers, is_size
from onnx_fx.frontend.batching.rules import NO_RULE, Call, on_rows, rule_for
from onnx_fx.frontend.batching.shape_rules import changed_axes
from onnx_fx.frontend.conversion.attributes import definition
from onnx_fx.frontend.read.schemas import find_schema
from onnx_fx.frontend.rewrite.editing import made_by
from onnx_fx.ops.registry import TRAITS, is_standard

# None stands for a size of which nothing is known.
Partial = list[Any]


def _reshaped(call: Call) -> Partial:
    x, can_copy = call.inputs[0], not call.node.attributes.get_int("allowzero")
    given = call.elements("shape", 1) or []
    sizes = [x.shape[i] if can_copy and size == 0 else size for i, size in enumerate(given)]
    others = [size for size in sizes if size != -1]
    if -1 in sizes and all(map(is_size, others)) and 0 not in others:
        rest = sympy.Mul(*x.shape) / math.prod(others)
        return [plain(rest) if size == -1 else size for size in sizes]
    return [size if is_size(size) else None for size in sizes]


def _expanded(call: Call) -> Partial:
    def broadcast(a: Any, b: Any) -> Any:
        sizes = {a, b} - {1} or {1}
        return sizes.pop() if len(sizes) == 1 else next(filter(_is_number, sizes), None)

    own, given = call.inputs[0].shape, call.elements("shape", 1) or []
    rank = max(len(own), len(given))
    return list(map(broadcast, *([1] * (rank - len(x)) + [*x] for x in (own, given))))


def _is_number(size: Any) -> bool:
    return isinstance(size, int)


def _ranged(call: Call) -> Partial:
    start, limit, delta = (call.elements("", index) or [None] for index in range(3))
    is_count = (start, delta) == ([0], [1]) and is_size(limit[0])
    return [limit[0] if is_count else None]


def _squeezed(call: Call) -> Partial:
    shape = call.inputs[0].shape
    axes = [axis % len(shape) for axis in call.integers("axes", 1) or ()]
    if not axes and not are_numbers(shape):
        raise UnsupportedError("names no axes, so it would also drop a free axis whose size is 1")
    return [n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1)]


# Operators whose sizes come from the elements of an input, which ONNX cannot follow.
_SHAPES: dict[str, Callable[[Call], Partial]] = {
    "ConstantOfShape": lambda call: call.elements("shape", 0) or [],
    "Expand": _expanded,
    "Range": _ranged,
    "Reshape": _reshaped,
    "Squeeze": _squeezed,
}


class _Analysis:
    def __init__(self, example: running.Example) -> None:
        self._seen = example.seen
        self.facts: dict[str, Rows] = {}
        # The values that are the same in every call.
        self._constants: set[ir.Value] = set()

    def _is_constant(self, x: Rows | None) -> bool:
        return x is None or x.value in self._constants

    def _note(self, value: ir.Value, shape: Shape, known: list[Any] | None = None) -> None:
        self.facts[value.name or ""] = Rows(value, shape, None, known)
        if known is not None and are_numbers(known):
            self._constants.add(value)

    def _note_constant(self, value: ir.Value) -> None:
        shape, array = self._seen[value.name or ""]
        self._note(value, shape, None if array is None else array.ravel().tolist())
        self._constants.add(value)

    def note_varying(self, value: ir.Value, shape: Shape) -> None:
        is_small = self._seen[value.name or ""].array is not None and are_numbers(shape)
        self._note(value, shape, elements.unknown(math.prod(shape)) if is_small else None)

    def _note_alias(self, value: ir.Value, source: ir.Value) -> None:
        self.facts[value.name or ""] = replace(self.facts[source.name or ""], value=value)
        if source in self._constants:
            self._constants.add(value)

    def _ask_onnx(self, call: Call) -> dict[str, Partial]:
        """The shapes that ONNX infers, by the names of the results."""
        node, given = call.node, [x for x in call.inputs if x]
        if (schema := find_schema(node)) is None or not all(x.value.dtype for x in given):
            return {}
        symbols = {str(n): n for x in given for n in x.shape if not _is_number(n)}
        types, data = {}, {}
        for x in given:
            sizes = [n if _is_number(n) else str(n) for n in x.shape]
            types[x.value.name] = onnx.helper.make_tensor_type_proto(x.value.dtype, sizes)
            if self._is_constant(x) and (array := self._seen[x.value.name].array) is not None:
                data[x.value.name] = onnx.numpy_helper.from_array(array)
        try:
            found = infer_node_outputs(schema.original, ir.serde.serialize_node(node), types, data)
        except (InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return {}
        return {
            name: [
                size.dim_value if size.HasField("dim_value") else symbols.get(size.dim_param)
                for size in proto.tensor_type.shape.dim
            ]
            for name, proto in found.items()
            if proto.tensor_type.HasField("shape")
        }

    def _sizes_are_fixed(self, call: Call) -> bool:
        """Whether only values vary, and only in inputs that a rule knows to be mere data."""
        if (found := rule_for(call.node)) is None:
            return False
        return all(
            self._is_constant(x) or (found.takes_batch(index) and are_numbers(x.shape))
            for index, x in enumerate(call.inputs)
        )

    def _shape(self, call: Call, result: ir.Value, inferred: dict[str, Partial]) -> Partial:
        node, seen = call.node, self._seen[result.name or ""].shape
        if is_standard(node, *_SHAPES):
            return _SHAPES[node.op_type](call)
        may_drop = node.op_type == "SplitToSequence" and not node.attributes.get_int("keepdims", 1)
        if may_drop or node.op_type.startswith(("Reduce", "Unsqueeze")):
            call.integers("axes", 1)  # which raises if they vary, and with them perhaps the rank
        sizes, found = inferred.get(result.name or ""), rule_for(node)
        if sizes is not None and len(sizes) == len(seen):
            # A number follows from numbers alone, and ours is right where ONNX's is not.
            sizes = [ours if _is_number(size) else size for size, ours in zip(sizes, seen)]
        elif found is None:
            raise UnsupportedError(NO_RULE)
        else:
            sizes = [None] * len(seen)
        x: Any = call.inputs[0] if call.inputs else None
        if x and (changed := changed_axes(call)) is not None:
            return [sizes[axis] if axis in changed else size for axis, size in enumerate(x.shape)]
        if node.op_type == "SequenceAt" and (split := made_by(node.inputs[0], "SplitToSequence")):
            whole = list(self.facts[split.inputs[0].name].shape)  # type: ignore[union-attr, index]
            axis = split.attributes.get_int("axis", 0) % len(whole)
            return [*whole[:axis], *[None] * (len(seen) == len(whole)), *whole[axis + 1 :]]
        keeps_first = found and found.rewrite is on_rows and found.takes_batch(0) and x
        if keeps_first and seen[:1] == self._seen[x.value.name].shape[:1] and sizes[0] is None:
            sizes[0] = x.shape[0]
        return sizes

    def _operator(self, call: Call) -> None:
        node = call.node
        results = [value for value in node.outputs if value.name in self._seen]
        is_random = TRAITS[definition(node)].random  # type: ignore[index]
        if is_random and node.op_type != "Dropout":
            raise UnsupportedError("is random")
        read = call.inputs[:1] if is_standard(node, "CastLike") else call.inputs
        if all(map(self._is_constant, read)) and not is_random:
            for value in results:
                self._note_constant(value)
            return
        if self._sizes_are_fixed(call):
            shapes = [self._seen[value.name or ""].shape for value in results]
        else:
            inferred = self._ask_onnx(call)
            partial = [self._shape(call, value, inferred) for value in results]
            shapes = [tuple(any_size() if n is None else n for n in shape) for shape in partial]
        known = elements.computed(replace(call, shapes=shapes))
        for index, (value, shape) in enumerate(zip(results, shapes)):
            if known:
                self._note(value, shape, known[index])
            else:
                self.note_varying(value, shape)

    def graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self._note_constant(value)
        for node in graph:
            inputs: list[Any] = [value and self.facts[value.name or ""] for value in node.inputs]
            if is_standard(node, "Identity"):
                self._note_alias(node.outputs[0], node.inputs[0])  # type: ignore[arg-type]
            elif is_standard(node, "If"):
                if not self._is_constant(inputs[0]):
                    raise UnsupportedError(
                        f"{graphs.place(node)} may not take one branch for all calls"
                    )
                taken = "then_branch" if inputs[0].elements[0] else "else_branch"
                self.graph(branch := node.attributes[taken].as_graph())
                for value, result in zip(node.outputs, branch.outputs):
                    self._note_alias(value, result)
            else:
                try:
                    self._operator(Call(node, inputs, []))
                except UnsupportedError as error:
                    raise UnsupportedError(f"{graphs.place(node)} {error}") from None


def find(graph: ir.Graph, example: running.Example, trusts_sizes: bool) -> dict[str, Rows]:
    """The facts by the values' names. With `trusts_sizes`, calls have the declared sizes."""
    analysis = _Analysis(example)
    for value in graph.inputs:
        sizes = [
            n if trusts_sizes and _is_number(n) else None for n in running.declared_shape(value)
        ]
        sizes[:1] = [1] if running.takes_rows(value) else sizes[:1]
        analysis.note_varying(value, tuple(any_size() if n is None else n for n in sizes))
    analysis.graph(graph)
    return analysis.facts
