"""Run a body under a tracer, so that its nested branches and loops become part of one graph."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op

from onnx_fx.compiler.interpreting import BodyRunner
from onnx_fx.compiler.native import decompositions
from onnx_fx.compiler.packing import Packed, unpack
from onnx_fx.compiler.purity import calls_in, module_of
from onnx_fx.compiler.steps import Values, stacked, without_trips
from onnx_fx.ops import arithmetic, scattering, sizes, sorting

# A nested loop is unrolled while it adds no more nodes than this.
MAX_UNROLLED_NODES = 200
# A nested loop that is not unrolled copies a buffer at each step that writes to it.
MAX_COPIED_ELEMENTS = 4096

# Cheap operators that no value can make fail.
_TOTAL_FAMILIES = ("activations", "cast", "logic", "reductions", "shape", "unary")
_TOTAL: tuple[Any, ...] = (arithmetic.add, arithmetic.sub, arithmetic.maximum, arithmetic.minimum)
_TOTAL += (sizes.shape, sizes.scalar_tensor, sizes.vector_tensor)
_BY_ITSELF = "so it is compiled by itself"


class NotStaged(Exception):
    """The step cannot be one graph. The message says why."""


def _is_total(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op != "call_module" and node.target != "__call__"
    home = module_of(node.target)
    if not home.startswith("onnx_fx."):
        return node.target is not torch.matmul
    return home.removeprefix("onnx_fx.ops.") in _TOTAL_FAMILIES or node.target in _TOTAL


def _is_alike(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape


def _fresh(tensors: Any) -> Values:
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)


def _scalar(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.reshape([]).to(dtype, copy=True)
    return torch.full([], value, dtype=dtype, device=device)


class _Operands:
    """Values as torch's control flow takes them: flat, and with no tensor twice."""

    def __init__(self, values: Any) -> None:
        self._packed = packed = Packed(values)
        self._ids = {id(tensor): tensor for tensor in packed.tensors}
        self.flat = (*self._ids.values(), *(n for n in packed.numbers if not isinstance(n, int)))

    def rebuilt(self, flat: Values) -> Any:
        tensors, symbols = dict(zip(self._ids, flat)), iter(flat[len(self._ids) :])
        numbers = [n if isinstance(n, int) else next(symbols) for n in self._packed.numbers]
        return unpack(self._packed.layout, [tensors[id(x)] for x in self._packed.tensors], numbers)


class Stager(BodyRunner):
    """With `differentiable`, control flow on data is refused, as torch's gradients for it are not
    to be trusted, and those of a side that is not taken could be NaN.
    """

    stand_ins = BodyRunner.stand_ins | {sorting.top_k: decompositions.top_k}

    def __init__(self, differentiable: bool = False) -> None:
        self._differentiable = differentiable

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        if not isinstance(condition, Tensor):
            return self.run(first if condition else second, *captured)
        condition = condition.reshape([])
        if not all(_is_total(node) for branch in (first, second) for node in branch.graph.nodes):
            return self._cond(first, second, condition, captured)
        pairs = list(zip(self.run(first, *captured), self.run(second, *captured)))
        if not all(_is_alike(*pair) for pair in pairs):
            raise NotStaged("the branches of an If differ in shape")
        if self._differentiable and any(x.requires_grad for pair in pairs for x in pair):
            raise NotStaged("gradients would flow through an If")
        return tuple(torch.where(condition, *pair) for pair in pairs)

    def _cond(self, first: Any, second: Any, condition: Tensor, captured: Values) -> Values:
        if self._differentiable:
            raise NotStaged("gradients would flow through an If")
        operands = _Operands(captured)

        def flat(branch: fx.GraphModule) -> Any:
            return lambda *given: _fresh(self.run(branch, *operands.rebuilt(given)))

        return cond_op(condition, flat(first), flat(second), operands.flat)

    def loop(self, body: Any, count: Any, start: Any, *values: Values) -> Values:
        state, scanned, captured, empties = values
        is_counted = body.graph.output_node().args[0][0] is True and not isinstance(start, Tensor)
        is_counted = is_counted and isinstance(count, int | torch.SymInt)
        if is_counted and not (start and count > 0):
            return without_trips(state, empties)
        if (
            is_counted
            and isinstance(count, int)
            and count * len(calls_in(body)) <= MAX_UNROLLED_NODES
        ):
            return self._unrolled(body, count, *values)
        if self._differentiable or not state or not all(isinstance(x, Tensor) for x in state):
            raise NotStaged(f"a nested loop is too long to unroll, {_BY_ITSELF}")
        if empties and not is_counted:
            raise NotStaged(f"a nested loop collects an unknown number of rows, {_BY_ITSELF}")
        first, written = 0, state if scattering.scatter_nd in calls_in(body) else ()
        if empties:
            # The first step shows the shapes of the rows.
            results = self.run(body, 0, *state, *(x[0] for x in scanned), *captured)[1:]
            rows = [row.expand(count, *row.shape) for row in results[len(state) :]]
            first, state, written = 1, (*results[: len(state)], *rows), (*written, *rows)
        if any(buffer.numel() > MAX_COPIED_ELEMENTS for buffer in written):
            raise NotStaged(f"a nested loop fills a large buffer, {_BY_ITSELF}")
        return self._while(body, (first, count, start), state, len(empties), (scanned, captured))

    def _unrolled(self, body: Any, count: int, *values: Values) -> Values:
        state, scanned, captured, empties = values
        collected = []
        for step in range(count):
            results = self.run(body, step, *state, *(x[step] for x in scanned), *captured)[1:]
            state = results[: len(state)]
            collected.append(results[len(state) :])
        columns = zip(map(list, zip(*collected)), empties)
        return (*state, *(rows if empty is None else stacked([rows]) for rows, empty in columns))

    def _while(self, body: Any, limits: Any, state: Values, buffers: int, inputs: Any) -> Values:
        """The last `buffers` of the state receive the collected rows."""
        (first, count, start), device = limits, state[0].device
        limit = None if count is None else _scalar(count, torch.int64, device)
        operands, end = _Operands((limit, inputs)), 2 + len(state)

        def goes_on(*given: Any) -> Tensor:
            return given[1].clone() if limit is None else given[1] & (given[0] < given[end])

        def run(*given: Any) -> Values:
            counter, carried, filled = (
                given[0],
                given[2 : end - buffers],
                given[end - buffers : end],
            )
            scanned, captured = operands.rebuilt(given[end:])[1]
            step, index = 0, counter.reshape([1])
            if next(iter(body.graph.nodes)).users:
                step = counter.item()
                torch._check(step >= 0)
            go_on, *results = self.run(
                body, step, *carried, *(x[index][0] for x in scanned), *captured
            )
            pairs = zip(filled, results[len(carried) :])
            results[len(carried) :] = [rows.index_put((index,), row) for rows, row in pairs]
            if not all(map(_is_alike, given[2:end], results)):
                raise NotStaged(f"a nested loop's state changes shape, {_BY_ITSELF}")
            return (counter + 1, _scalar(go_on, torch.bool, device), *_fresh(results))

        control = _scalar(first, torch.int64, device), _scalar(start, torch.bool, device)
        values: Any = (*control, *_fresh(state)), operands.flat
        return while_loop_op(goes_on, run, *values)[2:]
