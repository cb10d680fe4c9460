"""`torch.jit.trace` records a model only if the record is right for other inputs too.

Under that tracer, nn.Module calls `_slow_forward` instead of `forward`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onnx_fx.errors import UnsupportedError


def refusal(frozen: str) -> UnsupportedError:
    return UnsupportedError(
        f"torch.jit.trace would keep only the {frozen} of the example; use torch.jit.script, or "
        "onnx_fx.export for an ONNX file"
    )


@contextmanager
def nothing_frozen() -> Iterator[None]:
    """The tracer only warns when Python reads a size or a value, which then stays as it was."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        yield
    for warning in caught:
        if warning.category is torch.jit.TracerWarning:
            raise refusal("sizes or values")
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
