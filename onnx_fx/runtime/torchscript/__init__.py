"""All that serves only `torch.jit.script`.

TorchScript cannot pass a layer to a body, so it is shown one `forward` into which all bodies are
written as plain `if` and `while` statements. It is not given a second module for that: torch would
leave that one in the user's wrapper, in place of the original.
"""

import hashlib
import itertools
import linecache
from typing import Any

import torch
from torch import fx

from onnx_fx.errors import UnsupportedError
from onnx_fx.runtime.block import Block
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.function_module import Operator
from onnx_fx.runtime.generated import Body
from onnx_fx.runtime.signature import Port
from onnx_fx.runtime.torchscript.source import Writer

# The source spells out their calls, so to TorchScript they are only containers.
_INLINED: tuple[type, ...] = (Block, Body, If, Loop, Operator)
_REVISIONS = itertools.count()


def prepare(module: fx.GraphModule, inputs: tuple[Port, ...]) -> None:
    """Make the module scriptable as it is now. This changes nothing that it computes with."""
    writer = Writer()
    try:
        source = writer.forward(module, inputs)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot script {writer.place}: {error}") from None
    for child in module.modules():
        if isinstance(child, _INLINED):
            torch.jit.unused(type(child).forward)

    filename = f"<onnx_fx script {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), {"torch": torch}, defined)

    # TorchScript reads the source of `__wrapped__`, but looks names up in the wrapper's globals.
    kind: Any = type(module)  # fx gives each instance a class of its own
    kind.forward.__wrapped__ = defined["forward"]
    kind.forward.__globals__.update(writer.functions)
    # Unless a constant differs, it reuses what it compiled for a class, even after an edit.
    kind.__constants__, kind._script_revision = ["_script_revision"], next(_REVISIONS)
