"""Where each operator leaves the batch.

A rule writes the node again for a batch, and returns its results. They may have more or fewer axes
of size 1 than the node's. An operator without a rule must take the batch on its first axis, which
`checking.py` then puts to the test.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching.rows import FIRST, Builder, Layout, Rows
from onnx_fx.frontend.conversion.attributes import schema_of


@dataclass(frozen=True)
class Call:
    node: ir.Node
    inputs: list[Any]  # Rows, or None where omitted
    shapes: list[tuple[int, ...]]  # of the results, for one row

    def integers(self, name: str, position: int) -> list[int] | None:
        """An attribute, or the input that replaced it."""
        if name in self.node.attributes:
            return list(self.node.attributes[name].as_ints())
        given = self.inputs[position] if position < len(self.inputs) else None
        return None if given is None else given.integers

    def axis(self, default: int) -> int:
        return self.node.attributes.get_int("axis", default) % self.inputs[0].rank

    def results(self, values: Sequence[ir.Value], layout: Layout, extra: int = 0) -> list[Rows]:
        """`extra` is the number of axes of size 1 that the results have gained in front."""
        shapes = [(1,) * extra + shape or (1,) for shape in self.shapes]
        return [Rows(value, shape, layout) for value, shape in zip(values, shapes)]


Rule = Callable[[Builder, Call], list[Rows]]
# Each rule, and the positions of the inputs that may hold a batch. None stands for all.
RULES: dict[str, tuple[Rule, Collection[int] | None]] = {}


def rule(names: str, batched: Collection[int] | None = (0,)) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), (function, batched)))
        return function

    return register


def first_axis(b: Builder, call: Call) -> list[Rows]:
    inputs = [b.moved(x, FIRST) if x and x.layout else x for x in call.inputs]
    return call.results(b.again(inputs), FIRST)


@rule("Attention GridSample", None)
def first_axis_of_all(b: Builder, call: Call) -> list[Rows]:
    near = next(x for x in call.inputs if x and x.layout)
    count = 3 if call.node.op_type == "Attention" else 2
    inputs = [b.placed(x, FIRST, near) for x in call.inputs[:count]]
    return first_axis(b, replace(call, inputs=[*inputs, *call.inputs[count:]]))


@rule(
    "Bernoulli Compress DynamicQuantizeLinear Multinomial NonMaxSuppression NonZero "
    "RandomNormalLike RandomUniformLike RoiAlign MaxRoiPool Unique",
    None,
)
def refuse(b: Builder, call: Call) -> list[Rows]:
    raise UnsupportedError("mixes the rows, is random, or has a size that depends on their values")


def _size_at(x: Rows, axis: int, rank: int) -> int:
    return ((1,) * (rank - x.rank) + x.shape)[axis]


def broadcast(
    b: Builder, inputs: list[Any], shape: tuple[int, ...], busy: Collection[int] = ()
) -> tuple[list[Any], Layout, int]:
    """Operands that broadcast to `shape`, the result's layout, and the axes that it has gained."""
    rank, batched = len(shape), [x for x in inputs if x and x.layout]
    layouts = [x.at._replace(axis=x.at.axis + rank - x.rank) for x in batched]
    for layout in (layout for layout in layouts if layout.axis not in busy):
        if all(_size_at(x, layout.axis, rank) == shape[layout.axis] for x in batched):
            return [x and _operand(b, x, layout, rank, batched[0]) for x in inputs], layout, 0
    return [x and b.with_new_first_axis(x, rank) for x in inputs], FIRST, 1


def _operand(b: Builder, x: Rows, layout: Layout, rank: int, near: Rows) -> Rows:
    if x.layout is None and _size_at(x, layout.axis, rank) == 1:
        return x
    x = x if layout.axis >= rank - x.rank else b.raised(x, rank)
    return b.placed(x, layout._replace(axis=layout.axis - rank + x.rank), near)


@rule(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater "
    "GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max "
    "Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor",
    None,
)
def elementwise(b: Builder, call: Call) -> list[Rows]:
    if b.opset < 7:  # where operands line up by an attribute, or by channel
        return first_axis(b, call)
    inputs, layout, extra = broadcast(b, call.inputs, call.shapes[0] or (1,))
    return call.results(b.again(inputs), layout, extra)


@rule("CastLike", None)
@rule("SequenceAt")
def same_layout(b: Builder, call: Call) -> list[Rows]:
    return [replace(call.inputs[0], value=b.again(call.inputs)[0], shape=call.shapes[0] or (1,))]


@rule("MatMul MatMulInteger", (0, 1))
def matmul(b: Builder, call: Call) -> list[Rows]:
    left, right, *others = call.inputs
    shape, rank = call.shapes[0], len(call.shapes[0])
    if right.layout is None and right.rank <= 2:
        return along(b, call, [left.rank - 1])
    if min(left.rank, right.rank) < 2:
        raise UnsupportedError("multiplies by a vector")
    inputs, layout, extra = broadcast(b, [left, right], shape, (rank - 2, rank - 1))
    return call.results(b.again([*inputs, *others]), layout, extra)


@rule("Gemm", (0, 2))
def gemm(b: Builder, call: Call) -> list[Rows]:
    x, weight, *added = call.inputs
    near = next(x for x in call.inputs if x and x.layout)
    axis = call.node.attributes.get_int("transA", 0)
    layout = Layout(0, bool(x.layout and x.layout == (axis, True)))
    added = [c and _operand(b, c, layout, 2, near) for c in added]
    x = b.placed(x, layout._replace(axis=axis), near)
    return call.results(b.again([x, weight, *added]), layout)


@rule("Einsum", None)
def einsum(b: Builder, call: Call) -> list[Rows]:
    equation = call.node.attributes["equation"].as_string().replace(" ", "")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = "..." * ("..." in operands) + "".join(once)
    label = next(c for c in "zyxwvutsrqponmlkjihgfedcba" if c not in equation)
    terms = [label * bool(x.layout) + term for x, term in zip(call.inputs, operands.split(","))]
    inputs = [b.with_new_first_axis(x, x.rank) for x in call.inputs]
    return call.results(b.again(inputs, equation=f"{','.join(terms)}->{label}{result}"), FIRST, 1)


def along(
    b: Builder,
    call: Call,
    busy: Collection[int],
    count: int = 1,
    axes_at: int | None = None,
    dropped: bool = False,
) -> list[Rows]:
    """An operator that works along the busy axes of its first `count` inputs, and may drop them.

    `axes_at` is the position of the input that names them, where no attribute does.
    """
    data, others = call.inputs[:count], call.inputs[count:]
    if inputs := b.aligned(data, busy):
        layout = inputs[0].at
        axis = layout.axis - dropped * sum(other < layout.axis for other in busy)
        return call.results(b.again([*inputs, *others]), layout._replace(axis=axis))
    near = next(x for x in data if x.layout)
    inputs = [b.placed(b.raised(x, x.rank + 1), FIRST, near) for x in data]
    shifted, changes = [axis + 1 for axis in busy], dict[str, Any]()
    formal = _attribute_names(call.node, b.opset)
    if "axis" in formal or "axes" in formal:
        changes = {"axis": min(shifted)} if "axis" in formal else {"axes": shifted}
    elif axes_at is not None:
        others += [None] * (axes_at + 1 - len(call.inputs))
        others[axes_at - count] = b.constant(shifted)
    return call.results(b.again([*inputs, *others], **changes), FIRST, 1)


def _attribute_names(node: ir.Node, opset: int) -> Collection[str]:
    schema = schema_of(node.domain, node.op_type, opset)
    return schema.attributes if schema else ()


@rule("Hardmax LogSoftmax Softmax")
def softmax(b: Builder, call: Call) -> list[Rows]:
    rank = call.inputs[0].rank
    return along(b, call, [call.axis(-1)] if b.opset >= 13 else range(call.axis(1), rank))


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def norm(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, range(call.axis(-1), call.inputs[0].rank))


@rule("LpNormalization Split TopK")
def one_axis(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, [call.axis(0 if call.node.op_type == "Split" else -1)])


@rule("CumSum")
def cumulative_sum(b: Builder, call: Call) -> list[Rows]:
    return along(
        b, call, [axis % call.inputs[0].rank for axis in call.inputs[1].integers], axes_at=1
    )


@rule("QuantizeLinear DequantizeLinear")
def quantise(b: Builder, call: Call) -> list[Rows]:
    is_whole = set(call.inputs[1].shape) <= {1}
    return along(b, call, [] if is_whole else [call.axis(1)])


@rule("Trilu")
def triangle(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, range(call.inputs[0].rank)[-2:])


@rule("ArgMax ArgMin SplitToSequence")
def one_axis_dropped(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, [call.axis(0)], dropped=len(call.shapes[0]) < call.inputs[0].rank)


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
def reduce(b: Builder, call: Call) -> list[Rows]:
    rank, attributes = call.inputs[0].rank, call.node.attributes
    every = range(0 if attributes.get_int("noop_with_empty_axes") else rank)
    axes = [axis % rank for axis in call.integers("axes", 1) or every]
    return along(b, call, axes, axes_at=1, dropped=not attributes.get_int("keepdims", 1))


@rule("LSTM GRU RNN", (0, 4, 5, 6))
def recurrent(b: Builder, call: Call) -> list[Rows]:
    axis = 1 - call.node.attributes.get_int("layout", 0)
    near = next(x for x in call.inputs if x and x.layout)
    axes = {0: axis, 4: 0, 5: axis, 6: axis}
    inputs = [
        b.placed(x, Layout(axes[i]), near) if x and i in axes else x
        for i, x in enumerate(call.inputs)
    ]
    y, *states = call.results(b.again(inputs), Layout(axis))
    return [replace(y, layout=Layout(2 * axis)), *states]
