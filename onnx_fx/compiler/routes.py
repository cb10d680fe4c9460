"""The record of which route a call took, and of why the faster ones were refused."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple, TypeVar

from torch import fx

from onnx_fx import fallbacks
from onnx_fx.fallbacks import LOG, Refused

R = TypeVar("R")

MODEL = "the model"


class Route(Enum):
    KERNEL = "one kernel"
    PARTS = "kernels, with torch between them"
    CUDA_GRAPH = "steps replayed as a CUDA graph"
    COMPILED_STEP = "a compiled step, repeated"
    COMPILED_GRAPH = "dynamo's graph"
    REARRANGED = "rearranged in Python"
    AS_WRITTEN = "as written"


class Record(NamedTuple):
    place: str
    route: Route
    refusals: tuple[tuple[Route, str], ...] = ()
    is_backward: bool = False

    @property
    def explanation(self) -> str:
        refused = [f"not {route.value}, as {reason}" for route, reason in self.refusals]
        return "; ".join([self.route.value, *refused])

    def __str__(self) -> str:
        return f"{self.place}{', backward pass' * self.is_backward}: {self.explanation}"


class Suspect(Exception):
    """A route met what looks like an error of the model. The loop as written will tell."""


class RefusedAt(Refused):
    """Its arguments are the reason, and the position of the node that has it."""

    def __str__(self) -> str:
        return str(self.args[0])


class Postponed(Refused):
    """The user has asked that nothing be built for this call."""


class Unbuilt(Refused):
    """There is no C compiler, which inductor would need too."""


_RECORDINGS: list[list[Record]] = []


def is_heard() -> bool:
    return bool(_RECORDINGS) or LOG.isEnabledFor(logging.INFO)


@contextmanager
def recording() -> Iterator[list[Record]]:
    """Collects a record for each call, on any thread."""
    records: list[Record] = []
    _RECORDINGS.append(records)
    try:
        yield records
    finally:
        _RECORDINGS[:] = [other for other in _RECORDINGS if other is not records]


_AS_WRITTEN = ContextVar("as_written", default=False)


@contextmanager
def only_as_written() -> Iterator[None]:
    """A context in which no loop takes a faster route, and none is recorded."""
    token = _AS_WRITTEN.set(True)
    try:
        yield
    finally:
        _AS_WRITTEN.reset(token)


def place_of(body: fx.GraphModule) -> str:
    """The loop or branch that a body belongs to."""
    for node in body.graph.nodes:
        for attribute in ("body", "then_branch", "else_branch"):
            owner, found, rest = node.meta.get("onnx_node", "").rpartition(f" > {attribute} > ")
            if found and " > " not in rest:
                return owner
    return "a loop or branch without nodes"


class Recorder:
    """Speaks for one loop. It logs each distinct record once."""

    def __init__(self, place: str, inner_places: Sequence[str] = ()) -> None:
        """The loops at the inner places run inside any kernel of this one."""
        self._place, self._inner_places = place, inner_places
        self._logged: set[Record] = set()
        # The routes of steps that were at fault, and why. A kernel's cache remembers its own.
        self._failed: dict[Route, str] = {}

    def note(
        self, route: Route, refusals: Sequence[tuple[Route, str]] = (), is_backward: bool = False
    ) -> None:
        if not is_heard():
            return
        for place in (self._place, *(self._inner_places if route is Route.KERNEL else ())):
            record = Record(place, route, tuple(refusals), is_backward)
            for records in _RECORDINGS:
                records.append(record)
            if record not in self._logged and LOG.isEnabledFor(logging.INFO):
                self._logged.add(record)
                LOG.info("%s", record)

    def first_of(
        self,
        faster: Iterable[tuple[Route, Callable[[], R]]],
        as_written: Callable[[], R],
        refusals: Sequence[tuple[Route, str]] = (),
        is_backward: bool = False,
    ) -> R:
        """Take the first route that is not refused. None has effects, so each starts afresh."""
        if _AS_WRITTEN.get():
            return as_written()
        refusals = list(refusals)
        for route, run in faster:
            if route in self._failed:
                refusals.append((route, self._failed[route]))
                continue
            try:
                results = run()
            except Refused as refusal:
                refusals.append((route, str(refusal)))
                continue
            except Suspect as suspect:
                error = suspect
            else:
                self.note(route, refusals, is_backward)
                return results
            return self.settle(route, error, as_written, refusals, is_backward)
        results = as_written()
        self.note(Route.AS_WRITTEN, refusals, is_backward)
        return results

    def settle(
        self,
        route: Route,
        suspect: Suspect,
        as_written: Callable[[], R],
        refusals: Sequence[tuple[Route, str]] = (),
        is_backward: bool = False,
    ) -> R:
        """Run as written. That raises the true error at its node, or shows the route at fault."""
        results, cause = as_written(), suspect.__cause__
        error = cause if isinstance(cause, Exception) else suspect
        reason = fallbacks.failed(f"{self._place}: {route.value}", error)
        if route in (Route.CUDA_GRAPH, Route.COMPILED_STEP):
            self._failed[route] = reason
        self.note(Route.AS_WRITTEN, [*refusals, (route, reason)], is_backward)
        return results


@contextmanager
def suspecting() -> Iterator[None]:
    """Turns any error but a refusal into a `Suspect`. Only for code that runs no user's code."""
    try:
        yield
    except (Refused, Suspect):
        raise
    except Exception as error:
        if fallbacks.is_interruption(error):
            raise
        raise Suspect(fallbacks.first_line(error)) from error
