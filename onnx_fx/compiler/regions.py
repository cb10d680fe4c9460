"""A part of a model that can be one kernel, with its gradients: a loop, a branch, or all of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from onnx_fx._torch.modes import is_autocast_enabled
from onnx_fx.compiler.routes import Recorder, Route, only_as_written
from onnx_fx.errors import UnsupportedError
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.operands import Layout, unpack
from onnx_fx.loops.spec import Values

if TYPE_CHECKING:
    from onnx_fx.compiler.kernel_cache import KernelCache

Gradients = list[Tensor | None]


def autocast_type(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """The type that autocast now computes products in, on the device of these tensors."""
    if not is_autocast_enabled():
        return None
    kinds = [x.device.type for x in tensors if not x.is_cpu] or ["cpu"]
    return torch.get_autocast_dtype(kinds[0]) if torch.is_autocast_enabled(kinds[0]) else None


def new_seed() -> Tensor:
    return torch.randint(2**62, [], device="cpu")


def _flattened(value: Any, layout: Layout) -> Iterator[Any]:
    """The tensors of results as written, to match those that a kernel gives for this layout."""
    tag = layout[0]
    if tag == "tensor":
        yield value
    elif tag in ("list", "tuple"):
        for pair in zip(value, layout[1:]):
            yield from _flattened(*pair)
    elif tag in ("stacked", "ragged"):
        rows = list(value)
        join = (
            torch.stack if tag == "stacked" else lambda rows: torch.cat([x.flatten() for x in rows])
        )
        yield from [join(rows) if rows else None, None][: 1 + (tag == "ragged")]


def _moved(layout: Any, device: torch.device) -> Any:
    """The layout with this device in place of any that it names."""
    if isinstance(layout, torch.device):
        return device
    return tuple(_moved(part, device) for part in layout) if type(layout) is tuple else layout


class Region:
    """A subclass runs it on staged tensors and in Python. With a seed, that is the last tensor."""

    def __init__(self, recorder: Recorder, layout: Layout, has_seed: bool) -> None:
        self.recorder, self.layout, self.has_seed = recorder, layout, has_seed

    def staged(self, stager: Any, args: Any) -> Values:
        raise NotImplementedError

    def in_python(self, args: Any) -> Values:
        """Autograd records it."""
        raise NotImplementedError

    @cached_property
    def kernels(self) -> "KernelCache":
        from onnx_fx.compiler.kernel_cache import KernelCache  # which eager mode does not need

        return KernelCache(self.staged, self.layout, self.has_seed, self._reference)

    def _reference(
        self, numbers: Sequence[int], autocast: Any, backward: Any, layout: Layout, tensors: Any
    ) -> Gradients:
        """What a kernel must give, for a forward pass whose results have the layout."""
        wanted, is_seeded = backward or ([False] * len(tensors), ())
        leaves = [x.detach().requires_grad_(want) for x, want in zip(tensors, wanted)]
        own = (
            _moved(self.layout, torch.device("cpu"))
            if all(x.is_cpu for x in tensors)
            else self.layout
        )
        with only_as_written(), torch.enable_grad(), self.replaying(leaves, autocast):
            ends = list(_flattened(self.in_python(unpack(own, leaves, numbers)), layout))
        if backward is None:
            return ends
        given = iter(tensors[len(wanted) :])
        return pulled_back(ends, [next(given) if x else None for x in is_seeded], leaves, False)

    def in_kernel(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        autocast: Any,
        wanted: Sequence[bool],
    ) -> tuple[list[Tensor], Any]:
        """The results and their trace. Python could not draw a kernel's random masks again."""
        results, traced = self.kernels.run(tensors, numbers, autocast)
        if traced.is_random and any(wanted):
            seeds = [x for x in results if x.is_floating_point()]
            backward = tuple(wanted), tuple(x.is_floating_point() for x in results)
            self.kernels.bound([*tensors, *seeds], numbers, autocast, backward)
        return results, traced

    @contextmanager
    def replaying(self, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> Iterator[None]:
        """A context in which each run in Python draws the same numbers, and casts alike."""
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(device.type, autocast, autocast is not None))
            if self.has_seed:
                devices = [] if device.type == "cpu" else [device]
                stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
                torch.manual_seed(int(tensors[-1]))
            yield

    def gradients(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        autocast: torch.dtype | None,
        wanted: Sequence[bool],
        seeds: Gradients,
        layout: Layout | None = None,
        may_use_kernel: bool = True,
        is_drawn: bool = False,
    ) -> Gradients:
        """The gradient of each tensor, given those of the results, which have the layout.

        Both routes run the forward pass again, so a call costs no more with gradients than without.
        `is_drawn` says that a kernel drew the random masks.
        """

        def in_kernel() -> Gradients:
            if torch.is_grad_enabled():
                raise Refused("a second derivative is asked for")
            backward = tuple(wanted), tuple(seed is not None for seed in seeds)
            given = [*tensors, *(seed.contiguous() for seed in seeds if seed is not None)]
            found, traced = self.kernels.run(given, numbers, autocast, backward)
            return list(unpack(traced.layout, found, ()))

        def as_written() -> Gradients:
            if is_drawn:
                raise UnsupportedError(
                    "this backward pass through Dropout in a compiled loop has no kernel, as for a "
                    "second derivative; call the module without torch.compile"
                )
            keeps_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                pairs = zip(tensors, wanted)
                leaves = [
                    x.view_as(x) if keeps_graph else x.detach().requires_grad_(w) for x, w in pairs
                ]
                with self.replaying(tensors, autocast):
                    results = self.in_python(unpack(self.layout, leaves, numbers))
                ends = results if layout is None else list(_flattened(results, layout))
            return pulled_back(ends, seeds, leaves, keeps_graph)

        faster = [(Route.KERNEL, in_kernel)] if may_use_kernel else []
        return self.recorder.first_of(faster, as_written, is_backward=True)

    def call(self, tensors: list[Tensor], numbers: Sequence[int]) -> Values:
        """The results from a kernel, with gradients. Raises as `KernelCache.run` does."""
        autocast = autocast_type(tensors)
        if self.has_seed:
            tensors = [*tensors, new_seed()]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            traced, *results = _InKernel.apply(self, numbers, autocast, *tensors)
        else:
            results, traced = self.kernels.run(tensors, numbers, autocast)
        return tuple(results) if traced.is_flat else unpack(traced.layout, results, traced.numbers)


def pulled_back(ends: Any, seeds: Gradients, leaves: list[Tensor], keeps_graph: bool) -> Gradients:
    pairs = [
        (y, g) for y, g in zip(ends, seeds) if g is not None and y is not None and y.requires_grad
    ]
    wanted = [x for x in leaves if x.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    results, grads = zip(*pairs)
    found = iter(
        torch.autograd.grad(results, wanted, grads, create_graph=keeps_graph, allow_unused=True)
    )
    return [next(found) if x.requires_grad else None for x in leaves]


class _InKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, numbers: Any, autocast: Any, *tensors: Tensor) -> Any:
        wanted = ctx.needs_input_grad[3:]
        results, traced = region.in_kernel(tensors, numbers, autocast, wanted)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.gradients = partial(region.gradients, numbers=numbers, autocast=autocast, wanted=wanted)
        ctx.traced = traced
        return traced, *results

    @staticmethod
    def backward(ctx: Any, _: None, *seeds: Tensor | None) -> Any:
        found = ctx.gradients(
            ctx.saved_tensors,
            seeds=list(seeds),
            layout=ctx.traced.layout,
            is_drawn=ctx.traced.is_random,
        )
        return None, None, None, *found
