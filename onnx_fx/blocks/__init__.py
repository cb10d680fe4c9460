"""Stage 5, with `blocks=True`: cut the flat graph into the modules that its authors wrote.

`scopes` says which blocks each node is in, `sharing` undoes what exporters merged across blocks,
`calls` finds each call of a block, and `outlining` writes the graphs and builds the modules.
"""

import warnings

from onnx_fx.blocks.dataflow import Dataflow
from onnx_fx.blocks.outlining import Outliner
from onnx_fx.blocks.scopes import Recorded, assign_scopes, record
from onnx_fx.blocks.sharing import unshare
from onnx_fx.runtime.module import OnnxModule

__all__ = ["record", "split_into_blocks"]


def split_into_blocks(module: OnnxModule, recorded: Recorded) -> None:
    if not any(recorded.scopes.values()):
        warnings.warn(
            "blocks=True has no effect, as the file does not say which module each node is from; "
            "torch's exporters have recorded that since torch 1.13",
            stacklevel=4,
        )
        return
    scopes = assign_scopes(module, module.graph, recorded)
    flow = Dataflow(module, module.graph, scopes)
    unshare(module.graph, scopes, flow, recorded)
    Outliner(module, scopes, flow).run()
