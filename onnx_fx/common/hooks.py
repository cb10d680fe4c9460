"""Tell a hook that only looks from one that may replace a value."""

import dis
import inspect
import itertools
from typing import Any

# A lambda returns what it calls, and these are what one calls to look.
_RETURN_NONE = frozenset({"append", "extend", "update", "__setitem__", "print"})


def returns_nothing(hook: Any) -> bool:
    """Whether each `return` in the hook's code is one of None."""
    if not (inspect.isfunction(hook) or inspect.ismethod(hook)):
        return hook is print
    if hook.__name__ == "<lambda>" and not _RETURN_NONE.isdisjoint(hook.__code__.co_names[:2]):
        return True
    return all(
        step.argval is None
        if step.opname == "RETURN_CONST"
        else (before.opname, before.argval, step.is_jump_target) == ("LOAD_CONST", None, False)
        for before, step in itertools.pairwise(dis.get_instructions(hook))
        if step.opname in ("RETURN_CONST", "RETURN_VALUE")
    )
