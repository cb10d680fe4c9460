"""The operator `onnx_fx::model`: inference of a whole model, inside the user's compiled code."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch import fakes
from onnx_fx._torch.controls import on_reset
from onnx_fx._torch.dynamo import traces_for_default_inductor
from onnx_fx._torch.guards import can_guard, tensor_guard
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import is_autocast_enabled, ordinary_dispatch
from onnx_fx.common.frames import not_a_frame
from onnx_fx.compiler.entry import Entry
from onnx_fx.compiler.inlining import identity_of
from onnx_fx.compiler.modes import is_watched
from onnx_fx.compiler.parts import Call, Calls, Plan
from onnx_fx.compiler.snapshot import kinds_of
from onnx_fx.loops.operands import Layout, Packed, draws, unpack
from onnx_fx.ops import caching
from onnx_fx.tracing.dynamo.operators import fresh
from onnx_fx.tracing.dynamo.partitioning import BREAKS
from onnx_fx.tracing.dynamo.shapes import ShapeFinder


class _Model:
    """A graph with the layout of what it reads. The operator's first tensors are those."""

    def __init__(self, calls: Calls, layout: Layout) -> None:
        self.calls, self._layout = calls, layout
        self._plans: dict[Any, Plan] = {}
        self._last: tuple[Any, Plan] | None = None

    def held(self, weights: list[Tensor]) -> dict[str, Any]:
        return dict(zip(self.calls.paths, unpack(self._layout, weights, ())))

    def plan_for(self, weights: list[Tensor]) -> Plan:
        if (last := self._last) is None or not last[0](*weights):
            if (kinds := kinds_of(weights)) not in self._plans:
                layouts = dict(zip(self.calls.paths, self._layout[1:]))
                self._plans[kinds] = Plan(self.calls, layouts, {}, {}, None)
            last = self._last = tensor_guard(weights), self._plans[kinds]
        return last[1]


_GRAPHS: dict[str, Calls] = {}
_MODELS: dict[str, _Model] = {}


def _forget() -> None:
    _GRAPHS.clear()
    _MODELS.clear()


def _fits(calls: Calls) -> bool:
    """Whether tensors go in and out, none is changed, and their sizes follow from the inputs'."""
    ends = [*calls.inputs, *calls.graph.output_node().all_input_nodes]
    writes = any(x.target is caching.append_rows or x.kwargs.get("in_place") for x in calls.nodes)
    is_decided = BREAKS.isdisjoint(node.target for node in calls.nodes)
    are_tensors = all(x.meta.get("python_type") is Tensor for x in ends)
    return (
        bool(calls.nodes) and are_tensors and is_decided and not writes and not any(calls.reasons)
    )


def describe(
    entry: Entry,
) -> tuple[str, tuple[str, ...], tuple[tuple[str, str | None], ...]] | None:
    """The graph's name, the paths that it reads and its blocks, or None if it is no operator."""
    is_able = can_guard() and fakes.can_find_shapes() and ordinary_dispatch() is not None
    if not (is_able and traces_for_default_inductor()):
        return None
    calls, blocks = entry.inlined()
    if not _fits(calls):
        return None
    whole = calls.span(0, len(calls.nodes))
    places = [getattr(x, "name", x) for x in (*whole.inputs, *whole.outputs, calls.result)]
    name = hashlib.sha256(ascii((whole.digest, places, calls.paths)).encode()).hexdigest()
    _GRAPHS[name] = calls
    on_reset(_forget)
    return name, tuple(calls.paths), tuple(blocks.items())


@constant_result
def _register(graph: str, layout: Layout) -> tuple[str, bool]:
    """The operator's name, which is empty if it is random, and whether it returns a tuple."""
    name = hashlib.sha256(ascii((graph, layout)).encode()).hexdigest()[:32]
    _MODELS.setdefault(name, _Model(_GRAPHS[graph], layout))
    return "" if draws(layout) else name, isinstance(_GRAPHS[graph].result, tuple)


def _split(model: _Model, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    first = len(tensors) - len(model.calls.inputs)
    return tensors[:first], tensors[first:]


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


def _run(name: str, tensors: list[Tensor]) -> list[Tensor]:
    model, held = _MODELS[name], dict[str, Any]()
    weights, inputs = _split(model, tensors)

    def fetch(path: str) -> Any:
        if not held:
            held.update(model.held(weights))
        return held[path]

    with ordinary_dispatch(), torch.no_grad():  # type: ignore[union-attr]
        plan = model.plan_for(weights)
        call = Call(weights, fetch, lambda: True, dict(zip(model.calls.inputs, inputs)), [], [])
        results = _listed(plan.finish(call))
    plan.record(call)
    is_new = (
        not call.refusals and len({*map(id, results)}) == len(results) and model.calls.returns_calls
    )
    return results if is_new else fresh(results, tensors)


def _shapes(name: str, tensors: list[Tensor]) -> list[Tensor]:
    model = _MODELS[name]
    weights, inputs = _split(model, tensors)
    try:
        with torch.no_grad():
            finder = ShapeFinder(fakes.shape_env_of(tensors[0]))
            results = finder.run_graph(model.calls.graph, model.held(weights).__getitem__, inputs)
    except Exception as error:
        # The call then runs between two graphs, and raises the error of its node if it has one.
        raise fakes.breaks_graph(torch.ops.onnx_fx.model.default) from error
    return [x.new_empty(x.shape) for x in _listed(results)]


torch.library.define("onnx_fx::model", "(str name, Tensor[] tensors) -> Tensor[]")
torch.library.impl("onnx_fx::model", "cpu", _run)
torch.library.register_fake("onnx_fx::model", _shapes)


@constant_result
def _is_watched() -> bool:
    return is_watched()


def _reach(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


@not_a_frame
def trace_model(module: nn.Module, description: Any, inputs: list[Any]) -> tuple[Any] | None:
    """The model's results in a tuple, or None if dynamo should trace its `forward`."""
    if not inputs or not all([type(x) is Tensor and x.is_cpu for x in inputs]):  # noqa: C419
        return None
    if _is_watched() or is_autocast_enabled():
        return None
    graph, paths, blocks = description
    if torch.is_grad_enabled() and any([x.requires_grad for x in (*inputs, *module.parameters())]):  # noqa: C419
        return None
    if any([identity_of(_reach(module, path)) != was for path, was in blocks]):  # noqa: C419
        return None
    packed = Packed(tuple([_reach(module, path) for path in paths]))  # noqa: C409
    if packed.obstacle or packed.numbers:
        return None
    if not all([type(x) in (Tensor, nn.Parameter) and x.is_cpu for x in packed.tensors]):  # noqa: C419
        return None
    name, is_tuple = _register(graph, packed.layout)
    if not name:
        return None
    results = torch.ops.onnx_fx.model.default(name, [*packed.tensors, *inputs])
    return (tuple(results) if is_tuple else results[0],)
