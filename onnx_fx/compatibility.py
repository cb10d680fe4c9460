"""`convert`, for code that was written for onnx2torch."""

import dataclasses
import keyword
import operator
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import Tensor, fx

from onnx_fx.common import graphs
from onnx_fx.common.identifiers import Identifiers
from onnx_fx.frontend.loading import build
from onnx_fx.frontend.read import Source
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.function_module import Operator
from onnx_fx.runtime.module import OnnxModule


@pickled_as("OnnxMapping")
class OnnxMapping(NamedTuple):
    """The names of the ONNX values that a module reads and computes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _mapping(node: ir.Node) -> OnnxMapping:
    def names(values: Any) -> tuple[str, ...]:
        return tuple("" if value is None else value.name or "" for value in values)

    return OnnxMapping(names(node.inputs), names(node.outputs))


def _attach_mappings(module: OnnxModule, graph: ir.Graph) -> None:
    # Several calls may serve one node. The last gives its result.
    calls: dict[str, fx.Node] = {}
    for call in module.graph.nodes:
        computes = call.op == "call_function" and call.meta["python_type"] in (Tensor, tuple)
        if call.op == "call_module" or (computes and call.target is not operator.getitem):
            calls[call.meta["onnx_node"]] = call
    mappings = {graphs.place(node): _mapping(node) for node in graph}
    names = Identifiers([*dir(module), *module._modules])
    for place, call in calls.items():
        if callable(call.target):
            module.add_module(path := names.new(call.name), Operator(call.target))
            call.op, call.target = "call_module", path
        module.get_submodule(str(call.target)).onnx_mapping = mappings[place]  # type: ignore[assignment]
    for node in graphs.all_nodes(graph):
        if (node.domain, node.op_type) == (graphs.INTERNAL, "Layer"):
            layer = module.get_submodule(node.attributes["path"].as_string())
            layer.onnx_mapping = _mapping(node)  # type: ignore[assignment]


def _name_inputs(module: OnnxModule, names: list[str]) -> None:
    """Make these the keywords of a call, and the parameters of `forward` where that is safe."""
    nodes = list(module.graph.nodes)
    free = Identifiers([*names, *(node.name for node in nodes)])
    parameters = dict(zip(module.graph.find_nodes(op="placeholder"), names))
    for node in nodes:
        if node.name in names and node.name != parameters.get(node):
            node.name = free.new(node.name)
    in_use = {*module.forward.__globals__, *module.forward.__code__.co_names, "self", "__debug__"}
    for node, name in parameters.items():
        is_safe = name.isascii() and not keyword.iskeyword(name) and name not in in_use
        node.target = name if is_safe and not name.startswith("__") else node.name
    module._inputs = tuple(
        dataclasses.replace(port, name=name, identifier=node.target)
        for port, (node, name) in zip(module._inputs, parameters.items())
    )


def convert(
    onnx_model_or_path: Source, save_input_names: bool = False, attach_onnx_mapping: bool = False
) -> OnnxModule:
    """`load`, with the arguments of `onnx2torch.convert`.

    Args:
        onnx_model_or_path: Anything that `load` takes.
        save_input_names: Whether the inputs keep their ONNX names, which must then be identifiers.
            Otherwise they are `input_1`, `input_2` and so on.
        attach_onnx_mapping: Whether each node of the main graph that computes a tensor is a module
            whose `onnx_mapping` has the ONNX names of its `inputs` and `outputs`.
    """

    def adapt(module: OnnxModule, graph: ir.Graph) -> None:
        names = module.input_names
        if not save_input_names:
            names = [f"input_{number}" for number in range(1, len(names) + 1)]
        if odd := [name for name in names if not name.isidentifier()]:
            raise ValueError(f"the input name {odd[0]!r} is no identifier; onnx_fx.load takes it")
        if attach_onnx_mapping:
            _attach_mappings(module, graph)
        _name_inputs(module, names)
        module.recompile()
        module.eval()

    return build(onnx_model_or_path, None, (), adapt)
