"""Stage 1: from what the user has to a valid, sorted, typed graph without functions."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_fx.read.normalise import normalise
from onnx_fx.read.source import Source, parse

__all__ = ["Source", "read"]


def read(source: Source, outputs: Sequence[str] | None) -> tuple[ir.Model, ir.Model]:
    """The model as the file has it, and a normalised copy that shares its tensor objects."""
    original = parse(source)
    model = original.clone()
    normalise(model, outputs)
    return original, model
