"""A module as one of the engine's programs, with its weights frozen, for calls like a given one."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_fx.backend import to_torch
from onnx_fx.building.samples import Key, Sample, keys_of
from onnx_fx.checking.reference import Feeds
from onnx_fx.compiler.inlining import runs_its_graph
from onnx_fx.compiler.parts import Call, Plan, place_of
from onnx_fx.engine.language import builder, graph, scalars
from onnx_fx.engine.language.graph import Reason
from onnx_fx.engine.lowering.views import SLICE_IS_INSIDE
from onnx_fx.engine.passes.freezing import freeze
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.engine.printing.c_source import Source
from onnx_fx.engine.staging import program, sequences
from onnx_fx.engine.staging.program import Signature, TensorType, Traced, Unknown
from onnx_fx.engine.targets import cpu
from onnx_fx.errors import UnsupportedError
from onnx_fx.fallbacks import Refused, first_line
from onnx_fx.library import toolchain
from onnx_fx.loops.interpreting import fetching_from, nodes_at_fault, read
from onnx_fx.loops.layers import patched_function
from onnx_fx.loops.operands import Layout, Ragged, Stacked, in_tensors
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port, bind

_TENSOR, _NONE, _CPU = ("tensor",), ("constant", None), torch.device("cpu")


class Form(IntEnum):
    """As `template/tables.h` has it."""

    ABSENT = 0
    TENSOR = 1
    EMPTY = 2
    STACKED = 3
    RAGGED = 4


class Input(NamedTuple):
    form: Form
    rank: int = 0
    sizes: tuple[int | Unknown, ...] = ()
    dtype: torch.dtype | None = None

    @property
    def layout(self) -> Layout:
        ragged = "ragged", _TENSOR, _TENSOR, ("tuple", *[_NONE] * self.rank)
        return [_NONE, _TENSOR, ("list",), ("stacked", _TENSOR), ragged][self.form]

    @property
    def tensors(self) -> list[tuple[Any, Sequence[int | Unknown]]]:
        if self.form is Form.RAGGED:
            return [(self.dtype, self.sizes[:1]), (torch.int64, (self.sizes[1], 1 + self.rank))]
        return [] if self.dtype is None else [(self.dtype, self.sizes)]


class Pattern(NamedTuple):
    """The calls that a program is for."""

    inputs: tuple[Input, ...]
    typical: tuple[int, ...]  # a value for each unknown


class Variant(NamedTuple):
    """One of a library's programs."""

    pattern: Pattern
    least: int  # that an unknown can be
    source: Source
    arena_bytes: int
    written: list[bool]  # whether it changes each input
    weights: list[int]  # where each is stored
    results: list[tuple[torch.dtype, int, int | None]]  # with the rank, and the word of its report
    outputs: list[tuple[Form, int]]  # with the number of a sequence's pieces
    reasons: list[Reason]


def pattern_of(ports: Sequence[Port], sample: Sample, is_exact: bool) -> Pattern:
    """Sizes of 0 and 1 decide shapes, by broadcasting for one, so they become no unknowns."""
    unknowns: dict[tuple[Any, ...], Unknown] = {}

    def size(key: Key | int) -> int | Unknown:
        if isinstance(key, int) or key[1] < 2 or is_exact:
            return key if isinstance(key, int) else key[1]
        own = (len(unknowns),) if sample.are_apart and not key[0] else ()
        return unknowns.setdefault((*key, *own), Unknown(len(unknowns)))

    def described(port: Port, x: Any) -> Input:
        if isinstance(x, Tensor):
            return Input(Form.TENSOR, x.dim(), tuple(map(size, keys_of(port, x.shape))), x.dtype)
        if isinstance(x, Stacked):
            keys = [(f"length of {port.name}", len(x.rows)), *keys_of(port, x.rows.shape[1:])]
            return Input(Form.STACKED, len(keys) - 1, tuple(map(size, keys)), x.rows.dtype)
        if isinstance(x, Ragged):
            keys = [
                (f"elements of {port.name}", len(x.elements)),
                (f"length of {port.name}", len(x.table)),
            ]
            return Input(Form.RAGGED, len(x.sizes), tuple(map(size, keys)), x.elements.dtype)
        if x:
            raise Refused(f"the tensors of input {port.name!r} differ in rank")
        return Input(Form.ABSENT if x is None else Form.EMPTY)

    inputs = tuple(described(port, in_tensors(to_torch(sample.feeds[port.name]))) for port in ports)
    return Pattern(inputs, tuple(key[1] for key in unknowns))


def _in_pieces(result: Any) -> Any:
    """A sequence as a list of the elements and the table of each of some ragged ones."""
    if not isinstance(result, list | Stacked | Ragged):
        return result
    pieces = [Stacked(x.unsqueeze(0)) for x in result] if isinstance(result, list) else [result]
    return [x for piece in pieces for x in sequences.as_ragged(piece)[:2]]


def _explain(block: graph.Block) -> None:
    """Give each check the text that the library's user reads."""
    for node in graph.nodes_in(block):
        if isinstance(node, graph.Check):
            text, is_error = node.reason
            text = text if is_error else f"the library assumes that {text}, which does not hold"
            node.reason = Reason(": ".join([*node.places[:1], text]), is_error)


class Model:
    """A module as it is now."""

    def __init__(self, module: OnnxModule, host: toolchain.Target) -> None:
        """What depends only on the weights is computed on the `host`."""
        if not runs_its_graph(module) or patched_function():
            raise UnsupportedError("cannot build a module that has hooks, or that is patched")
        try:
            current = module._entry.current()
        except Refused as refusal:
            raise UnsupportedError(f"cannot build the module: {refusal}") from None
        if not current.is_on_cpu:
            raise UnsupportedError("build takes a module on the CPU; call module.cpu() first")
        self.module, self.host = module, host
        layouts, controls = current.snapshot.layouts, current.snapshot.controls
        self._plan = Plan(current.plan.calls, layouts, controls, {}, None)
        self._plan.min_nodes = 0  # or it would not try every node
        self._weights = [x.detach().contiguous() for x in current.snapshot.tensors]

    def obstacles(self, feeds: Feeds | None = None) -> list[str]:
        """What no program can hold. Only with feeds does that include operators without a rule."""
        plan, calls = self._plan, self._plan.calls
        ports = *self.module._inputs, *self.module._outputs
        found = [
            f"{port.name!r} holds strings or maps"
            for port in ports
            if port.dtype == "STRING" or port.kind not in ("tensor", "sequence")
        ]
        found += [f"{place_of(x)}: {why}" for x, why in zip(calls.nodes, plan.reasons) if why]
        if feeds is not None:
            inputs = bind(self.module, self.module._inputs, (*to_torch([*feeds.values()]),), {})
            values = dict(zip(calls.inputs, inputs))
            fetch = fetching_from(self.module)
            with torch.no_grad():
                plan.finish(call := Call(self._weights, fetch, lambda: True, values, [], []))
            found += [reason for _, reason in call.refusals]
        return list(dict.fromkeys(found))

    def _staged(self, stager: Any, args: Any) -> tuple[Any, ...]:
        calls, plan = self._plan.calls, self._plan
        held = {**plan.controls, **dict(zip(plan.layouts, args[0]))}
        values = dict(zip(calls.inputs, args[1]))
        stager.run_nodes(calls.nodes, values, held.__getitem__)
        results = read(calls.result, values, held.__getitem__)
        return tuple(map(_in_pieces, results if isinstance(calls.result, tuple) else [results]))

    def _trace(self, pattern: Pattern, least: int, is_optimistic: bool) -> Traced:
        kinds: list[Any] = [(x.dtype, x.shape) for x in self._weights]
        kinds += [kind for x in pattern.inputs for kind in x.tensors]
        inputs = "tuple", *(x.layout for x in pattern.inputs)
        signature = Signature(
            ("tuple", ("tuple", *self._plan.layouts.values()), inputs),
            tuple(TensorType(dtype, tuple(x), tuple(range(len(x)))) for dtype, x in kinds),
            numbers=(),
            device=_CPU,
            autocast=None,
            has_seed=False,
            least=least,
            has_library=True,
            has_windows=True,
        )
        try:
            return program.trace(self._staged, signature, pattern.typical, is_optimistic)
        except (Refused, builder.Invalid) as error:
            places = map(place_of, nodes_at_fault(error.__cause__ or error))
            raise Refused(": ".join([*[*places][-1:], first_line(error)])) from None

    def _frozen(self, once: graph.Program, machine: Machine) -> list[Tensor]:
        dtypes = [x.storage for x in once.block.nodes if isinstance(x, graph.Output)]
        if not dtypes and not any(isinstance(x, graph.Check) for x in once.block.nodes):
            return []
        build = toolchain.Build(False, self.host)
        executable = cpu.linked(*cpu.printed(once, machine), machine, dtypes, build)
        return executable.bind([])(self._weights)

    def _variant(
        self, pattern: Pattern, least: int, traced: Traced, store: Callable[[Tensor], int]
    ) -> Variant:
        count, machine = len(self._weights), Machine(*toolchain.target().processor[1:3], 1)
        if min(traced.written, default=count) < count:
            raise Refused("it changes a weight as it runs")
        weights = {x: tensor for (x, _), tensor in zip(traced.program.inputs, self._weights)}
        # The number of threads is known only later, so they share each large nest and never rows.
        cpu.optimise(traced.program, machine, None, weights.keys())
        _explain(traced.program.block)
        once, each = freeze(traced.program, weights.keys())
        kept = [weights[x] for x, _ in each.inputs if x in weights]
        stored = list(map(store, kept + self._frozen(once, machine)))
        kernel, source = cpu.printed(each, machine._replace(threads=2))
        owners = [i for i, x in enumerate(pattern.inputs) for _ in x.tensors]
        written = {owners[position - count] for position in traced.written}
        forms = {"tensor": Form.TENSOR, "constant": Form.ABSENT, "list": Form.RAGGED}
        return Variant(
            pattern,
            least,
            source,
            cpu.first_bytes(kernel, source, 1),
            [i in written for i in range(len(pattern.inputs))],
            stored,
            [(dtype, len(x.shape), x.word) for x, dtype in zip(kernel.results, traced.dtypes)],
            [(forms[x[0]], len(x[1:]) // 2) for x in traced.layout[1:]],
            kernel.reasons,
        )

    def variants(self, pattern: Pattern, store: Callable[[Tensor], int]) -> Iterator[Variant]:
        """A program, and a slower one if that serves more values. Raises `Refused`."""
        least, is_optimistic = 1, True
        while True:
            with scalars.session():
                try:
                    traced = self._trace(pattern, least, is_optimistic)
                except Refused:
                    if least == 2 or not pattern.typical:
                        raise
                    least = 2
                    continue
                variant = self._variant(pattern, least, traced, store)
            yield variant
            if not (is_optimistic and any(SLICE_IS_INSIDE in x.text for x in variant.reasons)):
                return
            is_optimistic = False
