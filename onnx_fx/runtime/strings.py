"""Tensors of strings, and the modules that run operators on them outside any compiled graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnx_fx._torch.dynamo import graph_break
from onnx_fx.common import dtypes
from onnx_fx.common.frames import eager_frame
from onnx_fx.pickles import pickled_as


@pickled_as("Strings")
class Strings(np.ndarray):
    """What a tensor of strings is inside a model.

    Dynamo tries to make a tensor of every plain array, and gives up on the whole function when it
    cannot. A subclass is an opaque object to it, which it hands on without a look at the elements.
    """

    __array_priority__ = 1.0  # so that stacking rows keeps the class

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(item, np.ndarray) else hidden(np.array(item, dtype=object))


def _is_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSU"


def _map_strings(change: Callable[[np.ndarray], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_strings(change, item) for item in value)
    return change(value) if _is_strings(value) else value


def _hide(array: np.ndarray) -> np.ndarray:
    if isinstance(array, Strings):
        return array
    is_text = array.dtype == object and set(map(type, array.flat)) <= {str}
    return np.asarray(array if is_text else dtypes.from_numpy(array)).view(Strings)


@eager_frame
def hidden(value: Any) -> Any:
    """The value with every array of strings in it as `Strings`, whose elements are `str`."""
    return _map_strings(_hide, value)


@eager_frame
def revealed(value: Any) -> Any:
    """The value with plain arrays for `Strings`. They are copies, as some are the model's own."""
    return _map_strings(np.array, value)


@pickled_as("OnHost")
class OnHost(nn.Module):
    """Calls a function that takes or returns strings or maps.

    The last arguments are passed under the names in `keywords`. `attributes` are passed on every
    call; they are kept here because a vocabulary is too long for the generated code.
    """

    def __init__(
        self, function: Callable[..., Any], keywords: Sequence[str], attributes: dict[str, Any]
    ) -> None:
        super().__init__()
        self.function = function
        self.keywords = tuple(keywords)
        self.attributes = attributes

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", "")

    @eager_frame
    def forward(self, *args: Any) -> Any:
        graph_break("strings and maps cannot be part of a compiled graph")
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Any:
        return hidden(self._call(_map_strings(np.asarray, args)))

    def _call(self, args: Sequence[Any]) -> Any:
        split = len(args) - len(self.keywords)
        named = dict(zip(self.keywords, args[split:]))
        return self.function(*args[:split], **named, **self.attributes)


@pickled_as("OnCodes")
class OnCodes(OnHost):
    """Runs an operator for tensors on strings, by letting an integer stand for each string.

    The code of the empty string, which operators pad with, is 0. Codes are positions, unless the
    operator `compares` its elements: then they are ranks. The first argument is the device for
    results that are numbers, and `are_strings` says for each result whether it is codes.
    """

    def __init__(self, *args: Any, compares: bool, are_strings: Sequence[bool]) -> None:
        super().__init__(*args)
        self.compares = compares
        self.are_strings = tuple(are_strings)

    def _run(self, args: Sequence[Any]) -> Any:
        device, *operands = args
        arrays = [np.array([""], dtype=object)]
        _map_strings(lambda array: arrays.append(np.asarray(array).ravel()), operands)
        pool = np.concatenate(arrays)
        codes = np.arange(len(pool))
        if self.compares:
            pool, codes = np.unique(pool, return_inverse=True)
        ends = itertools.pairwise(itertools.accumulate(map(len, arrays)))

        def encode(array: np.ndarray) -> Tensor:
            return torch.from_numpy(codes[slice(*next(ends))]).reshape(array.shape)

        def decode(result: Any, is_strings: bool) -> Any:
            if isinstance(result, list | tuple):
                return [decode(item, is_strings) for item in result]
            if not is_strings:
                return result.to(device)
            return pool[result.numpy().ravel()].reshape(result.shape).view(Strings)

        on_cpu = [item.cpu() if isinstance(item, Tensor) else item for item in operands]
        results = self._call(_map_strings(encode, on_cpu))
        if isinstance(results, tuple):
            return tuple(map(decode, results, self.are_strings))
        return decode(results, self.are_strings[0])
