"""The graphs of the loaded models that still compute what their files say, but for some layers."""

import contextlib
import tempfile
from pathlib import Path

import onnx_ir as ir

from onnx_fx._torch.modules import has_hooks
from onnx_fx.common import dtypes
from onnx_fx.deploy.adapters import written_beside
from onnx_fx.deploy.exporting import new_layers
from onnx_fx.deploy.exporting.example import Example
from onnx_fx.deploy.exporting.opsets import newest_opsets, upgrade
from onnx_fx.deploy.exporting.tidying import read_inlined, tidy
from onnx_fx.deploy.save import save_without_hooks
from onnx_fx.errors import Error, UnsupportedError
from onnx_fx.frontend.origin import constants, structure
from onnx_fx.frontend.reloading import with_all_constants
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.residual import Widenable


def _has_file_dtypes(model: OnnxModule) -> bool:
    """Whether neither `.half()` nor the like has changed the types that the model computes in."""
    held = {name.rpartition(".")[2]: buffer.dtype for name, buffer in model.named_buffers()}
    wanted = {f"like_{dtype.name.lower()}": dtypes.torch_dtype(dtype) for dtype in dtypes.FLOATS}
    return all(held.get(name, dtype) == dtype for name, dtype in wanted.items())


def why_traced(model: OnnxModule) -> str | None:
    """What keeps `save` from writing all that the model's `forward` does."""
    for path, child in structure.walk(model):
        if has_hooks(child) if path else "forward" in vars(child):
            return f"{path or 'forward'!r} has a hook or was replaced"
    if not _has_file_dtypes(model):
        return "its dtype was changed"
    record = vars(model)["_origin"]
    if record["model"] is None or record.get("borrowed"):
        return "it was cut inside a function, or has weights that onnx2torch made"
    if record.get("in_training"):
        return "its file is in training mode"
    for path in constants.edited(model, with_all_constants(model, record)):
        return f"the constant {path!r} was edited"
    return structure.difference(record["structure"], structure.describe(model))


def has_declared_sizes(model: OnnxModule, example: Example) -> bool:
    """Whether the example gives the model every size that its file fixes."""
    return not any(
        isinstance(fixed, int) and 0 < fixed != size
        for call in example.calls
        if call.model is model
        for port, value in zip(model._inputs, call.given)
        for fixed, size in zip(port.shape or (), getattr(value, "shape", ()))
    )


def _with_current_weights(model: OnnxModule, folder: Path) -> ir.Model:
    if reason := why_traced(model):
        raise UnsupportedError(reason)
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    save_without_hooks(model, path)  # the model's own hooks are traced
    return read_inlined(path)


class Originals:
    """`graphs` has the models that are not traced whole, and `traced` says why others are.

    With `translate`, changed layers go into their model's graph, and `have_new_layers` lists those
    models.
    """

    def __init__(
        self, example: Example, folder: Path, translate: new_layers.Translate | None
    ) -> None:
        self.graphs: dict[OnnxModule, ir.Model] = {}
        self.traced: dict[OnnxModule, str] = {}
        self.have_new_layers: list[OnnxModule] = []
        self._example, self._folder, self._translate = example, folder, translate
        for model in example.models:
            if "_origin" not in vars(model):  # it stands for one call of a new layer
                continue
            try:
                self.graphs[model] = self._graph(model)
            except (Error, LookupError, RuntimeError, ValueError) as error:
                self.traced[model] = str(error)
        opsets = newest_opsets(self.graphs.values())
        for model, original in list(self.graphs.items()):
            try:
                upgrade(original, opsets)
            except Error as error:
                self.traced[model] = str(error)
                del self.graphs[model]

    def _graph(self, model: OnnxModule) -> ir.Model:
        # A trace of an adapted layer would lose the operators that were fused into its base.
        is_quantised = any(isinstance(child, Widenable) for child in model.modules())
        with written_beside(model) if is_quantised else contextlib.nullcontext():
            paths = new_layers.changed_layers(model) if self._translate else []
            with new_layers.left_out(model, paths):
                original = _with_current_weights(model, self._folder)
        if paths and self._translate:
            new_layers.put_in(original, model, paths, self._example, self._translate)
            self.have_new_layers.append(model)
        tidy(original, not paths and has_declared_sizes(model, self._example))
        return original
