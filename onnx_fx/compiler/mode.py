"""Whether the loops that now run should get kernels. Nested loops learn it from here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NATIVE = ContextVar("native", default=False)
is_native = _NATIVE.get


@contextmanager
def native_if(wanted: bool) -> Iterator[None]:
    token = _NATIVE.set(wanted)
    try:
        yield
    finally:
        _NATIVE.reset(token)
