"""Any module as an ONNX file: what is unedited as it was, and the rest as torch traces it."""

import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.deploy.exporting import names
from onnx_fx.deploy.exporting.example import Example
from onnx_fx.deploy.exporting.guard_checks import GuardChecker
from onnx_fx.deploy.exporting.joining import Joiner
from onnx_fx.deploy.exporting.opsets import newest_opsets, upgrade
from onnx_fx.deploy.exporting.originals import Originals, why_traced
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.deploy.exporting.tracing import Trace
from onnx_fx.deploy.files import Staging, staging
from onnx_fx.deploy.save import SMALLEST_EXTERNAL_BYTES, save
from onnx_fx.errors import Error, UnsupportedError
from onnx_fx.frontend.read import to_proto
from onnx_fx.frontend.read.external import replace_tensors, stored_tensors
from onnx_fx.frontend.read.limits import MAX_FILE_BYTES
from onnx_fx.runtime.module import OnnxModule

# The share of a file's 2 GB that tensors may fill. The nodes need the rest.
_ROOM_FOR_TENSORS = 0.9
_TORCH = Path(torch.__file__).parent


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {child: child.training for child in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for child, mode in modes.items():
            child.training = mode


def _cause(error: BaseException) -> str:
    """Torch wraps errors in pages of advice. Ours, or else the innermost, says what is wrong."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    text = str(error).strip().partition("\n")[0]
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        frames = traceback.extract_tb(error.__traceback__)
        last = [f for f in frames if not Path(f.filename).is_relative_to(_TORCH)][-1]
        return f"Python code at {last.filename}:{last.lineno} decides on the values of a tensor"
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _warn_of_other_sizes(shapes: list[Any], given: Sequence[Any], inputs: list[str]) -> None:
    """Warn if the file fixes a size at another number than the example has."""
    for name, shape, value in zip(inputs, shapes, given):
        for axis, (fixed, size) in enumerate(zip(shape or (), getattr(value, "shape", ()))):
            if isinstance(fixed, int) and 0 < fixed != size:
                advice = "; load with dynamic_batch=True to free it" * ((axis, fixed) == (0, 1))
                warnings.warn(
                    f"the file fixes axis {axis} of {name!r} at {fixed}, but the example has "
                    f"{size}, which onnxruntime will refuse{advice}",
                    stacklevel=4,
                )
                return


def _model(example: Example, originals: Originals) -> ir.Model:
    piece = Piece(example, originals.graphs)
    trace = Trace(piece)
    parts = [trace.model, *originals.graphs.values()]
    for part in parts:
        upgrade(part, newest_opsets(parts))
    common.CheckerPass(full_check=True)(trace.model)  # some translations get types wrong
    joiner = Joiner(piece, trace)
    inputs = names.input_names(piece, trace, joiner)
    outputs = names.output_names(piece, trace, joiner, inputs)
    if not outputs:
        raise UnsupportedError("it returns no tensor")
    labels = [*inputs, *(item.port.name for item in piece.entering[len(inputs) :] if item.port)]
    traced = [label for label, item in zip(labels, piece.entering) if item.stand_in is None]
    GuardChecker(piece, trace, traced).check()
    model = joiner.join([originals.graphs[call.model] for call in piece.calls], inputs, outputs)
    names.settle(model, trace.names)
    given = [item.example for item in piece.entering]
    _warn_of_other_sizes([value.shape for value in model.graph.inputs], given, inputs)
    return model


def _commit(model: ir.Model, files: Staging) -> None:
    def move_out(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype.is_string() or tensor.nbytes < SMALLEST_EXTERNAL_BYTES:
            return tensor
        dims = tensor.shape.numpy()
        place = onnx.TensorProto(name=tensor.name, dims=dims, data_type=tensor.dtype)
        files.add_external(place, tensor.nbytes, [tensor.tobytes()])
        return ir.serde.TensorProtoTensor(place)

    if sum(tensor.nbytes for tensor in stored_tensors(model)) > _ROOM_FOR_TENSORS * MAX_FILE_BYTES:
        replace_tensors(model, move_out)
    files.commit(to_proto(model))


def write(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], path: Path) -> None:
    with (
        staging(path) as files,
        tempfile.TemporaryDirectory(prefix=".onnx_fx-", dir=path.parent) as folder,
        _in_eval_mode(module),
        torch.random.fork_rng(devices=[]),
    ):
        example = Example(module, args, kwargs)
        if isinstance(module, OnnxModule) and not has_hooks(module) and not why_traced(module):
            _warn_of_other_sizes(
                [port.shape for port in module._inputs], example.calls[0].given, module.input_names
            )
            return save(module, path)
        originals = Originals(module, Path(folder))
        try:
            model = _model(example, originals)
        except Exception as error:
            reasons = "; ".join(originals.traced.values())
            note = f"\nA loaded model had to be traced, because {reasons}" if reasons else ""
            raise UnsupportedError(f"cannot export the module: {_cause(error)}{note}") from error
        return _commit(model, files)
