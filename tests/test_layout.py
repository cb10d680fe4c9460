"""Imports point one way."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# torch calls a hook on the module, and TorchScript builds on all of the runtime.
EXCEPTIONS = {("runtime", "torchscript")}


def _order():
    """As the first table of the architecture page has it."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    return [name for cell in cells for name in re.findall(r"\w+", cell)]


def _imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("onnx_fx"):
            yield from (f"{node.module}.{name.name}".split(".")[1] for name in node.names)


def test_each_part_imports_only_from_earlier_ones():
    order, package = _order(), ROOT / "onnx_fx"
    found = {
        (path.relative_to(package).parts[0].removesuffix(".py"), imported)
        for path in package.rglob("*.py")
        for imported in _imports(path)
    }
    pairs = {pair for pair in found if not pair[0].startswith("__")}
    assert {(a, b) for a, b in pairs if order.index(a) < order.index(b)} == EXCEPTIONS
