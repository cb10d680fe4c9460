"""Say when a faster route is not taken."""

import itertools
import logging
import os
import traceback
import warnings

LOG = logging.getLogger("onnx_fx")


class Refused(Exception):
    """A route does not serve this call, as was foreseen. The message says why."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_interruption(error: BaseException) -> bool:
    """Whether a signal's handler raised it, as for a time limit. Such an error is the user's.

    A handler is the one kind of function that is given the frame which seems to call it.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in itertools.pairwise(frames):
        given = [*callee.f_locals.values()]
        given += [x for values in given if type(values) is tuple for x in values]
        if any(x is caller for x in given):
            return True
    return False


def failed(route: str, error: Exception) -> str:
    """Warn that a route broke unexpectedly, and return the reason to record.

    Under ONNX_FX_STRICT=1 the error is raised instead.
    """
    if os.environ.get("ONNX_FX_STRICT") == "1":
        raise error
    reason = f"{type(error).__name__}: {first_line(error)}"
    warnings.warn(f"{route} failed, so a slower route runs: {reason}", RuntimeWarning, stacklevel=2)
    return reason
