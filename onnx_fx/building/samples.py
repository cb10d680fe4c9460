"""The calls that a library is built for and checked on: the user's or generated ones, and those
that the module also takes when their free axes have other sizes.
"""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch.overrides import TorchFunctionMode

from onnx_fx.checking import generating
from onnx_fx.checking.comparing import explained, outputs_of
from onnx_fx.checking.generating import Wishes, candidates, is_fixed
from onnx_fx.checking.reference import Feeds
from onnx_fx.checking.user_inputs import data_sets
from onnx_fx.errors import InputError
from onnx_fx.fallbacks import is_interruption
from onnx_fx.runtime.control import Loop
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port

# On inputs that were made up, a loop may never end. It is CPU time, since machines may be busy.
MAX_LOOP_SECONDS = 10.0
# With more kinds of free axes, only the first ones vary on their own.
MAX_VARIED = 6

# Free axes that have equal keys are taken to be equal, until a sample shows that they are not.
Key = tuple[str, int]


class Sample(NamedTuple):
    feeds: Feeds
    outputs: list[Any]
    is_base: bool  # it was not made from another one
    are_apart: bool = False  # it shows that axes without names can differ


class _OutOfTime(Exception):
    pass


class _Deadline(TorchFunctionMode):
    def __init__(self) -> None:
        self._end = time.thread_time() + MAX_LOOP_SECONDS

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.thread_time() > self._end:
            raise _OutOfTime(f"its loops did not end in {MAX_LOOP_SECONDS:.0f} seconds")
        return func(*args, **kwargs or {})


def with_shapes(module: OnnxModule, wishes: Wishes) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, with the sizes that the user has fixed."""
    named = generating.named_sizes(module._inputs, Wishes(wishes.shapes))

    def fixed(port: Port, shapes: Mapping[str, Any]) -> Port:
        if port.name in shapes:
            return replace(port, shape=tuple(np.ravel(shapes[port.name]).tolist()))
        return replace(port, shape=port.shape and tuple(named.get(n, n) for n in port.shape))

    return [fixed(x, wishes.shapes) for x in module._inputs], [
        fixed(x, {}) for x in module._outputs
    ]


def keys_of(port: Port, shape: Iterable[int]) -> list[Key | int]:
    """For each axis its size, if the port fixes that, or else its key."""
    declared = itertools.repeat(None) if port.shape is None else port.shape
    return [
        size if is_fixed(name) else (generating.given_name(name), size)
        for name, size in zip(declared, shape)
    ]


def _arrays(value: Any) -> list[np.ndarray]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_switch(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.size == 1 and x.ndim < 2 and x.dtype.kind in "biu"


def _resized(x: np.ndarray, shape: Iterable[int]) -> np.ndarray:
    """Its elements, cut off or repeated on each axis."""
    if not x.size:
        return np.zeros(tuple(shape), x.dtype)
    return np.asarray(x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape)))])


def _other_sequences(port: Port, x: np.ndarray) -> list[list[np.ndarray]]:
    longer = [n if isinstance(n, int) else n[1] + 1 for n in keys_of(port, x.shape)]
    return [[x, x], [x], [], [x, _resized(x, longer)]]


def _changes(keys: list[Key]) -> Iterator[dict[Key, int]]:
    """Sizes of 0 and 1 often decide shapes, and so may odd ones."""
    varied = keys[:MAX_VARIED]
    group: Sequence[Key]
    for group in keys, *([key] for key in varied):
        yield from ({x: 2 * x[1] or 2 for x in group}, {x: x[1] + 3 for x in group})
    for group in *itertools.combinations(varied, 1), *itertools.combinations(varied, 2), keys:
        yield dict.fromkeys(group, 1)
    for key in varied:
        yield from ({key: 0}, dict.fromkeys(keys, 1) | {key: 0})


def _with_sums(keys: list[Key], change: dict[Key, int]) -> Iterator[dict[Key, int]]:
    """An axis that is as long as two others together may have to stay so."""
    sizes = {key: key[1] for key in keys} | change
    for a, b, total in itertools.permutations(keys[:MAX_VARIED], 3):
        if a < b and a[1] + b[1] == total[1]:
            yield sizes | {total: sizes[a] + sizes[b]}
    yield sizes


class Sampler:
    def __init__(self, module: OnnxModule, ports: list[Port], wishes: Wishes) -> None:
        self._module, self._ports, self._wishes = module, ports, wishes
        self._has_loops = any(isinstance(child, Loop) for child in module.modules())
        self._seen: set[str] = set()
        self.failure: Exception | None = None  # the first one

    def _first_valid(self, tries: Iterable[Feeds], is_base: bool) -> Sample | None:
        """One whose outputs are free of NaN tells the most."""
        found = None
        for feeds in tries:
            try:
                with _Deadline() if self._has_loops else nullcontext():
                    feeds = data_sets(self._module, feeds)[0]
                    sample = Sample(feeds, outputs_of(self._module, feeds), is_base)
            except Exception as error:
                if is_interruption(error):
                    raise
                self.failure = self.failure or error
                if isinstance(error, _OutOfTime):
                    break
                continue
            arrays = [x for y in sample.outputs for x in _arrays(y) if isinstance(x, np.ndarray)]
            if all(np.all(x == x) for x in arrays):
                return sample
            found = found or sample
        return found

    def bases(self, given: list[Feeds]) -> list[Sample]:
        if given:
            return [Sample(feeds, outputs_of(self._module, feeds), True) for feeds in given]
        if sample := self._first_valid(candidates(self._module, self._wishes), True):
            return [sample]
        raise generating.CannotGenerate(
            f"the module fails on generated inputs ({explained(self.failure or Exception())}); "
            "give real ones, with `inputs` or --inputs"
        )

    def other_bases(self) -> Iterator[Sample]:
        """Further generated calls. The first may be one that the module takes only by chance."""
        for feeds in candidates(self._module, self._wishes):
            # An axis may have to be one longer than the others, as that of a series with its end.
            longer = [{axis: key[1] + 1} for axis, key in self._free_axes(feeds).items()]
            for sizes in {}, *longer[:MAX_VARIED]:
                tries = itertools.islice(self._with_sizes(feeds, sizes), 1)
                yield from filter(None, [self._first_valid(tries, True)])

    def _with_sizes(self, base: Feeds, sizes: Mapping[Any, int]) -> Iterator[Feeds]:
        """The sizes are for keys, or for one axis as the pair of a port and its position."""
        feeds, shapes = dict(base), {}
        for port in self._ports:
            resized = []
            for x in _arrays(base[port.name]):
                keys = enumerate(keys_of(port, x.shape))
                shape = [
                    key if isinstance(key, int) else sizes.get((port, i), sizes.get(key, key[1]))
                    for i, key in keys
                ]
                shapes[port.name] = shape
                resized.append(_resized(x, shape))
            if resized:
                feeds[port.name] = resized if port.kind == "sequence" else resized[0]
        yield feeds
        # Values such as lengths may have to follow the sizes.
        with suppress(InputError):
            yield from candidates(self._module, Wishes(shapes, self._wishes.values))

    def _free_axes(self, feeds: Feeds) -> dict[tuple[Port, int], Key]:
        return {
            (port, axis): key
            for port in self._ports
            for x in _arrays(feeds[port.name])[:1]
            for axis, key in enumerate(keys_of(port, x.shape))
            if not isinstance(key, int)
        }

    def _variations(self, base: Feeds, keys: list[Key]) -> Iterator[Iterator[Feeds]]:
        for change in _changes(keys):
            yield from (self._with_sizes(base, sizes) for sizes in _with_sums(keys, change))
        # A single integer or truth value often chooses a branch, which may need other sizes.
        for name, x in [*filter(lambda pair: _is_switch(pair[1]), base.items())][:MAX_VARIED]:
            other = {**base, name: np.asarray(~x if x.dtype == bool else x // 2, x.dtype)}
            for sizes in {}, *({key: key[1] // 2} for key in keys[:MAX_VARIED] if key[1] > 3):
                yield itertools.islice(self._with_sizes(other, sizes), 1)
        optional = [port.name for port in self._ports if port.optional][:MAX_VARIED]
        for are_absent in itertools.product([False, True], repeat=len(optional)):
            yield self._with_values(base, dict.fromkeys(itertools.compress(optional, are_absent)))
        lists = [port for port in self._ports if port.kind == "sequence" and base[port.name]]
        for group in lists, *([port] for port in lists[:MAX_VARIED]):
            for items in zip(*(_other_sequences(port, base[port.name][0]) for port in group)):
                yield self._with_values(base, {port.name: x for port, x in zip(group, items)})

    def _with_values(self, base: Feeds, values: dict[str, Any]) -> Iterator[Feeds]:
        """Optionals that have no value are given one."""
        with suppress(InputError):
            for made in candidates(self._module, self._wishes):
                yield {name: made[name] if x is None else x for name, x in base.items()} | values
                yield {**made, **values}

    def _is_new(self, feeds: Mapping[str, Any]) -> bool:
        shapes = [None if x is None else [y.shape for y in _arrays(x)] for x in feeds.values()]
        shapes += [x.item() for x in feeds.values() if _is_switch(x)]
        is_new = repr(shapes) not in self._seen
        self._seen.add(repr(shapes))
        return is_new

    def _valid(self, variations: Iterable[Iterator[Feeds]]) -> Iterator[Sample]:
        for tries in variations:
            first = next(tries, None)
            if first is not None and self._is_new(first):
                sample = self._first_valid(itertools.chain([first], tries), False)
                yield from [sample] if sample else []

    def around(self, bases: list[Sample]) -> Iterator[Sample]:
        """The bases, and then the variations of the first that the module takes."""
        for base in bases:
            self._is_new(base.feeds)
            yield base
        # What is built for sizes of 0 and 1 serves no others, so a larger call is varied first.
        keys = [*dict.fromkeys(self._free_axes(bases[0].feeds).values())]
        sizes = _with_sums(keys, {key: 2 for key in keys if key[1] < 2})
        larger = [*self._valid(self._with_sizes(bases[0].feeds, x) for x in sizes)]
        yield from larger
        for feeds, *_ in *larger[:1], bases[0]:
            axes = self._free_axes(feeds)
            yield from self._valid(self._variations(feeds, [*dict.fromkeys(axes.values())]))
            # Axes without names may be equal by chance, or be broadcast against each other.
            nameless = [(axis, key[1]) for axis, key in axes.items() if not key[0]][:MAX_VARIED]
            alone = [{axis: n} for axis, size in nameless for n in (2 * size or 2, 1)]
            for sample in self._valid(self._with_sizes(feeds, x) for x in alone):
                yield sample._replace(are_apart=True)
