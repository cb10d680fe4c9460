"""Copy a model's graph, with its functions inlined and its Constant nodes as initializers.

Names are resolved here, once; later stages follow values. The copy shares tensor objects with the
original. Declared types are copied too, and declared shapes go to `meta["expected_shape"]`.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.frontend.read.limits import MAX_CALL_DEPTH, MAX_INLINED_NODES, MAX_NESTING
from onnx_fx.frontend.read.protos import TOO_DEEP
from onnx_fx.ops import registry

_NEWEST = {domain: span[1] for domain, span in onnx.defs.C.schema_version_map().items()}
_TOO_MANY = f"its functions expand to more than {MAX_INLINED_NODES} nodes, which is the limit"
_CONSTANT_FORMS = {
    ("value_int", ir.AttributeType.INT): np.int64,
    ("value_ints", ir.AttributeType.INTS): np.int64,
    ("value_float", ir.AttributeType.FLOAT): np.float32,
    ("value_floats", ir.AttributeType.FLOATS): np.float32,
    ("value_string", ir.AttributeType.STRING): object,
    ("value_strings", ir.AttributeType.STRINGS): object,
}
# Each with its scope, since a graph that is passed to a function reads the values around the call.
_Attributes = Mapping[str, tuple[ir.Attr, "_Scope"]]


@dataclass(frozen=True)
class _Scope:
    """What the names in one graph, or in one call of a function, refer to."""

    values: ChainMap[str, ir.Value | None]
    opsets: Mapping[str, int]
    attributes: _Attributes = field(default_factory=dict)
    prefix: str = ""


@dataclass(frozen=True)
class _Site:
    """Where new nodes go."""

    graph: ir.Graph
    path: str = ""
    nesting: int = 0
    calls: int = 0
    siblings: tuple[ir.Graph, ...] = ()  # the original bodies of the node that holds `graph`


def _opsets(imports: Mapping[str, int]) -> dict[str, int]:
    return {"" if domain == "ai.onnx" else domain: version for domain, version in imports.items()}


def _version(node: ir.Node, opsets: Mapping[str, int]) -> int:
    newest = _NEWEST.get(node.domain)
    # Like onnxruntime, excuse a missing import, unless the model has none at all.
    version = opsets.get(node.domain, (newest or 1) if node.domain or opsets else 0)
    if not 0 < version < 2**31:
        raise ModelError(f"it imports no valid opset of the domain {node.domain or 'ai.onnx'!r}")
    if newest is not None and version > newest:
        raise UnsupportedError(
            f"it needs opset {version} of {node.domain or 'ai.onnx'!r}, and the newest known is "
            f"{newest}; upgrade onnx and onnx_fx, or export with an older opset"
        )
    return version


def _is_supplied(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """A user's definition comes before the file's."""
    defined_since = registry.SUPPLIED.get((node.domain, node.op_type), ())
    return any(since <= _version(node, opsets) for since in defined_since)


def _constant(attributes: list[ir.Attr], place: str) -> ir.TensorProtocol:
    if len(attributes) == 1:
        (attribute,) = attributes
        if (attribute.name, attribute.type) == ("value", ir.AttributeType.TENSOR):
            return attribute.value
        dtype = _CONSTANT_FORMS.get((attribute.name, attribute.type))
        if dtype is not None and not isinstance(attribute.value, bytes):
            return ir.serde.TensorProtoTensor(
                onnx.numpy_helper.from_array(np.array(attribute.value, dtype))
            )
    names = [attribute.name for attribute in attributes]
    raise ModelError(f"{place} needs one attribute that holds its value, but has {names}")


def _yields(name: str, outer: _Scope, site: _Site) -> bool:
    """Whether a body's initializer gives way to an outer value of the same name.

    ONNX forbids the clash. In onnxruntime the initializer wins, unless the outer value is not
    stored and another body of the same node reads it.
    """
    value = outer.values.get(name)
    if value is None or value.const_value is not None:
        return False
    for body in site.siblings:
        inside = graphs.all_graphs(body)
        read = (v for graph in inside for node in graph for v in node.inputs if v is not None)
        if any(v.name == name and v.graph not in inside for v in read):
            return True
    return False


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._functions = {
            ("" if domain == "ai.onnx" else domain, name, overload): function
            for (domain, name, overload), function in model.functions.items()
        }
        self._sizes: dict[ir.Function, int] = {}
        self._inlined = 0
        self._name_counts: dict[str, int] = {}
        # Before version 3 there were no imports.
        default = {"": 1} if model.ir_version < 3 and not model.opset_imports else {}
        self.opsets = default | _opsets(model.opset_imports)
        self.versions: dict[str, int] = {}

    def _function(self, node: ir.Node, opsets: Mapping[str, int]) -> ir.Function | None:
        function = self._functions.get(node.op_identifier())
        return None if function is None or _is_supplied(node, opsets) else function

    def check_expansion(self, graph: ir.Graph, callers: tuple[ir.Function, ...] = ()) -> int:
        """How many nodes the graph's calls expand to, counted without expanding them."""
        total = 0
        for node in graphs.all_nodes(graph) if self._functions else []:
            function = self._functions.get(node.op_identifier())
            if function in callers:
                raise ModelError(f"the function {node.op_type!r} is recursive")
            if function is not None and function not in self._sizes:
                _check_call_depth(len(callers))
                self._sizes[function] = self.check_expansion(function.graph, (*callers, function))
            total += bool(callers) + (0 if function is None else self._sizes[function])
        if total > MAX_INLINED_NODES:
            raise UnsupportedError(_TOO_MANY)
        return total

    def _value(self, source: ir.Value, scope: _Scope) -> ir.Value:
        name = source.name and scope.prefix + source.name
        if name and scope.prefix:
            count = self._name_counts[name] = self._name_counts.get(name, 0) + 1
            name = name if count == 1 else f"{name}_{count}"
        value = ir.Value(name=name or "", type=source.type)
        value.meta["expected_shape"] = source.shape
        return value

    def _store(self, graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        while not value.name or value.name in graph.initializers:
            value.name = f"{value.name}_{len(graph.initializers)}"
        value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
        value.shape = ir.Shape(tensor.shape.numpy())
        graph.register_initializer(value)

    def _lookup(self, source: ir.Value | None, scope: _Scope, reader: str) -> ir.Value | None:
        if source is None:
            return None
        try:
            return scope.values[source.name or ""]
        except KeyError:
            raise ModelError(f"{reader} needs {source.name!r}, which nothing defines") from None

    def graph(self, source: ir.Graph, outer: _Scope, site: _Site) -> ir.Graph:
        if site.nesting > MAX_NESTING:
            raise UnsupportedError(TOO_DEEP)
        graph, scope = site.graph, replace(outer, values=outer.values.new_child())
        for value in source.inputs:
            if value.const_value is None:
                graph.inputs.append(copy := self._value(value, scope))
                scope.values[value.name or ""] = copy
        for name, value in source.initializers.items():
            if value.const_value is not None and not _yields(name, outer, site):
                self._store(graph, copy := self._value(value, scope), value.const_value)
                scope.values[name] = copy
        self._nodes(source, scope, site)
        for output in source.outputs:
            found = self._lookup(output, scope, f"{site.path}the graph's output")
            if found is None or (output.name or "") not in scope.values.maps[0]:
                found = self._pass_on(found, self._value(output, scope), site)
            graph.outputs.append(found)
        return graph

    def _pass_on(self, value: ir.Value | None, output: ir.Value, site: _Site) -> ir.Value:
        if value is None:
            raise ModelError(f"{site.path}{output.name!r} is a function's input that was omitted")
        node = ir.Node("", "Identity", [value], outputs=[output], name="", version=_NEWEST[""])
        node.meta["place"] = site.path + graphs.label(node)
        site.graph.append(node)
        return output

    def _nodes(self, source: ir.Graph, scope: _Scope, site: _Site) -> None:
        # All results exist before any node does, since the nodes may be in any order.
        own = scope.values.maps[0]
        for node in source:
            for output in node.outputs:
                if output.name and output.name not in own:
                    own[output.name] = self._value(output, scope)
        for node in source:
            self._node(node, scope, site)

    def _node(self, source: ir.Node, scope: _Scope, site: _Site) -> None:
        self._inlined += bool(site.calls)
        if self._inlined > MAX_INLINED_NODES:
            raise UnsupportedError(_TOO_MANY)
        place = site.path + graphs.label(source)
        inputs = [self._lookup(value, scope, place) for value in source.inputs]
        outputs = [scope.values.get(v.name or "") or ir.Value(name="") for v in source.outputs]
        given: dict[str, tuple[ir.Attr, _Scope]] = {}
        for name, attribute in source.attributes.items():
            if not attribute.is_ref():
                given[name] = attribute, scope
            elif not scope.prefix:
                raise ModelError(f"{place}: {name!r} refers to an attribute outside any function")
            elif found := scope.attributes.get(attribute.ref_attr_name or ""):
                given[name] = found
        if (function := self._function(source, scope.opsets)) is not None:
            prefix = f"{scope.prefix}{source.name or source.op_type}/"
            inner = _Scope(ChainMap(), self.opsets | _opsets(function.opset_imports), given, prefix)
            site = replace(site, path=f"{place} > ", calls=site.calls + 1)
            self._call(function, inputs, outputs, inner, site)
            return
        version = _version(source, scope.opsets)
        self.versions.setdefault(source.domain, version)
        attributes = [self._attribute(name, given, site, place) for name in given]
        if (source.domain, source.op_type) == ("", "Constant"):
            if inputs or len(outputs) != 1:
                raise ModelError(f"{place} must have no inputs and one output")
            self._store(site.graph, outputs[0], _constant(attributes, place))
            return
        node = ir.Node(
            source.domain,
            source.op_type,
            inputs,
            attributes,
            outputs=outputs,
            name=scope.prefix + source.name if source.name else "",
            version=version,
            metadata_props=dict(source.metadata_props),
        )
        node.meta["place"] = place
        site.graph.append(node)

    def _attribute(self, name: str, given: _Attributes, site: _Site, place: str) -> ir.Attr:
        attribute, scope = given[name]
        if attribute.type == ir.AttributeType.GRAPH:
            source, path = attribute.as_graph(), f"{place} > {name} > "
            siblings = tuple(a.value for a, _ in given.values() if a.type == attribute.type)
            body = _Site(_empty(source), path, site.nesting + 1, site.calls, siblings)
            return ir.AttrGraph(name, self.graph(source, scope, body))
        if attribute.name == name:
            return attribute
        return ir.Attr(name, attribute.type, attribute.value)

    def _call(
        self,
        function: ir.Function,
        inputs: list[ir.Value | None],
        outputs: list[ir.Value],
        scope: _Scope,
        site: _Site,
    ) -> None:
        _check_call_depth(site.calls - 1)
        place = site.path.removesuffix(" > ")
        if len(inputs) > len(function.inputs) or len(outputs) > len(function.outputs):
            raise ModelError(f"{place} has more inputs or outputs than its function")
        if unknown := scope.attributes.keys() - function.attributes.keys():
            raise ModelError(f"{place}: the function has no attribute {min(unknown)!r}")
        defaults = {n: (a, scope) for n, a in function.attributes.items() if a.value is not None}
        scope = replace(scope, attributes={**defaults, **scope.attributes})
        omitted = [None] * (len(function.inputs) - len(inputs))
        scope.values.update(zip([v.name or "" for v in function.inputs], inputs + omitted))
        # The function's nodes produce the call's outputs themselves, which so keep their names.
        copied = []
        for formal, output in zip(function.outputs, outputs):
            if output.name and formal.producer() is not None and formal.name not in scope.values:
                scope.values[formal.name or ""] = output
                output.type = output.type or formal.type
            elif output.name:
                copied.append((formal, output))
        self._nodes(function.graph, scope, site)
        for formal, output in copied:
            self._pass_on(self._lookup(formal, scope, place), output, site)


def _check_call_depth(callers: int) -> None:
    if callers >= MAX_CALL_DEPTH:
        raise UnsupportedError(f"its functions call each other over {MAX_CALL_DEPTH} levels deep")


def _empty(source: ir.Graph) -> ir.Graph:
    return ir.Graph([], [], nodes=[], name=source.name)


def inlined(model: ir.Model) -> ir.Model:
    inliner = _Inliner(model)
    inliner.check_expansion(model.graph)
    graph = inliner.graph(
        model.graph, _Scope(ChainMap(), inliner.opsets), _Site(_empty(model.graph))
    )
    graph.opset_imports.update(inliner.versions | inliner.opsets)
    return ir.Model(graph, ir_version=model.ir_version, producer_name=model.producer_name)
