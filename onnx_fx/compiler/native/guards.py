"""Evaluate what a trace assumed about sizes, for all steps at once."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

# Takes the numbers, each an integer or an array with one entry for each step.
Formula = Callable[[Sequence[Any]], Any]

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": np.floor_divide,
    "CleanDiv": np.floor_divide,
    "Mod": np.mod,
    "PythonMod": np.mod,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "IntTrueDiv": np.true_divide,
    "FloatTrueDiv": np.true_divide,
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "Not": np.logical_not,
    "Abs": abs,
    "Identity": lambda x: x,
    "ToFloat": lambda x: x * 1.0,
    "CeilToInt": lambda x: np.int64(np.ceil(x)),
    "FloorToInt": lambda x: np.int64(np.floor(x)),
    "TruncToInt": np.int64,
}


def formula(expression: Any, positions: dict[sympy.Symbol, int]) -> Formula:
    expression = sympy.sympify(expression)
    if expression in positions:
        return operator.itemgetter(positions[expression])
    if expression.is_Number or expression in (sympy.true, sympy.false):
        kind = int if expression.is_Integer else float if expression.is_Number else bool
        value = kind(expression)
        return lambda _: value
    name = type(expression).__name__
    if name == "Piecewise":
        cases = [[formula(part, positions) for part in case] for case in expression.args]
        return lambda at: np.select([c(at) for _, c in cases], [then(at) for then, _ in cases])
    if name not in _UNARY and name not in _BINARY:
        raise NotImplementedError(f"a size depends on the data: {expression}")
    parts = [formula(part, positions) for part in expression.args]
    if name in _UNARY:
        return lambda at: _UNARY[name](parts[0](at))
    return lambda at: reduce(_BINARY[name], [part(at) for part in parts])


def assumptions(env: ShapeEnv, symbols: Sequence[sympy.Symbol]) -> list[Any]:
    """All that the environment holds true of these symbols."""
    found = [guard.expr for guard in env.guards]
    found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    for symbol in symbols:
        found.append(sympy.Eq(symbol, env.replace(symbol)))
        bounds = env.var_to_range[symbol]
        # Not evaluated, since sympy would take for granted the sign that a symbol was made with.
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(bound, sympy.Integer):
                found.append(relation(symbol, bound, evaluate=False))
    # The kernel itself checks what depends on the data.
    return [e for e in dict.fromkeys(found) if e is not sympy.true and not free_unbacked_symbols(e)]
