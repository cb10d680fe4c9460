"""Say when a faster route is not taken."""

import logging
import os
import warnings

LOG = logging.getLogger("onnx_fx")


class Refused(Exception):
    """A route does not serve this call, as was foreseen. The message says why."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def failed(route: str, error: Exception) -> str:
    """Warn that a route broke unexpectedly, and return the reason to record.

    Under ONNX_FX_STRICT=1 the error is raised instead.
    """
    if os.environ.get("ONNX_FX_STRICT") == "1":
        raise error
    reason = f"{type(error).__name__}: {first_line(error)}"
    warnings.warn(f"{route} failed, so a slower route runs: {reason}", RuntimeWarning, stacklevel=2)
    return reason
