"""Intercept aten calls on tensors without memory, whose sizes may be symbols of our own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partialmethod
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from onnx_fx._torch.lookup import has

T = TypeVar("T", bound=Tensor)

_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
_NEEDED = (
    _MODE,
    "torch:Tensor._make_wrapper_subclass",
    "torch._decomp:decomposition_table",
    "torch._C:_DisableTorchDispatch",
)
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def can_intercept() -> bool:
    """Whether the rest of this file works."""
    return all(map(has, _NEEDED))


def intercepting(handle: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which `handle(context, operator, args, kwargs)` runs for each aten call.

    It comes below autograd and autocast, and is off while `handle` runs, unless that enters it.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(self, func, args, kwargs or {})

    return Mode()


def not_intercepted() -> AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


def shapes_depend_on_values(overload: Any, args: Any) -> bool:
    """Whether values decide the sizes of the call's results, or become Python's numbers."""
    if overload is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    return not _BY_VALUES.isdisjoint(overload.tags)


def without_memory(
    kind: type[T], shape: list[Any], strides: list[Any], dtype: torch.dtype, device: torch.device
) -> T:
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)  # type: ignore[return-value]


def reshape_in_place(x: Tensor, like: Tensor) -> None:
    """Give a tensor without memory the sizes of another, as `squeeze_` must."""
    with not_intercepted():
        x.as_strided_(like.shape, like.stride())


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    """torch's own spelling of an operator in simpler ones."""
    from torch._decomp import decomposition_table

    if overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return overload.decompose
    return decomposition_table.get(overload)


def is_intercepted() -> bool:
    """Whether someone else may be watching aten calls, as a counter of FLOPs does."""
    name = "torch._C:_len_torch_dispatch_stack"
    return not has(name) or torch._C._len_torch_dispatch_stack() > 0


class _Environment:
    """The few questions that torch's Python code puts to a `ShapeEnv`."""

    @staticmethod
    def evaluate_sym_node(node: "SymbolicNode", fallback_value: bool, **_: Any) -> Any:
        return node.value if node.is_constant() else fallback_value

    @staticmethod
    def _maybe_evaluate_static(node: "SymbolicNode", **_: Any) -> Any:
        return node.value if node.is_constant() else None

    @staticmethod
    def bound_sympy(node: "SymbolicNode") -> Any:
        return SimpleNamespace(is_singleton=node.is_constant)


class SymbolicNode:
    """What torch expects inside a `SymInt` or `SymBool`. A subclass supplies the algebra.

    `value` is a Python integer or boolean where it is known.
    """

    shape_env = _Environment
    hint = _hint = constant = None

    def __init__(self, value: Any, is_stride: bool = False) -> None:
        """What derives from a stride can only choose between ways to the same result."""
        self.value, self.is_stride = value, is_stride
        self.expr = self

    def compute(self, name: str, *others: Any) -> Any:
        """The value of an operation, named as in `operator`, on this value and others."""
        raise NotImplementedError

    def guess(self) -> Any:
        """A Python value for code that must have one. The subclass checks it later."""
        raise NotImplementedError

    def require(self) -> None:
        """Take this condition to be true. The subclass checks it later."""
        raise NotImplementedError

    def is_bool(self) -> bool:
        raise NotImplementedError

    def _apply(self, name: str, *others: "SymbolicNode") -> Self:
        is_stride = self.is_stride or any(other.is_stride for other in others)
        return type(self)(self.compute(name, *(other.value for other in others)), is_stride)

    def _wrap(self, value: Any) -> Self:
        return type(self)(value)

    def _known_or(self, default: Any, *_: Any) -> Any:
        return self.value if self.is_constant() else default

    def _guard(self, *_: Any) -> Any:
        return self.value if self.is_constant() else self.guess()

    def _always(self, answer: bool, *_: Any) -> Self:
        return type(self)(answer)

    def is_constant(self) -> bool:
        return isinstance(self.value, int)

    def is_int(self) -> bool:
        return not self.is_bool()

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def expect_true(self, *_: Any) -> bool:
        if not self.is_constant() and not self.is_stride:
            self.require()
        return self._known_or(True)

    def clone(self) -> Self:
        return self

    def str(self) -> Any:
        return "?"

    wrap_int = wrap_bool = _wrap
    guard_int = guard_bool = guard_size_oblivious = int_ = bool_ = _guard
    guard_or_false = statically_known_true = partialmethod(_known_or, False)
    guard_or_true = partialmethod(_known_or, True)
    maybe_as_int = maybe_as_bool = partialmethod(_known_or, None)
    is_float = is_nested_int = has_hint = staticmethod(bool)
    # Tensors without memory all count as contiguous.
    is_contiguous = is_non_overlapping_and_dense = partialmethod(_always, True)
    is_channels_last_contiguous_2d = is_channels_last_strides_2d = partialmethod(_always, False)
    is_channels_last_contiguous_3d = is_channels_last_strides_3d = partialmethod(_always, False)
    _graph_repr = str


_OPERATIONS = {name: name for name in ("add", "sub", "mul", "mod", "floordiv", "neg", "abs")}
_OPERATIONS |= {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")}
_OPERATIONS |= {"int_floordiv": "floordiv", "sym_min": "min", "sym_max": "max"}
_OPERATIONS |= {"sym_and": "and_", "sym_or": "or_", "sym_not": "not_", "sym_ite": "choose"}
_OPERATIONS |= dict.fromkeys(("sym_float", "int_truediv", "truediv", "pow_by_natural"), "float")
for _method, _name in _OPERATIONS.items():
    setattr(SymbolicNode, _method, partialmethod(SymbolicNode._apply, _name))
