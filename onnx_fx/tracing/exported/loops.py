"""Loop as `while_loop`, or as `scan` where rows are collected."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from onnx_fx._torch.exporting import scan, while_loop
from onnx_fx._torch.operators import check
from onnx_fx.errors import UnsupportedError
from onnx_fx.loops.purity import why_impure
from onnx_fx.loops.reference import run_steps
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops.sequence import stacked_if_alike
from onnx_fx.tracing.exported.branches import choose
from onnx_fx.tracing.exported.operands import Operands, fresh, plain, read_size, scalar, tensors_in

_CHANGING_STATE = "torch cannot export a loop whose carried values change shape or are no tensors"


def _may_stay(before: Any, after: Any) -> bool:
    """Whether a size is worth checking at run time, as one that the steps keep."""
    if statically_known_true(before != after):
        return False
    # A size that comes from values may well be the same each time.
    return bool(free_unbacked_symbols([before, after]) or before == after)


def _carried(before: Tensor, after: Any) -> Tensor:
    """A carried tensor must keep its sizes, and they must be spelled the same."""
    if not isinstance(after, Tensor) or after.dim() != before.dim():
        raise UnsupportedError(_CHANGING_STATE)
    differing = [
        pair
        for pair in zip(before.shape, after.shape)
        if not statically_known_true(pair[0] == pair[1])
    ]
    for old, new in differing:
        if not _may_stay(old, new):
            raise UnsupportedError(_CHANGING_STATE)
        check(old == new)
    return fresh(after.reshape(before.shape) if differing else after)


def _step(
    body: fx.GraphModule, counter: Tensor, state: Values, scanned: Values, captured: Values
) -> tuple[Any, list[Tensor], Values]:
    step = read_size(counter) if next(iter(body.graph.nodes)).users else 0
    rows = [x.index_select(0, counter.reshape([1]).to(x.device))[0] for x in scanned]
    go_on, *results = body(step, *state, *rows, *captured)
    return go_on, list(map(_carried, state, results)), tuple(results[len(state) :])


def _until_done(body: Any, count: Any, start: Any, state: Values, *inputs: Values) -> Values:
    """The number of trips, and the last state."""
    limit = None if count is None else scalar(count, torch.int64)
    operands, end = Operands((limit, inputs), detach=True), 2 + len(state)

    def goes_on(*given: Any) -> Tensor:
        counter, go_on = given[:2]
        return go_on.clone() if limit is None else go_on & (counter < given[end])

    def run(*given: Any) -> Values:
        with operands.rebuilt(given[end:]) as (_, inner):
            go_on, state, _ = _step(body, given[0], given[2:end], *inner)
        return (given[0] + 1, scalar(go_on, torch.bool), *state)

    carried: Any = (scalar(0, torch.int64), scalar(start, torch.bool), *map(fresh, state))
    trips, _, *final = while_loop(goes_on, run, carried, operands.flat)
    return (trips, *final)


def _scan(body: Any, count: Any, state: Values, *inputs: Values) -> Values:
    """The last state and the stacked rows of at least one trip."""
    # Inductor sizes the rows by those symbols alone that are operands.
    sizes = [count, *(n for x in tensors_in((state, inputs)) for n in x.shape)]
    symbols = {n.node.expr: n for n in sizes if isinstance(n, torch.SymInt)}
    operands = Operands((list(symbols.values()), inputs), detach=True)
    carried = [fresh(x) for x in state or [scalar(0, torch.int64)]]  # `scan` needs a state
    end = len(carried) + 1

    def run(*given: Any) -> list[Tensor]:
        with operands.rebuilt(given[end:]) as (_, inner):
            _, after, rows = _step(body, given[end - 1], given[: len(state)], *inner)
        outer = free_unbacked_symbols(list(given))
        if any(not isinstance(x, Tensor) or free_unbacked_symbols(x.shape) - outer for x in rows):
            raise UnsupportedError("torch cannot export a loop whose rows may differ in shape")
        return [*(after or [given[0].clone()]), *map(fresh, rows)]

    results = scan(run, carried, [torch.arange(torch.sym_max(count, 1))], operands.flat)
    return (*results[: len(state)], *results[len(carried) :])


def _collect(body: Any, count: Any, state: Values, *inputs: Values) -> Values:
    """`scan` fails on zero trips, so those take a branch of their own."""
    if isinstance(count, int):
        return _scan(body, count, state, *inputs)
    rows: list[Tensor] = []

    def some(count: Any, state: Values, inputs: Values) -> Values:
        results = _scan(body, count, state, *inputs)
        rows[:] = results[len(state) :]
        return results

    def none(count: Any, state: Values, inputs: Values) -> Values:
        return (*state, *[torch.zeros([0] * x.dim(), dtype=x.dtype, device=x.device) for x in rows])

    chosen = choose(
        scalar(count, torch.int64) > 0, [some, none], (count, state, inputs), detach=True
    )
    final = [result.shaped(x.shape) for result, x in zip(chosen, state)]
    return (*final, *[x.shaped([count, *x.shapes[0][1:]]) for x in chosen[len(state) :]])


def _trips(body: Any, count: Any, start: Any, state: Values, *inputs: Values) -> Any:
    if count is None or body.graph.output_node().args[0][0] is not True:
        # Only `scan` collects rows, and it must know how many. So a first run counts them.
        if reason := why_impure(body):
            raise UnsupportedError(f"torch cannot export a loop that stops early, since {reason}")
        return read_size(_until_done(body, count, start, state, *inputs)[0])
    if start is True and not isinstance(count, Tensor):
        return count if statically_known_true(count >= 0) else torch.sym_max(count, 0)
    return read_size(scalar(count, torch.int64).clamp(min=0) * scalar(start, torch.int64))


def _refusing_gradients(results: Values, inputs: Values) -> Values:
    """Torch's loops fail on some gradients and get others wrong, so they run on detached tensors.

    Adding a zero that has no derivative makes a backward pass raise, and not just skip the loop.
    """
    if torch.onnx.is_in_onnx_export() or not torch.is_grad_enabled():
        return results
    trained = [x for x in tensors_in(inputs) if x.requires_grad]
    if not trained:
        return results
    nothing = trained[0].unsqueeze(0)[:0]
    zero = torch.heaviside(nothing, nothing).sum()
    return tuple(
        x + zero.to(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in results
    )


def loop(
    body: fx.GraphModule,
    count: Any,
    start: Any,
    state: Values,
    scanned: Values,
    captured: Values,
    empties: Values,
) -> Values:
    count, start = plain(count), plain(start)
    if start is False or (isinstance(count, int) and count <= 0):
        return LoopCall(count, start, state, scanned, captured, empties).without_steps()
    if isinstance(count, int) and start is True and any(isinstance(x, list) for x in scanned):
        # The length of a list is part of a program's signature, so these trips never vary.
        state, rows, _ = run_steps(body, range(count), state, scanned, captured)
        return (*state, *[b[0] if e is None else torch.stack(b[0]) for b, e in zip(rows, empties)])
    if not all(isinstance(x, Tensor) for x in state):
        raise UnsupportedError(_CHANGING_STATE)
    inputs = tuple(map(stacked_if_alike, scanned)), tuple(map(stacked_if_alike, captured))
    first = tuple(x.detach() for x in state)
    if empties:
        results = _collect(body, _trips(body, count, start, first, *inputs), first, *inputs)
    else:
        results = _until_done(body, count, start, first, *inputs)[1:]
    return _refusing_gradients(results, (state, inputs))
