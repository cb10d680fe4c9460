"""A float tensor that stands for a quantised weight, and hands every write to its layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

# What needs no values.
_DESCRIBING = {
    *("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta", "grad"),
    *("requires_grad", "is_leaf", "grad_fn", "size", "dim", "numel", "is_floating_point"),
}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


class WeightView(Tensor):
    """Reading it computes the weight. So it is with its slices, which write to the whole."""

    _read: Callable[[], Tensor]
    _write: Callable[[Tensor], None]
    # A slice's values when it was made or last written, so that reading it costs nothing.
    _snapshot: Tensor | None = None
    # The frozen parameter that it stands for, if the layer has one.
    parameter: Tensor | None = None

    @classmethod
    def of(
        cls, like: Tensor, read: Callable[[], Tensor], write: Callable[[Tensor], None]
    ) -> "WeightView":
        """`read` gives a tensor with memory of its own. Only C++ sees the values of `like`."""
        view = like.detach().as_subclass(cls)
        view._read, view._write = read, write
        return view

    def _fresh(self) -> Tensor:
        return self._read().to(self.dtype)

    def _slice(self, part: Any, whole: Tensor) -> Any:
        """A result that shares memory with `whole`, a copy of this view's values, as a view."""
        if isinstance(part, np.ndarray):
            part.flags.writeable = False
        if type(part) in (tuple, list):
            return type(part)(self._slice(item, whole) for item in part)
        is_dense = type(part) is Tensor and part.layout == torch.strided
        if not is_dense or part.untyped_storage() is not whole.untyped_storage():
            return part

        def place(values: Tensor) -> Tensor:
            return values.view(part.dtype).as_strided(part.shape, part.stride(), offset)

        def write(new: Tensor) -> None:
            values = self._fresh()
            place(values).copy_(new)
            self._write(values)

        offset = part.storage_offset()
        view = WeightView.of(part, lambda: place(self._fresh()), write)
        view._snapshot = part
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, action = kwargs or {}, func.__name__
        is_property = action in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else action
        if name in _DESCRIBING and action != "__set__":
            return super().__torch_function__(func, types, args, kwargs)
        # The functions of `nn.init` pass their tensor by keyword.
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        if name in ("data", "detach") and action != "__set__":
            return target
        if name.startswith("requires_grad") or name == "grad":
            if target.parameter is not None:
                return func(target.parameter, *args[1:], **kwargs)
            if args[1] if len(args) > 1 else kwargs.get("requires_grad", True):
                raise RuntimeError("a quantised weight cannot train; add an adapter to its layer")
            return target
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        writes = writes or "out" in kwargs or kwargs.get("inplace", False)
        read: dict[int, tuple[WeightView, Tensor]] = {}

        def dense(x: Any) -> Any:
            if isinstance(x, cls) and id(x) not in read:
                read[id(x)] = x, x._fresh() if writes or x._snapshot is None else x._snapshot
            return read[id(x)][1] if isinstance(x, cls) else x

        if name == "data" and isinstance(target, cls):
            return None if args[1] is target else target._write(dense(args[1]))
        given: Any = fx.node.map_aggregate(tuple(args), dense)
        result = func(*given, **{key: dense(value) for key, value in kwargs.items()})
        if not writes:
            return (
                read[id(target)][0]._slice(result, dense(target)) if id(target) in read else result
            )
        if is_list := isinstance(target, list | tuple):  # as `torch._foreach_add_` takes
            written = [x for x in target if isinstance(x, cls)]
        else:
            written = [target] if isinstance(target, cls) else []
        for view in written:
            view._write(dense(view))
            view._snapshot = None if view._snapshot is None else dense(view)
        return target if written and not is_list else result
