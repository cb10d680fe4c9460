"""Compile in the middle of a call, without disturbing the caller or other threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.convert_frame import compile_lock


def _as_dynamo_does(work: Callable[[], None]) -> None:
    # Tracing changes global state. Without the flag, compiled functions in other threads would
    # take it that they are being traced, and raise.
    with compile_lock:
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        try:
            work()
        finally:
            torch.compiler._is_compiling_flag = before


def compile_apart(work: Callable[[], None]) -> None:
    """Does nothing while the caller is itself compiling, since it holds the lock."""
    if not compile_lock._is_owned():  # type: ignore[attr-defined]
        # A new thread is free of the caller's modes, and of those that an operator runs under.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_as_dynamo_does, work).result()
