"""What dynamo sees of a loop, or of a branch on data."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

from onnx_fx._torch.dynamo import allows_graph_breaks, graph_break, traces_for_inductor
from onnx_fx._torch.fakes import can_find_shapes
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import ordinary_dispatch
from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import prefer_graph_break
from onnx_fx.compiler import sites
from onnx_fx.compiler.regions import autocast_type, new_seed
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.identity import digests, find
from onnx_fx.loops.interpreting import is_branch
from onnx_fx.loops.operands import UNKNOWN_LAYER, Layout, Packed, draws
from onnx_fx.loops.purity import calls_in
from onnx_fx.loops.reference import run_as_written
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops.sequence import are_alike, stacked_if_alike
from onnx_fx.tracing.dynamo import operators

# A branch may turn out to have no kernel. Above this size, compiling it repays a graph break.
_MAX_UNCOMPILED_NODES = 16


@constant_result
def _site(bodies: tuple[tuple[str, ...], ...], layout: Layout, autocast: Any) -> tuple[str, bool]:
    """Its name, which is empty if it cannot be an operator, and whether it takes a seed."""
    if not can_find_shapes() or ordinary_dispatch() is None:
        return "", False
    try:
        key = sites.SiteKey(bodies, layout, draws(layout), True, traces_for_inductor(), autocast)
        name = sites.register(key)
    except Refused:
        return "", False  # The call between two graphs records the reason.
    return name, sites.SITES[name].has_seed


@constant_result
def _node_count(*bodies: tuple[str, ...]) -> int:
    return max(len(calls_in(find(body))) for body in bodies)


@constant_result
def _has_branch(body: tuple[str, ...]) -> bool:
    return any(map(is_branch, find(body).modules()))


def _call(bodies: list[fx.GraphModule], args: Values) -> Values:
    packed, name, has_seed = Packed(args), "", False
    tensors = packed.tensors
    watched = any([has_hooks(module) for body in bodies for module in body.modules()])  # noqa: C419
    if not packed.obstacle and tensors and not watched and not tensors[0].is_meta:
        known_as = tuple([digests(body) for body in bodies])  # noqa: C409
        name, has_seed = _site(known_as, packed.layout, autocast_type(tensors))
    if not name:
        graph_break("This loop or branch must run in Python. See `onnx-fx inspect` for the reason.")
    tensors = [*tensors, new_seed()] if has_seed else tensors
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    if any(wanted):
        trains = any([isinstance(x, nn.Parameter) and x.requires_grad for x in tensors])  # noqa: C419
        if trains and (len(bodies) == 2 or _has_branch(known_as[0])):
            prefer_graph_break("in a graph, a branch that is not taken gives its weights zeros")
        return tuple(operators.control(name, tensors, packed.numbers, wanted)[:-1])
    return tuple(operators.control_without_gradients(name, tensors, packed.numbers))


def trace_loop(body: fx.GraphModule, call: LoopCall) -> Values:
    count, start = call.count, call.start
    if not isinstance(start, Tensor):
        start = True if start else False  # noqa: SIM210 (dynamo keeps `bool` symbolic)
    if start is False or (isinstance(count, int | torch.SymInt) and guard_or_false(count <= 0)):
        return call.without_steps()
    if not allows_graph_breaks() and Packed(call.captured).obstacle == UNKNOWN_LAYER:
        return run_as_written(body, call)  # which dynamo unrolls, with guards on the layer's code
    scanned = tuple(map(stacked_if_alike, call.scanned))
    captured = tuple(map(stacked_if_alike, call.captured))
    return _call([body], (count, start, call.state, scanned, captured, call.empties))


def trace_branch(bodies: list[fx.GraphModule], condition: Tensor, captured: Values) -> Values:
    size = _node_count(digests(bodies[0]), digests(bodies[1]))
    if size > _MAX_UNCOMPILED_NODES:
        prefer_graph_break("a large branch on data is compiled as a graph of its own")
    if size == 0 and not has_hooks(bodies[0]) and not has_hooks(bodies[1]):
        # Branches that only pick values are how exporters spell `and` and `or`.
        pairs = list(zip(bodies[0](*captured), bodies[1](*captured)))
        if all([are_alike(a, b) for a, b in pairs]):  # noqa: C419
            return tuple([torch.where(condition.reshape([]), a, b) for a, b in pairs])  # noqa: C409
    return _call(bodies, (condition, captured))
