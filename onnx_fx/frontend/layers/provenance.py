"""What torch's exporters reveal of where a stored tensor came from."""

import enum
import re

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.layers import naming

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_INPUT_SPEC = re.compile(r"^\w+: ([A-Z_]+) target='([^']*)'", re.MULTILINE)
_TRACED_VALUE = re.compile(r"^onnx::|^/.*_output_\d+$")
_TRACED_CONSTANT = re.compile(r"/Constant(_\d+)?_output_0$")


class Origin(enum.Enum):
    PARAMETER = "a parameter, by the exporter's own word"
    FROM_PARAMETER = "computed from a parameter"
    FIXED = "a buffer or a constant, or computed from such alone"
    UNNAMED = "computed from values of which none is known to be a parameter"
    UNKNOWN = "the file does not say"


def _declared(original: ir.Model) -> dict[str, Origin]:
    """The dynamo exporter lists its program's inputs, and its optimiser what it folded."""
    signature = original.graph.metadata_props.get(_SIGNATURE, "")
    kinds = {name: kind for kind, name in _INPUT_SPEC.findall(signature)}
    has_signature = bool(kinds)
    values = [v for graph in graphs.all_graphs(original.graph) for v in graph.initializers.values()]
    kinds |= {v.name: v.metadata_props[_KIND] for v in values if _KIND in v.metadata_props}
    found = {
        name: Origin.PARAMETER if kind == "PARAMETER" else Origin.FIXED
        for name, kind in kinds.items()
        if kind != "USER_INPUT"
    }
    for value in values:
        sources = re.findall(r"'([^']*)'", value.metadata_props.get(_FOLDED_FROM, ""))
        if has_signature and sources and value.name not in found:
            known = {kinds[source] for source in sources if source in kinds}
            origin = Origin.FIXED if known else Origin.UNNAMED
            found[value.name or ""] = Origin.FROM_PARAMETER if "PARAMETER" in known else origin
    return found


class Provenance:
    def __init__(self, original: ir.Model) -> None:
        nodes = graphs.all_nodes(original.graph)
        results = [naming.unmerged(node.outputs[0].name or "") for node in nodes if node.outputs]
        self._declared = _declared(original)
        # Tools that run after the exporter put their own name in `producer_name`.
        self.is_from_torch = (
            original.producer_name == "pytorch"
            or bool(self._declared)
            or any(map(_TRACED_VALUE.search, results))
        )
        self._constant_nodes = {
            node.outputs[0].name for node in nodes if node.op_type == "Constant" and node.outputs
        }
        is_traced = self.is_from_torch and not any(map(naming.has_dynamo_scope, nodes))
        self._traced_state = set(original.graph.initializers) if is_traced else set()
        # Unless the module was frozen first, the TorchScript exporter makes every parameter an
        # initializer, and all else a Constant node.
        self._keeps_parameters_apart = self.is_from_torch and any(
            not _TRACED_CONSTANT.search(name) and value.dtype and value.dtype.is_floating_point()
            for name, value in original.graph.initializers.items()
        )

    def is_traced_state(self, name: str) -> bool:
        """Whether the TorchScript exporter took the tensor from the module's `state_dict`."""
        return name in self._traced_state

    def origin(self, name: str) -> Origin:
        if name in self._declared:
            return self._declared[name]
        plain = naming.unmerged(name)
        is_constant = name in self._constant_nodes and _TRACED_VALUE.search(plain)
        # Simplifiers turn Constant nodes into initializers, and keep their names.
        if self._keeps_parameters_apart and (is_constant or _TRACED_CONSTANT.search(plain)):
            return Origin.FIXED
        return Origin.UNKNOWN
