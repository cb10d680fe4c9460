"""Stage 2: small passes that turn exporters' idioms into forms that convert well."""

import onnx_ir as ir

from onnx_fx import graphs

_PASSES = ()


def rewrite(model: ir.Model) -> None:
    for run_pass in _PASSES:
        run_pass(model.graph)
        graphs.drop_dead_nodes(model.graph)
