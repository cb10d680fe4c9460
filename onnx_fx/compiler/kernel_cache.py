"""The kernels of one function: which serves a call, and when to build another.

As in dynamo, a size is a constant until it has been seen to vary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx._torch.modes import may_be_transformed, may_use_forward_ad
from onnx_fx._torch.tracing import can_intercept, is_intercepted
from onnx_fx.compiler import first_steps
from onnx_fx.compiler.routes import Suspect, suspecting
from onnx_fx.engine.language import builder, indices, scalars
from onnx_fx.engine.lowering.views import SLICE_IS_INSIDE
from onnx_fx.engine.staging import program
from onnx_fx.engine.staging.program import Backward, Signature, TensorType, Traced, Unknown
from onnx_fx.engine.targets import cpu, cuda, interface
from onnx_fx.engine.targets.interface import Executable, Launch, Stopped, Target
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.operands import Layout

MAX_KERNELS = 16
_MAX_REMEMBERED_CALLS = 256

TARGETS: dict[str, Target] = {"cpu": cpu, "cuda": cuda}

Pattern = tuple[int | Unknown, ...]


class _Variant(NamedTuple):
    """A kernel, or the error that building it raised, with the sizes that it is for."""

    pattern: Pattern
    is_optimistic: bool
    built: tuple[list[Executable], Traced] | Refused | Suspect  # one for each pass
    probations: list[first_steps.Probation]

    def numbers_for(self, sizes: Sequence[int]) -> list[int] | None:
        found: dict[int, int] = {}
        for expected, size in zip(self.pattern, sizes):
            if not isinstance(expected, Unknown):
                if size != expected:
                    return None
            elif not _may_vary(size) or found.setdefault(expected.position, size) != size:
                return None
        return list(found.values())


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
    is_general: bool  # it assumes more than a kernel for just these sizes would


def _may_vary(size: int) -> bool:
    """Sizes of 0 and 1 decide shapes, by broadcasting for one."""
    return 2 <= size <= indices.MAX_SIZE


def _dense_order(x: Tensor) -> tuple[int, ...] | None:
    order = range(x.dim()) if x.is_contiguous() else sorted(range(x.dim()), key=x.stride)[::-1]
    return tuple(order) if x.permute(list(order)).is_contiguous() else None


def _dense(tensors: Sequence[Tensor], copied: list[int]) -> list[Tensor]:
    return [x.detach().contiguous() if i in copied else x for i, x in enumerate(tensors)]


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    if any(type(x) not in (Tensor, nn.Parameter) or x.is_neg() for x in tensors):
        raise Refused("a tensor is of a subclass")
    # Counts, conditions and seeds stay on the host, whatever the device.
    others = [x for x in tensors if not x.is_cpu or x.numel() != 1 or x.is_floating_point()]
    devices = {x.device for x in others} or {torch.device("cpu")}
    if len(devices) > 1 or (device := devices.pop()).type not in TARGETS:
        raise Refused("there are no kernels for the device of its tensors")
    return device


def _as_traced(signature: Signature) -> Signature:
    """On a GPU, torch would choose fused operators that kernels lack. Only autocast needs it."""
    return signature if signature.autocast else signature._replace(device=torch.device("cpu"))


def _key(tensors: Sequence[Tensor], numbers: Sequence[int], autocast: Any, backward: Any) -> Any:
    """The settings of a call, and then all else that its binding depends on."""
    if may_be_transformed() or may_use_forward_ad() or is_intercepted():
        raise Refused("a transform or a mode of torch's is active")
    try:
        kinds = [(type(x), x.dtype, x.shape, x.stride(), x.device, x.is_neg()) for x in tensors]
    except RuntimeError as error:
        raise Refused("a tensor has no strides") from error
    return ((autocast, backward, torch.get_num_threads()), *numbers, *kinds)


class KernelCache:
    def __init__(
        self,
        function: program.Function,
        layout: Layout,
        has_seed: bool,
        reference: Callable[..., Any],
    ) -> None:
        """`reference` is `Region._reference`."""
        self._reference = reference
        self._function, self._layout, self._has_seed = function, layout, has_seed
        self._families: dict[Any, _Family] = {}
        self._calls: dict[Any, Bound | Refused | Suspect] = {}
        self._is_optimistic = True
        self._kernel_count = 0

    def _build(self, signature: Signature, typical: list[int], backward: Backward | None) -> Any:
        if self._kernel_count >= MAX_KERNELS:
            raise Refused(f"it has been given more than {MAX_KERNELS} kinds of arguments")
        self._kernel_count += 1
        try:
            with suspecting(), scalars.session():
                try:
                    traced = program.trace(
                        self._function,
                        _as_traced(signature),
                        typical,
                        self._is_optimistic,
                        backward,
                    )
                except builder.Invalid as error:
                    raise error if error.reason.is_error else _refusal(error.reason.text) from None
                target, passes = TARGETS[signature.device.type], [traced, traced.backward]
                built = [target.compile(x.program, x.dtypes, signature.device) for x in passes if x]
                return built, traced.without_programs()
        except (Refused, Suspect) as error:
            return error.with_traceback(None)

    def _bind(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], settings: Any, is_exact: bool
    ) -> Bound | Refused | Suspect:
        if not can_intercept():
            raise Refused("this release of torch lacks what tracing needs")
        device, orders = _device_of(tensors), list(map(_dense_order, tensors))
        kinds = [(x.dtype, order or tuple(range(x.dim()))) for x, order in zip(tensors, orders)]
        sizes = [*(size for x in tensors for size in x.shape), *numbers]
        family = self._families.setdefault((*kinds, device, settings), _Family(sizes))
        family.varying.update(
            i for i, pair in enumerate(zip(sizes, family.first_sizes)) if pair[0] != pair[1]
        )
        varying = set() if is_exact else {i for i in family.varying if _may_vary(sizes[i])}
        for variant in family.variants[::-1]:
            is_right_kind = variant.pattern == (*sizes,) or not is_exact
            given = variant.numbers_for(sizes) if is_right_kind else None
            if given is not None and variant.is_optimistic == self._is_optimistic:
                break
        else:
            given = list(dict.fromkeys(sizes[i] for i in sorted(varying)))
            pattern = tuple(
                Unknown(given.index(n)) if i in varying else n for i, n in enumerate(sizes)
            )
            rest = iter(pattern)
            types = tuple(
                TensorType(dtype, tuple(next(rest) for _ in order), order) for dtype, order in kinds
            )
            autocast, backward, _ = settings
            signature = Signature(
                self._layout, types, tuple(rest), device, autocast, self._has_seed
            )
            variant = _Variant(
                pattern,
                self._is_optimistic,
                self._build(signature, given, backward),
                [first_steps.Probation(), first_steps.Probation()],
            )
            family.variants.append(variant)
        if isinstance(variant.built, Exception):
            is_final = (
                not given
                or isinstance(variant.built, Suspect)
                or variant.built.args in self._refusals(family)
            )
            return variant.built if is_final else self._bind(tensors, numbers, settings, True)
        copied = [i for i, order in enumerate(orders) if order is None]
        launches, traced = [x.bind(given) for x in variant.built[0]], variant.built[1]
        if TARGETS[device.type] is not cpu:
            reference = partial(self._reference, numbers, settings[0], traced.layout)
            launches = first_steps.on_probation(
                variant.probations, launches, traced, reference, *settings[:2]
            )
        if traced.backward:
            traced = traced._replace(
                pull_back=lambda x, more: launches[1](_dense(x, copied) + more)
            )
        return Bound(launches[0], traced, copied, bool(given))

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
        is_exact: bool = False,
    ) -> Bound:
        """The kernel for a call. With `is_exact`, one for just these sizes replaces it."""
        key = _key(tensors, numbers, autocast, backward)
        if is_exact or (found := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                self._calls = {}
            with scalars.session():
                found = self._calls[key] = self._bind(tensors, numbers, key[0], is_exact)
        if isinstance(found, Exception):
            raise type(found)(*found.args) from found.__cause__
        return found

    def run_if_ready(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], autocast: torch.dtype | None
    ) -> list[Tensor] | None:
        """The results, if a kernel is bound to such a call and finishes. It traces nothing."""
        try:
            bound = self._calls.get(_key(tensors, numbers, autocast, None))
            if not isinstance(bound, Bound):
                return None
            return bound.launch(_dense(tensors, bound.copied) if bound.copied else tensors)
        except (Refused, Stopped):
            return None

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
                return bound.launch(dense), bound.traced
            except Stopped as stop:
                reason = stop.reason
            if reason.is_error:
                raise Suspect(f"a kernel stopped, as {reason.text}")
            if reason.text == SLICE_IS_INSIDE and self._is_optimistic:
                self._is_optimistic, self._calls = False, {}
                bound = self.bound(tensors, numbers, autocast, backward)
            elif bound.is_general and reason not in _NOT_ABOUT_SIZES:
                bound = self.bound(tensors, numbers, autocast, backward, is_exact=True)
            else:
                raise _refusal(reason.text)


_NOT_ABOUT_SIZES = (
    interface.TOO_LARGE,
    interface.NO_MEMORY,
    interface.CAPTURED,
    interface.TOO_LONG,
)


def _refusal(assumption: str) -> Refused:
    return Refused(f"the kernel assumes that {assumption}")
