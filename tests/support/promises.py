"""A backend for `torch.compile` that checks the shapes that tracing promised against real ones.

Inductor relies on them without looking, so a wrong promise would be a wrong answer there.
"""

import sympy
import torch
from torch import fx


class _Checker(fx.Interpreter):
    def __init__(self, graph):
        super().__init__(graph)
        self._symbols = {}

    def run_node(self, node):
        result = super().run_node(node)
        self._check(node.meta.get("example_value"), result)
        return result

    def _check(self, promised, real):
        if isinstance(promised, list | tuple):
            for pair in zip(promised, real, strict=True):
                self._check(*pair)
        elif isinstance(promised, torch.Tensor):
            assert promised.dtype == real.dtype
            self._check(promised.shape, real.shape)
        elif isinstance(promised, torch.SymInt):
            size = promised.node.expr.xreplace(self._symbols)
            if isinstance(size, sympy.Symbol):
                bounds = promised.node.shape_env.var_to_range[size]
                assert bounds.lower <= real <= bounds.upper, f"{real} is not in {bounds}"
                self._symbols[size] = sympy.Integer(real)
            elif not size.free_symbols:
                assert size == real, f"{promised} was promised to be {size}, but is {real}"
        elif isinstance(promised, int):
            assert promised == real, f"{promised} was promised, but it is {real}"


def checking_backend(graph, examples):
    return lambda *inputs: _Checker(graph).run(*inputs)
