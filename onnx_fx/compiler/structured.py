"""Loops and branches as torch's `scan`, `while_loop` and `cond`, which is what exports can hold.

Those take flat tensors that alias nothing, so all that a body needs is taken apart and rebuilt.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from onnx_fx.compiler.loops import without_trips
from onnx_fx.compiler.purity import why_impure
from onnx_fx.compiler.steps import Values, run_steps
from onnx_fx.errors import UnsupportedError

_GUARDS_ARE_CHECKED = ContextVar("guards_are_checked", default=False)


@contextmanager
def guards_are_checked() -> Iterator[None]:
    """For a writer of ONNX that does not drop a trace's assumptions unseen, as torch's does."""
    token = _GUARDS_ARE_CHECKED.set(True)
    try:
        yield
    finally:
        _GUARDS_ARE_CHECKED.reset(token)


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymBool) and bool(value.node.expr.free_symbols)


def _plain(value: Any) -> Any:
    """A symbolic number that has only one value as that value."""
    if isinstance(value, torch.SymInt | torch.SymBool) and not _is_symbolic(value):
        return int(value) if isinstance(value, torch.SymInt) else bool(value)
    return value


def _scalar(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return _fresh(value.reshape([]).to("cpu", dtype))
    return torch.scalar_tensor(value, dtype=dtype)


def weights_of(layer: nn.Module) -> dict[str, Tensor]:
    return {**dict(layer.named_parameters()), **dict(layer.named_buffers())}


class Operands:
    """Values as a flat tuple of tensors and sizes. A layer is there as its weights."""

    def __init__(self, values: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(values)
        self._leaves = [_plain(leaf) for leaf in leaves]
        self._weights = {id(x): weights_of(x) for x in leaves if isinstance(x, nn.Module)}
        weights = [x for held in self._weights.values() for x in held.values()]
        found = [x for x in self._leaves if isinstance(x, Tensor) or _is_symbolic(x)]
        self._flat = {id(x): self._operand(x) for x in found} | {id(x): x for x in weights}
        self.flat = tuple(self._flat.values())

    @staticmethod
    def _operand(value: Any) -> Any:
        if isinstance(value, torch.SymBool):
            return _scalar(value, torch.bool)
        return _fresh(value) if isinstance(value, Tensor) else value

    @contextmanager
    def rebuilt(self, flat: Values) -> Iterator[Any]:
        inner = dict(zip(self._flat, flat))
        with ExitStack() as stack:
            for layer in {id(x): x for x in self._leaves if isinstance(x, nn.Module)}.values():
                weights = {name: inner[id(x)] for name, x in self._weights[id(layer)].items()}
                stack.enter_context(_reparametrize_module(layer, weights, tie_weights=True))
            leaves = [
                inner[id(x)].item() if isinstance(x, torch.SymBool) else inner.get(id(x), x)
                for x in self._leaves
            ]
            yield pytree.tree_unflatten(leaves, self._spec)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return _fresh(value)
    if isinstance(value, bool | torch.SymBool):
        return _scalar(value, torch.bool)
    if isinstance(value, int | torch.SymInt):
        return _scalar(value, torch.int64)
    raise UnsupportedError("torch cannot export a branch that chooses a sequence or an optional")


def _cond(condition: Any, branches: list[Callable[..., Values]], captured: Values) -> Values:
    operands = Operands(captured)
    ranks: list[list[int]] = []
    is_number: list[bool] = []

    def flat(branch: Callable[..., Values]) -> Callable[..., Values]:
        def run(*given: Any) -> Values:
            with operands.rebuilt(given) as arguments:
                results = branch(*arguments)
            tensors = tuple(map(_as_tensor, results))
            is_number[:] = [not isinstance(x, Tensor) for x in results]
            ranks.append([x.dim() for x in tensors])
            if ranks[0] != ranks[-1]:
                raise UnsupportedError("torch cannot export branches whose results differ in rank")
            return tensors

        return run

    results = cond_op(_scalar(condition, torch.bool), *map(flat, branches), operands.flat)
    return tuple(x.item() if number else x for x, number in zip(results, is_number))


def branch(bodies: list[fx.GraphModule], condition: Any, captured: Values) -> Values:
    condition = _plain(condition)
    if isinstance(condition, bool):
        return bodies[not condition](*captured)
    if isinstance(condition, Tensor) or free_unbacked_symbols(condition):
        return _cond(condition, list(bodies), captured)
    if _can_join(bodies, captured):
        return _cond(condition, list(bodies), captured)
    if torch.onnx.is_in_onnx_export() and not _GUARDS_ARE_CHECKED.get():
        raise UnsupportedError(
            "a branch on a size has sides that torch cannot join, and torch.onnx.export would keep "
            "only the example's; use onnx_fx.export"
        )
    return bodies[not condition](*captured)  # The program gets a guard on the size.


def _can_join(bodies: list[fx.GraphModule], captured: Values) -> bool:
    """Whether both branches run on these sizes and give tensors of the same ranks."""
    try:
        first, second = (_dry_run(body, *captured) for body in bodies)
        return [_as_rank(x) for x in first] == [_as_rank(x) for x in second]
    except Exception:
        return False


def _as_rank(value: Any) -> int:
    return 0 if isinstance(value, int | torch.SymInt | torch.SymBool) else value.dim()


def _dry_run(function: Callable[..., Values], *args: Any) -> Values:
    """The results' types and shapes, with nothing added to the trace."""
    env = torch._guards.detect_fake_mode(pytree.tree_leaves(args)).shape_env  # type: ignore[union-attr]
    with disable_proxy_modes_tracing(), env.ignore_fresh_unbacked_symbols(), env.suppress_guards():
        return function(*args)


def _next_state(before: Values, after: Values) -> Values:
    """Carried tensors must keep their sizes, and these must be spelled the same."""
    kept = []
    for old, new in zip(before, after):
        if not isinstance(new, Tensor) or new.dim() != old.dim():
            raise UnsupportedError(_CHANGING_STATE)
        if not all(statically_known_true(m == n) for m, n in zip(old.shape, new.shape)):
            for m, n in zip(old.shape, new.shape):
                if not _may_stay(m, n):
                    raise UnsupportedError(_CHANGING_STATE)
                torch._check(m == n)
            new = new.reshape(old.shape)
        kept.append(_fresh(new))
    return tuple(kept)


_CHANGING_STATE = "torch cannot export a loop whose carried values change shape or are no tensors"


def _may_stay(before: Any, after: Any) -> bool:
    if statically_known_true(before == after) or statically_known_true(before != after):
        return statically_known_true(before == after)
    if free_unbacked_symbols(before) or free_unbacked_symbols(after):
        return not free_unbacked_symbols(after) - free_unbacked_symbols(before) or isinstance(before, int)
    return bool(before == after)


class _Loop:
    def __init__(self, body: fx.GraphModule, state: Values, scanned: Values) -> None:
        self._body, self._states, self._scanned = body, len(state), len(scanned)
        step, *_ = body.graph.nodes
        self._reads_step = bool(step.users)
        self.is_counted = body.graph.output_node().args[0][0] is True  # type: ignore[index]

    def _step(self, counter: Tensor, state: Values, rows: Values, captured: Values) -> Any:
        step: Any = 0
        if self._reads_step:
            step = counter.item()
            torch._check(step >= 0)
        go_on, *results = self._body(step, *state, *rows, *captured)
        return go_on, _next_state(state, tuple(results)), results[self._states :]

    def until_done(self, count: Any, start: Any, state: Values, captured: Values) -> Values:
        """The number of trips and the last state."""
        limit = None if count is None else _scalar(count, torch.int64)
        operands, end = Operands((limit, captured)), 2 + self._states

        def goes_on(counter: Tensor, go_on: Tensor, *rest: Any) -> Tensor:
            # The limit, if there is one, is the first operand.
            return go_on.clone() if limit is None else go_on & (counter < rest[self._states])

        def run(*given: Any) -> Values:
            with operands.rebuilt(given[end:]) as (_, inner):
                go_on, state, _ = self._step(given[0], given[2:end], (), inner)
            return (given[0] + 1, _scalar(go_on, torch.bool), *state)

        carried = (_scalar(0, torch.int64), _scalar(start, torch.bool), *map(_fresh, state))
        trips, _, *final = while_loop_op(goes_on, run, carried, operands.flat)
        return (trips, *final)

    def collect(self, count: Any, state: Values, scanned: Values, captured: Values) -> Values:
        """The last state and the stacked rows of at least one trip."""
        operands = Operands(captured)
        # Scan needs a state.
        carried = [_fresh(x) for x in state or [_scalar(0, torch.int64)]]
        first, end = len(carried), len(carried) + 1 + self._scanned

        def run(*given: Any) -> list[Tensor]:
            with operands.rebuilt(given[end:]) as inner:
                now = given[: self._states]
                _, state, rows = self._step(given[first], now, given[first + 1 : end], inner)
            if any(not isinstance(row, Tensor) or _varies(row, given) for row in rows):
                raise UnsupportedError("torch cannot export a loop whose rows may differ in shape")
            return [*(state or [given[0].clone()]), *map(_fresh, rows)]

        rows = [torch.arange(count), *map(_fresh, scanned)]
        results = scan_op(run, carried, rows, operands.flat)
        return (*results[: self._states], *results[first:])


def _varies(row: Tensor, given: Values) -> bool:
    return bool(free_unbacked_symbols(row.shape) - free_unbacked_symbols(list(given)))


def _collect_any(loop: _Loop, count: Any, state: Values, scanned: Values, captured: Values) -> Values:
    """`scan` fails on zero trips, so those take a branch of their own."""
    if isinstance(count, int):
        return loop.collect(count, state, scanned, captured)
    samples: list[Tensor] = []

    def some(count: Any, state: Values, *rest: Any) -> Values:
        results = loop.collect(count, state, *rest)
        samples[:] = results[len(state) :]
        return results

    def none(count: Any, state: Values, *rest: Any) -> Values:
        return (*state, *[torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in samples])

    any_trips = _scalar(count, torch.int64) > 0
    return _cond(any_trips, [some, none], (count, state, scanned, captured))


def _trips(count: Any) -> Any:
    count = _scalar(count, torch.int64).clamp(min=0).item()
    torch._check(count >= 0)
    return count


def loop(
    body: fx.GraphModule,
    count: Any,
    start: Any,
    state: Values,
    scanned: Values,
    captured: Values,
    empties: Values,
) -> Values:
    count, start = _plain(count), _plain(start)
    if start is False or (isinstance(count, int) and count <= 0):
        return without_trips(state, empties)
    if any(isinstance(rows, list) for rows in scanned):
        # The length of a list is part of a program's signature, so these trips never vary.
        state, rows, _ = run_steps(body, range(count), state, scanned, captured)
        return (*state, *[b[0] if e is None else torch.stack(b[0]) for b, e in zip(rows, empties)])
    if not all(isinstance(x, Tensor) for x in state):
        raise UnsupportedError(_CHANGING_STATE)
    steps = _Loop(body, state, scanned)
    if not empties and not scanned:
        return steps.until_done(count, start, state, captured)[1:]
    if not steps.is_counted or count is None:
        # Only `scan` collects rows, and it must know how many. A first run counts them.
        if scanned or why_impure(body):
            raise UnsupportedError("torch cannot export a loop that stops at random and collects rows")
        count = _trips(steps.until_done(count, start, state, captured)[0])
    elif start is not True:
        count = _trips(_scalar(count, torch.int64) * _scalar(start, torch.int64))
    elif isinstance(count, Tensor):
        count = _trips(count)
    elif not statically_known_true(count >= 0):
        count = torch.sym_max(count, 0)
    return _collect_any(steps, count, state, scanned, captured)
