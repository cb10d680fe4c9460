"""The table of operators, and the decorators that fill it.

An operator is a plain function; `conversion/binder.py` matches a node to its signature.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from torch import Tensor

from onnx_fx.ops.versions import is_reviewed

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Table = dict[tuple[str, str], dict[int, Function]]

BUILT_IN: Table = {}
SUPPLIED: Table = {}


class Exact(np.ndarray):
    """A prepared attribute that keeps its dtype under `.half()`: `array.view(Exact)`."""


@dataclass
class Traits:
    """What a signature cannot say about an operator."""

    choices: dict[str, Collection[Any]] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    prepare: Function | None = None
    check: Callable[[ir.Node], None] | None = None
    first_output: Function | None = None
    random: bool = False
    fixed: Collection[range] = ()


TRAITS: defaultdict[Function, Traits] = defaultdict(Traits)


def op(name: str, domain: str = "", since: int = 1) -> Callable[[F], F]:
    """Define the operator `domain::name` from opset `since` until its next definition.

    The node's inputs fill the function's parameters in order, and its attributes fill the
    parameters of the same name. A definition made by a user replaces the built-in one in models
    loaded afterwards.
    """

    def register(function: F) -> F:
        key = ("" if domain == "ai.onnx" else domain, name)
        SUPPLIED.setdefault(key, {})[since] = function
        return function

    return register


def seal() -> None:
    """Make all definitions so far the built-in ones."""
    BUILT_IN.update(SUPPLIED)
    SUPPLIED.clear()


def _find(table: Table, domain: str, name: str, version: int) -> Function | None:
    versions = table.get((domain, name), {})
    since = max((since for since in versions if since <= version), default=None)
    return None if since is None else versions[since]


def find(domain: str, name: str, version: int) -> Function | None:
    supplied = _find(SUPPLIED, domain, name, version)
    if supplied is not None or not is_reviewed(domain, name, version):
        return supplied
    return _find(BUILT_IN, domain, name, version)


def is_supplied(node: ir.Node) -> bool:
    return _find(SUPPLIED, node.domain, node.op_type, node.version or 1) is not None


def is_standard(node: ir.Node | None, *names: str) -> bool:
    """Whether the node is one of these ONNX operators, with ONNX's meaning.

    Whatever rewrites, folds or fuses nodes asks this, so that a user's definition always runs.
    """
    if node is None or node.op_type not in names or node.domain:
        return False
    return not is_supplied(node) and is_reviewed("", node.op_type, node.version or 1)


def _trait(**values: Any) -> Callable[[F], F]:
    def record(function: F) -> F:
        vars(TRAITS[function]).update(values)
        return function

    return record


def choices(**allowed: Collection[Any]) -> Callable[[F], F]:
    """Refuse, at load, any other value of these attributes."""
    return _trait(choices=allowed)


def ignores(*attributes: str) -> Callable[[F], F]:
    """Accept attributes that cannot change the result."""
    return _trait(ignored=attributes)


def prepared_by(prepare: Function) -> Callable[[F], F]:
    """Hand the attributes to `prepare` once, at load. The dict it returns stands in for them.

    It may raise `ModelError` or `UnsupportedError`; the caller adds the place.
    """
    return _trait(prepare=prepare)


def checked_by(check: Callable[[ir.Node], None]) -> Callable[[F], F]:
    """Show `check` each node at load. It raises `UnsupportedError` for inputs that cannot serve."""
    return _trait(check=check)


def first_output_by(cheaper: Function) -> Callable[[F], F]:
    """Call `cheaper`, which returns one tensor, for nodes whose other outputs nobody reads."""
    return _trait(first_output=cheaper)


def fixed(*parameters: str) -> Callable[[F], F]:
    """Mark inputs, such as quantisation scales, that keep the file's dtype and do not train."""

    def record(function: F) -> F:
        declared = inspect.signature(function).parameters
        positions = [list(declared).index(name) for name in parameters]
        # A list takes all remaining inputs.
        ends = [
            sys.maxsize if declared[name].annotation == list[Tensor] else 1 for name in parameters
        ]
        return _trait(fixed=[range(i, i + n) for i, n in zip(positions, ends)])(function)

    return record


def is_fixed(node: ir.Node, index: int) -> bool:
    """Whether the node's input at `index` is one that `fixed` marks."""
    function = find(node.domain, node.op_type, node.version or 1)
    return function is not None and any(index in inputs for inputs in TRAITS[function].fixed)


def random(function: F) -> F:
    """Mark an operator whose calls differ, so that it is never moved out of a loop."""
    return _trait(random=True)(function)
