"""Imports point one way, and torch's private names stay in one folder."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import pytest
import torch
from torch import fx, nn

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "onnx_fx"
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}

# What a subclass of nn.Module has to know of it.
MODULE_PROTOCOL = {
    *("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_apply", "_call_impl", "_slow_forward", "_load_from_state_dict", "_save_to_state_dict"),
}


def _order():
    """As the first tables of the architecture page have it."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    return [name for cell in cells for name in re.findall(r"\w+", cell)]


def _imports(tree):
    """Each import's dotted path and the name that it binds, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ((f"{node.module}.{n.name}", n.asname or n.name) for n in node.names)
        elif isinstance(node, ast.Import):
            yield from ((n.name, n.asname or n.name.partition(".")[0]) for n in node.names)


def _imported_files(tree):
    for dotted, _ in _imports(tree):
        path = ROOT.joinpath(*dotted.split("."))
        files = [f for p in (path, path.parent) for f in (p / "__init__.py", p.with_suffix(".py"))]
        yield from [file for file in files if file in TREES][:1]


@pytest.mark.parametrize("folder", [PACKAGE, PACKAGE / "frontend"], ids=["package", "frontend"])
def test_each_part_imports_only_from_earlier_ones(folder):
    order = [*_order(), "__init__", "__main__"]
    inside = [path for path in TREES if path.is_relative_to(folder)]
    parts = {path: path.relative_to(folder).parts[0].removesuffix(".py") for path in inside}
    pairs = {(parts[a], parts[b]) for a in inside for b in _imported_files(TREES[a]) if b in parts}
    assert {(a, b) for a, b in pairs if order.index(a) < order.index(b)} == set()


def test_no_files_import_each_other_in_a_circle():
    imports = {path: set(_imported_files(tree)) - {path} for path, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(TREES)


def _is_private(dotted):
    return bool(re.search(r"\._(?!_\w+__\b)", dotted))


@functools.cache
def _attributes_of_torch():
    """Those of torch's objects, which no import gives away."""
    owners = torch.Tensor, fx.GraphModule(nn.Module(), fx.Graph()), fx.Graph(), fx.Node
    theirs = {name for owner in owners for name in dir(owner)}
    return theirs | {"_orig_mod", "_expr", "_shape_env", "_opoverload"}


def _private_names(tree):
    imports = [pair for pair in _imports(tree) if pair[0].partition(".")[0] == "torch"]
    found = {dotted for dotted, _ in imports if _is_private(dotted)}
    roots, attributes = {name for _, name in imports}, _attributes_of_torch()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        is_torch = re.fullmatch(r"[\w.]+", owner) and owner.partition(".")[0] in roots
        is_private = _is_private(f".{name}") and name not in MODULE_PROTOCOL
        if is_private and (is_torch or (name in attributes and owner != "self")):
            found.add(f"{owner}.{name}")
    return found


def test_private_names_of_torch_stay_in_their_folder():
    trees = {path.relative_to(PACKAGE).as_posix(): tree for path, tree in TREES.items()}
    outside = [name for name in trees if not name.startswith("_torch/")]
    assert {(name, found) for name in outside for found in _private_names(trees[name])} == set()


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import torch._dynamo", True),
        ("import torch; torch._check(True)", True),
        ("import torch as t; t.ops.mkldnn._linear_pointwise", True),
        ("import torch; getattr(torch, '_int_mm')", True),
        ("def f():\n from torch.utils import _pytree as pytree", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from torch import fx; fx.node._get_qualified_name", True),
        ("layer._forward_hooks", True),
        ("x._is_view()", True),
        ("import torch; torch.__version__; layer._modules; module._inputs", False),
    ],
)
def test_private_names_are_found_however_they_are_spelled(source, is_found):
    assert bool(_private_names(ast.parse(source))) == is_found
