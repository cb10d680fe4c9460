"""Restate nodes in a later opset, since one file has one opset and torch writes 18 or later.

onnx's version converter changes some results, so this does only what is known to keep the meaning.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.ops import registry, retired
from onnx_fx.ops.versions import is_reviewed

# The opset for which torch's translations are written.
TORCH_OPSET = 18
# Before this, operators broadcast by attributes.
_OLDEST = 7
_INPUT_FOR = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}


def _before(node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    assert node.graph is not None
    added = ir.node(op_type, inputs, attributes)
    node.graph.insert_before(node, added)
    return added.outputs[0]


def _constant(node: ir.Node, value: Any) -> ir.Value:
    array = np.asarray(value)
    array = array.astype(np.float32) if array.dtype.kind == "f" else array
    return _before(node, "Constant", value=ir.tensor(array))


def _set(node: ir.Node, **attributes: Any) -> None:
    node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(index + 1, len(node.inputs)))
    node.replace_input_with(index, value)


def _refusal(node: ir.Node) -> UnsupportedError:
    return UnsupportedError(f"{graphs.label(node)} has no equal in later opsets")


def _flatten_around(node: ir.Node) -> None:
    assert node.graph is not None
    axis = node.attributes.get_int("axis", 1)
    _set(node, axis=-1)
    if axis == -1:
        return
    x, y = node.inputs[0], node.outputs[0]
    node.replace_input_with(0, _before(node, "Flatten", x, axis=axis))
    restored = ir.node("Reshape", [None, _before(node, "Shape", x)], {"allowzero": 1})
    node.graph.insert_after(node, restored)
    ir.convenience.replace_all_uses_with(y, restored.outputs[0], replace_graph_outputs=True)
    restored.replace_input_with(0, y)
    restored.outputs[0].type, y.shape = y.type, None


def _batch_norm(node: ir.Node) -> None:
    if not node.attributes.get_int("spatial", 1) or any(map(graphs.is_used, node.outputs[1:])):
        raise _refusal(node)
    node.attributes.pop("spatial", None)
    node.resize_outputs(1)


def _split(node: ir.Node) -> None:
    if graphs.input_at(node, 1) is None and not {"split", "num_outputs"} & set(node.attributes):
        _set(node, num_outputs=len(node.outputs))


def _resize(node: ir.Node) -> None:
    if node.attributes.get_string("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise _refusal(node)
    if graphs.input_at(node, 3) is not None:  # the scales were an empty tensor
        node.replace_input_with(2, None)


def _upsample(node: ir.Node) -> None:
    if "scales" not in node.attributes:
        _set_input(node, 2, node.inputs[1])
        node.replace_input_with(1, None)
    node.op_type = "Resize"
    _set(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _resize_10(node: ir.Node) -> None:
    if node.attributes.get_string("mode", "nearest") == "nearest":
        scales = ir.convenience.get_const_tensor(node.inputs[1])  # type: ignore[arg-type]
        if scales is None or (scales.numpy() < 1).any():  # shrinking rounded the other way
            raise _refusal(node)
    _upsample(node)


def _erf(node: ir.Node) -> None:
    """Opset 13 dropped the integer types."""
    if (dtype := node.outputs[0].dtype) is not None and dtype.is_integer():
        raise _refusal(node)


def _layer_norm(node: ir.Node) -> None:
    """Before opset 17 it was onnxruntime's, whose result has the type of the scale."""
    x, scale = (value and value.dtype for value in node.inputs[:2])
    if x and scale and x != scale:
        if scale.bitwidth <= x.bitwidth:
            raise _refusal(node)
        node.replace_input_with(0, _before(node, "Cast", node.inputs[0], to=int(scale)))


def _refuse(node: ir.Node) -> None:
    raise _refusal(node)


def _grid_sample(node: ir.Node) -> None:
    _set(node, mode=node.attributes.get_string("mode", "linear").removeprefix("bi"))


# By the opset in which the meaning changed. Each leaves the node right for opset 18 and later.
_CHANGES: dict[str, dict[int, Callable[[ir.Node], None]]] = {
    "BatchNormalization": {14: _batch_norm},
    "DFT": {20: lambda node: _set(node, axis=node.attributes.get_int("axis", 1))},
    "Dropout": {
        12: lambda node: _refuse(node) if any(map(graphs.is_used, node.outputs[1:])) else None
    },
    "Erf": {13: _erf},
    "GridSample": {20: _grid_sample},
    "LayerNormalization": {17: _layer_norm},
    "Resize": {11: _resize_10, 13: _resize},
    "RoiAlign": {16: lambda node: _set(node, coordinate_transformation_mode="output_half_pixel")},
    "Scan": {9: _refuse},
    "Scatter": {18: lambda node: setattr(node, "op_type", "ScatterElements")},
    "Split": {18: _split},
    "ThresholdedRelu": {10: lambda node: None},
    "Upsample": {18: _upsample},
    **{name: {13: _flatten_around} for name in ("Softmax", "LogSoftmax", "Hardmax")},
}
# Their functions differ between opsets only in taking as inputs what were attributes.
_ONLY_MOVED = ("Clip", "Pad")


def _schema(node: ir.Node, version: int) -> onnx.defs.OpSchema | None:
    with contextlib.suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(node.op_type, version, node.domain)
    return None


def _has_changed(node: ir.Node, old: int, new: int) -> bool:
    before, after = _schema(node, old), _schema(node, new)
    return before is None or after is None or before.since_version != after.since_version


def _attributes_to_inputs(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    names = [parameter.name for parameter in schema.inputs]
    for name in [name for name in node.attributes if name not in schema.attributes]:
        moved = _INPUT_FOR.get((node.op_type, name), name)
        if moved not in names:
            raise _refusal(node)
        found = node.attributes.pop(name).value
        if found == ():  # empty axes meant all axes
            continue
        value = _constant(node, [found] if moved == "K" else found)
        if node.op_type in _ONLY_MOVED and isinstance(found, float):
            value = _before(node, "CastLike", value, node.inputs[0])
        _set_input(node, names.index(moved), value)


def _upgrade(node: ir.Node, old: int, new: int) -> None:
    name, domain = node.op_type, node.domain
    changes = {} if domain else _CHANGES.get(name, {})
    steps = [change for version, change in changes.items() if old < version <= new]
    is_same = registry.find(domain, name, old) is registry.find(domain, name, new)
    if not is_reviewed(domain, name, new) or not (is_same or steps or name in _ONLY_MOVED):
        raise _refusal(node)
    for change in steps:
        change(node)


def is_retired(domain: str, op_type: str) -> bool:
    """Whether ONNX has dropped the operator. onnxruntime runs it up to opset 9."""
    function = registry.find(domain, op_type, TORCH_OPSET)
    return function is not None and function.__module__ == retired.__name__


def _fit_schema(node: ir.Node, version: int) -> None:
    """Mend the forms that `load` forgives at any opset."""
    schema = _schema(node, version)
    if is_retired(node.domain, node.op_type) or (schema is not None and schema.deprecated):
        raise _refusal(node)
    if schema is None or registry.is_supplied(node):
        return
    if node.op_type == "Split":
        _split(node)
    _attributes_to_inputs(node, schema)
    # Exporters pad with omitted inputs, and leave out a Loop's count and condition.
    node.resize_inputs(max(schema.min_input, min(len(node.inputs), schema.max_input)))


def earliest_like_newest(nodes: Sequence[ir.Node]) -> int:
    """An opset for nodes that import none. They mean the newest, which runtimes may not know."""
    newest = onnx.defs.onnx_opset_version()

    def fits(node: ir.Node, version: int) -> bool:
        schema = _schema(node, version)
        functions = [registry.find("", node.op_type, v) for v in (version, newest)]
        return (
            schema is not None
            and functions[0] is functions[1]
            and set(node.attributes) <= set(schema.attributes)
            and len(node.inputs) <= schema.max_input
        )

    standard = [node for node in nodes if not node.domain and _schema(node, newest)]
    versions = range(TORCH_OPSET, newest)
    return next((v for v in versions if all(fits(node, v) for node in standard)), newest)


def newest_opsets(models: Iterable[ir.Model]) -> dict[str, int]:
    opsets = {"": TORCH_OPSET}
    for model in models:
        # A function may import later opsets. Inlining adds Identity nodes of the newest.
        nodes = [node for node in graphs.all_nodes(model.graph) if node.op_type != "Identity"]
        needed = [(node.domain, node.version or 1) for node in nodes]
        for domain, version in [*model.opset_imports.items(), *needed]:
            opsets[domain] = max(version, opsets.get(domain, version))
    return opsets


def upgrade(model: ir.Model, opsets: dict[str, int]) -> None:
    """Raise each opset that the model imports to the given one, if that is later."""
    imported = model.opset_imports
    for node in graphs.all_nodes(model.graph):
        old, new = node.version or imported.get(node.domain), opsets.get(node.domain, 0)
        if old is not None and old < new:
            if not node.domain and old < _OLDEST and _has_changed(node, old, _OLDEST):
                raise _refusal(node)
            _upgrade(node, old, new)
        _fit_schema(node, new)
        node.version = None
    imported.update({d: max(version, opsets.get(d, 0)) for d, version in imported.items()})
