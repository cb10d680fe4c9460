"""Write operators.md from the registry: `python docs/generate_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnx_fx.common import graphs
from onnx_fx.frontend.conversion.audit import STRUCTURAL
from onnx_fx.ops import registry, versions

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

These are the operators that onnx_fx runs. The numbers are an operator's versions: the opsets in
which it appeared or changed. A model at any opset from the first number on can use it.

- An operator that is not listed runs by its ONNX function body, if it has one.
- Above opset {newest}, a listed operator runs if it has only gained element types. If anything else
  has changed, it runs by its function body, or the model is refused.
- `load` names every operator that it cannot convert. `@onnx_fx.op` supplies one, or replaces ours.

`python docs/generate_operators.py` writes this page.
"""


def _operators() -> dict[str, dict[str, list[int]]]:
    """The versions that run, by domain and name."""
    changes = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.since_version <= versions.REVIEWED.get(schema.domain, 1):
            changes[schema.domain, schema.name].add(schema.since_version)
    defined = {key: set(table) for key, table in registry.BUILT_IN.items()}
    defined |= {("", name): {1} for name in STRUCTURAL}
    defined["ai.onnx.preview", "FlexAttention"] = {1}  # holds graphs, so it is not in the registry
    found: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for (domain, name), since in sorted(defined.items()):
        if domain != graphs.INTERNAL:
            known = changes.get((domain, name), since)
            found[domain][name] = sorted(version for version in known if version >= min(since))
    return found


def page() -> str:
    lines = [INTRODUCTION.format(newest=versions.REVIEWED[""])]
    for domain, operators in _operators().items():
        lines += [f"## {domain or 'ai.onnx'}", "", "| Operator | Versions |", "|---|---|"]
        lines += [f"| {name} | {', '.join(map(str, found))} |" for name, found in operators.items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
