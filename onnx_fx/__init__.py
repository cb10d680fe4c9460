"""Turn any ONNX model into a PyTorch module that compiles, trains and exports."""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

from onnx_fx.errors import Error, InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from onnx_fx import backend
    from onnx_fx.building import build
    from onnx_fx.checking.verification import verify
    from onnx_fx.compatibility import convert
    from onnx_fx.deploy.exporting import export
    from onnx_fx.deploy.save import save
    from onnx_fx.frontend.loading import load
    from onnx_fx.ops.registry import op
    from onnx_fx.pretrained import from_pretrained

__all__ = [
    "Error",
    "InputError",
    "ModelError",
    "UnsupportedError",
    "backend",
    "build",
    "convert",
    "export",
    "from_pretrained",
    "load",
    "op",
    "save",
    "verify",
]

# Where the names that need torch come from. They are imported on first use, which takes seconds.
_HOMES = {
    "build": "building",
    "convert": "compatibility",
    "export": "deploy.exporting",
    "from_pretrained": "pretrained",
    "load": "frontend.loading",
    "op": "ops.registry",
    "save": "deploy.save",
    "verify": "checking.verification",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals()[name]
        if not name.isidentifier() or name.startswith("__") or not find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
