"""A piece as an ONNX model, with all that its trace assumed about sizes."""

import re
import site
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch.export import Dim

from onnx_fx import errors
from onnx_fx._torch.exporting import first_symbol, for_onnx, to_onnx
from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.opsets import TORCH_OPSET, upgrade
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.errors import UnsupportedError
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.tracing.exported.branches import guards_are_checked

# What `_AsModule`, `torch.compile` and checkpointing add to the user's paths.
_WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_checkpoint_wrapped_module)\.")
# The first in which Transpose and Reshape take these types.
_FLOAT8_OPSET = 21
_LIBRARIES = (Path(torch.__file__).parent, Path(errors.__file__).parent)


class Guard(NamedTuple):
    """A condition on sizes that held for the example, and that the file does not check."""

    condition: Any
    place: str
    is_users: bool  # it is a decision in the wrapper's own code


class Axis(NamedTuple):
    """A symbolic size of one of the piece's inputs."""

    tensor: int
    dim: int
    symbol: Any
    final: Any  # what the trace found it equal to: a number, another symbol or itself
    name: str | None  # as a loaded model declares it
    is_declared: bool  # as dynamic


class _AsModule(torch.nn.Module):
    def __init__(self, piece: Piece) -> None:
        super().__init__()
        self.module, self._piece = piece.module, piece

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._piece(*tensors)


def _program(piece: Piece) -> torch.export.ExportedProgram:
    dims = tuple(dict.fromkeys(dims, Dim.AUTO) for dims in piece.dynamic)
    with guards_are_checked(), torch.no_grad():
        tensors = tuple(x.clone(memory_format=torch.contiguous_format) for x in piece.samples)
        return for_onnx(_AsModule(piece), tensors, (dims,) if dims else None)


def _translated(program: torch.export.ExportedProgram) -> ir.Model:
    # Unlike `torch.onnx.export`, this can leave out the change of opset, which fails on nested
    # bodies. The optimiser takes minutes on large graphs, and relies on sizes that were assumed.
    model = to_onnx(program, TORCH_OPSET)
    parts: list[ir.Model | ir.Function] = [model, *model.functions.values()]
    newest = max(TORCH_OPSET, *(part.opset_imports.get("", 0) for part in parts))
    for part in parts:
        part.opset_imports.update({"": newest} | {f.domain: 1 for f in model.functions.values()})
    for step in (
        common.InlinePass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
    ):
        step(model)
    for node in graphs.all_nodes(model.graph):
        node.metadata_props.clear()  # stack traces, with the user's paths
    model.graph.metadata_props.clear()
    weights = list(model.graph.initializers.values())
    if any("FLOAT8" in weight.dtype.name for weight in weights if weight.dtype):
        upgrade(model, {"": _FLOAT8_OPSET})
    model.graph.initializers.clear()
    for weight in weights:
        weight.name = _WRAPPERS.sub("", weight.name or "")
        model.graph.register_initializer(weight)
    return model


def is_installed(place: str) -> bool:
    """Whether the code at a place is a library's, so that the user cannot be asked to change it."""
    folders = [*_LIBRARIES, *map(Path, [*site.getsitepackages(), site.getusersitepackages()])]
    return place.startswith("<eval_with_key") or any(map(Path(place).is_relative_to, folders))


def _guard(condition: Any, origin: Any) -> Guard:
    frame = origin.framework_loc
    file = getattr(frame, "filename", "")
    is_library = (
        not file
        or file.startswith("<eval_with_key")
        or "torchao" in Path(file).parts  # its tensors implement torch's operators
        or any(map(Path(file).is_relative_to, _LIBRARIES))
    )
    return Guard(condition, f"{file}:{frame.lineno}" if file else str(frame), not is_library)


class Trace:
    def __init__(self, piece: Piece) -> None:
        program = _program(piece)
        for name in program.graph_signature.buffers_to_mutate.values():
            raise UnsupportedError(f"a call changes the buffer {name!r}, but a file has no state")
        passage = piece.last
        self.results, self.arguments, self.paths = passage.results, passage.arguments, passage.paths
        self.model = _translated(program)
        self.names: dict[str, str] = {}
        self._owners: dict[str, OnnxModule] = {}
        declared: dict[Any, Any] = {}
        for size, model, label in passage.labels:
            if isinstance(size, torch.SymInt) and not (isinstance(label, int) and label > 0):
                name = self._name(model, label)
                declared[first_symbol(size)] = declared.get(first_symbol(size)) or name
                if name and not size.node.expr.is_number:
                    self.names.setdefault(str(size.node.expr), name)
        nodes: list[tuple[int, int, Any, Any]] = [
            (tensor, dim, size.node, first_symbol(size))
            for tensor, shape in enumerate(passage.sizes)
            for dim, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        ]
        self.axes = [
            Axis(tensor, dim, symbol, n.expr, declared.get(symbol), symbol in declared)
            for tensor, dim, n, symbol in nodes
        ]
        guards = nodes[0][2].shape_env.guards if nodes else []
        self.guards = list({g.expr: _guard(g.expr, g.sloc) for g in reversed(guards)}.values())

    def _name(self, model: OnnxModule, declared: int | str | None) -> str | None:
        """Two models may use one name for different sizes."""
        if not isinstance(declared, str) or not declared:
            return None
        while self._owners.setdefault(declared, model) is not model:
            declared += "_2"
        return declared
