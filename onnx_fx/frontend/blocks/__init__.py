"""Stage 5, with `blocks=True`: cut the flat graph into the modules that its authors wrote.

`scopes` says which blocks each node is in, `sharing` undoes what exporters merged across blocks,
`calls` finds each call of a block, and `outlining` writes the graphs and builds the modules.
"""

import warnings

from torch import fx

from onnx_fx.frontend.blocks.branches import cut_branches
from onnx_fx.frontend.blocks.dataflow import Dataflow
from onnx_fx.frontend.blocks.outlining import Outliner
from onnx_fx.frontend.blocks.scopes import Recorded, assign_scopes, record
from onnx_fx.frontend.blocks.sharing import unshare
from onnx_fx.runtime.control import If
from onnx_fx.runtime.module import OnnxModule

__all__ = ["record", "split_into_blocks"]


def _is_branch_around_blocks(module: OnnxModule, node: fx.Node, recorded: Recorded) -> bool:
    """Whether the node is an If that is in no block, and calls a layer that is in one."""

    def depth(node: fx.Node) -> int:
        return len(recorded.scopes.get(node.meta.get("onnx_node", ""), ()))

    control = module.get_submodule(str(node.target)) if node.op == "call_module" else None
    if not isinstance(control, If) or depth(node):
        return False
    inner = [*control.then_branch.graph.nodes, *control.else_branch.graph.nodes]
    return any(call.target == "__call__" and depth(call) > 1 for call in inner)


def split_into_blocks(module: OnnxModule, recorded: Recorded) -> None:
    if not any(recorded.scopes.values()):
        warnings.warn(
            "blocks=True has no effect, as the file does not say which module each node is from; "
            "torch's exporters have recorded that since torch 1.13",
            stacklevel=4,
        )
        return
    outliner = Outliner(module)

    def cut(graph: fx.Graph) -> fx.Graph:
        scopes = assign_scopes(module, graph, recorded)
        flow = Dataflow(module, graph, scopes)
        unshare(
            graph, scopes, flow, recorded if graph is module.graph else recorded._replace(axes={})
        )
        return outliner.cut(graph, scopes, flow)

    for node in list(module.graph.nodes):
        if _is_branch_around_blocks(module, node, recorded):
            cut_branches(module, node, cut)
    outliner.install(cut(module.graph))
