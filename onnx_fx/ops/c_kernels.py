"""Build the C kernels of operators on first use, and say when a call may use one."""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from onnx_fx import fallbacks
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_exporting, may_be_transformed, may_use_forward_ad
from onnx_fx.library import toolchain

_FOLDER = Path(__file__).parent
# On Linux this links to the OpenMP library that torch has loaded, and so shares its threads.
_FLAGS = ("-fopenmp",) if sys.platform == "linux" else ()
# Waking other threads costs about as much as this many multiplications.
_LEAST_PARALLEL_WORK = 1 << 17

# Operators defined here cost a third of what `torch.library.custom_op` does for each call.
OPERATORS = torch.library.Library("onnx_fx", "FRAGMENT")


def source(file: str, macros: dict[str, int]) -> str:
    defined = "".join(f"#define {name} {value:d}\n" for name, value in macros.items())
    return defined + (_FOLDER / "vectors.h").read_text() + (_FOLDER / file).read_text()


@functools.cache
def _library(file: str, **macros: int) -> ctypes.CDLL | None:
    try:
        return toolchain.build(source(file, macros), _FLAGS)
    except toolchain.BuildError as error:
        fallbacks.failed(f"the kernel {file}", error)
        return None


@functools.cache
def kernel(file: str, name: str, count: int, **macros: int) -> Callable[..., int] | None:
    """Return a C function of `count` addresses and integers, or None if it cannot be built."""
    library = _library(file, **macros)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)
    return None if library is None else prototype((name, library))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def is_worth_threads(work: int) -> bool:
    return work >= _LEAST_PARALLEL_WORK


def threads_for(work: int) -> int:
    return torch.get_num_threads() if is_worth_threads(work) else 1


@constant_result
def _may_be_transformed() -> bool:
    return may_be_transformed()


def may_be_opaque() -> bool:
    """Whether nothing needs to see the steps of an operator: no export, trace or `torch.func`."""
    is_recorded = is_exporting() or torch.jit.is_tracing()
    return not (is_recorded or _may_be_transformed() or may_use_forward_ad())


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
