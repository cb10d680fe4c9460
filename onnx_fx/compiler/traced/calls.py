"""What dynamo sees of a loop, or of a branch on data."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_or_false

from onnx_fx.compiler.identity import digests, find
from onnx_fx.compiler.packing import Layout, Packed
from onnx_fx.compiler.purity import calls_in, is_watched
from onnx_fx.compiler.steps import Values, without_trips
from onnx_fx.compiler.traced import operators, sites
from onnx_fx.frames import prefer_graph_break
from onnx_fx.ops.sequence import are_alike, stacked_if_alike

# Inside the operator a branch runs eagerly. Above this size, compiling it repays a graph break.
_MAX_UNCOMPILED_NODES = 16


def is_inductor(backend: Any) -> bool:
    """Other backends are chosen to compile quickly or to debug, and get no kernels."""
    return getattr(innermost_backend(backend), "compiler_name", None) == "inductor"


def traces_for_inductor() -> bool:
    return is_inductor(InstructionTranslator.current_tx().output.compiler_fn)


@torch.compiler.assume_constant_result
def _key(bodies: tuple[tuple[str, ...], ...], layout: Layout) -> str | None:
    return sites.register(bodies, layout, traces_for_inductor())


@torch.compiler.assume_constant_result
def _node_count(*bodies: tuple[str, ...]) -> int:
    return max(len(calls_in(find(body))) for body in bodies)


def _call(bodies: list[fx.GraphModule], args: Values) -> Values:
    packed, key = Packed(args), None
    watched = any([is_watched(module) for body in bodies for module in body.modules()])  # noqa: C419
    if (
        packed.is_whole
        and packed.tensors
        and not watched
        and not torch._C._is_any_autocast_enabled()
    ):
        key = _key(tuple([digests(body) for body in bodies]), packed.layout)  # noqa: C409
    if key is None or packed.tensors[0].is_meta:
        torch._dynamo.graph_break(
            "This loop or branch must run in Python. See `onnx-fx inspect` for the reason."
        )
    control = operators.control if torch.is_grad_enabled() else operators.control_without_gradients
    return tuple(control(key, packed.tensors, packed.numbers))


def trace_loop(
    body: fx.GraphModule,
    count: Any,
    start: Any,
    state: Values,
    scanned: Values,
    captured: Values,
    empties: Values,
) -> Values:
    if not isinstance(start, Tensor):
        start = True if start else False  # noqa: SIM210 (dynamo keeps `bool` symbolic)
    is_number = count is not None and not isinstance(count, Tensor)
    if start is False or (is_number and guard_or_false(count <= 0)):
        return without_trips(state, empties)
    scanned, captured = (
        tuple(map(stacked_if_alike, scanned)),
        tuple(map(stacked_if_alike, captured)),
    )
    return _call([body], (count, start, state, scanned, captured, empties))


def trace_branch(bodies: list[fx.GraphModule], condition: Tensor, captured: Values) -> Values:
    size = _node_count(digests(bodies[0]), digests(bodies[1]))
    if size > _MAX_UNCOMPILED_NODES:
        prefer_graph_break("a large branch on data is compiled as a graph of its own")
    if size == 0 and not is_watched(bodies[0]) and not is_watched(bodies[1]):
        # Branches that only pick values are how exporters spell `and` and `or`.
        pairs = list(zip(bodies[0](*captured), bodies[1](*captured)))
        if all([are_alike(a, b) for a, b in pairs]):  # noqa: C419
            return tuple([torch.where(condition.reshape([]), a, b) for a, b in pairs])  # noqa: C409
    return _call(bodies, (condition, captured))
