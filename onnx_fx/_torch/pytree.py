"""torch's functions on nested containers, under their own names. Only exports use them."""

from typing import TYPE_CHECKING, Any

from onnx_fx._torch.lookup import for_export

if TYPE_CHECKING:
    from torch.utils._pytree import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return for_export(f"torch.utils._pytree:{name}")
