"""Run a graph on staged tensors, so that it and the bodies inside it become one program."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from onnx_fx._torch.tracing import not_intercepted
from onnx_fx.engine.language import builder, indices
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.engine.lowering import dropout, library, reductions
from onnx_fx.engine.lowering.sizes import from_torch, to_torch
from onnx_fx.engine.lowering.tensors import TRACES, truth_of
from onnx_fx.engine.staging import gradients, sequences
from onnx_fx.engine.staging.control import FirstStepDiffers, RowsVary, SidesDiffer, StepResults
from onnx_fx.engine.staging.gradients import Step
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.interpreting import BodyRunner
from onnx_fx.loops.operands import Stacked
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops import caching, compounds, opaque, sizes, sorting
from onnx_fx.ops.microsoft.grouped_attention import group_query_attention

# Under autocast, a change of type can take a step to pass from one carried value to the next.
MAX_PEELED_STEPS = 2

LOOP_STARTS = "a loop that is trained makes at least one step"


def _top_k(x: Any, k: Any, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    if from_torch(k) == 1:
        return sorting.top_k(x, k, axis, largest)
    positions = reductions.best_positions(x, from_torch(k), axis, largest)
    return x.gather(axis, positions), positions


def _choose(condition: Any, a: Any, b: Any) -> Any:
    return to_torch(indices.choose(truth_of(condition), *map(from_torch, (a, b))))


def _read_ints(x: Any) -> list[int]:
    """A list has a fixed length. That of a slice of sizes may be open, but seldom changes."""
    count = indices.product(x.dims)
    builder.assume(indices.equal(count, usual := indices.typical(count)), "a list keeps its length")
    return sizes.read_ints(x.reshape(usual))


def _attend(q: Any, k: Any, v: Any, *masks: Any, **options: Any) -> Tensor:
    """Sizes that are equal now are assumed to stay so, which the operator's own code would not."""
    given = inspect.signature(compounds.attend).bind(q, k, v, *masks, **options)
    given.apply_defaults()
    bias, condition, fill, scale, by_width, fills_where, nan_to_zero = given.args[3:]
    if (
        TRACES[-1].has_library
        and isinstance(q.size(-1), int)
        and not torch.is_autocast_enabled("cpu")
    ):
        mask: Any = compounds.as_one_mask(bias, condition, fill, fills_where)
        factor = scale / math.sqrt(max(q.size(-1), 1)) if by_width else scale
        hidden = library.NAN_ZERO if nan_to_zero else library.ALL_NAN
        with not_intercepted():
            if (y := library.attention(q, k, v, mask, factor, hidden, False)) is not None:
                return y
    # In torch 2.11, torch's own attention asks for the fixed size of a cache that grows.
    return (compounds.attend if TRACES[-1].has_library else compounds.attend_in_steps)(*given.args)


class _ProductsOfAnySize(TorchFunctionMode):
    """In torch 2.11, `matmul` asks for the fixed sizes of stacks of matrices. `einsum` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and not kwargs
        if is_product and min(x.dim() for x in args) > 2:
            return torch.einsum("...ik,...kj->...ij", *args)
        return func(*args, **kwargs or {})


def _writing_cache(operator: Callable[..., Any]) -> Callable[..., Any]:
    def write(*args: Any, **kwargs: Any) -> Any:
        TRACES[-1].writes_cache = TRACES[-1].has_library and not builder.is_nested()
        try:
            return operator(*args, **kwargs)
        finally:
            TRACES[-1].writes_cache = False

    return write


def _with_rows_as_state(step: Step, call: LoopCall, position: int, peeled: int) -> Values:
    """Rows that differ in shape become a sequence that the loop carries and appends to."""

    def appending(number: Any, state: Values, captured: Values) -> StepResults:
        go_on, after, rows = step(number, state[:-1], captured)
        longer = sequences.insert(state[-1], rows[position])
        return StepResults(go_on, (*after, longer), rows[:position] + rows[position + 1 :])

    empties, count = call.empties[:position] + call.empties[position + 1 :], len(call.state)
    changed = call._replace(state=(*call.state, []), empties=empties)
    results = list(_at_least_once(appending, changed, peeled))
    rows = results.pop(count)
    is_sequence = call.empties[position] is None
    results.insert(count + position, rows if is_sequence else sequences.concat(rows, 0, True))
    return tuple(results)


def _with_first_step_apart(step: Step, call: LoopCall, peeled: int) -> Values:
    go_on, state, rows = step(0, call.state, call.captured)
    firsts = [row.unsqueeze(0) for row in rows]
    empties = tuple(None if e is None else x[:0] for x, e in zip(firsts, call.empties))
    count = None if call.count is None else call.count - 1
    rest = call._replace(count=count, start=go_on, state=state, empties=empties)
    results = _loop(lambda number, *args: step(number + 1, *args), rest, peeled + 1)
    joined = [
        sequences.extend(first, later) if empty is None else torch.cat([first, later])
        for first, later, empty in zip(firsts, results[len(state) :], empties)
    ]
    return (*results[: len(state)], *joined)


def _at_least_once(step: Step, call: LoopCall, peeled: int) -> Values:
    count: Size | None = None if call.count is None else from_torch(call.count)
    try:
        state, rows = gradients.loop(count, step, call.state, call.captured)
    except RowsVary as error:
        return _with_rows_as_state(step, call, error.args[0], peeled)
    except FirstStepDiffers as error:
        if peeled == MAX_PEELED_STEPS:
            raise Refused(str(error)) from None
        return _with_first_step_apart(step, call, peeled)
    return (*state, *(Stacked(x) if e is None else x for x, e in zip(rows, call.empties)))


def _loop(step: Step, call: LoopCall, peeled: int = 0) -> Values:
    starts = truth_of(call.start)
    if call.count is not None:
        starts = apply("and", starts, indices.at_most(1, from_torch(call.count)))
    if starts.op == "const":
        return _at_least_once(step, call, peeled) if starts.data else call.without_steps()
    # A branch's backward pass runs the branch again.
    if torch.is_grad_enabled() and TRACES[-1].is_optimistic and not builder.is_nested():
        builder.assume(starts, LOOP_STARTS)
        try:
            return _at_least_once(step, call, peeled)
        except RuntimeError as error:
            raise Refused("a loop that may not start could make no step") from error
    sides = (
        lambda *given: _at_least_once(step, LoopCall(*given), peeled),
        lambda *given: LoopCall(*given).without_steps(),
    )
    return gradients.branch(starts, sides, tuple(call))


class Stager(BodyRunner):
    stand_ins = BodyRunner.stand_ins | sequences.STAND_INS
    stand_ins |= {sorting.top_k: _top_k, sizes.choose: _choose, compounds.attend: _attend}
    stand_ins |= {sizes.read_ints: _read_ints}
    stand_ins |= {f: _writing_cache(f) for f in (caching.append_rows, group_query_attention)}

    def __init__(self, autocast: torch.dtype | None, unknowns: Sequence[Expr]) -> None:
        self._autocast, self._unknowns = autocast, set(unknowns)

    @contextmanager
    def running(self, stream: Any, number: Any = 0) -> Iterator[None]:
        """The context of a body, which is the same when a backward pass computes it again."""
        device, is_on = TRACES[-1].device.type, self._autocast is not None
        is_old = torch.__version__ < "2.12" and not TRACES[-1].has_library
        # A cached cast could belong to another block.
        autocast = torch.autocast(device, self._autocast, is_on, cache_enabled=False)
        with (
            autocast,
            dropout.drawing_from(stream, from_torch(number)),
            opaque.scanning(self._scan),
            _ProductsOfAnySize() if is_old else nullcontext(),
        ):
            yield

    def call(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
        builder.PLACES.append(node.meta.get("onnx_node") or node.name)
        try:
            return super().call(node, target, args, kwargs)
        finally:
            builder.PLACES.pop()

    @staticmethod
    def as_tensor(result: Any) -> Tensor:
        """A result as an operator returns it, with a sequence stacked."""
        whole = sequences.in_tensors(result) if isinstance(result, list) and result else result
        if not isinstance(whole, Stacked | Tensor):
            raise Refused("a sequence has no elements, or ones that may differ in shape")
        return whole.rows if isinstance(whole, Stacked) else whole

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        stream, holds = dropout.next_stream(), truth_of(condition)

        def side(body: fx.GraphModule) -> Callable[..., Values]:
            def run(*given: Any) -> Values:
                with self.running(stream):
                    return self.run(body, *given)

            return run

        if holds.op == "const":
            return side(first if holds.data else second)(*captured)
        try:
            return gradients.branch(holds, [side(first), side(second)], captured)
        except SidesDiffer:
            # Exporters write such a branch for `squeeze`. The inputs' sizes tell its usual side.
            if holds.loads or not holds.symbols <= self._unknowns:
                raise
        return side(first if to_torch(holds) else second)(*captured)

    def loop(self, body: fx.GraphModule, call: LoopCall) -> Values:
        return self._repeat(lambda *args: self.run(body, *args), call)

    def _repeat(self, body: Callable[..., Values], call: LoopCall) -> Values:
        stream, split = dropout.next_stream(), len(call.scanned)

        def step(number: Any, state: Values, given: Values) -> StepResults:
            rows = [sequences.at(rows, number) for rows in given[:split]]
            with self.running(stream, number):
                go_on, *results = body(number, *state, *rows, *given[split:])
            return StepResults(go_on, tuple(results[: len(state)]), tuple(results[len(state) :]))

        count = sizes.read_int(call.count) if isinstance(call.count, Tensor) else call.count
        captured = (*call.scanned, *call.captured)
        return _loop(step, call._replace(count=count, scanned=(), captured=captured))

    def _scan(self, step: opaque.Step, state: Any, scanned: Any, captured: Any) -> Any:
        """A loop that an operator makes, such as LSTM."""
        first, second = len(state), len(state) + len(scanned)

        def body(_: Any, *given: Any) -> Values:
            after, rows = step([*given[:first]], [*given[first:second]], [*given[second:]])
            return (True, *after, *rows)

        steps = scanned[0].size(0)
        builder.assume(indices.at_most(1, from_torch(steps)), "a recurrent layer has steps")
        call = LoopCall(steps, True, tuple(state), tuple(scanned), tuple(captured), (None,))
        *last, rows = self._repeat(body, call)
        return last, [sequences.concat(rows, 0, True)]
