"""The operators that stand for a loop or a branch, their shapes and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from onnx_fx._torch import fakes
from onnx_fx._torch.modes import ordinary_dispatch
from onnx_fx._torch.operators import storage_id
from onnx_fx.compiler.regions import Tape, device_of
from onnx_fx.compiler.routes import Route
from onnx_fx.compiler.sites import SITES, Site
from onnx_fx.loops.operands import unpack
from onnx_fx.loops.spec import Values
from onnx_fx.ops import tickets
from onnx_fx.ops.tickets import Gradients, by_autograd
from onnx_fx.ops.traits import MAY_WAIT
from onnx_fx.tracing.dynamo.shapes import ShapeFinder


def fresh(results: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """An operator's results must alias nothing, and have the strides that its fake promises."""
    taken, own = set(map(storage_id, given)), []
    for result in results:
        storage = storage_id(result)
        is_own = storage not in taken and result.is_contiguous() and not result.storage_offset()
        own.append(result if is_own else result.clone(memory_format=torch.contiguous_format))
        taken.add(storage)
    return own


def _fake_results(site: Site, env: ShapeEnv, tensors: list[Tensor], numbers: list[int]) -> Values:
    autocast, device = site.key.autocast, device_of(tensors).type
    with (
        env.ignore_fresh_unbacked_symbols(),
        ordinary_dispatch() if autocast else torch.no_grad(),  # type: ignore[union-attr]
        torch.autocast(device, autocast, autocast is not None, cache_enabled=False),
        torch.no_grad(),
    ):
        return site.run_with(ShapeFinder(env), unpack(site.layout, tensors, numbers))


def _without_rows(site: Site, position: int, tensors: list[Tensor], numbers: list[int]) -> Tensor:
    """No row shows the shape that was promised for the elements of a sequence."""
    with fakes.fake_mode(env := ShapeEnv()) as mode:
        given = [mode.from_tensor(tensor.detach()) for tensor in tensors]
        like = _fake_results(site, env, given, numbers)[position]
    return torch.empty([0, *like.shape[1:]], dtype=like.dtype, device=like.device)


def _as_tensors(
    site: Site, results: Values, tensors: list[Tensor], numbers: list[int]
) -> list[Tensor]:
    return [
        (torch.stack(x) if x else _without_rows(site, i, tensors, numbers))
        if isinstance(x, list)
        else x
        for i, x in enumerate(results)
    ]


def _run_without_gradients(name: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    site = SITES[name]
    autocast, made = site.key.autocast, []

    def in_kernel() -> Values:
        made.extend(site.kernels.run(tensors, numbers, autocast)[0])
        return ()

    # A kernel that is ready needs none of the contexts, which a short loop would notice.
    may_be_ready = site.key.for_inductor and not site.has_seed
    if may_be_ready and (ready := site.kernels.run_if_ready(tensors, numbers, autocast)):
        site.recorder.note(Route.KERNEL)
        return ready
    with ordinary_dispatch(), torch.no_grad(), site.replaying(tensors, autocast):  # type: ignore[union-attr]
        args = unpack(site.layout, tensors, numbers)
        results = site.first_route(in_kernel if site.key.for_inductor else None, lambda: args)
        return made or fresh(_as_tensors(site, results, tensors, numbers), tensors)


def _recorded(
    site: Site, tensors: list[Tensor], numbers: list[int], wanted: list[bool]
) -> tuple[list[Tensor], tickets.PullBack]:
    """The results, and the backward pass of the route that gave them."""
    autocast, made = site.key.autocast, []

    def from_tape(tape: Tape, given: list[Tensor], seeds: Gradients) -> Gradients:
        with ordinary_dispatch(), torch.no_grad():  # type: ignore[union-attr]
            return site.gradients(given, numbers, autocast, wanted, seeds, tape)

    def in_kernel() -> Values:
        with torch.no_grad():
            results, tape = site.in_kernel(tensors, numbers, autocast, wanted)
        made.append((results, partial(from_tape, tape)))
        return ()

    with ordinary_dispatch(), torch.enable_grad(), site.replaying(tensors, autocast):  # type: ignore[union-attr]
        leaves = [x.detach().requires_grad_(want) for x, want in zip(tensors, wanted)]
        args = partial(unpack, site.layout, leaves, numbers)
        results = site.first_route(in_kernel if site.key.for_inductor else None, args)
        return (
            made[0] if made else by_autograd(_as_tensors(site, results, tensors, numbers), leaves)
        )


def _run(name: str, tensors: list[Tensor], numbers: list[int], wanted: list[bool]) -> list[Tensor]:
    results, pull_back = _recorded(SITES[name], tensors, numbers, wanted)
    return [*results, tickets.issue(pull_back)]


def _shapes(name: str, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    context, env = torch.library.get_ctx(), fakes.shape_env_of(tensors[0])
    outer = set(env.var_to_range)
    try:
        results = _fake_results(SITES[name], env, tensors, numbers)
        if not all(isinstance(result, Tensor) for result in results):
            raise TypeError("a result is not a tensor")
    except Exception as error:
        # The call then runs between two graphs, where it still gets its kernels.
        raise fakes.breaks_graph(control_without_gradients) from error
    unknown: dict[Any, Any] = {}

    def promised(size: Any) -> Any:
        if outer.issuperset(free_unbacked_symbols(size)):
            return size
        if size.node.expr not in unknown:
            least = env.bound_sympy(size.node.expr).lower
            unknown[size.node.expr] = context.new_dynamic_size(min=1 if least > 0 else 0)
        return unknown[size.node.expr]

    return [result.new_empty([promised(size) for size in result.shape]) for result in results]


def _shapes_with_ticket(
    name: str, tensors: list[Tensor], numbers: list[int], _: Any
) -> list[Tensor]:
    return [*_shapes(name, tensors, numbers), tickets.blank()]


control = torch.library.custom_op(
    "onnx_fx::control_with_ticket", _run, mutates_args=(), tags=MAY_WAIT
)
control.register_fake(_shapes_with_ticket)


# This one does without the layers of Python that `custom_op` adds.
_BARE = "onnx_fx::control_without_gradients"
torch.library.define(
    _BARE, torch.library.infer_schema(_run_without_gradients, mutates_args=()), tags=MAY_WAIT
)
torch.library.impl(_BARE, "default", _run_without_gradients)
torch.library.register_fake(_BARE, _shapes)
control_without_gradients = torch.ops.onnx_fx.control_without_gradients.default


def _spare(weight: nn.Parameter) -> None:
    """Keep this pass's zeros out of `weight.grad`, as a graph cannot give None.

    An optimiser would decay the weight. The rest of the graph may still have a gradient for it.
    """

    def without_zeros(grads: Any) -> Any:
        handle.remove()
        return grads if grads[0] is None or grads[0].any() else (None,)

    with ordinary_dispatch(), torch.enable_grad():  # type: ignore[union-attr]
        handle = torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(without_zeros)


@torch.library.custom_op("onnx_fx::control_backward", mutates_args=(), tags=MAY_WAIT)
def _gradients(
    name: str, tensors: list[Tensor], numbers: list[int], wanted: list[bool], grads: list[Tensor]
) -> list[Tensor]:
    """The ticket follows the gradients."""
    *grads, ticket = grads
    pull_back = tickets.redeem(ticket) or _recorded(SITES[name], tensors, numbers, wanted)[1]
    found = pull_back(tensors, [grad if grad.is_floating_point() else None for grad in grads])
    for grad, x, want in zip(found, tensors, wanted):
        if want and grad is None and isinstance(x, nn.Parameter):
            _spare(x)
    triples = zip(found, tensors, wanted)
    results = [x.new_zeros(x.shape) if g is None else g.detach() for g, x, want in triples if want]
    return fresh(results, tensors + grads)


@_gradients.register_fake
def _gradient_shapes(
    name: str, tensors: list[Tensor], numbers: list[int], wanted: list[bool], grads: list[Tensor]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip(tensors, wanted) if want]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.site, tensors, ctx.numbers, ctx.wanted = inputs
    ctx.floats = [result.is_floating_point() for result in output[:-1]]
    ctx.save_for_backward(*tensors, output[-1])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    *tensors, ticket = ctx.saved_tensors
    absent = tensors[0].new_empty([0], dtype=torch.bool)
    seeds = [grad if is_float else absent for grad, is_float in zip(grads, ctx.floats)]
    found = iter(_gradients(ctx.site, tensors, ctx.numbers, ctx.wanted, [*seeds, ticket]))
    # torch takes an empty list for a list of tensors.
    numbers = None if ctx.numbers else []  # type: ignore[var-annotated]
    return None, [next(found) if want else None for want in ctx.wanted], numbers, None


control.register_autograd(_backward, setup_context=_remember)
