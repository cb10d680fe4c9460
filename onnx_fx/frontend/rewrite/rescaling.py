"""Name the step that turns the sums of MatMulInteger and ConvInteger into values.

Quantisers spell it `Cast(sums) * (a_scale * b_scale)`. As one node it shows that the factors are
scales, not weights, and it is computed in float32 whatever the module's dtype.
"""

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import Writer, made_by, replace
from onnx_fx.ops.registry import is_standard


def fuse_rescaling(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if not is_standard(node, "Mul") or len(node.inputs) != 2:
            continue
        for converted, scale in (node.inputs, node.inputs[::-1]):
            cast = made_by(converted, "Cast")
            if cast is None or not made_by(cast.inputs[0], "MatMulInteger", "ConvInteger"):
                continue
            dtype = cast.attributes.get_int("to")
            if dtype in (dtypes.FLOAT, dtypes.FLOAT16, dtypes.BFLOAT16):
                joint = made_by(scale, "Mul")
                inputs = [cast.inputs[0], *(joint.inputs if joint else [scale])]
                values = Writer.before(node).value("onnx_fx::Rescale", inputs, ir.DataType(dtype))
                values.name, values.shape = node.outputs[0].name, node.outputs[0].shape
                replace(node.outputs[0], values)
                break
