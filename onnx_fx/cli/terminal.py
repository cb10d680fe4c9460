"""What the commands write: reports, exit codes, and streams that are safe for a model's text."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum
from typing import Any, NamedTuple, TextIO

progress = logging.getLogger(__name__).info


class Exit(IntEnum):
    SUCCESS = 0
    MISMATCH = 1
    MISTAKE = 2  # as in argparse
    UNSUPPORTED = 3
    INCONCLUSIVE = 4
    CRASH = 70
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class Report(NamedTuple):
    exit: Exit
    text: str
    data: Any = None

    def show(self, as_json: bool) -> None:
        print(json.dumps(self.data, indent=2) if as_json else self.text, flush=True)


def one_line(text: str) -> str:
    """The text with escapes for control characters, line breaks and other invisible ones."""
    return (
        text
        if text.isprintable()
        else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    )


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Indented lines with aligned columns."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in cells]


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        safe = "\n".join(map(one_line, text.split("\n")))
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(safe.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)


@contextmanager
def escaped_streams() -> Iterator[None]:
    """Everything is escaped, also what libraries say about a model in warnings and logs."""
    with redirect_stdout(_Escaping(sys.stdout)), redirect_stderr(_Escaping(sys.stderr)):  # type: ignore[type-var]
        yield


@contextmanager
def progress_shown(wanted: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("onnx_fx"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if wanted else logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
