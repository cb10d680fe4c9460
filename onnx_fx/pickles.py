"""What pickles know of onnx_fx: the function `onnx_fx.pickles.rebuild`, and stable names.

Users keep pickles, so `rebuild` stays at this path, and a name that was released keeps its meaning
and its parameters. Everything else may move or be renamed. An operator's name comes from its
registration (`Softmax-13`), a class's from `pickled_as`, and any other function's from `_HELPERS`.
"""

import copyreg
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from onnx_fx._torch.modules import qualified_name
from onnx_fx.errors import UnsupportedError
from onnx_fx.ops import cast, creation, precision, registry, sequence, sizes, text_codes

VERSION = 1

C = TypeVar("C", bound=type)

# The functions that graphs call, apart from operators.
_HELPERS: dict[str, Callable[..., Any]] = {
    "as_optional_list": sequence.as_optional_list,
    "broadcast_choose": sizes.where,
    "broadcast_combine": sizes.combine,
    "cast_and_round": cast.cast_and_round,
    "choose": sizes.choose,
    "common_length": sizes.common_length,
    "common_size": sizes.common_size,
    "decode_strings": text_codes.decode,
    "divide": sizes.divide,
    "divide_up": sizes.divide_up,
    "each_narrowed": precision.each_narrowed,
    "encode_strings": text_codes.encode,
    "exact_matmul": precision.exact_matmul,
    "exactly": sizes.exactly,
    "get_sequence": sequence.get_sequence,
    "get_tensor": sequence.get_tensor,
    "integer_range": creation.integer_range,
    "length": sequence.length,
    "like_strings": text_codes.like,
    "narrowed": precision.narrowed,
    "negate": sizes.negate,
    "parse_numbers": text_codes.parse_numbers,
    "part": sizes.part,
    "product": sizes.product,
    "read_bool": sizes.read_bool,
    "read_float": sizes.read_float,
    "read_floats": sizes.read_floats,
    "read_int": sizes.read_int,
    "read_ints": sizes.read_ints,
    "repeat": sizes.repeat,
    "scalar_tensor": sizes.scalar_tensor,
    "shape": sizes.shape,
    "share": sizes.share,
    "spell_numbers": text_codes.spell_numbers,
    "split_by": sequence.split_by,
    "split_evenly": sequence.split_evenly,
    "vector_tensor": sizes.vector_tensor,
    "wrap": sizes.wrap,
}


def _operators() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for (domain, op_type), versions in sorted(registry.BUILT_IN.items()):
        for since, function in sorted(versions.items()):
            name = f"{domain}::{op_type}-{since}".removeprefix("::")
            found[name] = function
            if function in registry.TRAITS and registry.TRAITS[function].first_output:
                found[f"{name}[0]"] = registry.TRAITS[function].first_output
    return {name: f for name, f in found.items() if f.__module__.startswith("onnx_fx.")}


BY_NAME: dict[str, Any] = _operators() | _HELPERS
_NAMES: dict[int, str] = {id(thing): name for name, thing in reversed(BY_NAME.items())}


def name_of(thing: Any) -> str | None:
    """The stable name of one of our functions or classes."""
    return _NAMES.get(id(thing))


def torch_path(function: Any) -> str | None:
    """How generated code spells a function of torch's. Not all of those can be pickled."""
    path = qualified_name(function) if hasattr(function, "__name__") else ""
    return path if path.startswith("torch.") else None


def resolve(name: str) -> Any:
    """The inverse of `name_of` and `torch_path`."""
    if name.startswith("torch."):
        return functools.reduce(getattr, name.split(".")[1:], torch)
    if name not in BY_NAME:  # unpickling may be the first use, and classes name themselves
        for module in "frontend.loading", "compatibility":
            importlib.import_module(f"onnx_fx.{module}")
    if name not in BY_NAME:
        raise UnsupportedError(
            f"the pickle needs {name!r} from a later onnx_fx; upgrade to open it"
        )
    return BY_NAME[name]


def rebuild(version: int, name: str, contents: Any) -> Any:
    """An instance of the named class, whose state pickle then sets."""
    if version > VERSION:
        raise UnsupportedError("a later release of onnx_fx wrote this pickle; upgrade to open it")
    kind = resolve(name)
    if issubclass(kind, np.ndarray):
        return contents.view(kind)
    if issubclass(kind, tuple):
        return kind(*contents)
    instance = kind.__new__(kind)
    vars(instance).update({key: resolve(function) for key, function in contents.items()})
    return instance


def reduced(kind: type, state: dict[str, Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for an instance of a class that has a stable name."""
    functions = {
        key: name
        for key, value in state.items()
        if inspect.isfunction(value) and (name := name_of(value))
    }
    rest = {key: value for key, value in state.items() if key not in functions}
    return rebuild, (VERSION, name_of(kind), functions), rest


def _reduce(instance: Any) -> tuple[Any, ...]:
    if isinstance(instance, np.ndarray | tuple):
        contents = tuple(instance) if isinstance(instance, tuple) else np.asarray(instance)
        return rebuild, (VERSION, name_of(type(instance)), contents)
    return reduced(type(instance), instance.__getstate__() or {})


def pickled_as(name: str) -> Callable[[C], C]:
    """Give a class its stable name. Pickles keep the names of its instances' attributes too."""

    def register(kind: C) -> C:
        BY_NAME[name], _NAMES[id(kind)] = kind, name
        copyreg.pickle(kind, _reduce)
        return kind

    return register
