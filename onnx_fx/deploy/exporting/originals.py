"""The graphs of the loaded models that still compute what their files say."""

import contextlib
import tempfile
import warnings
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from torch import nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.common import dtypes
from onnx_fx.deploy.adapters import written_beside
from onnx_fx.deploy.exporting.opsets import newest_opsets, upgrade
from onnx_fx.deploy.save import save
from onnx_fx.errors import Error
from onnx_fx.frontend.origin import constants, structure
from onnx_fx.frontend.read.external import attach_external_data
from onnx_fx.frontend.read.protos import to_ir
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.quantised import QuantisedLinear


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
    for path in constants.edited(model, record):
        return f"the constant {path!r} was edited"
    return structure.difference(record["structure"], structure.describe(model))


def _with_current_weights(model: OnnxModule, folder: Path) -> ir.Model:
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has a hook")  # the model's own hooks are traced
        save(model, path)
    original = to_ir(onnx.load(path, load_external_data=False))
    attach_external_data(original, lambda _: path)
    common.InlinePass()(original)
    common.RemoveUnusedOpsetsPass()(original)
    common.RemoveInitializersFromInputsPass()(original)
    return original


def loaded_models(module: nn.Module) -> list[OnnxModule]:
    return [child for child in module.modules() if isinstance(child, OnnxModule)]


class Originals:
    """`graphs` has the models that need no tracing, and `traced` says why others do."""

    def __init__(self, module: nn.Module, folder: Path) -> None:
        self.graphs: dict[OnnxModule, ir.Model] = {}
        self.traced: dict[OnnxModule, str] = {}
        for model in loaded_models(module):
            try:
                # A trace would lose the operators that were fused around quantised layers.
                is_quantised = any(isinstance(child, QuantisedLinear) for child in model.modules())
                with written_beside(model) if is_quantised else contextlib.nullcontext():
                    if reason := why_traced(model):
                        self.traced[model] = reason
                    else:
                        self.graphs[model] = _with_current_weights(model, folder)
            except (Error, ir.passes.PassError, ValueError) as error:
                self.traced[model] = str(error)
        opsets = newest_opsets(self.graphs.values())
        for model, original in list(self.graphs.items()):
            try:
                upgrade(original, opsets)
            except Error as error:
                self.traced[model] = str(error)
                del self.graphs[model]
