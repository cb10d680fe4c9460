"""The one way in: what a model does when `torch.compile` calls it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.controls import is_plain_compile, on_reset
from onnx_fx._torch.guards import can_guard, state_guard, tensor_guard
from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import eager_frame
from onnx_fx.compiler import routes
from onnx_fx.compiler.inlining import Blocks, identity_of, inlined
from onnx_fx.compiler.modes import WATCHED, is_plain, is_watched
from onnx_fx.compiler.parts import Call, Calls, Part, Plan
from onnx_fx.compiler.routes import MODEL, Postponed, Recorder, Route, Suspect, Unbuilt
from onnx_fx.compiler.snapshot import Snapshot
from onnx_fx.fallbacks import Refused
from onnx_fx.loops import identity
from onnx_fx.loops.interpreting import fetching_from, is_branch, is_loop, read
from onnx_fx.loops.layers import patched_function
from onnx_fx.loops.operands import UNKNOWN_LAYER
from onnx_fx.loops.purity import calls_in
from onnx_fx.ops import registry

# With gradients or on a GPU, a larger model is sooner built by inductor, around its loops.
MAX_CALLS = 1000
# Each is for one state of the layers, such as with and without an adapter.
_MAX_PLANS = 8


class Answer(NamedTuple):
    results: Any


class _Repeat(NamedTuple):
    """A call that was one program. One just like it needs no look-up, nor checks of its inputs."""

    callback: Any
    has_same_state: Callable[[], bool]
    has_same_inputs: Callable[..., bool]
    snapshot: Snapshot
    weights: list[Tensor]
    order: list[int] | None  # of the inputs that it takes, unless it takes all in order
    launch: Callable[[Sequence[Tensor]], list[Tensor] | None]
    picks: int | list[int]  # the results that the model returns
    recorder: Recorder


def _has_control_flow(root: fx.GraphModule, plan: Plan) -> bool:
    """Whether it has a loop, a recurrent layer, or a branch on data."""
    recurrent = {f for name in ("LSTM", "GRU", "RNN") for f in registry.BUILT_IN["", name].values()}
    calls = plan.calls.graph.find_nodes(op="call_module")
    conditions = [x.args[0] for x in calls if is_branch(plan.controls.get(str(x.target)))]
    return (
        any(is_loop(child) or getattr(child, "is_recurrent", False) for child in root.modules())
        or any(getattr(x, "meta", {}).get("python_type") is Tensor for x in conditions)
        or not recurrent.isdisjoint(calls_in(root))
    )


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    flat = [x for value in values for x in (value if isinstance(value, list) else [value])]
    return [x for x in flat if isinstance(x, Tensor)]


class _Current:
    """The model as it is now."""

    def __init__(self, root: fx.GraphModule, snapshot: Snapshot, plan: Plan) -> None:
        self.snapshot, self.plan = snapshot, plan
        self.is_on_cpu = all(x.is_cpu for x in snapshot.tensors)
        self.has_control_flow = _has_control_flow(root, plan)
        layers = len(plan.calls.graph.find_nodes(op="call_module"))
        self.is_foreign = not self.has_control_flow and 2 * plan.reasons.count(UNKNOWN_LAYER) > max(
            layers, 2
        )

    def trains(self, inputs: list[Tensor]) -> bool:
        if not torch.is_grad_enabled():
            return False
        others = [
            x.parameters() if isinstance(x, nn.Module) else [x] for x in self.snapshot.foreign
        ]
        return self.snapshot.trains or any(
            getattr(x, "requires_grad", False) for xs in (inputs, *others) for x in xs
        )


_ENTRIES: WeakSet["Entry"] = WeakSet()


def _forget_all() -> None:
    for entry in list(_ENTRIES):
        entry.forget()


class Entry:
    """One for each version of a model's graph."""

    def __init__(self, root: fx.GraphModule) -> None:
        self._root, self._fetch = root, fetching_from(root)
        self._recorder = Recorder(MODEL)
        self._inlined: tuple[Calls, Blocks] | None = None
        self.forget()

    def forget(self) -> None:
        """Drop all programs."""
        self._plans: dict[Any, Plan] = {}
        self._has_built = [False]
        self.release()

    def release(self) -> None:
        """Drop all that refers to the weights."""
        self._current: _Current | None = None
        self._repeat: _Repeat | None = None
        self._last: Any = None

    def inlined(self) -> tuple[Calls, Blocks]:
        try:
            blocks = {} if self._inlined is None else self._inlined[1]
            is_stale = any(identity_of(self._fetch(path)) != was for path, was in blocks.items())
        except AttributeError:
            is_stale = True
        if self._inlined is None or is_stale:
            graph, blocks = inlined(self._root)
            self._inlined = Calls(graph), blocks
        return self._inlined

    def current(self) -> _Current:
        if self._current is not None and self._current.snapshot.holds():
            return self._current
        self.release()
        if not can_guard():
            raise Refused("this release of torch lacks what it takes to watch a module")
        try:
            calls, blocks = self.inlined()
            snapshot = Snapshot(self._root, calls.paths, [path for path in blocks if blocks[path]])
        except AttributeError as error:
            raise Refused(f"the module lacks something that its graph reads: {error}") from None
        controls = [
            (id(x), identity.digests(x), any(map(has_hooks, x.modules())))
            for x in snapshot.controls.values()
        ]
        key = calls, *snapshot.layouts.values(), snapshot.kinds, *controls
        if (plan := self._plans.pop(key, None)) is None:
            shapes = [port.shape for port in getattr(self._root, "_inputs", ())]
            free = [
                shape and [i for i, n in enumerate(shape) if not isinstance(n, int) or n < 0]
                for shape in shapes
            ]
            plan = Plan(
                calls,
                snapshot.layouts,
                snapshot.controls,
                dict(zip(calls.inputs, free)),
                self._has_built,
            )
        self._plans = dict([*self._plans.items(), (key, plan)][-_MAX_PLANS:])
        _ENTRIES.add(self)
        on_reset(_forget_all)
        self._current = _Current(self._root, snapshot, plan)
        return self._current

    def _as_one_program(self, current: _Current, call: Call, inputs: list[Any]) -> Any:
        """For gradients and GPUs, where only loops gain from a program."""
        plan = current.plan
        if not current.has_control_flow:
            raise Refused("only its loops are programs where it needs gradients or is not on a CPU")
        if len(calls_in(self._root)) > MAX_CALLS:
            raise Refused(
                f"it needs gradients or is not on a CPU, and has more than {MAX_CALLS} nodes"
            )
        if plan.obstacle:
            raise Refused(plan.obstacle)
        try:
            plan.in_program(plan.calls.span(0, len(plan.calls.nodes)), call, may_train=True)
        except (Unbuilt, Postponed) as refusal:
            self._recorder.note(Route.AS_WRITTEN, [(Route.KERNEL, str(refusal))])
            return self._root.forward(*inputs)
        except Suspect as suspect:
            error = suspect
        else:
            plan.record(call)
            return read(plan.calls.result, call.values, self._fetch)
        return self._recorder.settle(Route.KERNEL, error, lambda: self._root.forward(*inputs))

    def _answer(self, callback: Any, inputs: list[Any], is_as_given: bool) -> Any:
        if is_watched():
            raise Refused(WATCHED)
        current, tensors = self.current(), _tensors_in(inputs)
        plan, snapshot = current.plan, current.snapshot
        if current.is_foreign:
            raise Refused("most of its layers have hooks, or are not ones that programs know")
        if name := patched_function():
            raise Refused(f"{name} is patched")
        if not all(map(is_plain, tensors)):
            raise Refused("a tensor is of a subclass, or not strided")
        call = Call(
            snapshot.tensors,
            self._fetch,
            snapshot.holds,
            dict(zip(plan.calls.inputs, inputs)),
            [],
            [],
        )
        if current.trains(tensors) or not (current.is_on_cpu and all([x.is_cpu for x in tensors])):  # noqa: C419
            return self._as_one_program(current, call, inputs)
        results = plan.finish(call)
        plan.record(call)
        if is_as_given and len(call.parts) == 1 and not call.refusals:
            self._remember(callback, inputs, snapshot, plan.calls, call.parts[0])
        return results

    def _remember(
        self, callback: Any, inputs: list[Any], snapshot: Snapshot, calls: Calls, part: Part
    ) -> None:
        bound, last = part.kernels.last, self._last
        self._last = bound
        if (
            bound is not last
            or bound is None
            or bound.copied
            or part.has_seed
            or not bound.traced.is_flat
        ):
            return
        returned: Any = calls.result if isinstance(calls.result, tuple) else [calls.result]
        if not (
            all(isinstance(x, Tensor) for x in inputs)
            and all(x in part.span.outputs for x in returned)
        ):
            return
        picks = list(map(part.span.outputs.index, returned))
        order = list(map(calls.inputs.index, part.span.inputs))
        self._repeat = _Repeat(
            callback,
            state_guard(),
            tensor_guard(inputs),
            snapshot,
            [snapshot.tensors[i] for i in part.positions],
            None if order == list(range(len(inputs))) else order,
            bound.launch_or_none,
            picks if isinstance(calls.result, tuple) else picks[0],
            part.recorder,
        )

    @eager_frame
    def repeat(self, callback: Any, inputs: Sequence[Any]) -> Answer | None:
        """The results, if this call is just like the last ones. The inputs are the user's own."""
        if (last := self._repeat) is None or callback is not last.callback:
            return None
        _, has_same_state, has_same_inputs, snapshot, weights, order, launch, picks, recorder = last
        if not (has_same_state() and has_same_inputs(*inputs) and snapshot.holds()) or is_watched():
            return None
        if (
            results := launch(
                [*weights, *(inputs if order is None else map(inputs.__getitem__, order))]
            )
        ) is None:
            return None
        if routes.is_heard():
            recorder.note(Route.KERNEL)
        return Answer(
            results[picks] if isinstance(picks, int) else tuple(map(results.__getitem__, picks))
        )

    @eager_frame
    def run(self, callback: Any, inputs: list[Any], is_as_given: bool) -> Answer | None:
        """The model's results, or None if it should go through dynamo.

        The callback is False under the stance "eager_on_recompile". `is_as_given` says that the
        checks of the call left its inputs as they were.
        """
        if not (self._plans if callback is False else is_plain_compile(callback)):
            return None
        return self.attempt(inputs, callback, is_as_given)

    def attempt(
        self, inputs: list[Any], callback: Any = None, is_as_given: bool = False
    ) -> Answer | None:
        """The model's results under a plain `torch.compile`, or None if dynamo would trace it."""
        try:
            return Answer(self._answer(callback, inputs, is_as_given))
        except Refused as refusal:
            self._recorder.note(Route.COMPILED_GRAPH, [(Route.KERNEL, str(refusal))])
            return None
