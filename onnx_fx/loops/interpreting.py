"""Run a graph on symbolic sizes, with its loops and branches left to a subclass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops import shape


def is_loop(module: Any) -> bool:
    return getattr(module, "is_loop", False) is True


def is_branch(module: Any) -> bool:
    return isinstance(getattr(module, "then_branch", None), fx.GraphModule)


class _Interpreter(fx.Interpreter):
    def __init__(
        self, owner: "BodyRunner", module: Any, graph: fx.Graph, held: Mapping[str, Any]
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self._owner, self._held = owner, held

    def fetch_attr(self, target: str) -> Any:
        return self._held[target] if target in self._held else super().fetch_attr(target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is shape.squeeze and not any((*args[1:], *kwargs.values())):
            # Comparing adds a guard, where `squeeze` may assume that a symbol is not 1.
            return args[0].reshape([size for size in args[0].shape if size != 1])
        return self._owner.stand_ins.get(target, target)(*args, **kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        child = self.fetch_attr(target)
        if is_loop(child):
            return self._owner.loop(child.body, LoopCall(*args))
        if is_branch(child):
            return self._owner.branch(child.then_branch, child.else_branch, *args)
        return child(*args, **kwargs)


class BodyRunner:
    # The built-in ones would compare, and so fix which of two sizes is the larger.
    stand_ins: dict[Any, Any] = {min: torch.sym_min, max: torch.sym_max}

    def run(self, body: fx.GraphModule, *args: Any) -> Values:
        return self.run_graph(body, body.graph, {}, args)

    def run_graph(self, module: Any, graph: fx.Graph, held: Mapping[str, Any], args: Values) -> Any:
        """`held` replaces the module's weights and layers, by their paths."""
        return _Interpreter(self, module, graph, held).run(*args)

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        raise NotImplementedError

    def loop(self, body: fx.GraphModule, call: LoopCall) -> Values:
        raise NotImplementedError
