"""Give values their types and shapes.

Files lie about shapes, and a call may have other sizes than its inputs declare. So `value.shape`
holds only what is true of every call: it follows from the ranks of the inputs, which calls are
checked against, and from the stored tensors. Its sizes are integers or unknown. What the file leads
one to expect is in `meta["expected_shape"]`. Declared element types count where none is inferred.

ONNX infers one node at a time here. So no weight is serialised, a failure loses one node's shapes
only, and a body does not cost a copy of every type around it.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError, infer_node_outputs

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.read import maps
from onnx_fx.frontend.read.corrections import Dims, Known, corrected
from onnx_fx.frontend.read.foreign import infer_foreign, is_mixed_layer_norm
from onnx_fx.frontend.read.limits import MAX_RANK
from onnx_fx.frontend.read.schemas import Schema, find_schema, formal_at, kind_of
from onnx_fx.ops.registry import is_standard

_UNKNOWN: Known = None, None
# Larger constants are data, which no shape depends on.
_MAX_READ_ELEMENTS = 64
_MAX_SIZE = 2**31


def _dims(shape: ir.Shape | None) -> Dims:
    if shape is None or len(shape) > MAX_RANK:
        return None
    return tuple(n if isinstance(n, int) and 0 <= n < _MAX_SIZE else None for n in shape)


def _usable(onnx_type: Any) -> Any:
    if isinstance(onnx_type, ir.TensorType | ir.SparseTensorType):
        return ir.TensorType(onnx_type.dtype) if onnx_type.dtype else None
    return onnx_type


def _either(a: Known, b: Known) -> Known:
    """What holds for a value that may be one or the other."""
    onnx_type = b[0] if a[0] is None or isinstance(b[0], ir.OptionalType) else a[0]
    if a[1] is None or b[1] is None or len(a[1]) != len(b[1]):
        return onnx_type, None
    return onnx_type, tuple(m if m == n else None for m, n in zip(a[1], b[1]))


def _with_axis(row: Known, axis: int) -> Known:
    if row[1] is None or not -len(row[1]) - 1 <= axis <= len(row[1]):
        return row[0], None
    axis %= len(row[1]) + 1
    return row[0], (*row[1][:axis], None, *row[1][axis:])


def _without_axis(whole: Known, axis: int) -> Known:
    if whole[1] is None or not -len(whole[1]) <= axis < len(whole[1]):
        return whole[0], None
    axis %= len(whole[1])
    return whole[0], whole[1][:axis] + whole[1][axis + 1 :]


def _type_proto(known: Known) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    ir.serde.serialize_type_into(proto, known[0])
    if known[1] is not None and known[0].dtype is not None:
        ir.serde.serialize_shape_into(proto, ir.Shape(known[1]))
        inner = proto
        while (kind := inner.WhichOneof("value")) != "tensor_type":
            inner = getattr(inner, kind).elem_type
        inner.tensor_type.shape.SetInParent()  # or a scalar would have no shape
    maps.restore_map(proto)
    return proto


def _from_proto(proto: onnx.TypeProto) -> Known:
    for holder in (proto, proto.sequence_type.elem_type):
        if holder.HasField("map_type"):
            maps.hide_map(holder)
    onnx_type = ir.serde.deserialize_type_proto_for_type(proto)
    return _usable(onnx_type), _dims(ir.serde.deserialize_type_proto_for_shape(proto))


def _ask_onnx(node: ir.Node, schema: Schema, inputs: list[Known], data: list[Any]) -> list[Known]:
    """Empty if ONNX finds fault with the node, which may be in a branch that is never taken."""
    names = ["" if value is None else f"in{i}" for i, value in enumerate(node.inputs)]
    # ONNX infers all outputs or none of some operators, so omitted ones are named too.
    outputs = [f"out{i}" for i in range(len(node.outputs))]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    try:
        found = infer_node_outputs(
            schema.original,
            proto,
            {name: _type_proto(known) for name, known in zip(names, inputs) if name},
            {name: ir.serde.serialize_tensor(t) for name, t in zip(names, data) if t is not None},
        )
        return [_from_proto(found[name]) if name in found else _UNKNOWN for name in outputs]
    except (InferenceError, onnx.checker.ValidationError, ValueError, IndexError, RuntimeError):
        return []


def _check_kinds(node: ir.Node, schema: Schema, inputs: list[Known]) -> None:
    for index, (onnx_type, _) in enumerate(inputs):
        if (kind := kind_of(onnx_type)) is None:
            continue
        if kind not in (formal := formal_at(schema.inputs, index)).kinds:
            allowed = " or ".join(sorted(formal.kinds))
            raise ModelError(
                f"{graphs.place(node)}: the input {formal.name!r} takes {allowed}, not {kind}"
            )


def _bind_types(node: ir.Node, schema: Schema, inputs: list[Known]) -> dict[str | None, Any]:
    """The type for each of the schema's type names. torch would quietly promote a mixture."""
    bound: dict[str | None, Any] = {}
    for index, (onnx_type, _) in enumerate(inputs):
        if not isinstance(onnx_type, ir.TensorType):
            continue
        name = formal_at(schema.inputs, index).type_name
        if name and (first := bound.setdefault(name, onnx_type)) != onnx_type:
            raise ModelError(
                f"{graphs.place(node)}: its inputs must have one type, not {first} and {onnx_type}"
            )
    return bound


def _small_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size > _MAX_READ_ELEMENTS or tensor.dtype.is_string():
        return None
    return tensor


class _Inference:
    def __init__(self, believe_file: bool) -> None:
        self.known: dict[ir.Value, Known] = {}
        self._believe_file = believe_file
        self._answers: dict[Any, list[Known]] = {}

    def _get(self, value: ir.Value | None) -> Known:
        return _UNKNOWN if value is None else self.known[value]

    def _set(self, value: ir.Value, known: Known) -> None:
        onnx_type, dims = known
        stated = _dims(value.meta.get("expected_shape")) if self._believe_file else None
        if stated is not None and (dims is None or len(dims) == len(stated)):
            dims = tuple(n if m is None else m for m, n in zip(dims or stated, stated))
        self.known[value] = onnx_type or _usable(value.type), dims

    def graph(self, graph: ir.Graph, inputs: list[Known]) -> list[Known]:
        for value in graph.initializers.values():
            self.known[value] = value.type, _dims(value.shape)
        for value, known in zip(graph.inputs, inputs):
            # A plain value may start a carried optional.
            is_optional = isinstance(value.type, ir.OptionalType)
            self._set(value, (value.type, known[1]) if is_optional else known)
        for node in graph:
            found = self._node(node, list(map(self._get, node.inputs)))
            for index, output in enumerate(node.outputs):
                self._set(output, found[index] if index < len(found) else _UNKNOWN)
        return list(map(self._get, graph.outputs))

    def _node(self, node: ir.Node, inputs: list[Known]) -> list[Known]:
        if is_standard(node, "Identity"):
            return inputs
        schema = find_schema(node)
        bodies = [body for _, body in graphs.bodies(node)]
        if schema:
            _check_kinds(node, schema, inputs)
        if schema and node.op_type in graphs.CONTROL_FLOW:
            return getattr(self, f"_{node.op_type.lower()}")(node, inputs, *bodies[:2])
        for body in bodies:
            self.graph(body, [_UNKNOWN] * len(body.inputs))
        if bodies:
            return []
        if schema is None or is_mixed_layer_norm(node, inputs):
            return infer_foreign(node, inputs)
        return self._operator(node, schema, inputs)

    def _operator(self, node: ir.Node, schema: Schema, inputs: list[Known]) -> list[Known]:
        bound = _bind_types(node, schema, inputs)
        data = list(map(_small_tensor, node.inputs))
        question = (
            schema.original,
            len(node.outputs),
            tuple((repr(onnx_type), dims) for onnx_type, dims in inputs),
            tuple(value is None for value in node.inputs),
            tuple(None if tensor is None else tensor.tobytes() for tensor in data),
            tuple((name, _hashable(a)) for name, a in node.attributes.items()),
        )
        if question not in self._answers:
            found: list[Known] = []
            if all(known[0] for known, v in zip(inputs, node.inputs) if v is not None):
                shapeless: list[Known] = [(onnx_type, None) for onnx_type, _ in inputs]
                found = _ask_onnx(node, schema, inputs, data)
                found = found or _ask_onnx(node, schema, shapeless, [])
            found = corrected(node, inputs, found)
            self._answers[question] = [
                (onnx_type or _stated_type(node, schema, index, bound), dims)
                for index, (onnx_type, dims) in enumerate(found or [_UNKNOWN] * len(node.outputs))
            ]
        return self._answers[question]

    def _if(self, node: ir.Node, inputs: list[Known], *branches: ir.Graph) -> list[Known]:
        return list(map(_either, *(self.graph(branch, []) for branch in branches)))

    def _carry(
        self, body: ir.Graph, before: list[Known], state: list[Known], after: list[Known]
    ) -> tuple[list[Known], list[Known]]:
        """The state and the rows of a loop, with what holds for the state on every trip."""
        carried = body.inputs[len(before) :][: len(state)]
        first = len(before) // 2  # a Loop's body takes two values and returns one before its state
        # Starting from the last visit's result keeps nested loops from multiplying the rounds.
        state = [_either(new, self.known.get(value, new)) for value, new in zip(carried, state)]
        for remaining in reversed(range(4)):
            results = self.graph(body, [*before, *state, *after])[first:]
            widened = list(map(_either, state, results))
            if [dims for _, dims in widened] == [dims for _, dims in state]:
                break
            state = widened if remaining > 1 else [(onnx_type, None) for onnx_type, _ in widened]
        # After a trip an optional has the type that the body returns.
        final = [(new[0] or old[0], old[1]) for old, new in zip(state, results)]
        return final, results[len(state) :]

    def _loop(self, node: ir.Node, inputs: list[Known], body: ir.Graph, *_: Any) -> list[Known]:
        # The counter and the condition get the rank that the body declares.
        counters: list[Known] = [
            (ir.TensorType(dtype), (1,) * len(value.meta.get("expected_shape") or ()))
            for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL))
        ]
        state, rows = self._carry(body, counters, inputs[2:], [])
        return state + [_with_axis(row, 0) for row in rows]

    def _scan(self, node: ir.Node, inputs: list[Known], body: ir.Graph, *_: Any) -> list[Known]:
        batched = node.version == 8
        if batched:
            inputs = [_without_axis(known, 0) for known in inputs[1:]]
        count = node.attributes["num_scan_inputs"].as_int()
        axes = [*node.attributes.get_ints("scan_input_axes", ()), *[0] * count]
        scanned = list(map(_without_axis, inputs[-count:], axes))
        state, rows = self._carry(body, [], inputs[:-count], scanned)
        axes = [*node.attributes.get_ints("scan_output_axes", ()), *[0] * len(rows)]
        results = state + list(map(_with_axis, rows, axes))
        return [_with_axis(known, 0) for known in results] if batched else results

    def _sequencemap(
        self, node: ir.Node, inputs: list[Known], body: ir.Graph, *_: Any
    ) -> list[Known]:
        elements = [
            (_usable(held.elem_type) if isinstance(held, ir.SequenceType) else held, dims)
            for held, dims in inputs
        ]
        unknown = ir.TensorType(ir.DataType.UNDEFINED)
        return [(ir.SequenceType(row or unknown), dims) for row, dims in self.graph(body, elements)]


def _hashable(attribute: ir.Attr) -> Any:
    return repr(attribute) if attribute.type == ir.AttributeType.TYPE_PROTO else attribute.value


def _stated_type(node: ir.Node, schema: Schema, index: int, bound: dict[str | None, Any]) -> Any:
    """An output's type where ONNX infers none, as after an operator that it does not know."""
    if node.op_type == "Cast" and node.attributes["to"].value in set(ir.DataType):
        return _usable(ir.TensorType(ir.DataType(node.attributes["to"].value)))
    formal = formal_at(schema.outputs, index)
    return bound.get(formal.type_name) or formal.only_type


def _collects_rows(graph: ir.Graph) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in graphs.all_nodes(graph))


def _shape(dims: Dims) -> ir.Shape | None:
    return None if dims is None else ir.Shape(dims)


def _checked_inputs(graph: ir.Graph) -> list[Known]:
    """What every call is checked for: the rank of each tensor."""
    inputs: list[Known] = []
    for value in graph.inputs:
        held = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        declared = _dims(value.meta.get("expected_shape"))
        is_checked = declared is not None and isinstance(_usable(held), ir.TensorType)
        inputs.append((None, (None,) * len(declared or ()) if is_checked else None))
    return inputs


def expected_shapes(graph: ir.Graph) -> dict[ir.Value, Dims]:
    """The sizes in a call whose inputs are as the file declares them."""
    expectations = _Inference(believe_file=True)
    expectations.graph(graph, _checked_inputs(graph))
    return {value: dims for value, (_, dims) in expectations.known.items()}


def infer(graph: ir.Graph) -> None:
    facts = _Inference(believe_file=False)
    facts.graph(graph, _checked_inputs(graph))
    # A loop without trips has no row to take a shape from.
    if _collects_rows(graph):
        for value, dims in expected_shapes(graph).items():
            value.meta["expected_shape"] = _shape(dims)
    for value, (onnx_type, dims) in facts.known.items():
        if value.const_value is None:
            value.type, value.shape = onnx_type, _shape(dims)
