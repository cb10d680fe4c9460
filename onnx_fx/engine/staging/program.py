"""Trace a call into a program, and its backward pass into another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Program, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.lowering import creation, dtypes, sizes
from onnx_fx.engine.lowering.dispatch import tracing
from onnx_fx.engine.lowering.tensors import Staged, Trace, mapped
from onnx_fx.engine.passes.training import split_passes
from onnx_fx.engine.staging import gradients
from onnx_fx.engine.staging.stager import Stager
from onnx_fx.fallbacks import Refused, is_interruption
from onnx_fx.loops.operands import Layout, Packed, Ragged, unpack

# Takes the stager and the unpacked arguments, and returns a tuple.
Function = Callable[[Stager, Any], Any]


class Unknown(NamedTuple):
    """A size or number that differs from call to call. Equal positions stand for equal numbers."""

    position: int


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | Unknown, ...]
    order: tuple[int, ...]  # its axes, from the outermost in memory


class Signature(NamedTuple):
    """All that a program assumes of its arguments."""

    layout: Layout
    tensors: tuple[TensorType, ...]
    numbers: tuple[int | Unknown, ...]
    device: torch.device
    autocast: torch.dtype | None
    has_seed: bool  # the last tensor that the layout does not name
    least: int  # that an unknown can be
    has_library: bool
    has_windows: bool


class Backward(NamedTuple):
    """Asks for a backward pass too."""

    wanted: tuple[bool, ...]  # whether each tensor wants a gradient
    seeded: tuple[int, ...]  # the positions of the results that will be given one


class Traced(NamedTuple):
    program: Program
    layout: Layout  # of the results
    numbers: list[int | None]  # None for one that comes as a further result, of no axes
    dtypes: list[torch.dtype]
    is_random: bool
    is_flat: bool  # the results are a tuple of tensors
    # With a backward pass, this many more results follow those that the layout names.
    saved: int = 0
    written: tuple[int, ...] = ()  # the positions of the tensors that it changes
    backward: "Traced | None" = None
    # Once it is built, that pass. It takes the tensors, and then the seeds and what was saved.
    pull_back: Callable[[Sequence[Tensor], list[Tensor]], list[Tensor]] | None = None

    def without_programs(self) -> "Traced":
        second = self.backward and self.backward.without_programs()
        return self._replace(program=None, backward=second)  # type: ignore[arg-type]


def _input(kind: TensorType, shape: Sequence[Size], inputs: list[Any]) -> Staged:
    storage = dtypes.storage_of(kind.dtype)
    register = scalars.I32 if storage.itemsize < 4 else dtypes.register_of(kind.dtype)
    stored = Value(tuple(shape[i] for i in kind.order), register, storage=storage)
    inputs.append((stored, storage))
    element = lambda *at: dtypes.decoded(stored.at([at[i] for i in kind.order]), kind.dtype)  # noqa: E731
    tensor = mapped(shape, kind.dtype, element)
    tensor.memory.is_writable = False
    tensor.memory.stored = stored if list(kind.order) == sorted(kind.order) else None
    return tensor


def _output(x: Any) -> None:
    formula = Formula.of(x.dims, lambda *index: dtypes.encoded(x.value.at(index), x.dtype))
    builder.add(graph.Output(formulas=[formula], storage=dtypes.storage_of(x.dtype)))


def _finished(results: Packed) -> Packed:
    if results.obstacle:
        raise Refused("a result is neither a tensor nor a number")
    results.tensors += [creation.full([], n) for n in results.numbers if not isinstance(n, int)]
    for result in results.tensors:
        _output(result)
    return results


def _traced(program: Program, results: Packed, is_random: bool) -> Traced:
    kinds = [result.dtype for result in results.tensors]
    is_flat = results.layout[1:] == (("tensor",),) * len(kinds) and not results.numbers
    numbers: list[int | None] = [n if isinstance(n, int) else None for n in results.numbers]
    return Traced(program, results.layout, numbers, kinds, is_random, is_flat)


def _gradients(
    results: list[Any], leaves: list[Tensor], seeded: Sequence[int], inputs: list[Any]
) -> Packed:
    """The seeds become the last inputs."""
    if any(i >= len(results) or not results[i].is_floating_point() for i in seeded):
        raise Refused("its results are laid out otherwise than in the call before")
    seeds = [
        _input(TensorType(y.dtype, (), tuple(range(y.dim()))), y.dims, inputs)
        if i in seeded
        else None
        for i, y in enumerate(results)
    ]
    grads = gradients.pulled_back(results, seeds, leaves)
    return _finished(Packed([g if g is None else g.expand(x.shape) for g, x in zip(grads, leaves)]))


def refusal(assumption: str) -> Refused:
    return Refused(f"the kernel assumes that {assumption}")


@contextmanager
def _refusing_wrong_assumptions() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (
            is_interruption(error)
            or isinstance(error, Refused)
            or (reason := builder.reason_for(error)).is_error
        ):
            raise
        raise refusal(reason.text) from error


def trace(
    function: Function,
    signature: Signature,
    typical: Sequence[int],
    is_optimistic: bool,
    backward: Backward | None = None,
) -> Traced:
    """`typical` has a value for each unknown."""
    unknowns = [indices.size_symbol(value, signature.least) for value in typical]
    settings = Trace(signature.device, is_optimistic, signature.has_library, signature.has_windows)
    stager = Stager(signature.autocast, unknowns)
    inputs: list[tuple[Value, torch.dtype]] = []

    def size(given: int | Unknown) -> Size:
        return unknowns[given.position] if isinstance(given, Unknown) else given

    numbers = [sizes.to_torch(size(number)) for number in signature.numbers]

    def run(tensors: Sequence[Tensor], stream: Expr | None) -> Packed:
        with stager.running(stream):
            results = function(stager, unpack(signature.layout, tensors, numbers))
        # The sizes that a ragged sequence's elements share are in its table too.
        return Packed(tuple(x._replace(sizes=()) if isinstance(x, Ragged) else x for x in results))

    with (
        builder.writing(Block()) as block,
        torch.inference_mode(False),
        torch.set_grad_enabled(backward is not None),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        sdpa_kernel(SDPBackend.MATH),
        tracing(settings),
        _refusing_wrong_assumptions(),
    ):
        tensors = [_input(kind, list(map(size, kind.shape)), inputs) for kind in signature.tensors]
        stream = tensors[-1].value.at([]) if signature.has_seed else None
        leaves: Any = gradients.leaves_like(tensors, backward.wanted) if backward else tensors
        results, forward_nodes = _finished(run(leaves, stream)), {*block.nodes}
        if backward:
            grads: Any = _gradients(results.tensors, leaves, backward.seeded, inputs)
    traced = _traced(Program(inputs, unknowns, block), results, settings.is_random)
    if backward is None:
        return traced._replace(
            written=tuple(i for i, x in enumerate(inputs) if x[0] in settings.written)
        )
    seeds, values = [x for x, _ in inputs[len(tensors) :]], [x.value for x in grads.tensors]
    passes = split_passes(
        traced.program, forward_nodes, seeds, values, settings.reversals, settings.tables
    )
    second = _traced(passes.backward, grads, settings.is_random)
    return traced._replace(
        program=passes.forward,
        dtypes=traced.dtypes + passes.saved,
        saved=len(passes.saved),
        backward=second._replace(dtypes=second.dtypes + [torch.int32] * passes.has_flags),
    )
