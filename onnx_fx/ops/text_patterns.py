"""Regular expressions, which ONNX prescribes in RE2's syntax. RE2 is an extra.

Python's `re` reads some of it differently, cannot look for the longest match, and takes exponential
time on some patterns.
"""

import functools
from collections.abc import Iterator

from onnx_fx.errors import UnsupportedError


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position


class Pattern:
    """It searches UTF-8, since given a `str` RE2's binding would encode it for every match."""

    def __init__(self, pattern: str) -> None:
        try:
            import re2
        except ImportError as error:
            raise UnsupportedError("its pattern needs RE2: pip install 'onnx-fx[text]'") from error
        options = re2.Options()
        options.longest_match, options.never_capture, options.log_errors = True, True, False
        try:
            self._compiled = re2.compile(_encoded(pattern), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")[:200]
            raise ValueError(f"RE2 refuses the pattern {pattern[:200]!r}: {reason}") from error

    def matches_all_of(self, text: str) -> bool:
        return self._compiled.fullmatch(_encoded(text)) is not None

    def matches(self, text: str, shortest: int) -> Iterator[str]:
        """The leftmost and longest matches, of those with at least `shortest` characters."""
        data, position = _encoded(text), 0
        while position < len(data) and (match := self._compiled.search(data, position)):
            if len(token := _decoded(match.group())) >= shortest:
                yield token
                position = match.end()
            else:
                position = _next_character(data, match.start())

    def between(self, text: str, shortest: int) -> list[str]:
        """The text around the matches, in pieces of at least `shortest` characters."""
        data, position, pieces = _encoded(text), 0, []
        while position < len(data) and (match := self._compiled.search(data, position)):
            pieces.append(data[position : match.start()])
            position = max(match.end(), _next_character(data, match.start()))
        tokens = map(_decoded, [*pieces, data[position:]])
        return [token for token in tokens if len(token) >= shortest]


@functools.lru_cache(256)
def compiled(pattern: str) -> Pattern:
    """Raises ValueError if it is not valid."""
    return Pattern(pattern)
