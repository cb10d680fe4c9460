"""Run a body on symbolic sizes, with its nested loops and branches left to a subclass."""

from typing import Any

import torch
from torch import fx

from onnx_fx.compiler.steps import Values
from onnx_fx.ops import shape


class _Interpreter(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, owner: "BodyRunner") -> None:
        super().__init__(body)
        self.extra_traceback = False
        self._owner = owner

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is shape.squeeze and not any((*args[1:], *kwargs.values())):
            # Comparing adds a guard, where `squeeze` may assume that a symbol is not 1.
            return args[0].reshape([size for size in args[0].shape if size != 1])
        return self._owner.stand_ins.get(target, target)(*args, **kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Values:
        child = self.fetch_attr(target)
        if hasattr(child, "body"):
            return self._owner.loop(child.body, *args)
        return self._owner.branch(child.then_branch, child.else_branch, *args)


class BodyRunner:
    # The built-in ones would compare, and so fix which of two sizes is the larger.
    stand_ins: dict[Any, Any] = {min: torch.sym_min, max: torch.sym_max}

    def run(self, body: fx.GraphModule, *args: Any) -> Values:
        return _Interpreter(body, self).run(*args)

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        raise NotImplementedError

    def loop(self, body: Any, count: Any, start: Any, *values: Values) -> Values:
        """`values` are the state, the scanned and captured values, and the empties."""
        raise NotImplementedError
