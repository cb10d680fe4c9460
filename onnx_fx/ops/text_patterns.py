"""Regular expressions in RE2's syntax, which ONNX prescribes.

Python's `re` reads some of it differently, cannot look for the longest match, and takes exponential
time on some patterns. So a pattern becomes an automaton, whose steps are worked out as needed.
"""

import functools
import re
import string
import unicodedata
from collections.abc import Callable
from typing import Any, NoReturn

from onnx_fx.errors import UnsupportedError

Test = Callable[[str], bool]
# ("char", test), ("at", test of the two neighbours), ("all", parts), ("any", parts), ("star", part)
Tree = tuple[str, Any]

_MAX_REPEAT = 1000
_MAX_STATES = 100_000
_WORD = frozenset(string.ascii_letters + string.digits + "_")
_PERL = {"d": frozenset(string.digits), "s": frozenset("\t\n\f\r "), "w": _WORD}
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_POSIX = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "ascii": "".join(map(chr, range(128))),
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": _GRAPHIC,
    "lower": string.ascii_lowercase,
    "print": _GRAPHIC + " ",
    "punct": string.punctuation,
    "space": string.whitespace,
    "upper": string.ascii_uppercase,
    "word": "".join(_WORD),
    "xdigit": string.hexdigits,
}
_CATEGORY = "C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?|Any"
_CONTROLS = dict(zip("aftnrv", "\a\f\t\n\r\v"))
# The neighbours are "" at the ends of the text.
_ANCHORS: dict[str, Callable[[str, str], bool]] = {
    "\\A": lambda before, after: not before,
    "\\z": lambda before, after: not after,
    "\\b": lambda before, after: (before in _WORD) != (after in _WORD),
    "\\B": lambda before, after: (before in _WORD) == (after in _WORD),
    "^": lambda before, after: before in ("", "\n"),
    "$": lambda before, after: after in ("", "\n"),
}


def _negated(test: Test) -> Test:
    return lambda char: not test(char)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.position = pattern, 0
        self.flags: set[str] = set()

    def take(self, expression: str) -> re.Match[str] | None:
        if match := re.compile(expression, re.DOTALL | re.ASCII).match(self.pattern, self.position):
            self.position = match.end()
        return match

    def fail(self, reason: str) -> NoReturn:
        raise ValueError(f"the pattern {self.pattern!r} has {reason} at {self.position}")

    def choice(self) -> Tree:
        options: list[list[Tree]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif match := self.take(r"\(\?([imsU]*)-?([imsU]*)\)"):
                self.flags = self.flags.union(match[1]).difference(match[2])
            elif match := self.take(r"\\Q(.+?)(?:\\E|\Z)"):
                *first, last = [("char", self.any_case(char.__eq__)) for char in match[1]]
                options[-1] += [*first, self.repeated(last)]
            else:
                options[-1].append(self.repeated(self.atom()))
        return "any", [("all", parts) for parts in options]

    def repeated(self, part: Tree) -> Tree:
        # A lazy repeat matches the same texts.
        if not (match := self.take(r"(?:([*+?])|\{(\d+)(,?)(\d*)\})\??")):
            return part
        low = int(match[2] or match[1] == "+")
        is_open = match[1] in ("*", "+") or bool(match[3] and not match[4])
        high = int(match[4] or (1 if match[1] else low))
        if low > _MAX_REPEAT or not (is_open or low <= high <= _MAX_REPEAT):
            self.fail("a bad number of repeats")
        optional: Tree = "any", [part, ("all", [])]
        return "all", [part] * low + ([("star", part)] if is_open else [optional] * (high - low))

    def atom(self) -> Tree:
        if match := self.take(r"\((?:\?P?<\w+>|\?([imsU]*)-?([imsU]*):|(?!\?))"):
            outer = self.flags
            self.flags = outer.union(match[1] or "").difference(match[2] or "")
            inner, self.flags = self.choice(), outer
            return inner if self.take(r"\)") else self.fail("no closing parenthesis")
        if match := self.take(r"\\[AzbB]|[$^]"):
            ends = {} if "m" in self.flags else {"^": "\\A", "$": "\\z"}
            return "at", _ANCHORS[ends.get(match[0], match[0])]
        if self.take(r"[(*+?]|\{\d+,?\d*\}"):
            self.fail("a group or a repeat that RE2 does not allow")
        if self.take(r"\."):
            return "char", ("" if "s" in self.flags else "\n").__ne__
        if match := self.take(r"\[(\^?)"):
            test = self.members()
            return "char", _negated(test) if match[1] else test
        return "char", self.named_class() or self.any_case(self.literal().__eq__)

    def members(self) -> Test:
        tests: list[Test] = []
        while not (tests and self.take(r"\]")):
            if match := self.take(r"\[:(\^?)(\w+):\]"):
                if match[2] not in _POSIX:
                    self.fail("an unknown class")
                test = self.any_case(_POSIX[match[2]].__contains__)
                tests.append(_negated(test) if match[1] else test)
            else:
                tests.append(self.named_class() or self.span())
        return lambda char: any(test(char) for test in tests)

    def span(self) -> Test:
        low = self.literal()
        high = self.literal() if self.take(r"-(?!\])") else low
        if high < low:
            self.fail("an empty range")
        return self.any_case(lambda char: low <= char <= high)

    def named_class(self) -> Test | None:
        if match := self.take(r"\\([dswDSW])"):
            test = self.any_case(_PERL[match[1].lower()].__contains__)
            return _negated(test) if match[1].isupper() else test
        if not (match := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        if not re.fullmatch(_CATEGORY, name := match[3] or match[4]):
            raise UnsupportedError(f"of Unicode's classes only categories are known, not {name!r}")
        test = self.any_case(
            lambda char: name == "Any" or unicodedata.category(char).startswith(name)
        )
        return _negated(test) if (match[1] == "P") != bool(match[2]) else test

    def literal(self) -> str:
        if match := self.take(r"\\x(?:\{([0-9A-Fa-f]+)\}|([0-9A-Fa-f]{2}))"):
            return chr(min(int(match[1] or match[2], 16), 0x110000))
        if match := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(match[1], 8))
        if match := self.take(r"\\([aftnrv_\W])"):
            return _CONTROLS.get(match[1], match[1])
        return match[0] if (match := self.take(r"[^\\]")) else self.fail("a bad escape or end")

    def any_case(self, test: Test) -> Test:
        if "i" not in self.flags:
            return test
        return lambda char: any(
            len(form) == 1 and test(form)
            for form in (char, char.lower(), char.upper(), char.upper().lower())
        )


class Pattern:
    def __init__(self, pattern: str) -> None:
        # Each state is its kind, its test and the states that follow. State 0 accepts.
        self._states: list[tuple[str, Any, list[int]]] = [("end", None, [])]
        parser = _Parser(pattern)
        try:
            tree = parser.choice()
            self._start = frozenset([self._build(tree, 0)])
        except RecursionError as error:
            raise UnsupportedError("the pattern is nested too deeply") from error
        if parser.position < len(pattern):
            parser.fail("a parenthesis that closes nothing")
        self._step = functools.lru_cache(1 << 14)(self._advance)

    def _build(self, tree: Tree, then: int) -> int:
        """The state from which the tree is matched, before going on to `then`."""
        kind, content = tree
        if (state := len(self._states)) > _MAX_STATES:
            raise UnsupportedError(f"the pattern needs more than {_MAX_STATES} states")
        following: list[int] = []
        self._states.append((kind, content, following))
        if kind == "all":
            for part in reversed(content):
                then = self._build(part, then)
        elif kind == "star":
            following.append(self._build(content, state))
        following += [self._build(part, then) for part in content] if kind == "any" else [then]
        return state

    def _advance(
        self, states: frozenset[int], before: str, char: str
    ) -> tuple[bool, frozenset[int]]:
        """Whether a match ends in front of the character, and the states behind it."""
        seen, pending = set(states), list(states)
        behind: set[int] = set()
        while pending:
            kind, test, following = self._states[pending.pop()]
            if kind == "char":
                behind.update(following if char and test(char) else ())
            elif kind != "at" or test(before, char):
                pending += set(following) - seen
                seen.update(following)
        return 0 in seen, frozenset(behind)

    def end_of_match(self, text: str, start: int = 0) -> int:
        """Where the longest match from `start` ends, or -1."""
        states, end = self._start, -1
        for position in range(start, len(text) + 1):
            before = text[position - 1] if position else ""
            # Anchors tell only these apart, and fewer kinds make fewer steps to remember.
            before = "a" if before in _WORD else before if before in ("", "\n") else " "
            matched, states = self._step(states, before, text[position : position + 1])
            end = position if matched else end
            if not states:
                break
        return end

    def search(self, text: str, start: int) -> tuple[int, int] | None:
        """The bounds of the leftmost match from `start` on, and of those the longest."""
        for position in range(start, len(text) + 1):
            if (end := self.end_of_match(text, position)) >= 0:
                return position, end
        return None


@functools.lru_cache(256)
def compiled(pattern: str) -> Pattern:
    """Raises ValueError if it is not valid."""
    return Pattern(pattern)
