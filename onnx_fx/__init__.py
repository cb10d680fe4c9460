"""Turn any ONNX model into a PyTorch module that compiles, trains and exports."""

from onnx_fx import backend
from onnx_fx.checking.verification import verify
from onnx_fx.compatibility import convert
from onnx_fx.deploy.exporting import export
from onnx_fx.deploy.save import save
from onnx_fx.errors import Error, InputError, ModelError, UnsupportedError
from onnx_fx.loading import load
from onnx_fx.ops.registry import op
from onnx_fx.pretrained import from_pretrained

__all__ = [
    "Error",
    "InputError",
    "ModelError",
    "UnsupportedError",
    "backend",
    "convert",
    "export",
    "from_pretrained",
    "load",
    "op",
    "save",
    "verify",
]
