"""Operators on the characters of strings. Their tensors of strings are NumPy arrays of `str`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.errors import UnsupportedError
from onnx_fx.ops.registry import choices, op, prepared_by
from onnx_fx.ops.text_patterns import compiled


def _padded(rows: list[list[str]], shape: tuple[int, ...], pad: str) -> np.ndarray:
    """The rows, one for each element of `shape`, along a new last axis."""
    result = np.full((len(rows), max(map(len, rows), default=0)), pad, dtype=object)
    for padded, row in zip(result, rows):
        padded[: len(row)] = row
    return result.reshape(*shape, result.shape[1])


@op("StringConcat", since=20)
def string_concat(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(x + y, dtype=object)


def _split(text: str, delimiter: str, maxsplit: int) -> list[str]:
    if not delimiter:
        return text.strip().split(None, maxsplit)
    return text.split(delimiter, maxsplit) if text else []


@op("StringSplit", since=20)
def string_split(
    x: np.ndarray, device: torch.device, delimiter: str = "", maxsplit: int = -1
) -> tuple[np.ndarray, Tensor]:
    rows = [_split(text, delimiter, maxsplit) for text in x.flat]
    counts = torch.tensor([len(row) for row in rows], dtype=torch.int64, device=device)
    return _padded(rows, x.shape, ""), counts.reshape(x.shape)


def _with_case(text: str, action: str) -> str:
    """Letter by letter, as C does it: an ß stays one, and a Σ is the same anywhere in a word."""
    if action == "LOWER":
        return "".join(letter.lower()[0] for letter in text)
    if action == "UPPER":
        return "".join(big if len(big := letter.upper()) == 1 else letter for letter in text)
    return text


def _normaliser(
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> dict[str, Any]:
    if locale.replace("-", "_").partition("_")[0] in ("tr", "az", "C", "POSIX"):
        raise UnsupportedError(f"the locale {locale!r} changes case in a way of its own")
    compared = "NONE" if is_case_sensitive else "LOWER"
    stopped = frozenset(_with_case(word, compared) for word in stopwords)
    return {"stopwords": stopped, "compared": compared, "action": case_change_action}


@op("StringNormalizer", since=10)
@choices(case_change_action=("NONE", "LOWER", "UPPER"))
@prepared_by(_normaliser)
def string_normalizer(
    x: np.ndarray, *, stopwords: frozenset[str], compared: str, action: str
) -> np.ndarray:
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"the strings must have the shape [C] or [1, C], not {list(x.shape)}")
    kept = [text for text in x.flat if not stopwords or _with_case(text, compared) not in stopwords]
    changed = [_with_case(text, action) for text in kept] or [""]
    return np.array(changed, dtype=object).reshape(*x.shape[:-1], -1)


def _checked_pattern(pattern: str = "") -> dict[str, Any]:
    compiled(pattern)
    return {"pattern": pattern}


@op("RegexFullMatch", since=20)
@prepared_by(_checked_pattern)
def regex_full_match(x: np.ndarray, device: torch.device, *, pattern: str) -> Tensor:
    matches = [compiled(pattern).matches_all_of(text) for text in x.flat]
    return torch.tensor(matches, dtype=torch.bool, device=device).reshape(x.shape)


def _tokenizer(
    mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> dict[str, Any]:
    if mincharnum < 1 or not (separators or tokenexp):
        raise ValueError("mincharnum must be positive, and separators or tokenexp must be given")
    if list(separators) == [""] or (not separators and tokenexp == "."):
        separators, tokenexp = (), "(?s)."
    for pattern in separators or [tokenexp]:
        compiled(pattern)
    patterns = {"separators": tuple(separators), "tokenexp": tokenexp}
    return {"mark": mark, "mincharnum": mincharnum, "pad_value": pad_value, **patterns}


@op("Tokenizer", domain="com.microsoft")
@prepared_by(_tokenizer)
def tokenizer(
    x: np.ndarray,
    *,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str],
    tokenexp: str,
) -> np.ndarray:
    token = None if separators else compiled(tokenexp)
    rows = [list(token.matches(text, mincharnum)) if token else [text] for text in x.flat]
    for separator in map(compiled, separators):
        rows = [
            [part for text in row for part in separator.between(text, mincharnum)] for row in rows
        ]
    if mark and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return _padded(rows, x.shape, pad_value)
