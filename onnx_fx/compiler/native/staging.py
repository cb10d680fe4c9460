"""Run a body under a tracer, so that its nested branches and loops become part of one graph."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.cond import cond_op

from onnx_fx.compiler.packing import Packed, unpack
from onnx_fx.compiler.purity import module_of
from onnx_fx.compiler.steps import Values, stacked
from onnx_fx.ops import arithmetic, shape, sizes

# A nested loop is unrolled while it adds no more nodes than this.
MAX_UNROLLED_NODES = 200

# Cheap operators that no value can make fail.
_TOTAL_FAMILIES = ("activations", "cast", "logic", "reductions", "shape", "unary")
_TOTAL = (arithmetic.add, arithmetic.sub, arithmetic.maximum, arithmetic.minimum)
_TOTAL += (sizes.shape, sizes.scalar_tensor, sizes.vector_tensor)  # type: ignore[assignment]


class NotStaged(Exception):
    """The step cannot be one graph. The message says why."""


def _is_total(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op != "call_module" and node.target != "__call__"
    home = module_of(node.target)
    if not home.startswith("onnx_fx."):
        return node.target is not torch.matmul
    return home.removeprefix("onnx_fx.ops.") in _TOTAL_FAMILIES or node.target in _TOTAL


def _node_count(module: torch.nn.Module) -> int:
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    return sum(node.op.startswith("call") for graph in graphs for node in graph.nodes)


def _same_kind(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape


class Stager(fx.Interpreter):
    """With `differentiable`, a branch on data is refused: the other side could spoil gradients."""

    def __init__(self, body: fx.GraphModule, differentiable: bool = False) -> None:
        super().__init__(body)
        self.extra_traceback = False
        self._differentiable = differentiable

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is shape.squeeze and not any((*args[1:], *kwargs.values())):
            # Comparing adds a guard, where `squeeze` would assume that a symbol is not 1.
            return args[0].reshape([size for size in args[0].shape if size != 1])
        return super().call_function(target, args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Values:
        module = self.fetch_attr(target)
        return self._loop(module, *args) if hasattr(module, "body") else self._if(module, *args)

    def _run(self, body: fx.GraphModule, *args: Any) -> Values:
        return Stager(body, self._differentiable).run(*args)

    def _if(self, module: Any, condition: Any, captured: Values) -> Values:
        branches = module.then_branch, module.else_branch
        if not isinstance(condition, Tensor):
            return self._run(branches[0] if condition else branches[1], *captured)
        condition = condition.reshape([])
        if not all(_is_total(node) for branch in branches for node in branch.graph.nodes):
            return self._cond(branches, condition, captured)
        pairs = list(zip(*(self._run(branch, *captured) for branch in branches)))
        if not all(_same_kind(*pair) for pair in pairs):
            raise NotStaged("the branches of an If differ in shape")
        if self._differentiable and any(x.requires_grad for pair in pairs for x in pair):
            raise NotStaged("gradients would flow through an If")
        return tuple(torch.where(condition, *pair) for pair in pairs)

    def _cond(self, branches: Any, condition: Tensor, captured: Values) -> Values:
        if self._differentiable:
            raise NotStaged("gradients would flow through an If")
        packed = Packed(captured)
        tensors = list({id(tensor): tensor for tensor in packed.tensors}.values())
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        symbols = [number for number in packed.numbers if isinstance(number, torch.SymInt)]

        def flat(branch: fx.GraphModule) -> Any:
            def run(*operands: Any) -> Values:
                given = iter(operands[len(tensors) :])
                numbers = [n if isinstance(n, int) else next(given) for n in packed.numbers]
                inner = [operands[positions[id(tensor)]] for tensor in packed.tensors]
                results = self._run(branch, *unpack(packed.layout, inner, numbers))
                return tuple(x.clone(memory_format=torch.contiguous_format) for x in results)

            return run

        return cond_op(condition, *map(flat, branches), (*tensors, *symbols))

    def _loop(
        self,
        module: Any,
        count: Any,
        start: Any,
        state: Values,
        scanned: Values,
        captured: Values,
        empties: Values,
    ) -> Values:
        if not isinstance(count, int) or count * _node_count(module) > MAX_UNROLLED_NODES:
            raise NotStaged("a nested loop is too long to unroll, so it is compiled by itself")
        collected, go_on = [], start
        for step in range(count):
            if isinstance(go_on, Tensor):
                raise NotStaged("a nested loop can stop early, so it is compiled by itself")
            if not go_on:
                break
            rows = [item[step] for item in scanned]
            go_on, *results = self._run(module.body, step, *state, *rows, *captured)
            state = tuple(results[: len(state)])
            collected.append(results[len(state) :])
        joined = [
            rows if empty is None else stacked([rows]) if rows else empty
            for i, empty in enumerate(empties)
            for rows in [[row[i] for row in collected]]
        ]
        return (*state, *joined)
