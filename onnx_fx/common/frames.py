"""Steer where dynamo's graphs begin and end.

Dynamo caches per code object and gives up after eight variants, so a function that all models run
through must never be the top of a compiled frame. It is still inlined when its caller is traced.
"""

import torch

from onnx_fx._torch.dynamo import allows_graph_breaks, graph_break
from onnx_fx._torch.lookup import F, skipped


def not_a_frame(function: F) -> F:
    """The function runs as Python; what it calls may be compiled."""
    return skipped(function, callees=False)


def eager_frame(function: F) -> F:
    """The function runs as Python, and so does all that it calls."""
    return skipped(function, callees=True)


@eager_frame
def prefer_graph_break(reason: str) -> None:
    """Have the caller run between two graphs, unless one graph was asked for."""
    if torch.compiler.is_dynamo_compiling() and allows_graph_breaks():
        graph_break(reason)
