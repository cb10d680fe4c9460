"""Make up inputs for a model.

A file does not say which sizes and values are valid, so there are several candidates, the most
telling first, and the caller takes the first that runs.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_fx.checking.reference import Feeds
from onnx_fx.errors import InputError
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port
from onnx_fx.runtime.strings import OnHost

MAX_ELEMENTS = 2**28
# The sizes that are tried after the first stay below this.
_MAX_GUESSED_ELEMENTS = 2**22
_SEQUENCE_LENGTH = 3
_WORDS = ("the", "quick", "Brown", "fox", "7", "naïve café")

_BATCH = re.compile(r"batch|^[nb]$", re.IGNORECASE)
# A decoder's mask covers both the cache and the new tokens.
_SUM_OF_TWO = re.compile(r"^past_sequence_length \+ |^total_sequence_length$")
# Some exporters give every free axis the same one of these names.
_BLANKS = ("?", "*", "None", "-1")
_MADE_UP_BY_EXPORTERS = re.compile(r"^(unk__|s|p2o\.DynamicDimension\.)\d+$")


class _Sizes(NamedTuple):
    batch: int
    other: int
    side: int  # of an image, which pooling must not bring down to nothing
    batch_first: bool  # whether each input's first dynamic axis is the batch, whatever its name


class _Values(NamedTuple):
    floats: tuple[float, float]
    integers: range  # a single integer, which is often a trip count, is the last of these


_SIZES = [_Sizes(2, 32, 64, False), _Sizes(4, 4, 4, False)]
_SIZES += [_Sizes(1, size, size, True) for size in (64, 224, 512, 1)]
_VALUES = [_Values((-1, 1), range(1, 9)), _Values((1, 2), range(1, 3)), _Values((0, 1), range(1))]


@dataclass(frozen=True)
class Wishes:
    """What the user has fixed."""

    # An input's shape, or the size of a named axis.
    shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    # An input's elements. A single one fills the input.
    values: Mapping[str, Any] = field(default_factory=dict)

    def all_shapes(self) -> dict[str, int | Sequence[int]]:
        """With the shapes that values imply."""
        lists = {name: value for name, value in self.values.items() if isinstance(value, list)}
        return {name: np.array(x, object).shape for name, x in lists.items()} | dict(self.shapes)


class CannotGenerate(InputError):
    pass


def is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size >= 0


def given_name(size: int | str | None) -> str:
    """The name of an axis, unless an exporter made it up."""
    if not isinstance(size, str) or size in _BLANKS:
        return ""
    return "" if _MADE_UP_BY_EXPORTERS.match(size) else size


def _dims(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def named_sizes(ports: Sequence[Port], wishes: Wishes) -> dict[Any, int]:
    """The size of each named axis that the wishes settle. This also checks them."""
    inputs = {port.name: port for port in ports}
    axes = sorted({n for port in ports for n in port.shape or () if isinstance(n, str)})
    for name in wishes.values.keys() - inputs.keys():
        raise InputError(f"there is no input {name!r}; the inputs are {list(inputs)}")
    sizes: dict[Any, int] = {}
    for name, shape in wishes.all_shapes().items():
        dims = _dims(shape)
        if not all(map(is_fixed, dims)):
            raise InputError(f"the sizes for {name!r} must be whole numbers, not {shape!r}")
        if name in inputs:
            declared = inputs[name].shape or dims
            differs = any(is_fixed(n) and n != size for n, size in zip(declared, dims))
            if differs or len(dims) != len(declared):
                raise InputError(f"input {name!r} has the shape {list(declared)}, not {list(dims)}")
            sizes = {n: size for n, size in zip(declared, dims) if isinstance(n, str)} | sizes
        elif name not in axes:
            raise InputError(
                f"there is no input or axis {name!r}; the inputs are {list(inputs)}, "
                f"and the named axes {axes}"
            )
        elif len(dims) == 1:
            sizes[name] = dims[0]
        else:
            raise InputError(f"{name!r} is an axis, so it takes one size, not {list(dims)}")
    return sizes


def _shape(port: Port, wishes: Wishes, named: dict[Any, int], sizes: _Sizes) -> tuple[int, ...]:
    if (wanted := wishes.all_shapes().get(port.name)) is not None:
        return _dims(wanted)
    shape: list[Any] = [sizes.other] if port.shape is None else list(port.shape)
    dynamic = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
    is_image = len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3))
    other = sizes.side if is_image else sizes.other
    for axis in dynamic:
        name = shape[axis] if isinstance(shape[axis], str) and shape[axis] not in _BLANKS else ""
        leads = axis == dynamic[0] if sizes.batch_first else axis == 0 and not given_name(name)
        size = sizes.batch if leads or _BATCH.search(name) else other
        size *= 2 if _SUM_OF_TWO.search(name) else 1
        shape[axis] = named.setdefault(name, size) if name else size
    return tuple(shape)


def _vocabulary(module: OnnxModule) -> list[str]:
    """Some of the words that the model looks up, so that not all get the default, and others."""
    hosts = [child for child in module.modules() if isinstance(child, OnHost)]
    tables = [host.attributes.get("table", ()) for host in hosts]
    return [*(word for table in tables for word in itertools.islice(table, 32)), *_WORDS]


class _Maker:
    def __init__(self, words: list[str], values: _Values, length: int) -> None:
        self._words, self._values, self._length = words, values, length
        self._random = np.random.default_rng(0)

    def _integers(self, name: str, shape: tuple[int, ...]) -> Any:
        span = self._values.integers
        if re.search("type_ids|segment", name):
            return 0
        if re.search("^sr$|rate$", name):
            return 16000
        if "position" in name and len(shape) > 1:
            return np.arange(shape[-1])
        if re.search("lengths?$|lens$", name) and len(shape) == 1 and self._values == _VALUES[0]:
            return self._length
        return span[-1] if math.prod(shape) == 1 else self._random.choice(span, shape)

    def _elements(self, name: str, dtype: DataType, shape: tuple[int, ...]) -> Any:
        is_single = math.prod(shape) == 1
        if dtype == DataType.STRING:
            return self._random.choice(np.array(self._words, object), shape)
        if "mask" in name:
            return 1
        if dtype == DataType.BOOL:
            return is_single or self._random.random(shape) < 0.5
        if dtype.is_integer():
            return self._integers(name, shape)
        if name == "scales" and self._values != _VALUES[0]:
            return 1
        # A single float is often a factor or a limit.
        low, high = (1, 2) if is_single else self._values.floats
        return self._random.uniform(low, high, shape)

    def make(self, port: Port, shape: tuple[int, ...], given: Any) -> Any:
        if port.kind not in ("tensor", "sequence") or port.dtype in (None, "UNDEFINED"):
            raise CannotGenerate(f"input {port.name!r} cannot be generated; give real inputs")
        dtype = DataType[port.dtype]

        def tensor() -> np.ndarray:
            items = self._elements(port.name.lower(), dtype, shape) if given is None else given
            try:
                return np.array(np.broadcast_to(np.array(items, dtype.numpy()), shape), order="C")
            except (ValueError, TypeError, OverflowError) as error:
                raise InputError(f"input {port.name!r} cannot take that value: {error}") from error

        return tensor() if port.kind == "tensor" else [tensor() for _ in range(_SEQUENCE_LENGTH)]


def candidates(module: OnnxModule, wishes: Wishes) -> Iterator[Feeds]:
    """Seeded inputs, at least one set."""
    ports, words = module._inputs, _vocabulary(module)
    settled = named_sizes(ports, wishes)
    tried: list[list[tuple[int, ...]]] = []
    for sizes in _SIZES:
        named = dict(settled)
        shapes = [_shape(port, wishes, named, sizes) for port in ports]
        count = sum(map(math.prod, shapes))
        if shapes in tried or (tried and count > _MAX_GUESSED_ELEMENTS):
            continue
        if count > MAX_ELEMENTS:
            raise InputError(f"the inputs would have {count} elements; the limit is {MAX_ELEMENTS}")
        tried.append(shapes)
        # Lengths are those of the rows in a batch.
        length = next((shape[1] for shape in shapes if len(shape) > 1), sizes.other)
        for values in _VALUES:
            maker = _Maker(words, values, length)
            yield {
                port.name: maker.make(port, shape, wishes.values.get(port.name))
                for port, shape in zip(ports, shapes)
            }
