"""Load the shared libraries: the driver, and a kernel on real tensors or on bare memory."""

import ctypes
import os
import re
import sys
from functools import cache
from importlib import resources
from pathlib import Path

from torch._inductor.codecache import CppCodeCache, write_atomic

_INTERFACE = re.compile(rb"aoti_torch_\w+|custom_op_wrapper")
_CONSTANTS = (b"aoti_torch_dtype_", b"aoti_torch_device_type_cpu", b"aoti_torch_check")
# A kernel gives up the GIL and takes it back. On bare memory it is given up once for all steps, so
# the copy imports functions that do nothing. Their names are as long as those that they replace.
_KEEPS_NO_LOCK = [
    (b"PyEval_SaveThread\0", b"unlock_no_thread_\0"),
    (b"PyEval_RestoreThread\0", b"unlock_no_thread_end\0"),
]


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@cache
def driver() -> ctypes.CDLL:
    return CppCodeCache.load(_source("driver.cpp"))


def on_bare_memory(kernel: Path) -> ctypes.CDLL | None:
    """The kernel linked to bare.cpp, unless it needs more of torch than that has."""
    source, code = _source("bare.cpp"), kernel.read_bytes()
    needed = {name for name in _INTERFACE.findall(code) if not name.startswith(_CONSTANTS)}
    # It takes ELF's order of lookup, in which a global definition would come first.
    can_bind = sys.platform == "linux" and not hasattr(ctypes.CDLL(None), "aoti_torch_item_int64")
    if not can_bind or not needed <= set(_INTERFACE.findall(source.encode())):
        return None
    # The kernel itself is already loaded, and bound to torch.
    copy = kernel.with_suffix(".unlocked.so")
    if not copy.exists():
        write_atomic(os.fspath(copy), code.replace(*_KEEPS_NO_LOCK[0]).replace(*_KEEPS_NO_LOCK[1]))
    return CppCodeCache.load_async(source, extra_flags=("-Wl,--no-as-needed", os.fspath(copy)))()
