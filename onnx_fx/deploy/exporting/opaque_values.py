"""Stand-ins for values that a trace cannot look into, and that a wrapper may only hand on.

These are sequences, optionals, maps, strings and tensors whose rank may vary.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from onnx_fx._torch import pytree
from onnx_fx.errors import UnsupportedError


class _Opaque:
    _what: str

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            f"traced code looks into {self._what}. That would be right only for this example, "
            "so it can only be passed to an unedited model, or returned"
        )

    __iter__ = __len__ = __bool__ = __getitem__ = __setitem__ = __contains__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __eq__ = __ne__ = __array__ = _refuse  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self._what}>"


class _OpaqueObject(_Opaque):
    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the real value."""
        return self._kind

    __getattr__ = _Opaque._refuse


class _OpaqueTensor(_Opaque, Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(filter(is_opaque, pytree.tree_leaves((args, kwargs), is_opaque)))._refuse()


pytree.register_pytree_node(_OpaqueObject, _Opaque._refuse, _Opaque._refuse)  # type: ignore[arg-type]


def is_opaque(value: Any) -> bool:
    return issubclass(type(value), _Opaque)


def opaque(kind: type, what: str) -> Any:
    stand_in = torch.empty(0).as_subclass(_OpaqueTensor) if kind is Tensor else _OpaqueObject(kind)
    stand_in._what = what
    return stand_in
