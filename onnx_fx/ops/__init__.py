"""ONNX operators as plain typed functions, one module per family."""

import importlib
import pkgutil

from onnx_fx.ops import registry

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
registry.seal()
