"""A float tensor that stands for a quantised weight, and takes no memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

# What needs no values.
_DESCRIBING = {
    *("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta", "grad"),
    *("requires_grad", "is_leaf", "grad_fn", "size", "dim", "numel", "is_floating_point"),
}
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class WeightView(Tensor):
    """Reading it dequantises the weight, and changing it in place quantises the result."""

    _read: Callable[[], Tensor]
    _write: Callable[[Tensor], None]

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        read: Callable[[], Tensor],
        write: Callable[[Tensor], None],
    ) -> "WeightView":
        # Whatever reads past `__torch_function__` gets NaN, not a plausible number.
        view = torch.full([], torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(cls)
        view._read, view._write = read, write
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
        if name.startswith("requires_grad"):
            if args[1] if len(args) > 1 else kwargs.get("requires_grad", True):
                raise RuntimeError("a quantised weight cannot train; add an adapter to its layer")
            return target
        read: dict[int, Tensor] = {}

        def dense(x: Any) -> Any:
            if isinstance(x, cls) and id(x) not in read:
                read[id(x)] = x._read().to(x.dtype).contiguous()
            return read[id(x)] if isinstance(x, cls) else x

        if name == "data" and isinstance(target, cls):
            return None if args[1] is target else target._write(dense(args[1]))
        given: Any = fx.node.map_aggregate(tuple(args), dense)
        result = func(*given, **{key: dense(value) for key, value in kwargs.items()})
        writes = name in _WRITING or "out" in kwargs or (name.endswith("_") and name[0] != "_")
        if writes and isinstance(target, cls):
            target._write(read[id(target)])
            return target
        return result
