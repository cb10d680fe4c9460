"""Refuse a trace that is right only for the example.

A trace assumes things of sizes, and ONNX keeps none of these guards. Most are harmless: the module
fails where they do not hold, or the translated operator copes. So each one is put to the test, by
running the piece and its translation on sizes that break it.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import onnx_ir as ir
import sympy
from torch import Tensor

from onnx_fx._torch import pytree
from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.comparing import Comparison, agree
from onnx_fx.deploy.exporting.example import eagerly
from onnx_fx.deploy.exporting.opaque_values import is_opaque
from onnx_fx.deploy.exporting.piece import Piece, resized
from onnx_fx.deploy.exporting.tracing import Axis, Guard, Trace, is_installed
from onnx_fx.errors import UnsupportedError

# Limits of a probe, unless the example itself is near them.
_LONGEST_AXIS = 2050
_MOST_ELEMENTS = 1 << 22

Group = tuple[Axis, ...]
Probe = tuple[Group, int]  # these axes get this size


def _grouped(axes: Iterable[Axis], key: Any) -> list[Group]:
    groups: dict[Any, list[Axis]] = {}
    for axis in axes:
        groups.setdefault(key(axis), []).append(axis)
    return [tuple(group) for group in groups.values()]


def _require_equal(graph: ir.Graph, first: Axis, other: Axis) -> None:
    """Pass an input through a Reshape that fails unless its axis is as long as the first one."""
    x, source = graph.inputs[other.tensor], graph.inputs[first.tensor]
    uses = list(x.uses())
    nodes = [
        ir.node("Shape", [x], {"end": other.dim}),
        ir.node("Shape", [source], {"start": first.dim, "end": first.dim + 1}),
        ir.node("Shape", [x], {"start": other.dim + 1}),
    ]
    nodes.append(ir.node("Concat", [node.outputs[0] for node in nodes], {"axis": 0}))
    nodes.append(ir.node("Reshape", [x, *nodes[-1].outputs], {"allowzero": 1}, name="equal_sizes"))
    graph.insert_before(graph[0], nodes)
    for node, index in uses:
        node.replace_input_with(index, nodes[-1].outputs[0])


class GuardChecker:
    def __init__(self, piece: Piece, trace: Trace, labels: list[str]) -> None:
        """`labels` name the piece's tensors in messages."""
        self._piece, self._trace, self._labels = piece, trace, labels
        self._tensors = piece.samples
        self._compare = Comparison(piece, trace.model, piece.samples)
        self._is_random = self._compare.is_random
        self._sizes = {a.symbol: self._tensors[a.tensor].size(a.dim) for a in trace.axes}
        self._outcome = cache(self._try)
        # Axes move together if they share a name. One without a name moves with its equals.
        names = {a.final: a.name for a in trace.axes if a.name and not a.final.is_number}
        self._units = _grouped(
            trace.axes,
            lambda a: (
                a.name or names.get(a.final) or (a.symbol if a.final.is_number else a.final),
                self._sizes[a.symbol],
            ),
        )
        alike = _grouped(trace.axes, lambda a: self._sizes[a.symbol])
        self._equal = _grouped(trace.axes, lambda a: a.final)
        self._tied: dict[Group, None] = {}
        self._groups = list(dict.fromkeys([*self._units, *self._equal, *alike]))

    def _resized(self, probe: Probe) -> list[Tensor]:
        tensors, (group, size) = list(self._tensors), probe
        for axis in group:
            tensors[axis.tensor] = resized(tensors[axis.tensor], axis.dim, size)
        return tensors

    def _try(self, probe: Probe) -> bool | None:
        return self._compare(self._resized(probe))

    def _fits(self, probe: Probe) -> bool:
        group, size = probe
        seen = self._sizes[group[0].symbol]
        growth = [sum(axis.tensor == i for axis in group) for i in range(len(self._tensors))]
        count = max(x.numel() * (size / max(seen, 1)) ** n for x, n in zip(self._tensors, growth))
        is_small = size <= _LONGEST_AXIS and count <= _MOST_ELEMENTS
        return size > 0 and size != seen and (is_small or size <= seen + 2)

    def _breaking(self, guard: Guard) -> Iterator[Probe]:
        """For each group of axes, the nearest sizes below and above that break the guard."""
        condition = guard.condition
        numbers = {abs(int(n)) for n in condition.atoms(sympy.Integer)}
        singles = [(axis,) for axis in self._trace.axes if guard.is_users]
        for group in dict.fromkeys([*self._groups, *singles]):
            if condition.free_symbols.isdisjoint(axis.symbol for axis in group):
                continue
            seen = self._sizes[group[0].symbol]
            marks = {seen, 2 * seen, 2, *numbers, *(seen + n for n in numbers)}
            marks.add(math.prod(numbers - {0}))
            sizes = sorted({mark + step for mark in marks for step in (-1, 0, 1)})
            for side in ([n for n in sizes if n > seen], [n for n in sizes[::-1] if n < seen]):
                probes = filter(self._fits, [(group, size) for size in side])
                yield from [probe for probe in probes if self._breaks(condition, probe)][:1]

    def _breaks(self, condition: Any, probe: Probe) -> bool:
        sizes = self._sizes | {axis.symbol: probe[1] for axis in probe[0]}
        with contextlib.suppress(ZeroDivisionError, TypeError):
            return not condition.xreplace({s: sympy.Integer(n) for s, n in sizes.items()})
        return False

    def _axis(self, axis: Axis) -> str:
        return f"{self._labels[axis.tensor]}.size({axis.dim})"

    def _refusal(self, guard: Guard | None, probe: Probe | None) -> UnsupportedError:
        message = "the file would be right only for sizes like the example's"
        if guard is not None:
            words = {a.symbol: sympy.Symbol(self._axis(a)) for a in self._trace.axes}
            with sympy.evaluate(False):
                condition = guard.condition.xreplace(words)
            message += f": the trace assumes {condition}, at {guard.place}"
        if probe is not None:
            message += f"; the module also runs where {self._axis(probe[0][0])} is {probe[1]}"
        if guard is not None and guard.is_users and not is_installed(guard.place):
            message += ". Compute with sizes in place of reading them in Python, or use torch.cond"
        return UnsupportedError(message)

    def _check_guard(self, guard: Guard) -> None:
        probes = list(self._breaking(guard))
        if guard.is_users and not probes:
            raise self._refusal(guard, None)
        symbols = guard.condition.free_symbols
        for probe in probes:
            outcome = self._outcome(probe)
            # The file declares an axis that became a number as fixed, so it would refuse the probe.
            fixes = any(
                a.symbol in symbols and a.final.is_number and self._is_argument(a) for a in probe[0]
            )
            if outcome is False and not guard.is_users and self._can_tie(probe):
                continue
            if outcome is False or (outcome and (guard.is_users or fixes)):
                raise self._refusal(guard, probe)

    def _can_tie(self, probe: Probe) -> bool:
        """Whether the probe parts sizes of arguments that the trace took to be equal.

        The module broadcasts one to the other then. The file can refuse such a call instead.
        """
        moved = set(probe[0])
        parted = [
            group
            for group in self._equal
            if set() < moved & set(group) < set(group)
            and not group[0].final.is_number
            and all(map(self._is_argument, group))
        ]
        self._tied.update(dict.fromkeys(parted))
        return bool(parted)

    def _is_argument(self, axis: Axis) -> bool:
        arguments = self._piece.entering[: len(self._piece.positions)]
        return axis.tensor < sum(item.stand_in is None for item in arguments)

    def _check_branches(self) -> None:
        """A size that one branch needs may not be what the other needs, and no probe goes there."""
        if any(node.op_type == "If" for node in graphs.all_nodes(self._trace.model.graph)):
            for axis in self._trace.axes:
                if axis.is_declared and axis.final.is_number and self._is_argument(axis):
                    raise UnsupportedError(
                        f"{self._axis(axis)} is dynamic, but the trace fixes it at {axis.final}"
                    )

    def _check_stand_ins(self) -> None:
        """The module must treat a stand-in as it does the real value, also one that is absent."""
        piece = self._piece
        examples = {id(item.stand_in): item.example for item in piece.entering}

        def resolved(value: Any, leaving: tuple[Tensor, ...]) -> Any:
            return leaving[value] if type(value) is int else examples.get(id(value))

        expected = piece(*piece.tensors)
        results = [resolved(value, expected) for value in piece.last.results if value is not None]
        if not agree(results, piece.example.results, self._is_random):
            raise UnsupportedError(
                "the module gives other results on a second call: it has state, or it looks into "
                "a sequence, an optional or strings"
            )
        optionals = [x for x in piece.entering if x.port is not None and x.port.optional]
        wiring = self._wiring(None)
        for absent in optionals:
            tensors = iter(piece.tensors)
            values = [
                next(tensors).clone() if x.stand_in is None else x.stand_in for x in piece.entering
            ]
            actual = piece.run([None if x is absent.stand_in else x for x in values])
            if self._wiring(absent.stand_in) != wiring or not agree(
                actual, expected, self._is_random
            ):
                raise UnsupportedError(
                    f"the module branches in Python on whether {absent.stand_in!r} is present"
                )

    def _wiring(self, absent: Any) -> list[Any]:
        last = self._piece.last
        found = pytree.tree_leaves((last.results, last.arguments), is_opaque)
        traced = pytree.tree_leaves((self._trace.results, self._trace.arguments), is_opaque)
        if len(found) != len(traced):
            return []
        return [
            a is b or (a is None and b is absent) or (type(a) is type(b) is int and a == b)
            for a, b in zip(found, traced)
        ]

    def check(self) -> None:
        """Raise, or else make the translation refuse the calls for which it would be wrong."""
        with eagerly():
            self._check_stand_ins()
            if not self._compare.example_agrees:
                raise UnsupportedError("torch's translation does not give the module's results")
            self._check_branches()
            for guard in self._trace.guards:
                self._check_guard(guard)
            # Torch assumes without a guard that sizes are not 1, and not equal by chance.
            for group in [*self._units, *self._equal]:
                for size in (1, self._sizes[group[0].symbol] + 1):
                    is_free = not any(axis.final.is_number for axis in group)
                    if (
                        is_free
                        and self._fits((group, size))
                        and self._outcome((group, size)) is False
                        and not self._can_tie((group, size))
                    ):
                        raise self._refusal(None, (group, size))
        for first, *others in self._tied:
            for other in others:
                _require_equal(self._trace.model.graph, first, other)
