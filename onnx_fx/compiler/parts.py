"""A model's graph as programs. A node that no program can hold runs in torch, between two."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.controls import controls, marked_axes, recompile_error
from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.subgraphs import inputs_of, outputs_of
from onnx_fx.compiler import routes
from onnx_fx.compiler.eager import HOOKS, run_eagerly
from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import MODEL, Postponed, Recorder, RefusedAt, Route, Suspect, Unbuilt
from onnx_fx.compiler.sites import building, places_inside
from onnx_fx.fallbacks import Refused, first_line
from onnx_fx.loops import identity
from onnx_fx.loops.interpreting import (
    BodyRunner,
    Fetch,
    fetching_from,
    is_branch,
    is_loop,
    nodes_at_fault,
    read,
)
from onnx_fx.loops.operands import (
    UNKNOWN_LAYER,
    Layout,
    Packed,
    as_list,
    count_tensors,
    draws,
    in_tensors,
)
from onnx_fx.loops.purity import drops_out, is_dropout, why_impure, why_node_is_impure
from onnx_fx.loops.spec import LoopCall, Values

# Between two nodes that run in torch, fewer nodes than this do too, unless one is a layer.
MIN_NODES = 6
# Python's numbers and the lengths of lists are constants of a program, so they must settle.
MAX_LAYOUTS = 16
_ON_HOST = (np.ndarray, dict, list[np.ndarray], list[dict])

Refusals = list[tuple[Route, str]]


def place_of(node: fx.Node) -> str:
    return node.meta.get("onnx_node") or node.name  # type: ignore[no-any-return]


class Span:
    """A run of a graph's calls, with what it takes from before and leaves for later."""

    def __init__(
        self, nodes: Sequence[fx.Node], last_reads: Mapping[fx.Node, list[fx.Node]]
    ) -> None:
        self.nodes, read = nodes, inputs_of(nodes)
        self.inputs, self.outputs = [x for x in read if x.op != "get_attr"], outputs_of(nodes)
        named = [x for x in read if x.op == "get_attr"]
        named += [node for node in nodes if node.op == "call_module"]
        self.paths = list(dict.fromkeys(str(node.target) for node in named))
        self.ended = {x for node in nodes for x in last_reads.get(node, ())} & {*self.inputs}

    @cached_property
    def digest(self) -> str:
        """It covers the names of the nodes too, which errors and profiles show."""
        names: dict[Any, Any] = {
            x: (i,) for i, x in enumerate([*self.inputs, *self.nodes, *self.paths])
        }

        def name(x: fx.Node) -> Any:
            return names[x.target if x.op == "get_attr" else x]

        def text(node: fx.Node) -> Any:
            target: Any = names[node.target] if node.op == "call_module" else node.target
            if node.op == "call_function":
                target = getattr(target, "__module__", ""), getattr(target, "__qualname__", target)
            return target, fx.map_arg((node.args, node.kwargs), name), place_of(node)

        content = list(map(text, self.nodes)), list(map(name, self.outputs))
        return hashlib.sha256(ascii(content).encode()).hexdigest()


class Calls:
    """What follows from a graph alone, whatever its layers are."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.inputs = graph, graph.find_nodes(op="placeholder")
        self.nodes = [node for node in graph.nodes if node.op.startswith("call")]
        self.result = graph.output_node().args[0]
        named = [node for node in graph.nodes if node.op in ("get_attr", "call_module")]
        self.paths = list(dict.fromkeys(str(node.target) for node in named))
        self.reasons = list(map(self._why_in_torch, self.nodes))
        self.returns_calls = all(
            x.op.startswith("call") for x in graph.output_node().all_input_nodes
        )
        self._spans: dict[tuple[int, int], Span] = {}

    @staticmethod
    def _why_in_torch(node: fx.Node) -> str | None:
        if any(x.meta.get("python_type") in _ON_HOST for x in (node, *node.all_input_nodes)):
            return "it works on strings or maps"
        return why_node_is_impure(node, True) and "it is random, or a supplied operator"

    @cached_property
    def last_reads(self) -> dict[fx.Node, list[fx.Node]]:
        readers = {x: node for node in self.graph.nodes for x in node.all_input_nodes}
        found: dict[fx.Node, list[fx.Node]] = {}
        for value, node in readers.items():
            found.setdefault(node, []).extend([value] * (value.op != "get_attr"))
        return found

    def span(self, start: int, end: int) -> Span:
        if (start, end) not in self._spans:
            self._spans[start, end] = Span(self.nodes[start:end], self.last_reads)
        return self._spans[start, end]


class _InPython(BodyRunner):
    stand_ins: dict[Any, Any] = {}

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        return first(*captured) if condition else second(*captured)

    def loop(self, body: fx.GraphModule, call: LoopCall) -> Values:
        return run_eagerly(body, call)


class Part(Region):
    """A span as one program. Its arguments are what is at the span's paths, and then its inputs."""

    def __init__(self, plan: "Plan", span: Span, inputs: Layout) -> None:
        self.span = span
        self._controls = {path: plan.controls[path] for path in span.paths if path in plan.controls}
        self._paths = [path for path in span.paths if path not in self._controls]
        self.positions = [i for path in self._paths for i in plan.positions[path]]
        held = ("tuple", *(plan.layouts[path] for path in self._paths))
        has_seed = draws((held, inputs)) or any(is_dropout(node.target) for node in span.nodes)
        has_seed = has_seed or any(map(drops_out, self._controls.values()))
        self.loops = [place for x in self._controls.values() for place in places_inside(x)]
        super().__init__(Recorder(MODEL, self.loops), ("tuple", held, inputs), has_seed)
        self.fixed = len(self.positions)
        self.least_size = 2 if self._controls or plan.has_recurrence else 1
        self._free_axes = [plan.free_axes.get(node) for node in span.inputs]
        self._is_first = span.nodes[:1] == plan.calls.nodes[:1] and plan.has_built is not None
        self._has_built, self._has_waited = plan.has_built, False

    def identity(self) -> Any:
        return self.span.digest, list(map(identity.digests, self._controls.values()))

    def _run(self, runner: BodyRunner, args: Any) -> Values:
        held = self._controls | dict(zip(self._paths, args[0]))
        values = dict(zip(self.span.inputs, args[1]))
        runner.run_nodes(self.span.nodes, values, held.__getitem__)
        return tuple(values[node] for node in self.span.outputs)

    def staged(self, stager: Any, args: Any) -> Values:
        try:
            return self._run(stager, args)
        except Refused as refusal:
            position = self.span.nodes.index(nodes_at_fault(refusal)[0])
            raise RefusedAt(first_line(refusal), position) from None

    def in_python(self, args: Any) -> Values:
        return self._run(_InPython(), (args[0], tuple(map(as_list, args[1]))))

    def varying_axes(self, inputs: Sequence[Tensor]) -> list[set[int]] | None:
        dynamic, marked = controls().dynamic, list(map(marked_axes, inputs))
        if dynamic is False and not any(marked):
            return None
        if dynamic and len(inputs) == len(self._free_axes) + self.has_seed:
            for axes, free, x in zip(marked, self._free_axes, inputs):
                axes.update(range(x.dim()) if free is None and self._is_first else free or ())
        return marked

    def before_build(self) -> None:
        """Later parts build for sizes that the data decides, so only the first one asks."""
        if self._has_built is None:
            return
        _, stance, errors_on_recompile = controls()
        if stance == "eager_on_recompile" or (
            stance.endswith("then_compile") and not self._has_waited
        ):
            self._has_waited = True
            raise Postponed(f"the stance is {stance!r}")
        if self._is_first and stance == "fail_on_recompile":
            raise RuntimeError(
                "Detected recompile when torch.compile stance is 'fail_on_recompile': "
                "no program of the ONNX model serves this call"
            )
        if self._is_first and errors_on_recompile and self._has_built[0]:
            raise recompile_error()(
                "no program of the ONNX model serves this call, and error_on_recompile is set"
            )
        self._has_built[0] = True


class Call(NamedTuple):
    """What one call of a plan works with."""

    tensors: Sequence[Tensor]
    fetch: Fetch  # gives the layers as they are now
    is_current: Callable[[], bool]  # whether they are still those of the plan
    values: dict[fx.Node, Any]
    refusals: Refusals
    parts: list[Part]  # that have run as programs


class _InTorch(BodyRunner):
    """A loop takes its own routes, and a branch those of a model."""

    stand_ins: dict[Any, Any] = {}

    def __init__(self, plan: "Plan", call: Call) -> None:
        self._plan, self._call = plan, call

    def call(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
        if node.op != "call_module":
            return super().call(node, target, args, kwargs)
        if is_branch(target) and not any(map(has_hooks, (target, *target.children()))):
            body = target.then_branch if args[0] else target.else_branch
            return self._plan.of_branch(body, args[1], self._call)
        return building(True, partial(target, *args, **kwargs))


class Plan:
    """The programs of a graph, for certain layouts of weights and layers. It holds no weights."""

    min_nodes = MIN_NODES

    def __init__(
        self,
        calls: Calls,
        layouts: Mapping[str, Layout | None],
        controls: Mapping[str, nn.Module],
        free_axes: Mapping[fx.Node, Sequence[int] | None],
        has_built: list[bool] | None,
    ) -> None:
        """A model's plans share `has_built`. It is None where dynamo's controls do not apply."""
        self.calls, self.layouts, self.controls = calls, layouts, controls
        self.free_axes, self.has_built = free_axes, has_built
        counts = [0 if layout is None else count_tensors(layout) for layout in layouts.values()]
        ends = list(itertools.accumulate(counts, initial=0))
        self.positions = dict(zip(layouts, itertools.starmap(range, itertools.pairwise(ends))))
        self.has_recurrence = any(
            x and x[0] == "layer" and getattr(x[2], "is_recurrent", False) for x in layouts.values()
        )
        self.reasons = [
            reason or self._why_in_torch(node) for node, reason in zip(calls.nodes, calls.reasons)
        ]
        self._cuts = [i for i, reason in enumerate(self.reasons) if reason]
        self._parts: dict[Span, dict[Layout | None, Part]] = {}
        self._branches: dict[tuple[Any, ...], Plan] = {}
        self._recorder, self._loop_recorders = Recorder(MODEL), dict[str, Recorder]()

    def _why_in_torch(self, node: fx.Node) -> str | None:
        read = [x for x in node.all_input_nodes if x.op == "get_attr"]
        if any(self.layouts.get(str(x.target)) is None for x in read):
            return UNKNOWN_LAYER
        if node.op != "call_module":
            return None
        if control := self.controls.get(str(node.target)):
            return HOOKS if any(map(has_hooks, control.modules())) else why_impure(control, True)
        return UNKNOWN_LAYER if self.layouts[str(node.target)] is None else None

    @property
    def obstacle(self) -> str | None:
        """Why the graph cannot be one program, as far as that is known before it is staged."""
        return next(
            (f"{place_of(self.calls.nodes[i])}: {self.reasons[i]}" for i in self._cuts), None
        )

    def part_for(self, span: Span, inputs: list[Any]) -> tuple[Part, list[Tensor], Sequence[int]]:
        """With the tensors and the numbers of the inputs."""
        parts, packed = self._parts.setdefault(span, {}), None
        if not all([isinstance(x, Tensor) for x in inputs]):  # noqa: C419 (which is quicker)
            packed = Packed(tuple(map(in_tensors, inputs)))
            if packed.obstacle:
                raise Refused(packed.obstacle)
        if (key := packed.layout if packed else None) not in parts:
            if len(parts) >= MAX_LAYOUTS:
                raise Refused(f"it has been given more than {MAX_LAYOUTS} kinds of arguments")
            parts[key] = Part(self, span, key or Packed(tuple(inputs)).layout)
        return (parts[key], packed.tensors, packed.numbers) if packed else (parts[key], inputs, ())

    def in_program(self, span: Span, call: Call, may_train: bool = False) -> None:
        """Raises `Refused` or `Suspect` if the span must take another route."""
        part, given, numbers = self.part_for(span, [call.values[node] for node in span.inputs])
        tensors = [*map(call.tensors.__getitem__, part.positions), *given]
        if not may_train and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise Refused("it needs gradients")
        call.values.update(zip(span.outputs, map(_as_lists, part.call(tensors, numbers))))
        call.parts.append(part)

    def _in_torch(self, start: int, end: int, call: Call, runner: BodyRunner | None = None) -> None:
        runner = runner or _InTorch(self, call)
        runner.run_nodes(
            self.calls.nodes[start:end], call.values, call.fetch, self.calls.last_reads
        )

    def _advance(self, start: int, end: int, call: Call) -> int:
        """Run some of these nodes, none of which is known to need torch. Returns the next one."""
        span, is_whole = self.calls.span(start, end), end - start == len(self.calls.nodes)
        if (
            not is_whole
            and end - start < self.min_nodes
            and not any(x.op == "call_module" for x in span.nodes)
        ):
            self._in_torch(start, end, call)
            return end
        try:
            self.in_program(span, call)
        except RefusedAt as refusal:
            reason, cut = refusal.args[0], start + refusal.args[1]
        except Refused as refusal:
            call.refusals.append((Route.KERNEL, str(refusal)))
            may_build, cut = not isinstance(refusal, Unbuilt | Postponed), end
        except Suspect as suspect:
            as_written = partial(self._in_torch, start, end, call, _InPython())
            cause = suspect.__cause__ or suspect
            self._recorder.settle(Route.KERNEL, suspect.with_traceback(None), as_written)
            call.refusals.append((Route.KERNEL, f"{type(cause).__name__}: {suspect}"))
            return end
        else:
            for node in span.ended:
                del call.values[node]
            return end
        if cut == end:
            self._in_torch(start, end, call, None if may_build else _InPython())
            return end
        while start < cut:
            start = self._advance(start, cut, call)
        call.refusals.append((Route.KERNEL, f"{place_of(self.calls.nodes[cut])}: {reason}"))
        self._in_torch(cut, cut + 1, call)
        return cut + 1

    def finish(self, call: Call) -> Any:
        """Run all nodes, and return the graph's result."""
        position, count = 0, len(self.calls.nodes)
        for cut in *self._cuts, count:
            while position < cut:
                position = self._advance(position, cut, call)
            if cut < count:
                reason = f"{place_of(self.calls.nodes[cut])}: {self.reasons[cut]}"
                call.refusals.append((Route.KERNEL, reason))
                self._in_torch(cut, position := cut + 1, call)
                if not call.is_current():  # the user's code has changed the model
                    self._in_torch(position, count, call)
                    break
        return read(self.calls.result, call.values, call.fetch)

    def of_branch(self, body: Any, args: Values, outer: Call) -> Values:
        if (key := (id(body), *identity.digests(body))) not in self._branches:
            calls = Calls(body.graph)
            inner = {path: x for path, x in body.named_children() if is_branch(x) or is_loop(x)}
            layouts = dict.fromkeys(path for path in calls.paths if path not in inner)
            self._branches[key] = Plan(calls, layouts, inner, {}, None)
        plan = self._branches[key]
        values = dict(zip(plan.calls.inputs, args))
        return plan.finish(outer._replace(tensors=(), fetch=fetching_from(body), values=values))  # type: ignore[no-any-return]

    def record(self, call: Call) -> None:
        if not routes.is_heard():
            return
        if not call.refusals and len(call.parts) == 1:
            call.parts[0].recorder.note(Route.KERNEL)
            return
        for place in [place for part in call.parts for place in part.loops]:
            self._loop_recorders.setdefault(place, Recorder(place)).note(Route.KERNEL)
        self._recorder.note(Route.PARTS if call.parts else Route.AS_WRITTEN, call.refusals)


def _as_lists(value: Any) -> Any:
    """Sequences may lie inside the tuple of a node with several results."""
    return tuple(map(_as_lists, value)) if type(value) is tuple else as_list(value)
