"""A file's graph as a valid one, whatever `load` forgave in it."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.opsets import earliest_like_newest, is_retired
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.origin import contents
from onnx_fx.frontend.read.external import attach_external_data
from onnx_fx.frontend.read.inference import infer
from onnx_fx.frontend.read.inlining import inlined
from onnx_fx.frontend.read.protos import messages, to_ir

# Earlier versions list every initializer as an input.
_LOWEST_IR_VERSION = 4


def _hides_a_name(graph: onnx.GraphProto, outer: set[str]) -> bool:
    """ONNX forbids it, but the checker lets a body's inputs and initializers do it."""
    own = {value.name for value in [*graph.input, *graph.initializer]}
    bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    visible = outer | own | {name for node in graph.node for name in node.output} if bodies else own
    return not own.isdisjoint(outer) or any(_hides_a_name(body, visible) for body in bodies)


def is_valid(recorded: bytes) -> bool:
    """Whether ONNX's checker accepts the model that a module remembers."""
    model = onnx.ModelProto.FromString(recorded)
    if any(
        isinstance(m, onnx.NodeProto) and is_retired(m.domain, m.op_type) for m in messages(model)
    ):
        return False
    for place in contents.places(model).values():
        place.ClearField("external_data")
        place.data_location = place.EXTERNAL
        place.external_data.add(key="location", value="#")  # the checker's mark for "in memory"
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    return not _hides_a_name(model.graph, set())


def read_inlined(path: Path) -> ir.Model:
    """The file with its names resolved and its functions inlined, as `load` does both."""
    original = to_ir(onnx.load(path, load_external_data=False))
    attach_external_data(original, lambda _: path)
    if original.opset_imports and not {"", "ai.onnx"} & original.opset_imports.keys():
        original.opset_imports[""] = earliest_like_newest(graphs.all_nodes(original.graph))
    model = inlined(original)
    model.ir_version = max(original.ir_version, _LOWEST_IR_VERSION)
    model.metadata_props.update(original.metadata_props)
    for node in graphs.all_nodes(model.graph):
        if node.op_identifier() in original.functions:
            raise UnsupportedError(f"a supplied operator replaces the function {node.op_type!r}")
    return model


def _shape(declared: ir.Shape | None, facts: ir.Shape | None, keeps_sizes: bool) -> ir.Shape | None:
    """The declared shape, as far as it agrees with what holds in every call."""
    if declared is None or (facts is not None and len(facts) != len(declared)):
        return facts
    dims = [n if not isinstance(n, int) or (keeps_sizes and n >= 0) else None for n in declared]
    return ir.Shape([m if isinstance(m, int) else n for m, n in zip(facts or dims, dims)])


def tidy(model: ir.Model, has_declared_sizes: bool) -> None:
    """Sort an inlined model, and leave shapes only where graphs must declare them.

    `has_declared_sizes` is False if the sizes that loops and branches declare may be untrue now.
    """
    main = model.graph
    main.sort()
    graphs.drop_dead_nodes(main)
    ends = [value for graph in graphs.all_graphs(main) for value in [*graph.inputs, *graph.outputs]]
    declared = {value: (value.type, value.meta.get("expected_shape")) for value in ends}
    common.RemoveUnusedOpsetsPass()(model)
    infer(main)
    for node in graphs.all_nodes(main):
        for value in node.outputs:
            if value not in declared:
                value.shape = None
    # Searches read their settings from the sizes that their decoders declare.
    control = [node for node in graphs.all_nodes(main) if node.op_type in graphs.CONTROL_FLOW]
    steps = {body for node in control for _, body in graphs.bodies(node)}
    for value, (kind, shape) in declared.items():
        if value.const_value is not None:
            continue
        if kind is not None and not isinstance(kind, ir.TensorType):
            value.type = kind
        value.shape = _shape(shape, value.shape, has_declared_sizes or value.graph not in steps)
