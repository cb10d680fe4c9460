"""Add nodes to the block that is being written. Equal nodes are added once."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from onnx_fx.engine.language import graph, indices, scalars
from onnx_fx.engine.language.graph import Block, Formula, Node, Reason, Value
from onnx_fx.engine.language.scalars import Expr, Size, apply
from onnx_fx.library.kernels import Kernel

Element = Callable[..., Size]

# A reduction of up to this many elements is spelled out, so that it fuses with its neighbours.
MAX_UNROLLED = 3

GUESS = "an operator's test of a size has its usual answer"


class Invalid(RuntimeError):
    """A check fails whatever the data. By default that is because torch would raise."""

    def __init__(self, text: str, is_error: bool = True) -> None:
        super().__init__(text)
        self.reason = Reason(text, is_error)


class _Scope(NamedTuple):
    block: Block
    known: ChainMap[Any, Any]


# `scalars.session` lets one thread in at a time.
_SCOPES: list[_Scope] = []


@contextmanager
def writing(block: Block, is_earlier: bool = False) -> Iterator[Block]:
    """A block that `is_earlier` cannot use the nodes of the one that was being written."""
    is_inside = _SCOPES and not is_earlier
    _SCOPES.append(_Scope(block, _SCOPES[-1].known.new_child() if is_inside else ChainMap()))
    try:
        yield block
    finally:
        _SCOPES.pop()


# The ONNX node that is being staged, if one is.
PLACES: list[str] = []


def is_nested() -> bool:
    """Whether the block that is being written belongs to a loop or a branch."""
    return len(_SCOPES) > 1


def add(node: Node) -> Node:
    node.places = node.places or tuple(PLACES[-1:])
    for output in node.outputs:
        output.node = node
    _SCOPES[-1].block.nodes.append(node)
    return node


def _once(kind: type[Node], formulas: list[Formula], outputs: list[Value], **fields: Any) -> Node:
    key = kind, *((f.shape, f.expr) for f in formulas), *fields.values()
    known = _SCOPES[-1].known
    if key not in known:
        known[key] = add(kind(formulas=formulas, outputs=outputs, **fields))
    return known[key]


def map_(shape: Sequence[Size], element: Element) -> Value:
    formula = Formula.of(shape, element)
    value = Value(formula.shape, formula.expr.dtype)
    return formula.copied or _once(graph.Map, [formula], [value]).outputs[0]


def full(shape: Sequence[Size], number: float, dtype: torch.dtype) -> Value:
    return map_(shape, lambda *_: scalars.const(number, dtype))


def identity(combine: str, dtype: torch.dtype) -> Expr:
    """The element that changes nothing when it is combined with another."""
    if combine in ("add", "mul"):
        return scalars.const(combine == "mul", dtype)
    if dtype.is_floating_point:
        return scalars.const(torch.inf if combine == "min" else -torch.inf, dtype)
    limits = torch.iinfo(dtype)
    return scalars.const(limits.max if combine == "min" else limits.min, dtype)


def combined(combine: str, total: Expr, term: Expr) -> Expr:
    if combine == "add" and term.op == "product":
        return apply("fma", *term.args, total)
    return apply(combine, total, term)


def reduce(combine: str, shape: Sequence[Size], length: Size, element: Element) -> Value:
    """Combine `element(*index, k)` over all `k` below `length`."""
    formula = Formula.of([*shape, length], element)
    dtype = formula.expr.dtype

    def spelled_out(*index: Size) -> Expr:
        total = identity(combine, dtype)
        for k in range(indices.typical(length)):
            total = combined(combine, total, formula.at([*index, k]))
        return total

    if 0 in shape:
        return full(shape, 0, dtype)
    if isinstance(length, int) and length <= MAX_UNROLLED:
        return map_(shape, spelled_out)
    return _once(graph.Reduce, [formula], [Value(tuple(shape), dtype)], combine=combine).outputs[0]


def scatter(
    base: Value,
    shape: Sequence[Size],
    put: Callable[..., tuple[Expr, Sequence[Size]]],
    combine: str | None = None,
) -> Value:
    """`put` gives the new element, and its index in `base`, for each point of the shape."""

    def element(*index: Size) -> Expr:
        new, place = put(*index)
        return scalars.make("put", base.dtype, (new, *map(scalars.lift, place)))

    formulas, output = [Formula.of(shape, element)], Value(base.shape, base.dtype)
    add(graph.Scatter(formulas=formulas, operands=[base], outputs=[output], combine=combine))
    return output


def concat(parts: Sequence[Value], axis: int) -> Value:
    """The parts have one type, and the same sizes on all other axes."""
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    output = Value(tuple(shape), parts[0].dtype)
    return _once(graph.Concat, [part.whole() for part in parts], [output], axis=axis).outputs[0]


def library(
    kernel: Kernel,
    operands: Sequence[tuple[Value, graph.Operand]],
    result: Value,
    options: Sequence[Size | float] = (),
    blocked: graph.Shape | None = None,
) -> Value:
    formulas, layouts = [x.whole() for x, _ in operands], tuple(layout for _, layout in operands)
    fields = {"kernel": kernel, "layouts": layouts, "options": tuple(options), "blocked": blocked}
    return _once(graph.Library, formulas, [result], **fields).outputs[0]


def check_each(shape: Sequence[Size], holds: Element, text: str, is_error: bool = True) -> None:
    formula = Formula.of(shape, holds)
    if formula.expr.is_false and not shape:
        raise Invalid(text, is_error)
    if not formula.expr.is_true:
        _once(graph.Check, [formula], [], reason=Reason(text, is_error))


def check(holds: Expr, text: str) -> None:
    """Stop where the model as written raises."""
    check_each([], lambda: holds, text)


def assume(holds: Expr, text: str) -> None:
    """Stop where the code that follows would be wrong, though the model may be valid."""
    check_each([], lambda: holds, text, is_error=False)


def reason_for(error: Exception) -> Reason:
    """Why the block that is being written cannot go on. An earlier guess may be at fault."""
    if Reason(GUESS, False) in [
        x.reason for x in _SCOPES[-1].block.nodes if isinstance(x, graph.Check)
    ]:
        return Reason(GUESS, is_error=False)
    if "on tensor with symbolic sizes" in str(error):  # as torch 2.11's matmul may say
        return Reason("an operator that needs a fixed size has one", is_error=False)
    return error.reason if isinstance(error, Invalid) else Reason(repr(error), is_error=True)


def fail(reason: Reason) -> None:
    add(graph.Check(formulas=[Formula((), scalars.const(False, scalars.BOOL))], reason=reason))


def seen_through(value: Value, index: Sequence[Size]) -> Expr:
    """An element, with the views that lead to it undone."""
    element = value.at(index)
    while element.op == "load" and is_view(element.data):
        element = element.data.node.formula.at(list(map(scalars.as_size, element.args)))
    return element


def is_view(value: Value) -> bool:
    """Whether each element is an element of another value, a constant or an index."""
    if not isinstance(value.node, graph.Map):
        return False
    expr = value.node.formula.expr
    return expr.loads == (expr,) or expr.op in ("const", "symbol") or _is_index(expr)


def _is_index(expr: Expr) -> bool:
    return expr.op == "polynomial" and not expr.loads


def read_integer(element: Expr, known: indices.Range | None = None) -> Size:
    """An element as a size or an index."""
    if element.op == "const" or element.op == "symbol" or _is_index(element):
        return int(element.data) if element.op == "const" else element
    element, memory = scalars.cast(element, scalars.I64), _SCOPES[-1].known
    if element not in memory:
        low, high = indices.bounds(element)
        known = known or indices.Range(low, high, min(high, indices.TYPICAL_SIZE))
        memory[element] = symbol = indices.symbol(known)
        add(graph.Let(formulas=[Formula((), element)], symbol=symbol))
    return memory[element]


def slot_like(shapes: Sequence[Sequence[Size | None]], dtype: torch.dtype) -> graph.Slot:
    """A slot for values of these shapes. None stands for a size that the slot cannot name."""
    columns = list(zip(*shapes, strict=True))
    free = tuple(i for i, sizes in enumerate(columns) if len({*sizes}) > 1 or None in sizes)
    shape = [indices.size_symbol() if i in free else sizes[0] for i, sizes in enumerate(columns)]
    return graph.Slot(tuple(shape), dtype, free=free)


def like(slot: graph.Slot) -> graph.Slot:
    return slot_like(
        [[None if i in slot.free else n for i, n in enumerate(slot.shape)]], slot.dtype
    )


def repeat(
    count: Size,
    initial: Sequence[Value],
    body: Callable[[Expr, list[graph.Slot]], tuple[Sequence[Value], Sequence[Value]]],
) -> list[Value]:
    """A loop of at least one step whose state keeps its shapes. `body` gives state and rows."""
    step, state = indices.counter(count), [slot_like([x.shape], x.dtype) for x in initial]
    with writing(Block()) as block:
        results, rows = body(step, state)
        block.results = list(results)
        collected = [collect(row, count) for row in rows]
    loop = graph.Loop(
        operands=list(initial),
        blocks=[block],
        outputs=[*map(like, state), *collected],
        step=step,
        count=count,
        trips=count,
        state=state,
    )
    return add(loop).outputs


def collect(row: Value, trips: Size) -> Value:
    rows = Value((trips, *row.shape), row.dtype)
    add(graph.Collect(formulas=[row.whole()], rows=rows))
    return rows
