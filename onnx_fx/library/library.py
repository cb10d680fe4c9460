"""Build the kernels, and call one with a plan."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_fx import fallbacks
from onnx_fx._torch.inductor import lower_to_call
from onnx_fx.library import toolchain
from onnx_fx.library.epilogue import KINDS, STEP, Run

# The rows of a tile of sums, and how many floats a kernel may touch beyond the end of a buffer.
ROWS = 6
SLACK = 128

# What the kernels multiply. An int32 is a pair of levels.
ELEMENTS = (torch.float32, torch.int32)

_HEADERS = ("vectors.h", "calls.h", "tiles.h", "staging.h", "epilogue.h")
_OPERATORS = torch.library.Library("onnx_fx", "FRAGMENT")


def lanes() -> int:
    """How many floats a vector holds, or 0 on a CPU for which there are no kernels."""
    return {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability(), 0)


def panel() -> int:
    """How many columns a panel has, as `PANEL` of the C."""
    return lanes() ** 2 // 4


def parts(count: int, size: int) -> int:
    return -(-count // size)


def evened(count: int, most: int, multiple: int = 1) -> int:
    """Return the size of the fewest blocks of equal size, up to about `most`, that hold `count`."""
    return parts(parts(count, parts(count, max(most, 1))), multiple) * multiple


def pitch_of(count: int) -> int:
    """Return room for `count` floats in an odd number of cache lines, which spreads rows over
    all sets of the cache.
    """
    return (parts(count, 16) | 1) * 16


def named(names: str, *numbers: int) -> dict[str, int]:
    """Return some fields of a plan, which C sees as a structure of integers."""
    return dict(zip(names.split(), numbers, strict=True))


def source(files: str, fields: Sequence[str], is_integer: bool, own_operands: int = 0) -> str:
    """Return a kernel's C, after the declaration of its plan, which has these fields."""
    constants = {
        "LANES": lanes(),
        "ROWS": ROWS,
        "IS_INTEGER": int(is_integer),
        "OWN_OPERANDS": own_operands,
    }
    lines = ["#include <stdint.h>", *(f"#define {name} {x}" for name, x in constants.items())]
    lines.append(f"enum {{ {', '.join(kind.upper() for kind in KINDS)} }};")
    lines.append(f"typedef struct {{ int64_t {', '.join(fields)}; }} Plan;")
    folder, names = Path(__file__).parent, (*_HEADERS, *files.split())
    return "\n".join([*lines, *((folder / name).read_text() for name in names)])


@functools.cache
def build(
    files: str, fields: tuple[str, ...], is_integer: bool, own_operands: int = 0
) -> ctypes.CDLL:
    """An integer kernel multiplies pairs of levels. Its own operands come before the steps'."""
    return toolchain.build(source(files, fields, is_integer, own_operands), ["-fopenmp"])


@functools.cache
def obstacle() -> Exception | None:
    """Why there are no kernels, if there are none."""
    if not lanes():
        return fallbacks.Refused("this CPU has neither AVX2 nor AVX-512")
    try:
        # Unused functions are only parsed, so the headers alone take little time.
        build("", ("tasks",), False)
    except toolchain.BuildError as error:
        return error
    return None


@functools.cache
def is_available() -> bool:
    """The reason why not is logged once, and is a warning if the kernels cannot be built."""
    error = obstacle()
    if isinstance(error, toolchain.BuildError):
        fallbacks.failed("building the kernels for products", error)
    elif error is not None:
        fallbacks.LOG.info("products are torch's own: %s", error)
    return error is None


class Memory(threading.local):
    """Floats of each thread's own, which only grow in number."""

    _size, _address = -1, 0

    def reserve(self, size: int) -> int:
        """Return the address of at least so many."""
        if self._size < size:
            with torch.inference_mode(False):
                self.floats = torch.zeros(size, dtype=torch.float32, device="cpu")
            self._size, self._address = size, self.floats.data_ptr()
        return self._address


SCRATCH = Memory()


@functools.cache
def _packer(tensors: int) -> Callable[..., bytes]:
    """Return what writes the structure `Call` of the C."""
    return struct.Struct(f"{4 + tensors}P").pack


class Launch:
    """A kernel with its plan, for operands of certain shapes and strides."""

    def __init__(
        self,
        kernel: Any,
        plan: dict[str, int],
        shape: Sequence[int],
        steps: bytes = b"",
        offsets: Sequence[int] = (),
        otherwise: Run | None = None,
        dtype: torch.dtype = torch.float32,
        is_serial: bool = False,
    ) -> None:
        """`otherwise` takes the calls on which the kernel gives up."""
        self._otherwise, self._dtype = otherwise, dtype
        self._kernel, self.shape = kernel, tuple(shape)
        self._plan = (ctypes.c_int64 * len(plan))(*plan.values())
        self._threads = 1 if is_serial else min(torch.get_num_threads(), plan["tasks"])
        self.scratch = self._threads * plan["scratch"]
        self._tables = (
            ctypes.create_string_buffer(struct.pack(f"{len(offsets)}i", *offsets)),
            ctypes.create_string_buffer(steps + STEP.pack(KINDS.index("end"), 0, 0, 0, 0, 0)),
        )
        self._addresses = tuple(map(ctypes.addressof, self._tables))

    def words(self) -> tuple[int, ...]:
        """Return the addresses of the kernel and its plan, its threads, and its two tables."""
        kernel = ctypes.cast(self._kernel, ctypes.c_void_p).value or 0
        return kernel, ctypes.addressof(self._plan), self._threads, *self._addresses

    def into(self, y: Tensor, tensors: Sequence[Tensor]) -> None:
        scratch, addresses = SCRATCH.reserve(self.scratch), map(Tensor.data_ptr, tensors)
        call = _packer(len(tensors))(scratch, *self._addresses, y.data_ptr(), *addresses)
        if self._kernel(self._plan, call, self._threads) and self._otherwise:
            y.copy_(self._otherwise(tensors))

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        self.into(y := torch.empty(self.shape, dtype=self._dtype, device="cpu"), tensors)
        return y


Operator = Callable[[str, Sequence[Tensor]], Tensor]
# Enough for a model of 100 different layers at 40 sizes. A plan takes up to 20 KB.
_MAX_PLANS = 4096
_PLANNERS: dict[str, Callable[[str, Sequence[Tensor]], Run]] = {}
_SITES: dict[tuple[Any, ...], Run] = {}
# Inductor's cache does not tell widths of vectors apart, and its code for another width computes
# wrong results. With the width in their names, graphs that call our operators are kept apart.
_OVERLOAD = f"lanes_{lanes()}"


def planned(plan: Callable[[str, Sequence[Tensor]], Run]) -> Operator:
    """`plan` sees the first tensors of each shape, and returns what runs on all such tensors."""
    plans: dict[tuple[Any, ...], Run] = {}

    def run(options: str, tensors: Sequence[Tensor]) -> Tensor:
        key = options, torch.get_num_threads(), *[(x.shape, x.stride(), x.dtype) for x in tensors]
        if (found := plans.get(key)) is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            found = plans[key] = plan(options, tensors)
        return found(tensors)

    return run


def _operator(name: str) -> Any:
    return getattr(getattr(torch.ops.onnx_fx, name), _OVERLOAD)


def define(
    name: str,
    plan: Callable[[str, Sequence[Tensor]], Run],
    shape: Callable[[str, Sequence[Tensor]], Sequence[int]],
    dtype: torch.dtype = torch.float32,
) -> Operator:
    """Return an operator of torch's on options, as text, and tensors of any strides."""

    def fake(options: str, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[0].new_empty(shape(options, tensors), dtype=dtype)

    schema = f"{name}.{_OVERLOAD}(str options, Tensor[] tensors) -> Tensor"
    _OPERATORS.define(schema, tags=(torch.Tag.flexible_layout,))
    _PLANNERS[name] = plan
    _OPERATORS.impl(f"{name}.{_OVERLOAD}", planned(plan), "CPU")
    torch.library.register_fake(f"onnx_fx::{name}.{_OVERLOAD}", fake, lib=_OPERATORS)
    return _operator(name)


def plan_of(operator: Any, options: str, tensors: Sequence[Tensor]) -> Run:
    return _PLANNERS[operator.overloadpacket.__name__](options, tensors)


def call_into(*arguments: Any, out: Tensor) -> None:
    """What inductor's code calls for an operator, as `lower_to_call` says. Its caches keep that."""
    tensors, site = arguments[:-1], arguments[-1]
    if (found := _SITES.get(key := (site, torch.get_num_threads()))) is None:
        if len(_SITES) >= _MAX_PLANS:
            _SITES.clear()
        found = _SITES[key] = _PLANNERS[site[0]](site[1], tensors)
    if type(found) is Launch:
        found.into(out, tensors)
    else:
        out.copy_(found(tensors))


@functools.cache
def lower_operators() -> None:
    """This imports inductor, so it waits for the first compile."""
    for name in _PLANNERS:
        lower_to_call(_operator(name), name, call_into)


def after_copying(
    positions: Sequence[int], plan: Callable[[Sequence[Tensor]], Run], first: Sequence[Tensor]
) -> Run:
    """Plan for contiguous copies of the tensors at these positions."""

    def copied(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            x.clone(memory_format=torch.contiguous_format) if i in positions else x
            for i, x in enumerate(tensors)
        ]

    run = plan(copied(first))
    return lambda tensors: run(copied(tensors))
