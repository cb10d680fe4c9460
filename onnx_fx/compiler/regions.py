"""A part of a model that can be one kernel, with its gradients: a loop, a branch, or all of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx._torch.modes import is_autocast_enabled, may_be_transformed
from onnx_fx.compiler.routes import Recorder, Route, Suspect, only_as_written
from onnx_fx.errors import UnsupportedError
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.operands import Layout, unpack
from onnx_fx.loops.spec import Values
from onnx_fx.ops.tickets import Gradients, pulled_back

if TYPE_CHECKING:
    from onnx_fx.compiler.kernel_cache import KernelCache


class Tape(NamedTuple):
    """What a forward kernel leaves for the backward pass."""

    traced: Any
    seeded: tuple[int, ...] | None  # the results for whose gradients it has saved anything
    shapes: list[torch.Size]  # of all results
    saved: Sequence[Tensor]


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """The device that computes. Counts, conditions and seeds may be on the CPU, and come first."""
    devices = [x.device for x in tensors if not x.is_cpu]
    return devices[0] if devices else torch.device("cpu")


def autocast_type(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """The type that autocast now computes products in, on the device of these tensors."""
    if not is_autocast_enabled():
        return None
    kind = device_of(tensors).type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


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

    fixed = 0  # so many of the first tensors always have the same types, sizes and strides
    least_size = 2  # that a kernel for varying sizes serves

    def __init__(self, recorder: Recorder, layout: Layout, has_seed: bool) -> None:
        self.recorder, self.layout, self.has_seed = recorder, layout, has_seed
        # The results that were given gradients last. Many callers never go backward, so until
        # one does, nothing is saved for it.
        self._seeded: tuple[int, ...] | None = None
        self._unfit: dict[Any, str] = {}  # why a backward kernel gave up, by the shapes it had

    def staged(self, stager: Any, args: Any) -> Values:
        raise NotImplementedError

    def in_python(self, args: Any) -> Values:
        """Autograd records it."""
        raise NotImplementedError

    def identity(self) -> Any:
        """What tells it from other regions in any process, beside its layout, if anything."""
        return None

    def varying_axes(self, inputs: Sequence[Tensor]) -> list[set[int]] | None:
        """The inputs' axes that vary from the first call on, or None if none ever may."""
        return []

    def before_build(self) -> None:
        """Raises if no new kernel is allowed."""

    @cached_property
    def kernels(self) -> "KernelCache":
        from onnx_fx.compiler.kernel_cache import KernelCache  # which eager mode does not need

        return KernelCache(self)

    def reference(
        self, numbers: Sequence[int], autocast: Any, layout: Layout, backward: Any, tensors: Any
    ) -> Gradients:
        """What a kernel must give, for a forward pass whose results have the layout."""
        wanted, seeded = backward or ([False] * len(tensors), ())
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
        return pulled_back([ends[i] for i in seeded], tensors[len(wanted) :], leaves, False)

    def _taped(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], autocast: Any, backward: Any
    ) -> tuple[list[Tensor], Tape]:
        results, traced = self.kernels.run(tensors, numbers, autocast, backward)
        count, seeded = len(results) - traced.saved, backward and backward.seeded
        shapes = [x.shape for x in results[:count]]
        return results[:count], Tape(traced, seeded, shapes, results[count:])

    def in_kernel(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        autocast: Any,
        wanted: Sequence[bool],
    ) -> tuple[list[Tensor], Tape]:
        """Once a region has gone backward, it takes a kernel only if both passes have one."""
        is_trained = any(wanted) and self._seeded is not None
        if is_trained and self._unfit and (reason := self._unfit.get(_shapes_of(tensors))):
            raise Refused(reason)
        backward = _backward(wanted, self._seeded) if is_trained else None
        results, tape = self._taped(tensors, numbers, autocast, backward)
        # Python could not draw a kernel's random masks again.
        if tape.traced.is_random and any(wanted) and not is_trained:
            floats = tuple(i for i, x in enumerate(results) if x.is_floating_point())
            self.kernels.bound(tensors, numbers, autocast, _backward(wanted, floats))
        return results, tape

    @contextmanager
    def replaying(self, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> Iterator[None]:
        """A context in which each run in Python draws the same numbers, and casts alike."""
        device = device_of(tensors)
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
        tape: Tape,
    ) -> Gradients:
        """The gradient of each tensor, given those of the results.

        The forward pass runs again, unless its tape was made for these seeds.
        """

        def in_kernel() -> Gradients:
            if torch.is_grad_enabled():
                raise Refused("a second derivative is asked for")
            given = {i: seed.contiguous() for i, seed in enumerate(seeds) if seed is not None}
            self._seeded, used = tuple(given), tape
            if used.seeded != self._seeded:
                used = self._taped(tensors, numbers, autocast, _backward(wanted, given))[1]
            if any(seed.shape != used.shapes[i] for i, seed in given.items()):
                raise Refused("its results are laid out otherwise than in the forward pass")
            try:
                return _from_tape(used, tensors, [*given.values()])
            except _Unfit as refusal:
                self._unfit[_shapes_of(tensors)] = str(refusal)
                raise

        def as_written() -> Gradients:
            if tape.traced.is_random:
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
                ends = list(_flattened(results, tape.traced.layout))
            return pulled_back(ends, seeds, leaves, keeps_graph)

        return self.recorder.first_of([(Route.KERNEL, in_kernel)], as_written, is_backward=True)

    def call(self, tensors: list[Tensor], numbers: Sequence[int]) -> Values:
        """The results from a kernel, with gradients. Raises as `KernelCache.run` does."""
        autocast = autocast_type(tensors)
        if self.has_seed:
            tensors = [*tensors, new_seed()]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            kept = [x.clone() if _may_change_unseen(x) else x for x in tensors]
            traced, *results = _InKernel.apply(self, numbers, autocast, *kept)
        else:
            results, traced = self.kernels.run(tensors, numbers, autocast)
        if traced.is_flat:
            return tuple(results)
        read = iter(results[len(results) - traced.numbers.count(None) :])
        return unpack(
            traced.layout, results, [int(next(read)) if n is None else n for n in traced.numbers]
        )


class _Unfit(Refused):
    """A backward kernel gave up, as it would again on tensors of these shapes."""


def _shapes_of(tensors: Sequence[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(x.shape for x in tensors)


def _backward(wanted: Sequence[bool], seeded: Any) -> Any:
    from onnx_fx.engine.staging.program import Backward  # which eager mode does not need

    return Backward(tuple(wanted), tuple(seeded))


def _may_change_unseen(x: Tensor) -> bool:
    """Whether the backward pass needs a copy of an input that eager mode may not read again.

    Autograd cannot see NumPy refill a buffer. An index is checked only on the way forward.
    """
    if isinstance(x, nn.Parameter) or type(x) is not Tensor or may_be_transformed():
        return False
    return x.layout is torch.strided and not (
        x.is_floating_point() and x.untyped_storage().resizable()
    )


def _has_nan(grads: Sequence[Tensor]) -> bool:
    if grads and grads[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise Refused("the host must look at the gradients, which no captured graph allows")
    return bool(grads) and math.isnan(torch.stack([x.sum() for x in grads]).sum())


def _from_tape(tape: Tape, tensors: Sequence[Tensor], seeds: list[Tensor]) -> Gradients:
    from onnx_fx.engine.targets.interface import Stopped

    try:
        found = tape.traced.pull_back(tensors, [*seeds, *tape.saved])
    except Stopped as stop:
        if stop.reason.is_error:
            raise Suspect(f"a kernel stopped, as {stop}") from None
        raise _Unfit(f"the backward kernel assumes that {stop}") from None
    layout = tape.traced.backward.layout
    count = layout.count(("tensor",))
    # Where autograd skips a step that no gradient reaches, a kernel multiplies by zeros. The two
    # differ only if that makes NaN, so the loop as written has the last word on NaN.
    if not tape.traced.is_random and _has_nan(found[:count]):
        raise Refused("the kernel assumes that no gradient is NaN")
    if len(found) > count:
        found = [x if is_reached else None for x, is_reached in zip(found, found[-1].tolist())]
    return list(unpack(layout, found, ()))


class _InKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Region, numbers: Any, autocast: Any, *tensors: Tensor) -> Any:
        wanted = ctx.needs_input_grad[3:]
        results, tape = region.in_kernel(tensors, numbers, autocast, wanted)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *tape.saved)
        ctx.gradients = partial(region.gradients, numbers=numbers, autocast=autocast, wanted=wanted)
        ctx.tape, ctx.count = tape._replace(saved=()), len(tensors)
        return tape.traced, *results

    @staticmethod
    def backward(ctx: Any, _: None, *seeds: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        tape = ctx.tape._replace(saved=[x.contiguous() for x in saved[ctx.count :]])
        return None, None, None, *ctx.gradients(saved[: ctx.count], seeds=list(seeds), tape=tape)
