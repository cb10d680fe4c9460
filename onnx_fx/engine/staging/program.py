"""Trace a call, or its backward pass, into a program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from onnx_fx.engine.language import builder, graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Program, Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering import dtypes, sizes
from onnx_fx.engine.lowering.dispatch import tracing
from onnx_fx.engine.lowering.tensors import Staged, Trace, mapped
from onnx_fx.engine.staging import gradients
from onnx_fx.engine.staging.stager import Stager
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.operands import Layout, Packed, Ragged, unpack

NO_NAN = "no gradient is NaN"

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


# Asks for the backward pass: which tensors want a gradient, and which results have one. Those
# gradients are the last tensors.
Backward = tuple[tuple[bool, ...], tuple[bool, ...]]


class Traced(NamedTuple):
    program: Program
    layout: Layout  # of the results
    numbers: list[int]
    dtypes: list[torch.dtype]
    is_random: bool
    is_flat: bool  # the results are a tuple of tensors


def _input(kind: TensorType, shape: Sequence[Size], inputs: list[Any]) -> Staged:
    storage = dtypes.storage_of(kind.dtype)
    register = scalars.I32 if storage.itemsize < 4 else dtypes.register_of(kind.dtype)
    stored = Value(tuple(shape[i] for i in kind.order), register)
    inputs.append((stored, storage))
    element = lambda *at: dtypes.decoded(stored.at([at[i] for i in kind.order]), kind.dtype)  # noqa: E731
    tensor = mapped(shape, kind.dtype, element)
    tensor.memory.is_writable = False
    return tensor


def _output(x: Any) -> None:
    formula = Formula.of(x.dims, lambda *index: dtypes.encoded(x.value.at(index), x.dtype))
    builder.add(graph.Output(formulas=[formula], storage=dtypes.storage_of(x.dtype)))


def _check_for_nan(grads: Sequence[Any]) -> None:
    """Where autograd skips a step that no gradient reaches, a kernel multiplies by zeros.

    The two differ only if that makes NaN, so the loop as written has the last word on NaN.
    """
    for grad in [grad for grad in grads if grad is not None]:
        is_number = apply("not", scalars.is_nan(grad.sum(dtype=grad.value.dtype).value.at([])))
        builder.assume(is_number, NO_NAN)


def refusal(assumption: str) -> Refused:
    return Refused(f"the kernel assumes that {assumption}")


@contextmanager
def _refusing_wrong_assumptions() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Refused) or (reason := builder.reason_for(error)).is_error:
            raise
        raise refusal(reason.text) from None


def trace(
    function: Function,
    signature: Signature,
    typical: Sequence[int],
    is_optimistic: bool,
    backward: Backward | None = None,
) -> Traced:
    """`typical` has a value for each unknown. All are at least 2."""
    unknowns = [indices.size_symbol(value, low=2) for value in typical]
    settings, stager = Trace(signature.device, is_optimistic), Stager(signature.autocast)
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
        count = len(tensors) - (sum(backward[1]) if backward else 0)
        stream = tensors[count - 1].value.at([]) if signature.has_seed else None
        if backward is None:
            results = run(tensors, stream)
        else:
            leaves = gradients.leaves_like(tensors[:count], backward[0])
            given = iter(tensors[count:])
            seeds = [next(given) if is_seeded else None for is_seeded in backward[1]]
            grads = gradients.pulled_back(run(leaves, stream).tensors, seeds, leaves)
            if not settings.is_random:
                _check_for_nan(grads)
            results = Packed([g if g is None else g.expand(x.shape) for g, x in zip(grads, leaves)])
        if results.obstacle or not all(isinstance(number, int) for number in results.numbers):
            raise Refused("a result is a size, or something else that is no tensor")
        for result in results.tensors:
            _output(result)
    kinds = [result.dtype for result in results.tensors]
    program = Program(inputs, unknowns, block)
    is_flat = results.layout[1:] == (("tensor",),) * len(kinds)
    return Traced(program, results.layout, results.numbers, kinds, settings.is_random, is_flat)
