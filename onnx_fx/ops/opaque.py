"""Hide a Python loop from tracers, which would unroll it and fix its length."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onnx_fx._torch.exporting import scan_closure
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_exporting, ordinary_dispatch
from onnx_fx.ops import tickets
from onnx_fx.ops.tickets import PullBack
from onnx_fx.ops.traits import MAY_WAIT

# Both take options as text, the tensors that have gradients, and one that has none.
Run = Callable[[str, list[Tensor], Any], list[Tensor]]
Shapes = Callable[[str, list[Tensor]], Sequence[Sequence[int]]]
# From the state, one row of each sequence and the captured tensors, to the next state and the rows.
Step = Callable[[list[Tensor], list[Tensor], list[Any]], tuple[list[Tensor], list[Tensor]]]
Scan = Callable[[Step, list[Tensor], list[Tensor], list[Any]], tuple[list[Tensor], list[Tensor]]]


class Shortcut(Protocol):
    """Runs an operator in a faster way, and if it `trains`, gives its backward pass too.

    None if it cannot.
    """

    def __call__(
        self, run: Run, options: str, tensors: list[Tensor], indices: Any, trains: bool
    ) -> tuple[list[Tensor], Any] | None: ...


# By the name of an operator. The compiler, which builds on the operators, fills it.
SHORTCUTS: dict[str, Shortcut] = {}
_SCAN: ContextVar[Scan | None] = ContextVar("scan", default=None)


@contextmanager
def scanning(scan: Scan) -> Iterator[None]:
    """A context in which `scan` is the kernel compiler's."""
    token = _SCAN.set(scan)
    try:
        yield
    finally:
        _SCAN.reset(token)


@torch.jit.unused
def is_staged() -> bool:
    """Whether the kernel compiler is tracing, to which a loop must be a call of `scan`."""
    return not torch.compiler.is_dynamo_compiling() and _SCAN.get() is not None


@torch.jit.unused
def is_needed() -> bool:
    """Whether a compiler is tracing. An exported program must hold none of our operators."""
    if is_exporting():
        return False
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


@torch.jit.unused
def is_writing_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing, which can take an ONNX node as it is."""
    return is_exporting() and torch.onnx.is_in_onnx_export()


@torch.jit.unused
def may_reach_inductor() -> bool:
    """Whether a compiler is tracing, or an export that may yet go through AOTInductor."""
    return is_needed() or (is_exporting() and not is_writing_onnx())


def unknown_size(x: Tensor) -> int:
    """A size that an exporter takes to depend on values."""
    return x.new_empty([2**31]).nonzero().size(0)


@constant_result
def _as_text(options: Any) -> str:
    return json.dumps(options)


def _fixed(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return [_fixed(item) for item in option]
    return option if option is None or isinstance(option, str) else guard_scalar(option)


def encode(*options: Any) -> str:
    """JSON. Dynamo may have made numbers symbolic that are defaults or a module's attributes."""
    return _as_text(_fixed(options))


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    """An operator's results must alias nothing, and have the strides that its fake promises."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def define(name: str, run: Run, shapes: Shapes) -> Run:
    """`run` as one operator, whose results have the first tensor's type."""

    def plain(options: str, tensors: list[Tensor], indices: Tensor | None) -> list[Tensor]:
        with torch.autocast(tensors[0].device.type, enabled=False):
            return run(options, tensors, indices)

    def recorded(
        options: str, tensors: list[Tensor], indices: Any
    ) -> tuple[list[Tensor], PullBack]:
        if name in SHORTCUTS and (found := SHORTCUTS[name](run, options, tensors, indices, True)):
            return found
        if (context := ordinary_dispatch()) is None:
            again = partial(torch.func.vjp, lambda given: plain(options, given, indices))
            return _fresh(plain(options, tensors, indices)), lambda x, grads: again(x)[1](grads)[0]
        with context, torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in tensors]
            return tickets.by_autograd(plain(options, leaves, indices), leaves)

    @torch.library.custom_op(f"onnx_fx::{name}", mutates_args=(), tags=MAY_WAIT)
    def forward(options: str, tensors: list[Tensor], indices: Tensor | None) -> list[Tensor]:
        if name in SHORTCUTS and (found := SHORTCUTS[name](run, options, tensors, indices, False)):
            return found[0]
        return _fresh(plain(options, tensors, indices))

    @torch.library.custom_op(f"onnx_fx::{name}_with_ticket", mutates_args=(), tags=MAY_WAIT)
    def with_ticket(options: str, tensors: list[Tensor], indices: Tensor | None) -> list[Tensor]:
        results, pull_back = recorded(options, tensors, indices)
        return [*results, tickets.issue(pull_back)]

    @torch.library.custom_op(f"onnx_fx::{name}_backward", mutates_args=(), tags=MAY_WAIT)
    def gradients(
        options: str,
        tensors: list[Tensor],
        indices: Tensor | None,
        grads: list[Tensor],
        ticket: Tensor | None = None,
    ) -> list[Tensor]:
        pull_back = None if ticket is None else tickets.redeem(ticket)
        found = (pull_back or recorded(options, tensors, indices)[1])(tensors, grads)
        return _fresh([x.new_zeros(x.shape) if g is None else g for g, x in zip(found, tensors)])

    def remember(has_ticket: bool, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.options, tensors, indices = inputs
        ctx.save_for_backward(output[-1] if has_ticket else None, indices, *tensors)

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[None, list[Tensor], None]:
        ticket, indices, *tensors = ctx.saved_tensors
        grads = grads if ticket is None else grads[:-1]
        return None, gradients(ctx.options, tensors, indices, grads, ticket), None

    def results_like(options: str, tensors: list[Tensor], _: Any) -> list[Tensor]:
        return [tensors[0].new_empty(shape) for shape in shapes(options, tensors)]

    def call(options: str, tensors: list[Tensor], indices: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):  # noqa: C419
            return with_ticket(options, tensors, indices)[:-1]
        return forward(options, tensors, indices)

    forward.register_fake(results_like)
    with_ticket.register_fake(lambda *args: [*results_like(*args), tickets.blank()])
    gradients.register_fake(lambda _, tensors, *rest: [x.new_empty(x.shape) for x in tensors])
    # A graph that was traced without gradients may yet be called with them.
    for operator in (forward, with_ticket):
        operator.register_autograd(
            backward, setup_context=partial(remember, operator is with_ticket)
        )
    return call


def scan(
    step: Step, state: list[Tensor], sequences: list[Tensor], captured: list[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The last state and the stacked rows, by a loop that an exporter or a kernel keeps as one."""
    if is_staged() and (staged := _SCAN.get()):
        return staged(step, state, sequences, captured)

    def unaliased(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        state, rows = step(state, rows, captured)
        return _fresh(state), _fresh(rows)

    # torch 2.11 drops the gradient that flows through a state unless its first value has one.
    zero = sequences[0].flatten()[:0].sum()
    return scan_closure(unaliased, _fresh([x + zero for x in state]), _fresh(sequences))
