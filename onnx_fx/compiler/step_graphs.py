"""The route for heavy steps on a GPU: several steps at a time replay as one CUDA graph.

The backward pass of each chunk of steps is a graph too. It computes the chunk again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from onnx_fx import fallbacks
from onnx_fx._torch.inductor import is_limit_of_dynamo
from onnx_fx._torch.tracing import can_intercept, intercepting, shapes_depend_on_values
from onnx_fx.compiler.first_steps import compare
from onnx_fx.compiler.regions import autocast_type
from onnx_fx.engine.targets.cuda_graphs import Graphs
from onnx_fx.fallbacks import Refused
from onnx_fx.loops import identity
from onnx_fx.loops.interpreting import is_loop
from onnx_fx.loops.operands import FlatLayer, Layout, Packed, unpack
from onnx_fx.loops.reference import Blocks, Outcome, Step, add_rows
from onnx_fx.loops.spec import Values
from onnx_fx.ops.tickets import Gradients, pulled_back

DEVICE_TYPES = {"cuda"}

CHUNK_STEPS = 16
# A step number is a constant in a graph, so steps that use it need a graph for each chunk.
MAX_NUMBERED_STEPS = 64 * CHUNK_STEPS


class NoGraph(Refused):
    """The steps cannot be graphs, with or without the work that is the same for all."""


def has_graphs(call: Values) -> bool:
    """Whether a call is on a device that has graphs."""
    return any(x.device.type in DEVICE_TYPES for x in Packed(call).tensors)


class _Chunk(NamedTuple):
    """All that a graph depends on, apart from its tensors."""

    steps: range
    layout: Layout  # of the state, the scanned rows and the captured values
    numbers: tuple[int, ...]
    autocast: torch.dtype | None
    may_stop: bool

    def operands(self, tensors: Sequence[Tensor]) -> tuple[Values, Values, Values]:
        state, scanned, captured = unpack(self.layout, tensors, self.numbers)
        return state, scanned, tuple(x.module if isinstance(x, FlatLayer) else x for x in captured)


def _are_alike(first: Values, second: Values) -> bool:
    return all(
        isinstance(b, Tensor) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        for a, b in zip(first, second)
    )


def _cloned(values: Values) -> Values:
    return tuple(x.clone() for x in values)


def _run_chunk(step: Step, chunk: _Chunk, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The last state and the stacked rows, and if the loop may stop, each step's condition.

    A step past the end repeats the last real one on the same inputs, so it can do no harm.
    """
    state, scanned, captured = chunk.operands(tensors)
    given: Values = (*_cloned(state), *(x[0] for x in scanned))
    collected, device, dtype = [], tensors[0].device, chunk.autocast
    with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
        for offset, number in enumerate(chunk.steps):
            # A step may write into its state.
            go_on, *results = step(
                number, *(_cloned(given) if chunk.may_stop else given), *captured
            )
            after, rows = tuple(results[: len(state)]), results[len(state) :]
            collected.append((*rows, go_on) if chunk.may_stop else tuple(rows))
            if not _are_alike(state, after) or not _are_alike(collected[0], collected[-1]):
                raise NoGraph("its state or its rows change their shape, type or device")
            if number != chunk.steps[-1]:
                following = (*after, *(x[offset + 1] for x in scanned))
                choose = lambda new, old, holds=go_on: torch.where(holds.reshape([]), new, old)  # noqa: E731
                given = tuple(map(choose, following, given)) if chunk.may_stop else following
    return [*after, *map(torch.stack, zip(*collected))]


def _gradients(
    step: Step,
    chunk: _Chunk,
    wanted: Sequence[bool],
    is_seeded: Sequence[bool],
    tensors: Sequence[Tensor],
) -> Gradients:
    """The tensors are the chunk's, and then the gradients of those results that have one."""
    keeps_graph, given = torch.is_grad_enabled(), iter(tensors[len(wanted) :])
    seeds = [next(given) if is_there else None for is_there in is_seeded]
    with torch.enable_grad():
        pairs = zip(tensors, wanted)
        leaves = [x.view_as(x) if keeps_graph else x.detach().requires_grad_(w) for x, w in pairs]
        results = _run_chunk(step, chunk, leaves)
    return pulled_back(results, seeds, leaves, keeps_graph)


def _host_reads(run: Callable[[], Values]) -> tuple[Values, list[str]]:
    """The results, and the operators for which the host would have to wait for the device."""
    found = []

    def watch(_: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        is_copy = operator.overloadpacket.__name__ in ("_to_copy", "copy_")
        if shapes_depend_on_values(operator, args) or (
            is_copy and any(getattr(x, "device", result.device) != result.device for x in args)
        ):
            found.append(operator.name())
        return result

    with torch.no_grad(), intercepting(watch):
        return run(), found


class StepGraphs:
    """Repeats the module of one step as CUDA graphs."""

    def __init__(self, body: fx.GraphModule, module: fx.GraphModule, step: Step) -> None:
        """The module is the loop's body, or what is left of it in each step."""
        self._digests, self._module, self._step = identity.digests(body), module, step
        self._is_numbered = bool(module.graph.find_nodes(op="placeholder")[0].users)
        self._may_stop = module.graph.output_node().args[0][0] is not True  # type: ignore[index]
        self._graphs: dict[torch.device, Graphs] = {}
        self._has_looked, self._refusal = False, ""

    def _why_refused(self, number: int, state: Values, scanned: Values, captured: Values) -> str:
        if any(map(is_loop, self._module.modules())):
            return "its step holds another loop"
        if self._may_stop and self._is_numbered:
            return "its steps use their number, so one past the end might not be harmless"
        if not can_intercept():
            return "this release of torch lacks what it needs"
        given = *_cloned(state), *(x[0] for x in scanned), *captured
        results, reads = _host_reads(partial(self._module.forward, number, *given))
        if reads:
            return f"the host reads a value in its step, by {reads[0]}"
        if not all(isinstance(x, Tensor) for x in results[not self._may_stop :]):
            return "its step gives something that is not a tensor"
        return ""

    def _graphs_on(self, device: torch.device) -> Graphs:
        """Compiled code keeps a site for good, but its graphs end with the models."""
        if (graphs := self._graphs.get(device)) is None:
            graphs = self._graphs[device] = Graphs(device)
            identity.after_last_model(self._digests, self._graphs.clear)
        return graphs

    def _replay(
        self, key: Any, function: Any, tensors: Sequence[Tensor], holders: list[object]
    ) -> list[Any]:
        if self._refusal:
            raise NoGraph(self._refusal)
        as_written = partial(function, self._module.forward, *key)
        check = partial(
            compare, inputs=tensors, reference=as_written, is_autocast=bool(key[0].autocast)
        )
        try:
            graphs = self._graphs_on(tensors[0].device)
            return graphs.run(key, partial(function, self._step, *key), tensors, holders, check)
        except Refused as refusal:
            raise NoGraph(*refusal.args) from None
        except Exception as error:
            failure = error
        # An error that is the model's own comes from here.
        as_written(tensors)
        self._graphs.clear()
        is_foreseen = is_limit_of_dynamo(failure)
        self._refusal = (
            f"dynamo cannot keep the step in one graph: {fallbacks.first_line(failure)}"
            if is_foreseen
            else fallbacks.failed("a CUDA graph of steps", failure)
        )
        raise NoGraph(self._refusal)

    def forward(
        self, chunk: _Chunk, tensors: Sequence[Tensor], states: int, holders: list[object]
    ) -> tuple[Any, ...]:
        """The steps that were made, whether the last ended the loop, and their results."""
        results = self._replay((chunk,), _run_chunk, tensors, holders)
        if not chunk.may_stop:
            return chunk.steps, False, *results
        goes_on = list(map(bool, results.pop().flatten().tolist()))
        count = goes_on.index(False) + 1 if False in goes_on else len(goes_on)
        rows = [x[:count] for x in results[states:]]
        return chunk.steps[:count], not goes_on[-1], *results[:states], *rows

    def backward(
        self,
        chunk: _Chunk,
        holders: list[object],
        wanted: Sequence[bool],
        tensors: Sequence[Tensor],
        seeds: Gradients,
    ) -> Gradients:
        key = chunk, tuple(wanted), tuple(seed is not None for seed in seeds)
        given = [*tensors, *(seed for seed in seeds if seed is not None)]
        try:
            if not torch.is_grad_enabled():
                return self._replay(key, _gradients, given, holders + [None] * len(seeds))
        except Refused as refusal:
            fallbacks.LOG.info("steps go backward without a CUDA graph, as %s", refusal)
        return _gradients(self._module.forward, *key, given)

    def run(
        self,
        flat: dict[int, FlatLayer],
        steps: range,
        state: Values,
        scanned: Values,
        given: Values,
    ) -> Outcome:
        """`flat` has the packed form of each layer that was built from one, by the layer's id."""
        captured = tuple(flat.get(id(x), x) for x in given)
        whole = Packed((state, scanned, captured))
        if whole.obstacle or len({x.device for x in whole.tensors}) != 1:
            raise NoGraph(whole.obstacle or "its tensors are on several devices")
        if self._is_numbered and not self._may_stop and len(steps) > MAX_NUMBERED_STEPS:
            raise NoGraph(f"more than {MAX_NUMBERED_STEPS} steps use their number")
        if not self._has_looked:
            self._refusal = self._why_refused(steps.start, state, scanned, given)
            self._has_looked = True
        changing = len(Packed((state, scanned)).tensors)
        holders = [None] * changing + [object()] * (len(whole.tensors) - changing)
        rows: list[Blocks] = []
        autocast, stopped = autocast_type(whole.tensors), False
        for first in range(0, len(steps), CHUNK_STEPS):
            part = steps[first : first + CHUNK_STEPS]
            packed = Packed((state, tuple(x[first : first + len(part)] for x in scanned), captured))
            numbers = part if self._is_numbered else range(len(part))
            chunk = _Chunk(numbers, packed.layout, tuple(packed.numbers), autocast, self._may_stop)
            stopped, *results = _Replay.apply(self, chunk, len(state), holders, *packed.tensors)
            rows = add_rows(rows, [[block] for block in results[len(state) :]])
            state = tuple(results[: len(state)])
            if stopped:
                break
        return Outcome(state, rows, stopped)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: StepGraphs, chunk: _Chunk, states: int, holders: Any, *tensors: Tensor
    ) -> Any:
        steps, *results = owner.forward(chunk, tensors, states, holders)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.backward_of = partial(
            owner.backward, chunk._replace(steps=steps, may_stop=False), holders
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, _: None, *seeds: Tensor | None) -> Any:
        found = ctx.backward_of(ctx.needs_input_grad[4:], ctx.saved_tensors, list(seeds))
        return None, None, None, None, *found
