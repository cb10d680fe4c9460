"""Say which ONNX node a failure came from. All of it is read off the traceback, afterwards."""

import traceback
from typing import Any

from torch import Tensor

from onnx_fx._torch.modules import node_at_line
from onnx_fx.common.frames import eager_frame
from onnx_fx.errors import Error
from onnx_fx.fallbacks import is_interruption
from onnx_fx.loops.interpreting import BodyRunner
from onnx_fx.runtime.generated import Generated
from onnx_fx.runtime.signature import Port


class RuntimeFailure(Error, RuntimeError):
    pass


class IndexFailure(Error, IndexError):
    pass


class ValueFailure(Error, ValueError):
    pass


class TypeFailure(Error, TypeError):
    pass


# Each is caught by whatever would have caught the original.
_FAILURES: dict[type, type[Error]] = {
    RuntimeError: RuntimeFailure,
    IndexError: IndexFailure,
    ValueError: ValueFailure,
    TypeError: TypeFailure,
}


def _place(error: Exception) -> str | None:
    """The node at which the innermost generated `forward` stood."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code is BodyRunner.run_nodes.__code__ and (
            place := frame.f_locals["node"].meta.get("onnx_node")
        ):
            return place  # type: ignore[no-any-return]
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        # Compiled frames have other code, whose lines do not follow the nodes.
        for holder, forward in (
            module._generated_forwards() if isinstance(module, Generated) else ()
        ):
            is_running = frame.f_code is forward.__code__
            node = node_at_line(holder, line - frame.f_code.co_firstlineno) if is_running else None
            if node is not None and node.meta.get("onnx_node"):
                return node.meta["onnx_node"]
    return None


def _advice(ports: tuple[Port, ...], values: list[Any]) -> str:
    for port, value in zip(ports, values):
        if isinstance(value, Tensor) and (port.shape or ())[:1] == (1,) and len(value) != 1:
            return (
                f"\nThe file declares a batch of 1 for {port.name!r}, and the call has "
                f"{len(value)}. onnx_fx.load(..., dynamic_batch=True) frees it."
            )
    return ""


@eager_frame
def raise_with_place(error: Exception, ports: tuple[Port, ...], values: list[Any]) -> None:
    """Returns if the error is to go on as it is.

    Other types, such as torch.OutOfMemoryError and users' own, keep their identity and get a note.
    """
    place = _place(error)
    if place is None or is_interruption(error) or place in str(error):
        return
    advice = _advice(ports, values)
    is_ours = isinstance(error, Error) and type(error).__module__.startswith("onnx_fx.")
    if failure := type(error) if is_ours else _FAILURES.get(type(error)):
        raise failure(f"{place}: {error}{advice}") from error
    error.add_note(f"in the ONNX node {place}{advice}")
