"""Hide a Python loop from tracers, which would unroll it and fix its length."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onnx_fx._torch.exporting import scan_closure
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_exporting
from onnx_fx.ops.traits import MAY_WAIT

# Both take options as text, the tensors that have gradients, and one that has none.
Run = Callable[[str, list[Tensor], Any], list[Tensor]]
Shapes = Callable[[str, list[Tensor]], Sequence[Sequence[int]]]
# From the state, one row of each sequence and the captured tensors, to the next state and the rows.
Step = Callable[[list[Tensor], list[Tensor], list[Any]], tuple[list[Tensor], list[Tensor]]]
Scan = Callable[[Step, list[Tensor], list[Tensor], list[Any]], tuple[list[Tensor], list[Tensor]]]


class Shortcut(Protocol):
    """Runs an operator, or with `grads` its backward pass, in a faster way. None if it cannot."""

    def __call__(
        self, run: Run, options: str, tensors: list[Tensor], indices: Any, grads: Any = None
    ) -> list[Tensor] | None: ...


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
    """`run` as one operator, whose results have the first tensor's type.

    Its backward pass runs it again. Both passes try the operator's shortcut first.
    """

    def plain(options: str, tensors: list[Tensor], indices: Tensor | None) -> list[Tensor]:
        with torch.autocast(tensors[0].device.type, enabled=False):
            return run(options, tensors, indices)

    @torch.library.custom_op(f"onnx_fx::{name}", mutates_args=(), tags=MAY_WAIT)
    def forward(options: str, tensors: list[Tensor], indices: Tensor | None) -> list[Tensor]:
        results = SHORTCUTS[name](run, options, tensors, indices) if name in SHORTCUTS else None
        return results or _fresh(plain(options, tensors, indices))

    @torch.library.custom_op(f"onnx_fx::{name}_backward", mutates_args=(), tags=MAY_WAIT)
    def gradients(
        options: str, tensors: list[Tensor], indices: Tensor | None, grads: list[Tensor]
    ) -> list[Tensor]:
        if name in SHORTCUTS and (found := SHORTCUTS[name](run, options, tensors, indices, grads)):
            return found
        with torch.enable_grad():
            pull_back = torch.func.vjp(lambda given: plain(options, given, indices), tensors)[1]
        return _fresh(pull_back(grads)[0])

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.options, tensors, indices = inputs
        ctx.save_for_backward(indices, *tensors)

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[None, list[Tensor], None]:
        indices, *tensors = ctx.saved_tensors
        return None, gradients(ctx.options, tensors, indices, grads), None

    forward.register_fake(
        lambda options, tensors, _: [tensors[0].new_empty(s) for s in shapes(options, tensors)]
    )
    gradients.register_fake(lambda _, tensors, *rest: [x.new_empty(x.shape) for x in tensors])
    forward.register_autograd(backward, setup_context=remember)
    return forward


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
