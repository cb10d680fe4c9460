"""A tree of modules as text, with each run of equal blocks given once."""

import itertools
import re
import textwrap

from torch import nn


def folded(module: nn.Module) -> str:
    """What `repr` gives for an `nn.ModuleList`, for any children whose names differ by a number."""
    children = [(name, repr(child)) for name, child in module._modules.items() if name[0] != "_"]
    lines = []
    for (_, text), run in itertools.groupby(children, lambda c: (re.sub(r"\d+$", "", c[0]), c[1])):
        first, *others = (name for name, _ in run)
        lines.append(
            f"({first}-{others[-1]}): {len(others) + 1} x {text}"
            if others
            else f"({first}): {text}"
        )
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{type(module).__name__}(\n{body}\n)" if lines else f"{type(module).__name__}()"
