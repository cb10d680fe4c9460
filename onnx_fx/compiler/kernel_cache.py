"""The kernels of one function: which serves a call, and when to build another.

As in dynamo, a size is a constant until it has been seen to vary.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from onnx_fx._torch.tracing import can_intercept
from onnx_fx.compiler import first_steps
from onnx_fx.compiler.modes import WATCHED, is_plain, is_watched
from onnx_fx.compiler.routes import RefusedAt, Suspect, Unbuilt, suspecting
from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.lowering.views import SLICE_IS_INSIDE
from onnx_fx.engine.staging import program
from onnx_fx.engine.staging.program import Backward, Signature, TensorType, Traced, Unknown
from onnx_fx.engine.staging.stager import LOOP_STARTS
from onnx_fx.engine.targets import cpu, cuda, interface
from onnx_fx.engine.targets.interface import Executable, Launch, Stopped, Target
from onnx_fx.fallbacks import Refused
from onnx_fx.library import cache, toolchain
from onnx_fx.loops.operands import Layout

MAX_KERNELS = 16
_MAX_REMEMBERED_CALLS = 256

TARGETS: dict[str, Target] = {"cpu": cpu, "cuda": cuda}

Pattern = tuple[int | Unknown, ...]
# One executable for each pass, or the error that building them raised.
Built = tuple[list[Executable], Traced] | Refused | Suspect


class Owner(Protocol):
    """See `Region`."""

    layout: Layout
    has_seed: bool
    fixed: int
    least_size: int

    def staged(self, stager: Any, args: Any) -> Any: ...
    def reference(self, numbers: Any, autocast: Any, layout: Any, back: Any, x: Any, /) -> Any: ...
    def identity(self) -> Any: ...
    def varying_axes(self, inputs: Sequence[Tensor]) -> list[set[int]] | None: ...
    def before_build(self) -> None: ...


class _Variant(NamedTuple):
    """A kernel with the sizes that it is for."""

    pattern: Pattern
    is_optimistic: bool
    built: Built
    probations: list[first_steps.Probation]

    def numbers_for(self, sizes: Sequence[int], least: int) -> list[int] | None:
        found: dict[int, int] = {}
        for expected, size in zip(self.pattern, sizes):
            if type(expected) is not Unknown:
                if size != expected:
                    return None
            elif found.setdefault(expected.position, size) != size:
                return None
        given = list(found.values())
        return given if all(least <= size <= indices.MAX_SIZE for size in given) else None


@dataclass
class _Family:
    """The kernels for one set of types, ranks and orders in memory."""

    first_sizes: Sequence[int]
    varying: set[int] = field(default_factory=set)
    variants: list[_Variant] = field(default_factory=list)


class Bound(NamedTuple):
    launch: Launch
    traced: Traced
    copied: list[int]  # the positions of the tensors that are not dense
    least: int | None  # of the sizes that vary, if there are any

    def launch_or_none(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return self.launch(_dense(tensors, self.copied) if self.copied else tensors)
        except (Refused, Stopped):
            return None


class _Described(NamedTuple):
    """Some of a call's tensors."""

    kinds: list[tuple[torch.dtype, tuple[int, ...]]]  # with their orders in memory
    sizes: list[int]
    copied: list[int]
    devices: set[torch.device]

    @staticmethod
    def of(tensors: Sequence[Tensor], first: int) -> "_Described":
        if not all(map(is_plain, tensors)):
            raise Refused("a tensor is of a subclass, or not strided")
        orders = list(map(_dense_order, tensors))
        # Counts, conditions and seeds stay on the host, whatever the device.
        placed = [x for x in tensors if not x.is_cpu or x.numel() != 1 or x.is_floating_point()]
        return _Described(
            [(x.dtype, order or tuple(range(x.dim()))) for x, order in zip(tensors, orders)],
            [size for x in tensors for size in x.shape],
            [i for i, order in enumerate(orders, first) if order is None],
            {x.device for x in placed},
        )


def _dense_order(x: Tensor) -> tuple[int, ...] | None:
    if x.is_contiguous():
        return tuple(range(x.dim()))
    order = sorted(range(x.dim()), key=x.stride)[::-1]
    return tuple(order) if x.permute(order).is_contiguous() else None


def _dense(tensors: Sequence[Tensor], copied: list[int]) -> list[Tensor]:
    return [x.detach().contiguous() if i in copied else x for i, x in enumerate(tensors)]


def _writing(launch: Launch, written: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Autograd must learn of the change, in case it has saved such a tensor."""
    torch.autograd.graph.increment_version([tensors[i] for i in written])
    return launch(tensors)


def _as_traced(signature: Signature) -> Signature:
    """On a GPU, torch would choose fused operators that kernels lack. Only autocast needs it."""
    return signature if signature.autocast else signature._replace(device=torch.device("cpu"))


def _name_on_disk(*content: Any) -> str:
    """It covers our own code and all settings that staging and building depend on."""
    code = [cache.digest_of(Path(__file__).parents[1], f"**/*.{x}") for x in ("py", "h")]
    settings = (
        toolchain.settings(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.__version__,
    )
    return cache.name_for((content, code, settings), ".program")


class KernelCache:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._fixed: _Described | None = None
        self._families: dict[Any, _Family] = {}
        self._calls: dict[Any, Bound | Refused | Suspect] = {}
        self._is_optimistic = True
        self._kernel_count = 0
        self.last: Bound | None = None  # that has run

    def _key(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], autocast: Any, backward: Any
    ) -> Any:
        """The settings of a call, and then all else that its binding depends on."""
        if is_watched():
            raise Refused(WATCHED)
        try:
            inputs = tensors[self._owner.fixed :]
            kinds = [(type(x), x.dtype, x.shape, x.stride(), x.device, x.is_neg()) for x in inputs]
        except RuntimeError as error:
            raise Refused("a tensor has no strides") from error
        return ((autocast, backward, torch.get_num_threads()), *numbers, *kinds)

    def _compile(
        self, signature: Signature, typical: list[int], backward: Backward | None
    ) -> Built:
        try:
            with suspecting():
                try:
                    function, is_optimistic = self._owner.staged, self._is_optimistic
                    traced = program.trace(
                        function, _as_traced(signature), typical, is_optimistic, backward
                    )
                except builder.Invalid as error:
                    raise (
                        error if error.reason.is_error else program.refusal(error.reason.text)
                    ) from None
                target, passes = TARGETS[signature.device.type], [traced, traced.backward]
                try:
                    built = [
                        target.compile(x.program, x.dtypes, signature.device) for x in passes if x
                    ]
                except toolchain.NoCompiler as error:
                    raise Unbuilt(str(error)) from None
                return built, traced.without_programs()
        except (Refused, Suspect) as error:
            return error.with_traceback(None)

    def _build(self, signature: Signature, typical: list[int], backward: Backward | None) -> Built:
        """What the disk has needs neither staging nor a compiler."""
        if self._kernel_count >= MAX_KERNELS:
            raise Refused(f"it has been given more than {MAX_KERNELS} kinds of arguments")
        self._owner.before_build()
        identity, name = self._owner.identity(), ""
        built: Built | None = None
        if identity and TARGETS[signature.device.type] is cpu and cpu.PROFILED is None:
            name = _name_on_disk(identity, signature, self._is_optimistic, backward)
            with suppress(FileNotFoundError):
                built = pickle.loads(path.read_bytes()) if (path := cache.find(name)) else None
        if built is None:
            built = self._compile(signature, typical, backward)
            if name and isinstance(built, tuple | RefusedAt):
                cache.made(name, lambda path: path.write_bytes(pickle.dumps(built)))
        if isinstance(built, Unbuilt):
            toolchain.report("building a kernel", toolchain.NoCompiler(str(built)))
        self._kernel_count += 1
        return built

    def _pattern(self, family: _Family, inputs: Sequence[Tensor], sizes: list[int]) -> Pattern:
        """Sizes of 0 and 1 decide shapes, by broadcasting for one, so they become no unknowns."""
        if (given := self._owner.varying_axes(inputs)) is None:
            return tuple(sizes)
        marks = [axis in axes for x, axes in zip(inputs, given) for axis in range(x.dim())]
        family.varying.update(i for i, is_marked in enumerate(marks) if is_marked)
        varying = {i for i in family.varying if 2 <= sizes[i] <= indices.MAX_SIZE}
        values = list(dict.fromkeys(sizes[i] for i in sorted(varying)))
        return tuple(Unknown(values.index(n)) if i in varying else n for i, n in enumerate(sizes))

    def _variant(
        self,
        pattern: Pattern,
        own: _Described,
        device: torch.device,
        settings: Any,
        sizes: list[int],
    ) -> _Variant:
        fixed, owner, (autocast, backward, _) = self._fixed or own, self._owner, settings
        rest = iter([*fixed.sizes, *pattern])
        types = [
            TensorType(dtype, tuple(next(rest) for _ in order), order)
            for dtype, order in fixed.kinds + own.kinds
        ]
        is_inference, least = backward is None and TARGETS[device.type] is cpu, owner.least_size
        signature = Signature(
            owner.layout,
            tuple(types),
            tuple(rest),
            device,
            autocast,
            owner.has_seed,
            least,
            is_inference,
            TARGETS[device.type] is cpu,
        )
        typical = {x: size for x, size in zip(pattern, sizes) if isinstance(x, Unknown)}
        built = self._build(signature, list(typical.values()), backward)
        return _Variant(
            pattern, self._is_optimistic, built, [first_steps.Probation(), first_steps.Probation()]
        )

    def _bind(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], settings: Any, least: int | None
    ) -> Bound | Refused | Suspect:
        """`least` is the least size that may be an unknown, or None if none may."""
        if not can_intercept():
            raise Refused("this release of torch lacks what tracing needs")
        count = self._owner.fixed
        fixed = self._fixed = self._fixed or _Described.of(tensors[:count], 0)
        own = _Described.of(tensors[count:], count)
        devices = (fixed.devices | own.devices) or {torch.device("cpu")}
        sizes = [*own.sizes, *numbers]
        if len(devices) > 1 or (device := next(iter(devices))).type not in TARGETS:
            raise Refused("there are no kernels for the device of its tensors")
        family = self._families.setdefault((*own.kinds, device, settings), _Family(sizes))
        usable = [x for x in family.variants[::-1] if x.is_optimistic == self._is_optimistic]
        # A kernel that is made for a size of 1 is the faster one.
        limits = [indices.MAX_SIZE + 1] if least is None else range(2, least - 1, -1)
        fits = ((x, x.numbers_for(sizes, limit)) for limit in limits for x in usable)
        variant, given = next((pair for pair in fits if pair[1] is not None), (None, None))
        if variant is None or given is None:
            family.varying.update(
                i for i, size in enumerate(sizes) if size != family.first_sizes[i]
            )
            pattern = (
                tuple(sizes) if least is None else self._pattern(family, tensors[count:], sizes)
            )
            family.variants.append(variant := self._variant(pattern, own, device, settings, sizes))
            given = variant.numbers_for(sizes, 0) or []
        if isinstance(variant.built, Exception):
            is_final = (
                not given
                or isinstance(variant.built, Suspect | RefusedAt | Unbuilt)
                or variant.built.args in self._refusals(family)
            )
            return variant.built if is_final else self._bind(tensors, numbers, settings, None)
        copied, traced = fixed.copied + own.copied, variant.built[1]
        if not {*copied}.isdisjoint(traced.written):
            return Refused("it writes into a tensor that is not contiguous")
        launches = [x.bind(given) for x in variant.built[0]]
        if TARGETS[device.type] is not cpu:
            reference = partial(self._owner.reference, numbers, settings[0], traced.layout)
            launches = first_steps.on_probation(
                variant.probations, launches, traced, reference, *settings[:2]
            )
        if traced.backward:
            traced = traced._replace(
                pull_back=lambda x, more: launches[1](_dense(x, copied) + more)
            )
        if traced.written:
            launches[0] = partial(_writing, launches[0], traced.written)
        return Bound(launches[0], traced, copied, min(given, default=None))

    @staticmethod
    def _refusals(family: _Family) -> list[tuple[Any, ...]]:
        """The reasons for which even a kernel of fixed sizes was refused."""
        exact = [x for x in family.variants if all(isinstance(n, int) for n in x.pattern)]
        return [x.built.args for x in exact if isinstance(x.built, Refused)]

    def bound(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        autocast: torch.dtype | None,
        backward: Backward | None = None,
        stopped: Bound | None = None,
    ) -> Bound:
        """The kernel for a call. If one has stopped, a less general one replaces it."""
        key = self._key(tensors, numbers, autocast, backward)
        if stopped or (found := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                self._calls = {}
            least: int | None = self._owner.least_size
            if stopped:
                least = 2 if stopped.least == 1 else None
            with scalars.session():
                found = self._calls[key] = self._bind(tensors, numbers, key[0], least)
        if isinstance(found, Exception):
            raise type(found)(*found.args) from found.__cause__
        return found

    def run_if_ready(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], autocast: torch.dtype | None
    ) -> list[Tensor] | None:
        """The results, if a kernel is bound to such a call and finishes. It traces nothing."""
        try:
            bound = self._calls.get(self._key(tensors, numbers, autocast, None))
        except Refused:
            return None
        return bound.launch_or_none(tensors) if isinstance(bound, Bound) else None

    def run(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[int],
        autocast: torch.dtype | None,
        backward: Backward | None = None,
    ) -> tuple[list[Tensor], Traced]:
        """Raises `Refused` or `Suspect` if the call must take another route."""
        bound = self.bound(tensors, numbers, autocast, backward)
        while True:
            dense = _dense(tensors, bound.copied) if bound.copied else tensors
            try:
                results, self.last = bound.launch(dense), bound
                return results, bound.traced
            except Stopped as stop:
                reason = stop.reason
            if reason.is_error:
                raise Suspect(f"a kernel stopped, as {reason.text}")
            if reason.text in (SLICE_IS_INSIDE, LOOP_STARTS) and self._is_optimistic:
                self._is_optimistic, self._calls = False, {}
                bound = self.bound(tensors, numbers, autocast, backward)
            elif bound.least is not None and reason not in _NOT_ABOUT_SIZES:
                bound = self.bound(tensors, numbers, autocast, backward, stopped=bound)
            else:
                raise program.refusal(reason.text)


_NOT_ABOUT_SIZES = (
    interface.TOO_LARGE,
    interface.NO_MEMORY,
    interface.CAPTURED,
    interface.TOO_LONG,
)
