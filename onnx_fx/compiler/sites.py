"""The calls of loops and branches under `torch.compile`, and the routes that each tries."""

import hashlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler.compiled_step import CompiledSteps
from onnx_fx.compiler.eager import HOOKS, rearranged, recorder_of
from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import Recorder, Route, place_of
from onnx_fx.compiler.step_graphs import has_graphs
from onnx_fx.fallbacks import Refused
from onnx_fx.loops import identity
from onnx_fx.loops.interpreting import is_loop
from onnx_fx.loops.operands import Layout, Packed, Stacked, as_list, draws, in_tensors
from onnx_fx.loops.purity import drops_out, why_impure
from onnx_fx.loops.reference import run_as_written
from onnx_fx.loops.spec import LoopCall, Values

Attempts = list[tuple[Route, Callable[[], Any]]]

# Whether the loops inside one that runs in Python should try kernels of their own.
BUILDS_KERNELS = ContextVar("builds_kernels", default=False)


def building(wanted: bool, run: Callable[[], Values]) -> Values:
    token = BUILDS_KERNELS.set(wanted)
    try:
        return run()
    finally:
        BUILDS_KERNELS.reset(token)


def places_inside(module: nn.Module) -> list[str]:
    return [place_of(child.body) for child in module.modules() if is_loop(child)]  # type: ignore[arg-type]


class SiteKey(NamedTuple):
    """A loop has one body and a branch two."""

    bodies: tuple[tuple[str, ...], ...]
    layout: Layout
    has_seed: bool
    is_operator: bool  # its results are all tensors, with sequences stacked
    for_inductor: bool  # other backends are chosen to compile quickly or to debug
    autocast: torch.dtype | None = None


class Site(Region):
    """Its bodies are copies, which later edits do not reach."""

    def __init__(self, key: SiteKey) -> None:
        self.key = key
        self.bodies = [identity.private_copy(identity.find(body)) for body in key.bodies]
        inner = [place for body in self.bodies for place in places_inside(body)]
        super().__init__(Recorder(place_of(self.bodies[0]), inner), key.layout, key.has_seed)
        self.is_loop = len(self.bodies) == 1
        self._steps = CompiledSteps(self.bodies[0], key.has_seed)

    def identity(self) -> Any:
        return self.key.bodies, self.key.is_operator

    def run_with(self, runner: Any, args: Any) -> Values:
        if self.is_loop:
            return runner.loop(self.bodies[0], LoopCall(*args))
        return runner.branch(*self.bodies, *args)

    def staged(self, stager: Any, args: Any) -> Values:
        results = self.run_with(stager, args)
        return tuple(map(stager.as_tensor, results)) if self.key.is_operator else results

    def _as_written(self, args: Any, builds_kernels: bool) -> Values:
        if self.is_loop:
            run = partial(run_as_written, self.bodies[0], LoopCall(*args), True)
        else:
            run = partial(self.bodies[not args[0]], *args[1])
        return building(builds_kernels, run)

    def slower(self, args: Any) -> Attempts:
        """The routes after the kernel. A recomputation must draw what the forward pass drew."""
        may_compile = self.key.for_inductor and not (self.has_seed and self.key.is_operator)
        if not self.is_loop:
            return [(Route.AS_WRITTEN, partial(self._as_written, args, may_compile))]
        call = LoopCall(*args)
        steps = [(Route.COMPILED_STEP, partial(self._steps.run, call, True))] * may_compile
        if may_compile and not self.has_seed and has_graphs(call):
            steps.insert(0, (Route.CUDA_GRAPH, partial(self._steps.run, call, True, True)))
        moved = partial(building, may_compile, rearranged(self.bodies[0], call, True))
        written = partial(self._as_written, args, may_compile)
        return [*steps, (Route.REARRANGED, moved), (Route.AS_WRITTEN, written)]

    def first_route(
        self, in_kernel: Callable[[], Values] | None, args: Callable[[], Any]
    ) -> Values:
        def attempts() -> Any:
            yield from [(Route.KERNEL, in_kernel)] * (in_kernel is not None)
            yield from self.slower(args())

        return self.recorder.first_of(attempts(), lambda: self._as_written(args(), False))

    def in_python(self, args: Any) -> Values:
        results = self.first_route(None, lambda: args)
        is_stacked = lambda x: self.key.is_operator and isinstance(x, list)  # noqa: E731
        return tuple((torch.stack(x) if x else None) if is_stacked(x) else x for x in results)


SITES: dict[str, Site] = {}
_NAMES: dict[SiteKey, str | Refused] = {}


def register(key: SiteKey) -> str:
    """The name of a site in `SITES`. Raises `Refused` if its bodies must run just as written."""
    if key not in _NAMES:
        bodies = list(map(identity.find, key.bodies))
        if reason := next(filter(None, (why_impure(body, True) for body in bodies)), None):
            _NAMES[key] = Refused(reason)
        else:
            site = Site(key._replace(has_seed=key.has_seed or any(map(drops_out, bodies))))
            name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
            SITES[name], _NAMES[key] = site, name
    if isinstance(found := _NAMES[key], Refused):
        raise Refused(*found.args)
    return found


def _site_of(body: fx.GraphModule, packed: Packed) -> Site:
    if reason := HOOKS if any(map(has_hooks, body.modules())) else packed.obstacle:
        raise Refused(reason)
    key = SiteKey((identity.digests(body),), packed.layout, draws(packed.layout), False, True)
    return SITES[register(key)]


def _as_results(call: LoopCall, results: Sequence[Any], stacks_sequences: bool) -> Values:
    def result(position: int, value: Any) -> Any:
        stays = stacks_sequences and position >= len(call.state) and isinstance(value, Stacked)
        return value.rows if stays and len(value.rows) else as_list(value)

    return tuple(result(*pair) for pair in enumerate(results))


def run_untraced(body: fx.GraphModule, call: LoopCall, stacks_sequences: bool) -> Values:
    """A loop between two compiled graphs, or inside a loop that runs in Python."""
    state, scanned, captured = (tuple(map(in_tensors, values)) for values in call[2:5])
    packed = Packed(call._replace(state=state, scanned=scanned, captured=captured))
    try:
        site = _site_of(body, packed)
    except Refused as refusal:
        refusals = [(route, str(refusal)) for route in (Route.KERNEL, Route.COMPILED_STEP)]
        written = partial(building, True, partial(run_as_written, body, call, stacks_sequences))
        return recorder_of(body).first_of([], written, refusals)
    results = site.first_route(
        lambda: _as_results(call, site.call(packed.tensors, packed.numbers), stacks_sequences),
        lambda: call,
    )
    if stacks_sequences:
        return results
    kinds = [*[False] * len(call.state), *(empty is None for empty in call.empties)]
    return tuple(
        list(x) if is_list and isinstance(x, Tensor) else x for x, is_list in zip(results, kinds)
    )
