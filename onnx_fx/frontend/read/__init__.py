"""Stage 1: from what the user has to a valid, sorted, typed graph without functions."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_fx.errors import Error
from onnx_fx.frontend.read.external import attach_external_data
from onnx_fx.frontend.read.inner_inputs import with_inputs
from onnx_fx.frontend.read.normalise import normalised
from onnx_fx.frontend.read.protos import to_ir, to_proto
from onnx_fx.frontend.read.source import Source, describe, to_own_proto

__all__ = ["Source", "read", "to_proto"]


def read(
    source: Source, outputs: Sequence[str] | None, inputs: Sequence[str] | None = None
) -> tuple[ir.Model, ir.Model]:
    """The model as the file has it, and a normalised copy that shares its tensor objects.

    Neither shares anything with the source. In both, sparse tensors are dense, external data is
    behind lazy tensors, and map types are in a form that `to_proto` restores.
    """
    try:
        proto, home = to_own_proto(source)
        original = to_ir(proto)
        attach_external_data(original, home)
        if inputs is not None:
            original = with_inputs(original, inputs)
            if outputs is None:
                outputs = [value.name or "" for value in original.graph.outputs]
        return original, normalised(original, outputs)
    except Error as error:
        error.args = (f"{describe(source)}: {error}",)
        raise
