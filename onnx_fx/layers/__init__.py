"""Stage 3: settle the module tree.

The root of the tree owns every weight and layer, under one `state_dict` key each. Bodies own none:
they are handed what they use on each call. In the graph this stage leaves two kinds of node, both
in the internal domain and with a `path` attribute:

- `Weight() -> value` reads the parameter or buffer at `path`.
- `Layer(*inputs) -> outputs` calls the module at `path`. An omitted input is passed as None, and a
  node with several outputs unpacks a tuple.

Initializers that remain are constants: the converter may fold them or write them as literals.
"""

import onnx_ir as ir
from torch import Tensor, nn

from onnx_fx import dtypes, graphs


def build_tree(model: ir.Model) -> nn.Module:
    tree = nn.Module()
    for graph in graphs.all_graphs(model.graph):
        for name, value in list(graph.initializers.items()):
            stored = value.const_value
            if stored is None or stored.dtype not in dtypes.FLOATS or stored.size <= 1:
                continue
            tensor = dtypes.from_numpy(stored.numpy())
            assert isinstance(tensor, Tensor)
            path = f"weight_{len(tree._parameters)}"
            tree.register_parameter(path, nn.Parameter(tensor))
            read = ir.val(name, stored.dtype, value.shape)
            node = ir.node("Weight", [], {"path": path}, domain=graphs.INTERNAL, outputs=[read])
            del graph.initializers[name]
            graph.insert_before(graph[0], node) if len(graph) else graph.append(node)
            value.replace_all_uses_with(read, replace_graph_outputs=True)
    return tree
