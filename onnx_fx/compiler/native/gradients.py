"""Native steps that record gradients: the backward pass is another native loop, run in reverse."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from onnx_fx.compiler.native.runner import NativeRunner, is_plain
from onnx_fx.compiler.native.staging import Stager
from onnx_fx.compiler.packing import Layout, Packed, unpack
from onnx_fx.compiler.recomputing import recomputed_gradients
from onnx_fx.compiler.steps import Outcome, Runner, Step, Values, is_uniform, run_steps, stacked


class _ShapesVary(Exception):
    pass


def _recording(state_count: int, step: Step, *args: Any) -> Values:
    """The step, with the state that it started from as further rows."""
    return (*step(*args), *args[1 : 1 + state_count])


class _Reverse:
    """One step back. Its state is the gradient of each float state, then the totals for the
    captured tensors that want one. It scans the saved states, the scanned inputs and the gradients
    of the float rows, and collects the gradients of the scanned inputs that want one.
    """

    def __init__(self, counts: tuple[int, int], layout: Layout, wants: tuple[bool, ...]) -> None:
        self._states, self._scanned = counts
        self._layout, self._wants = layout, wants

    def __call__(self, step: Step, back: Any, *args: Any) -> Values:
        *args, tensors, numbers, last = args  # type: ignore[assignment]
        inner = self._states + self._scanned
        carried, totals = sum(self._wants[: self._states]), sum(self._wants[inner:])
        state_grads, sums = args[:carried], args[carried : carried + totals]
        saved, row_grads = args[carried + totals :][:inner], args[carried + totals + inner :]
        with torch.enable_grad():
            given = [x.detach().requires_grad_(w) for x, w in zip((*saved, *tensors), self._wants)]
            captured = unpack(self._layout, given[inner:], numbers)
            results = step(last - back, *given[:inner], *captured)[1:]
            floats = [result for result in results if result.is_floating_point()]
            pairs = [(y, g) for y, g in zip(floats, (*state_grads, *row_grads)) if y.requires_grad]
            leaves = [x for x in given if x.requires_grad]
            grads: Sequence[Tensor | None] = [None] * len(leaves)
            if pairs:
                ends, seeds = zip(*pairs)
                grads = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
        split = len(leaves) - totals
        full = [torch.zeros_like(x) if g is None else g for x, g in zip(leaves[:split], grads)]
        added = [total if g is None else total.add_(g) for total, g in zip(sums, grads[split:])]
        return (True, *full[:carried], *added, *full[carried:])


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: Any, steps: range, counts: Any, packed: Packed, *tensors: Tensor
    ) -> Any:
        states, inner = counts[0], sum(counts)
        captured = unpack(packed.layout, [x.detach() for x in tensors[inner:]], packed.numbers)
        given = tuple(x.detach() for x in tensors[:inner])
        final, rows, stopped = owner.recording(steps, given[:states], given[states:], captured)
        split = len(rows) - states
        steady = all(x.shape == y.shape for x, y in zip(given, final))
        if not steady or not all(map(is_uniform, rows)):
            raise _ShapesVary
        joined = [stacked(blocks) for blocks in rows]
        ctx.save_for_backward(*joined[split:], *tensors[states:])
        ctx.call = owner, steps.start, counts, packed.layout, packed.numbers
        ctx.trips = len(joined[0]) if joined else len(steps)
        results = [*(x.clone() for x in final), *joined[:split]]
        ctx.floats = [x.is_floating_point() for x in results]
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return (stopped, *results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: None, *grads: Tensor) -> Any:
        owner, first, counts, layout, numbers = ctx.call
        states, inner, saved = counts[0], sum(counts), [x.detach() for x in ctx.saved_tensors]
        wants = (*ctx.floats[:states], *ctx.needs_input_grad[4 + states :])
        seeds = [grad for grad, is_float in zip(grads, ctx.floats) if is_float]
        carried = sum(wants[:states])
        totals = [x.new_zeros(x.shape) for x, w in zip(saved[inner:], wants[inner:]) if w]
        scanned = tuple(rows.flip(0) for rows in (*saved[:inner], *seeds[carried:]))
        captured = (tuple(saved[inner:]), tuple(numbers), first + ctx.trips - 1)
        reverse = owner.reverse(counts, layout, wants)
        final, rows, _ = reverse(range(ctx.trips), (*seeds[:carried], *totals), scanned, captured)
        found = iter([*final[:carried], *(stacked(b).flip(0) for b in rows), *final[carried:]])
        return (None, None, None, None, *(next(found) if want else None for want in wants))


def _flat_call(run: Runner, steps: range, counts: Any, packed: Packed, tensors: Any) -> Values:
    """Whether the loop stopped, its state, and its stacked rows."""
    states, inner = counts[0], sum(counts)
    state = tuple(x.clone() for x in tensors[:states])  # the steps may write to it
    captured = unpack(packed.layout, tensors[inner:], packed.numbers)
    final, rows, stopped = run(steps, state, tuple(tensors[states:inner]), captured)
    if not all(map(is_uniform, rows)):
        raise _ShapesVary
    return (stopped, *final, *map(stacked, rows))


class _Recomputed(torch.autograd.Function):
    """For states that cannot be recorded: a native forward pass, and a backward pass in Python."""

    @staticmethod
    def forward(
        ctx: Any, owner: Any, steps: range, counts: Any, packed: Packed, *tensors: Tensor
    ) -> Any:
        stopped, *results = _flat_call(
            owner.plain, steps, counts, packed, [x.detach() for x in tensors]
        )
        ctx.call = partial(_flat_call, owner.in_python, steps, counts, packed)
        ctx.save_for_backward(*tensors)
        ctx.floats = [x.is_floating_point() for x in results]
        results = [x.clone() for x in results]
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return (stopped, *results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: None, *grads: Tensor) -> Any:
        wants, seeds = ctx.needs_input_grad[4:], [g for g, keep in zip(grads, ctx.floats) if keep]
        found = iter(
            recomputed_gradients(lambda x: ctx.call(x)[1:], ctx.saved_tensors, wants, seeds)
        )
        return (None, None, None, None, *(next(found) if want else None for want in wants))


class DifferentiableRunner:
    """Runs a core natively, and with gradients if any input wants them."""

    def __init__(self, core: fx.GraphModule, state_count: int, owned: list[int]) -> None:
        outputs: Any = core.graph.output_node().args[0]
        may_stop = outputs[0] is not True
        self._core, staged = core, partial(Stager().run, core)
        self.in_python = partial(run_steps, core.forward)
        self.plain = NativeRunner(core.forward, staged, may_stop)
        record = partial(_recording, state_count)
        self.recording = NativeRunner(
            partial(record, core.forward), partial(record, staged), may_stop
        )
        self._reverse: dict[Any, NativeRunner] = {}
        # Saving a buffer at every step would take memory that grows with the square of the steps.
        self._ways: list[Any] = (
            [_Steps, _Recomputed] if state_count and not owned else [_Recomputed]
        )

    def reverse(self, counts: Any, layout: Layout, wants: tuple[bool, ...]) -> NativeRunner:
        key = counts, layout, wants
        if key not in self._reverse:
            back = _Reverse(*key)
            staged = partial(back, partial(Stager(differentiable=True).run, self._core))
            self._reverse[key] = NativeRunner(partial(back, self._core.forward), staged, False)
        return self._reverse[key]

    def __call__(self, steps: range, state: Values, scanned: Values, captured: Values) -> Outcome:
        if not torch.is_grad_enabled():
            return self.plain(steps, state, scanned, captured)
        packed = Packed(captured)
        tensors = (*state, *scanned, *packed.tensors)
        if packed.is_whole and all(map(is_plain, tensors)):
            if not any(tensor.requires_grad for tensor in tensors):
                return self.plain(steps, state, scanned, captured)
            counts = len(state), len(scanned)
            for way in self._ways:
                try:
                    stopped, *results = way.apply(self, steps, counts, packed, *tensors)
                except _ShapesVary:
                    self._ways = [other for other in self._ways if other is not way]
                else:
                    rows = [[rows] for rows in results[len(state) :]]
                    return Outcome(tuple(results[: len(state)]), rows, stopped)
        return self.in_python(steps, state, scanned, captured)
