"""Any module as an ONNX file: what is unedited as it was, and the rest as torch traces it."""

import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from onnx_fx._torch import pytree
from onnx_fx._torch.modules import has_hooks
from onnx_fx.deploy.exporting import names
from onnx_fx.deploy.exporting.comparing import Comparison
from onnx_fx.deploy.exporting.eval_mode import in_eval_mode
from onnx_fx.deploy.exporting.example import Example
from onnx_fx.deploy.exporting.guard_checks import GuardChecker
from onnx_fx.deploy.exporting.joining import Joiner
from onnx_fx.deploy.exporting.opsets import newest_opsets, upgrade
from onnx_fx.deploy.exporting.originals import Originals, has_declared_sizes, why_traced
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.deploy.exporting.ranks import free_ranks
from onnx_fx.deploy.exporting.tidying import is_valid
from onnx_fx.deploy.exporting.tracing import Trace, is_installed
from onnx_fx.deploy.files import Staging, staging
from onnx_fx.deploy.save import SMALLEST_EXTERNAL_BYTES, save
from onnx_fx.errors import Error, InputError, UnsupportedError
from onnx_fx.fallbacks import LOG
from onnx_fx.frontend import origin
from onnx_fx.frontend.origin import contents
from onnx_fx.frontend.read import to_proto
from onnx_fx.frontend.read.external import replace_tensors, stored_tensors
from onnx_fx.frontend.read.limits import MAX_FILE_BYTES
from onnx_fx.runtime.module import OnnxModule

# The share of a file's 2 GB that tensors may fill. The nodes need the rest.
_ROOM_FOR_TENSORS = 0.9
_TORCH = Path(torch.__file__).parent


def _cause(error: BaseException) -> str:
    """Torch wraps errors in pages of advice. Ours, or else the innermost, says what is wrong."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    text = str(error).strip().partition("\n")[0]
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        frames = traceback.extract_tb(error.__traceback__)
        last = [f for f in frames if not Path(f.filename).is_relative_to(_TORCH)][-1]
        place = f"{last.filename}:{last.lineno}"
        if is_installed(place):
            return f"torch cannot trace a size that depends on the values of a tensor, at {place}"
        return f"Python code at {place} decides on the values of a tensor"
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _other_values(x: Tensor) -> Tensor:
    x = x.flip(list(range(x.dim())))
    return 0.75 * x + 0.125 if x.is_floating_point() else x


def _check_whole(piece: Piece, model: ir.Model) -> None:
    """A new layer is traced alone, which is wrong if other code shares state with it."""
    example = piece.example

    def call(*values: Any) -> Any:
        given = dict(zip(piece.positions, values))
        return example.call([given.get(i, leaf) for i, leaf in enumerate(example.leaves)])

    inputs = [example.leaves[position] for position in piece.positions]
    compare = Comparison(call, model, inputs)
    others = pytree.tree_map_only(Tensor, _other_values, inputs)
    if not compare.example_agrees or compare(others) is False:
        raise UnsupportedError("its new layers give other results when they are traced alone")


def _joined(example: Example, originals: Originals) -> ir.Model:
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
    free_ranks(piece, trace.model)
    model = joiner.join([originals.graphs[call.model] for call in piece.calls], inputs, outputs)
    names.settle(model, trace.names)
    if originals.have_new_layers:
        _check_whole(piece, model)
    return model


def _layer(folder: Path, module: nn.Module, args: tuple[Tensor, ...]) -> ir.Model:
    try:
        example = Example(module, args, {})
        return _joined(example, Originals(example, folder, partial(_layer, folder)))
    except Exception as error:
        raise UnsupportedError(f"a new layer cannot be traced alone: {_cause(error)}") from error


def _model(example: Example, folder: Path, traces_layers_alone: bool = True) -> ir.Model:
    originals = Originals(example, folder, partial(_layer, folder) if traces_layers_alone else None)
    for reason in originals.traced.values():
        LOG.info("export traces a loaded model whole, because %s", reason)
    try:
        return _joined(example, originals)
    except Exception as error:
        reasons = "; ".join(originals.traced.values())
        note = f"\nA loaded model had to be traced, because {reasons}" if reasons else ""
        refusal = UnsupportedError(f"cannot export the module: {_cause(error)}{note}")
        if originals.have_new_layers:
            LOG.info("export cannot keep the graph around new layers: %s", _cause(error))
            with suppress(UnsupportedError):
                return _model(example, folder, traces_layers_alone=False)
        raise refusal from error


def _refuse_new_nan(example: Example) -> None:
    """As `save` does, but also for the layers that no file had."""
    allowed: set[int] = set()
    for model in example.models:
        held = contents.held_tensors(model)
        keys = vars(model)["_origin"].get("with_nan", held)
        allowed.update(id(held[key]) for key in keys if key in held)
    for key, weight in example.module.named_parameters():
        if id(weight) not in allowed and type(weight) is nn.Parameter and origin.has_nan(weight):
            raise InputError(f"{key!r} has NaN, so nothing was written")


def _can_be_saved(example: Example) -> bool:
    """Whether the module's own file, with today's weights, is valid and takes the example."""
    module = example.module
    return (
        isinstance(module, OnnxModule)
        and bool(example.calls)  # a call that passes an initializer runs another graph
        and not has_hooks(module)
        and not why_traced(module)
        and has_declared_sizes(module, example)
        and is_valid(vars(module)["_origin"]["model"])
    )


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
        in_eval_mode(module),
        torch.random.fork_rng(devices=[]),
    ):
        example = Example(module, args, kwargs)
        if _can_be_saved(example):
            return save(module, path)
        _refuse_new_nan(example)
        return _commit(_model(example, files.scratch(path.parent)), files)
