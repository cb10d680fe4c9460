"""Trace one step into a graph that takes a kernel's arguments and writes its rows in place."""

from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_symbols

from onnx_fx.compiler.native.arguments import CAPACITY, HEAD, SLOT, STEP, Types, split_numbers
from onnx_fx.compiler.native.decompositions import decompositions
from onnx_fx.compiler.native.driver import CONDITION, LOOSE_ROW
from onnx_fx.compiler.native.staging import NotStaged
from onnx_fx.compiler.packing import unpack
from onnx_fx.compiler.purity import graphs_in
from onnx_fx.compiler.steps import Step

aten = torch.ops.aten


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Trace:
    """`numbers` are those of an example step, and the ones at `varying` become symbols."""

    def __init__(
        self,
        step: Step,
        types: Types,
        numbers: Sequence[int],
        growth: Sequence[int],
        varying: Collection[int],
    ) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env)
        self._types, self._growth = types, growth
        self._first_integer = HEAD + sum(rank for _, _, rank in types.tensors)
        self._numbers = [self._number(i, n) if i in varying else n for i, n in enumerate(numbers)]
        self._symbols = {i: n for i, n in enumerate(self._numbers) if isinstance(n, torch.SymInt)}
        self.positions = {_expression(n): i for i, n in self._symbols.items()}
        self.fixed = {i: n for i, n in enumerate(numbers) if i not in self._symbols}
        shapes = split_numbers(types, self._numbers)[0]
        with self.mode:
            table = [torch.empty(s, dtype=t[0], device=t[1]) for s, t in zip(shapes, types.tensors)]
        self.examples: list[Any] = [*self._symbols.values(), *table]
        self.inputs = [*(~position for position in self._symbols), *range(len(table))]
        self.outputs: list[int] = []
        self.conditions: list[Any] = []
        self.rows: list[tuple[list[Any], torch.dtype, torch.device] | None] = []
        self.table_size = len(table)
        self._step = step
        with self.mode:
            trace = make_fx(self._flat_step, decompositions(), "symbolic")
            self.module = trace(*self.examples)
        self._finish()

    def _number(self, position: int, value: int) -> Any:
        source, how = LocalSource(f"n{position}"), DimDynamic.DYNAMIC
        if position in (STEP, SLOT) or position >= self._first_integer:
            number = self.env.create_unspecified_symint_and_symbol(value, source, how)
            torch._check(number >= 0 if value >= 0 else number < 0)
            return number
        if value < 2:
            return value
        grows = bool(self._growth[position])
        symbol = self.env.create_symbol(value, source, how, do_not_specialize_zero_one=grows)
        return self.env.create_symintnode(symbol, hint=value, source=source)

    def _flat_step(self, *inputs: Any) -> list[Any]:
        types, numbers = self._types, list(self._numbers)
        for position, symbol in zip(self._symbols, inputs):
            numbers[position] = symbol
        table = inputs[len(self._symbols) :]
        state, rest = table[: types.state_count], table[types.state_count :]
        torch._check(numbers[SLOT] < numbers[CAPACITY])
        rows = [rows.select(0, numbers[SLOT]) for rows in rest[: types.scanned_count]]
        captured = unpack(types.layout, rest[len(rows) :], numbers[self._first_integer :])
        go_on, *results = self._step(numbers[STEP], *state, *rows, *captured)
        if not all(isinstance(result, Tensor) for result in results):
            raise NotStaged("a step returns something that is not a tensor")
        outputs = []
        if isinstance(go_on, Tensor) or not go_on:
            outputs.append(torch.as_tensor(go_on).reshape([]).clone())
            self.outputs.append(CONDITION)
        self._check_growth(state, results)
        for position, (before, after) in enumerate(zip(state, results)):
            if after is not before:
                outputs.append(after.clone(memory_format=torch.contiguous_format))
                self.outputs.append(position)
        return outputs + results[len(state) :]

    def _check_growth(self, state: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        growth = iter(self._growth[HEAD:])
        for pair in zip(state, results):
            if len({(tensor.dim(), tensor.dtype, tensor.device) for tensor in pair}) > 1:
                raise NotStaged("a carried value changes its rank or type")
            if not self.positions.keys() >= free_symbols(pair[1].shape):
                raise NotStaged("the size of a carried value depends on the data")
            for old, new in zip(pair[0].shape, pair[1].shape):
                self.conditions.append(sympy.Eq(_expression(new), _expression(old) + next(growth)))

    def _is_steady(self, row: Tensor) -> bool:
        steady = {symbol for symbol, i in self.positions.items() if not self._growth[i]}
        return steady >= free_symbols(row.shape)

    def _write_row(self, node: fx.Node, parameters: list[fx.Node]) -> None:
        graph, row = self.module.graph, node.meta["val"]
        slot = parameters[self.inputs.index(~SLOT)]
        with graph.inserting_after(parameters[-1]):
            parameters.append(graph.placeholder(f"rows_{len(self.rows)}"))
        options: Any = {"dtype": torch.int64, "device": row.device}
        index = graph.call_function(aten.full.default, ([1], slot), options)
        written = graph.call_function(aten.unsqueeze.default, (node, 0))
        graph.call_function(aten.index_put_.default, (parameters[-1], [index], written))
        with self.mode:
            self.examples.append(row.new_empty([self._numbers[CAPACITY], *row.shape]))
        self.rows.append(([*map(_expression, row.shape)], row.dtype, row.device))
        self.inputs.append(self.table_size)
        self.table_size += 1

    def _finish(self) -> None:
        """Rows of one shape are written to buffers. Others stay outputs, each a new tensor."""
        graph = self.module.graph
        output, parameters = graph.output_node(), graph.find_nodes(op="placeholder")
        results: Any = output.args[0]
        returned = list(results[: len(self.outputs)])
        with graph.inserting_before(output):
            for node in results[len(returned) :]:
                if self._is_steady(node.meta["val"]):
                    self._write_row(node, parameters)
                else:
                    self.rows.append(None)
                    self.outputs.append(LOOSE_ROW)
                    returned.append(graph.call_function(aten.clone.default, (node,)))
        output.args = (returned,)
        graph.eliminate_dead_code()
        if not parameters[0].users:
            # Each number costs a little at every step, and most bodies ignore the step.
            graph.erase_node(parameters[0])
            del self.examples[0], self.inputs[0]
        graph.set_codegen(fx.graph.CodeGen())
        for module in graphs_in(self.module):
            for node in module.graph.nodes:
                node.meta.clear()  # or the compiler takes the symbols for constants
        self.module.recompile()
