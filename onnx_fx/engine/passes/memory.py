"""Give each value a buffer, and turn the graph into statements.

Where a value is taken whole for the last time, two buffers swap their memory and nothing is copied.
That one rule carries a loop's state, writes a row in place, and appends to a cache.
"""

from collections.abc import Iterator, Sequence

import torch

from onnx_fx.engine.language import graph, indices, scalars
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.graph import Block, Formula, Node, Program, Slot, Value
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.passes.library import strided
from onnx_fx.engine.passes.ownership import computed_in_place, last_uses

Statements = Iterator[s.Statement]


def _keeps_order(value: Value, axis: int) -> bool:
    """Whether more rows on this axis go after all present elements."""
    return value.outermost == axis or (value.outermost == 0 and {*value.shape[:axis]} <= {1})


def _tells_apart(position: Expr, axis: Expr, axes: list[Expr]) -> bool:
    """Whether two points that differ on an axis always have different positions."""
    stride = indices.stride_of(position, axis)
    return isinstance(stride, int) and stride != 0 and position.symbols & {*axes} == {axis}


class _Writer:
    def __init__(self, program: Program) -> None:
        self.kernel = s.Kernel(program.numbers)
        self._buffers: dict[Value, s.Buffer] = {}
        self._last = last_uses(program.block, {value for value, _ in program.inputs})
        self._loops: list[tuple[graph.Loop, Expr]] = []
        self._arguments = 0
        for value, storage in program.inputs:
            self._buffers[value] = self._argument(storage)
        outputs = [x for x in graph.nodes_in(program.block) if isinstance(x, graph.Output)]
        known = [x for x in outputs if scalars.symbols_of(*x.formula.shape) <= {*program.numbers}]
        self._results = {node: self._argument(node.storage) for node in known}
        own = [x for x in known if x.part_of is None and x in program.block.nodes]
        homes, self._in_place = computed_in_place(program.block, own, self._last)
        self._buffers |= {value: self._results[node] for value, node in homes.items()}
        self._outermost = {*program.block.nodes}
        self._places: tuple[str, ...] = ()

    def _new(self, storage: torch.dtype, count: int | None) -> s.Buffer:
        self.kernel.buffers.append(s.Buffer(storage, count))
        return self.kernel.buffers[-1]

    def _argument(self, storage: torch.dtype) -> s.Buffer:
        buffer = self._new(storage, None)
        buffer.argument, self._arguments = self._arguments, self._arguments + 1
        return buffer

    def _buffer(self, value: Value) -> s.Buffer:
        if value not in self._buffers:
            count = indices.typical(indices.product(value.shape)) if value.is_static else None
            storage = scalars.I32 if value.dtype == scalars.BOOL else value.dtype
            self._buffers[value] = self._new(value.storage or storage, count)
        return self._buffers[value]

    def _on_memory(self, expr: Size) -> Expr:
        def change(x: Expr) -> Expr | None:
            if x.op != "load":
                return None
            address = scalars.lift(graph.address_of(x))
            return scalars.make("load", x.dtype, (address,), self._buffer(x.data))

        return indices.transform(scalars.lift(expr), change)

    def _room(self, value: Value, shape: graph.Shape, kept: Size = 0) -> Statements:
        if not value.is_static and self._buffer(value).argument is None:
            yield s.Reserve(self._buffer(value), shape, kept)

    def _store(
        self, value: Value, formula: Formula, index: Sequence[Size] | None = None
    ) -> s.Store:
        address = value.address(graph.index_of(formula.shape) if index is None else index)
        expr = self._on_memory(formula.expr)
        return s.Store(formula.axes, self._buffer(value), address, expr, places=self._places)

    def _can_swap(self, a: Value, b: Value) -> bool:
        is_alike = a.outermost == b.outermost and a.is_static == b.is_static
        buffers = self._buffer(a), self._buffer(b)
        is_alike = is_alike and buffers[0].storage == buffers[1].storage
        return is_alike and all(x.argument is None and not x.is_small for x in buffers)

    def _take_over(self, node: Node, source: Value | None) -> bool:
        """Outside loops and branches, a value can simply keep the buffer of one that ends there."""
        output = node.outputs[0]
        if source is None or node not in self._outermost or (node, 0) not in self._last:
            return False
        buffer = self._buffer(source)
        if output in self._buffers:
            return self._buffers[output] is buffer
        is_alike = output.outermost == source.outermost and output.storage == source.storage
        if is_alike and output.is_static == source.is_static and buffer.argument is None:
            self._buffers[output] = buffer
        return output in self._buffers

    def _swap(self, a: Value, b: Value) -> s.Swap:
        first, second = self._buffer(a), self._buffer(b)
        first.is_swapped = second.is_swapped = True
        return s.Swap(first, second)

    def _move(self, target: Value, source: Value, is_last: bool) -> Statements:
        """Leaves the target's own sizes alone, which the source's shape may still mention."""
        if is_last and self._can_swap(target, source):
            yield self._swap(target, source)
            return
        yield from self._room(target, source.shape)
        seen_as = Value(source.shape, source.dtype, outermost=target.outermost)
        self._buffers[seen_as] = self._buffer(target)
        yield self._store(seen_as, source.whole())

    def _fill(
        self, slots: Sequence[Value], sources: list[Value], owner: Node | Block
    ) -> Statements:
        for i, (slot, source) in enumerate(zip(slots, sources)):
            yield from self._move(slot, source, (owner, i) in self._last)
        yield self._sizes(slots, sources)

    @staticmethod
    def _sizes(slots: Sequence[Value], sources: Sequence[Value]) -> s.Assign:
        pairs = [(a, b) for a, b in zip(slots, sources) if isinstance(a, Slot)]
        lift = scalars.lift
        return s.Assign([(lift(a.shape[i]), lift(b.shape[i])) for a, b in pairs for i in a.free])

    def _carry(self, loop: graph.Loop) -> Statements:
        """All results become the state at once, so one that is a state is set aside first."""
        body, moves = loop.blocks[0], []
        for i, (slot, source) in enumerate(zip(loop.state, body.results)):
            is_last = (body, i) in self._last
            if source is not slot and source in loop.state:
                spare = Value(source.shape, source.dtype, outermost=source.outermost)
                yield from self._move(spare, source, is_last)
                source, is_last = spare, True
            if source is not slot:
                moves.append((slot, source, is_last))
        for move in moves:
            yield from self._move(*move)
        yield self._sizes(loop.state, body.results)

    def _loop(self, loop: graph.Loop) -> Statements:
        yield from self._fill(loop.state, loop.operands, loop)
        for rows in loop.outputs[len(loop.state) :] if loop.is_counted else ():
            yield from self._room(rows, rows.shape)
        self._loops.append((loop, done := indices.symbol(indices.Range(0, 1))))
        body = [*self.block(loop.blocks[0]), *self._carry(loop)]
        self._loops.pop()
        yield s.Repeat(loop.step, loop.count, None if loop.is_counted else done, body)
        for final, slot in zip(loop.outputs, loop.state):
            self._buffers[final] = self._buffer(slot)
        yield self._sizes(loop.outputs, loop.state)
        if not loop.is_counted:
            yield s.Assign([(scalars.lift(loop.trips), loop.step)])

    def _collect(self, node: graph.Collect) -> Statements:
        loop, row = self._loops[-1][0], node.formula
        if not loop.is_counted:
            kept = loop.step * indices.product(row.shape)
            yield from self._room(node.rows, (loop.step + 1, *row.shape), kept)
        yield self._store(node.rows, row, [loop.row_of(loop.step), *graph.index_of(row.shape)])

    def _concat(self, node: graph.Concat) -> Statements:
        output, first = node.outputs[0], node.formula.copied
        is_append = (
            first is not None
            and (node, 0) in self._last
            and _keeps_order(output, node.axis)
            and not output.is_static
            and self._can_swap(output, first)
        )
        if first is not None and is_append:
            yield self._swap(output, first)
        kept = indices.product(node.formula.shape) if is_append else 0
        yield from self._room(output, output.shape, kept)
        offset: Size = 0
        for position, part in enumerate(node.formulas):
            index = graph.index_of(part.shape)
            index[node.axis] += offset
            offset += part.shape[node.axis]
            if position or not is_append:
                yield self._store(output, part, index)

    def _scatter(self, node: graph.Scatter) -> Statements:
        output = node.outputs[0]
        if node.is_effect:
            self._buffers[output] = self._buffer(node.operands[0])
        elif not self._take_over(node, node.operands[0]):
            yield from self._move(output, node.operands[0], (node, 0) in self._last)
        new, *index = self._on_memory(node.formula.expr).args
        address, buffer = output.address(list(map(scalars.as_size, index))), self._buffer(output)
        axes = node.formula.axes
        apart = [axis for axis in axes if any(_tells_apart(i, axis, axes) for i in index)]
        yield s.Store(axes, buffer, address, new, None, node.combine, True, apart, node.places)

    def _map(self, node: graph.Map) -> Statements:
        output, source = node.outputs[0], node.formula.reshaped
        if self._take_over(node, source):
            return
        if source is not None and (node, 0) in self._last and self._can_swap(output, source):
            yield self._swap(output, source)
            return
        yield from self._room(output, output.shape)
        yield self._store(output, node.formula)

    def _reduce(self, node: graph.Reduce) -> Statements:
        output = node.outputs[0]
        yield from self._room(output, output.shape)
        store = self._store(output, node.formula, graph.index_of(node.formula.shape)[:-1])
        store.over, store.combine = store.axes.pop(), node.combine
        yield store

    def _epilogue(self, node: graph.Library) -> s.Epilogue | None:
        if node.sums is None:
            return None
        formula, sums = node.formulas[-1], self._buffer(node.sums)
        pitch, batch, row, column = (indices.size_symbol() for _ in range(4))
        rows, columns = indices.size_symbol(6, low=1), indices.size_symbol(64, low=1)
        axes = [indices.counter(rows), indices.counter(columns)]
        index = graph.index_of(formula.shape)
        place, strides = [batch, row + axes[0], column + axes[1]], {}

        def named(number: Size) -> Size:
            if number in (0, 1):
                return number
            strides[symbol := indices.symbol(indices.Range())] = number
            return symbol

        def in_block(address: Size) -> Size:
            if (linear := indices.strides_of(address, index)) is None:
                return address
            return named(linear[0]) + sum(named(n) * i for n, i in zip(linear[1], place))

        def change(x: Expr) -> Expr | None:
            if x.op != "load":
                return None
            address = axes[0] * pitch + axes[1] if x.data is sums else in_block(x.args[0])
            return scalars.make("load", x.dtype, (scalars.lift(address),), x.data)

        address = in_block(indices.linear(index, indices.contiguous_strides(formula.shape)))
        expr = indices.transform(self._on_memory(formula.expr), change)
        expr = indices.substitute(expr, {a: i for a, i in zip(index, place) if a != 0})  # type: ignore[misc]
        store = s.Store(axes, self._buffer(node.outputs[0]), address, expr)
        return s.Epilogue(store, sums, [pitch, batch, row, rows, column, columns], strides)

    def _library(self, node: graph.Library) -> Statements:
        output, operands = node.outputs[0], []
        for formula in node.formulas[: len(node.layouts)]:
            offset, strides = strided(formula)  # type: ignore[misc]
            operands.append(
                s.Strided(self._buffer(formula.expr.data), offset, formula.shape, strides)
            )
        yield from self._room(output, output.shape)
        self.kernel.reasons.append(graph.Reason(f"{node.kernel.file} takes its operands", False))
        reason, epilogue = len(self.kernel.reasons) - 1, self._epilogue(node)
        yield s.Call(
            node.kernel, self._buffer(output), operands, node.options, epilogue, reason, node.places
        )

    def _output(self, node: graph.Output) -> Statements:
        (shape, index), kernel = node.part_of or (node.formula.shape, None), self.kernel
        value = Value(shape, node.formula.expr.dtype)
        if node in self._results:
            self._buffers[value] = self._results[node]
            kernel.results.append(s.Result(shape, None))
        else:
            self._buffers[value] = buffer = self._new(node.storage, None)
            kernel.results.append(s.Result(shape, kernel.report_words))
            yield from (s.Reserve(buffer, shape), s.Report(kernel.report_words, buffer, shape))
            kernel.report_words += 1 + len(shape)
        if node not in self._in_place:
            yield self._store(value, node.formula, index)

    def _node(self, node: Node) -> Statements:
        self._places = node.places
        if isinstance(node, graph.Check):
            self.kernel.reasons.append(node.reason)
            holds = self._on_memory(node.formula.expr)
            yield s.Guard(node.formula.axes, holds, len(self.kernel.reasons) - 1)
        elif isinstance(node, graph.Let | graph.Until):
            symbol = node.symbol if isinstance(node, graph.Let) else self._loops[-1][1]
            yield s.Assign(
                [(symbol, scalars.cast(self._on_memory(node.formula.expr), scalars.I64))]
            )
        elif isinstance(node, graph.If):
            sides = [[*self.block(b), *self._fill(node.outputs, b.results, b)] for b in node.blocks]
            yield s.Branch(self._on_memory(node.formula.expr), sides)
        else:
            yield from getattr(self, f"_{type(node).__name__.lower()}")(node)

    def block(self, block: Block) -> Statements:
        for node in block.nodes:
            yield from self._node(node)


def assign_memory(program: Program) -> s.Kernel:
    writer = _Writer(program)
    writer.kernel.body = list(writer.block(program.block))
    return writer.kernel
