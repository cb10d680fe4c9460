"""Where each operator leaves the batch.

A rule writes the node again for a batch, and returns its results. They may have more or fewer axes
of size 1 than the node's. It must be right for all sizes that the shapes allow: sizes that are
not equal there may still be equal in a call. An operator without a rule cannot take a batch.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching.rows import FIRST, Builder, Layout, Rows, Shape, are_numbers
from onnx_fx.frontend.conversion.attributes import schema_of
from onnx_fx.ops.registry import is_standard, is_supplied

NO_RULE = (
    "has no rule for a batch: it may mix the rows, or have a size that depends on their values"
)


@dataclass(frozen=True)
class Call:
    node: ir.Node
    inputs: list[Any]  # Rows, or None where omitted
    shapes: list[Shape]  # of the results, for one row

    def elements(self, name: str, position: int) -> list[Any] | None:
        """An attribute, or the input that replaced it. None if it is omitted."""
        if name in self.node.attributes:
            given = self.node.attributes[name].value
            return list(given) if isinstance(given, Sequence) else [given]
        x = self.inputs[position] if position < len(self.inputs) else None
        if x is not None and x.elements is None:
            raise UnsupportedError(f"takes its {name} from an input whose length may vary")
        return x and x.elements

    def integers(self, name: str, position: int) -> list[int] | None:
        """Likewise, for what must be the same in every call."""
        if not are_numbers((found := self.elements(name, position)) or ()):
            raise UnsupportedError(f"takes its {name} from an input whose values may vary")
        return found

    def axis(self, default: int) -> int:
        return self.node.attributes.get_int("axis", default) % self.inputs[0].rank

    def results(self, values: Sequence[ir.Value], layout: Layout, extra: int = 0) -> list[Rows]:
        """`extra` is the number of axes of size 1 that the results have gained in front."""
        shapes = [(1,) * extra + shape or (1,) for shape in self.shapes]
        return [Rows(value, shape, layout) for value, shape in zip(values, shapes)]


Rewrite = Callable[[Builder, Call], list[Rows]]


class Rule(NamedTuple):
    rewrite: Rewrite
    # The inputs that may hold a batch, or None for all. Their values decide no size.
    batched: Collection[int] | None

    def takes_batch(self, position: int) -> bool:
        return self.batched is None or position in self.batched


_RULES: dict[tuple[str, str], Rule] = {}
_ML = "ai.onnx.ml"


def rule(
    names: str, batched: Collection[int] | None = (0,), domain: str = ""
) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        _RULES.update({(domain, name): Rule(function, batched) for name in names.split()})
        return function

    return register


def rule_for(node: ir.Node) -> Rule | None:
    domain = node.domain.removeprefix("ai.onnx") and node.domain
    is_ours = not is_supplied(node) if domain else is_standard(node, node.op_type)
    return _RULES.get((domain, node.op_type)) if is_ours else None


def first_axis(b: Builder, call: Call) -> list[Rows]:
    inputs = [b.moved(x, FIRST) if x and x.layout else x for x in call.inputs]
    return call.results(b.again(inputs), FIRST)


@rule(
    "AveragePool Col2Im Conv ConvInteger ConvTranspose Crop DepthToSpace GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool GroupNormalization ImageScaler InstanceNormalization LRN LpPool "
    "QLinearConv STFT SpaceToDepth AffineGrid"
)
@rule("DeformConv", (0, 2, 4))
@rule("RotaryEmbedding", range(4))
@rule(
    "BiasGelu BiasSplitGelu FastGelu GroupNorm MatMulBnb4 MatMulNBits NhwcConv NhwcMaxPool "
    "QLinearAveragePool QLinearConv QLinearGlobalAveragePool",
    domain=MICROSOFT,
)
@rule("Attention", (0, 3, 5), MICROSOFT)
@rule("BiasAdd", (0, 2), MICROSOFT)
@rule("EmbedLayerNormalization", (0, 1, 7, 8), MICROSOFT)
@rule("FusedConv", (0, 3), MICROSOFT)
@rule("GatherBlockQuantized", (1,), MICROSOFT)
@rule("GroupQueryAttention", (*range(6), 9, 10), MICROSOFT)
@rule("MultiHeadAttention", (0, 1, 2, 4, 5, 6, 7), MICROSOFT)
@rule("RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization", (0, 1), MICROSOFT)
@rule("SkipGroupNorm", (0, 3), MICROSOFT)
@rule(
    "ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer SVMClassifier "
    "SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    domain=_ML,
)
@rule("FeatureVectorizer", None, _ML)
def on_rows(b: Builder, call: Call) -> list[Rows]:
    """An operator whose definition makes the first axis a batch."""
    first, *others = [x for x in call.inputs if x and x.layout]
    if first.rank < 2 or any(x.shape[0] != first.shape[0] for x in others):
        raise UnsupportedError("has inputs whose first axis is not certain to be its batch")
    return first_axis(b, call)


@rule("BatchNormalization MaxPool")
def on_rows_without_more_results(b: Builder, call: Call) -> list[Rows]:
    """Statistics are over all rows, and indices count through them."""
    node = call.node
    is_training = node.attributes.get_int("training_mode") or (
        node.op_type == "BatchNormalization" and any(value.name for value in node.outputs[1:])
    )
    if is_training or any(map(graphs.is_used, node.outputs[1:])):
        raise UnsupportedError("has results that run over all rows")
    return on_rows(b, call)


@rule("Attention GridSample", None)
@rule("GridSample", None, MICROSOFT)
def on_rows_of_all(b: Builder, call: Call) -> list[Rows]:
    near = next(x for x in call.inputs if x and x.layout)
    count = 3 if call.node.op_type == "Attention" else 2
    inputs = [b.placed(x, FIRST, near) for x in call.inputs[:count]] + call.inputs[count:]
    if inputs[3:] and inputs[3] and inputs[3].layout:  # a mask broadcasts from the right
        inputs[3] = b.raised(inputs[3], 4)
        if inputs[3].shape[0] != inputs[0].shape[0]:
            raise UnsupportedError("has a mask whose first axis is not certain to be its batch")
    return first_axis(b, replace(call, inputs=inputs))


@rule("DFT OneHot")
@rule("QLinearConcat", None, MICROSOFT)
@rule("QLinearSoftmax", domain=MICROSOFT)
@rule("OneHotEncoder", domain=_ML)
def off_first_axis(b: Builder, call: Call) -> list[Rows]:
    """An operator that works along one axis of its result, which must not be the first."""
    if call.node.op_type == "DFT":
        (axis,) = call.integers("axis", 2) or [1 if b.opset < 20 else -2]
    else:
        axis = call.node.attributes.get_int("axis", -1)
    if axis % len(call.shapes[0]) == 0:
        raise UnsupportedError("works along its first axis")
    return first_axis(b, call)


def _size_at(x: Rows, axis: int, rank: int) -> int:
    return ((1,) * (rank - x.rank) + x.shape)[axis]


def _fits(x: Rows, axis: int, shape: Shape) -> bool:
    """Whether the operand is certain to fill the axis, or to serve all of it for all rows."""
    size = _size_at(x, axis, len(shape))
    return size == shape[axis] or (size == 1 and x.layout is None)


def broadcast(
    b: Builder, inputs: list[Any], shape: Shape, busy: Collection[int] = ()
) -> tuple[list[Any], Layout, int]:
    """Operands that broadcast to `shape`, the result's layout, and the axes that it has gained."""
    rank, batched = len(shape), [x for x in inputs if x and x.layout]
    layouts = [x.at._replace(axis=x.at.axis + rank - x.rank) for x in batched]
    for layout in (layout for layout in layouts if layout.axis not in busy):
        if all(_fits(x, layout.axis, shape) for x in inputs if x):
            return [x and _operand(b, x, layout, rank, batched[0]) for x in inputs], layout, 0
    return [x and b.with_new_first_axis(x, rank) for x in inputs], FIRST, 1


def _operand(b: Builder, x: Rows, layout: Layout, rank: int, near: Rows) -> Rows:
    if x.layout is None and _size_at(x, layout.axis, rank) == 1:
        return x
    x = x if layout.axis >= rank - x.rank else b.raised(x, rank)
    return b.placed(x, layout._replace(axis=layout.axis - rank + x.rank), near)


@rule(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater "
    "GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max "
    "Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor",
    None,
)
@rule("Affine Clip Dropout Expm1 Log1p ParametricSoftplus Scale ScaledTanh")
@rule("Gelu QLinearLeakyRelu QLinearSigmoid QuickGelu", domain=MICROSOFT)
@rule("QLinearAdd QLinearMul", (0, 3), MICROSOFT)
@rule("QLinearWhere", (0, 1, 4), MICROSOFT)
@rule("Binarizer LabelEncoder", domain=_ML)
def elementwise(b: Builder, call: Call) -> list[Rows]:
    if b.opset < 7:  # where operands line up by an attribute, or by channel
        if any(x.shape != (call.shapes[0] or (1,)) for x in call.inputs if x and x.layout):
            raise UnsupportedError("broadcasts a row's data, which needs opset 7")
        return first_axis(b, call)
    inputs, layout, extra = broadcast(b, call.inputs, call.shapes[0] or (1,))
    return call.results(b.again(inputs), layout, extra)


@rule("CastLike", None)
@rule("SequenceAt")
def same_layout(b: Builder, call: Call) -> list[Rows]:
    return [replace(call.inputs[0], value=b.again(call.inputs)[0], shape=call.shapes[0] or (1,))]


@rule("MatMul MatMulInteger", (0, 1))
@rule("QLinearMatMul", (0, 3))
@rule("FusedMatMul TransposeMatMul", (0, 1), MICROSOFT)
def matmul(b: Builder, call: Call) -> list[Rows]:
    inputs, second = list(call.inputs), 3 if call.node.op_type == "QLinearMatMul" else 1
    left, right, attributes = inputs[0], inputs[second], call.node.attributes
    shape, rank = call.shapes[0], len(call.shapes[0])
    if attributes.get_int("transBatchA") or attributes.get_int("transBatchB"):
        raise UnsupportedError("moves its first axis")
    if right.layout is None and right.rank <= 2 and not attributes.get_int("transA"):
        return along(b, call, [left.rank - 1])
    if min(left.rank, right.rank) < 2:
        raise UnsupportedError("multiplies by a vector")
    (inputs[0], inputs[second]), layout, extra = broadcast(
        b, [left, right], shape, (rank - 2, rank - 1)
    )
    return call.results(b.again(inputs), layout, extra)


@rule("Gemm", (0, 2))
@rule("FusedGemm", (0, 2), MICROSOFT)
@rule("QGemm", domain=MICROSOFT)
def gemm(b: Builder, call: Call) -> list[Rows]:
    inputs, last = list(call.inputs), 6 if call.node.op_type == "QGemm" else 2
    near = next(x for x in inputs if x and x.layout)
    x, axis = b.raised(inputs[0], 2), call.node.attributes.get_int("transA", 0)
    layout = Layout(0, bool(x.layout and x.layout == (axis, True)))
    if inputs[last:] and inputs[last]:
        if not _fits(inputs[last], 0, call.shapes[0]):
            raise UnsupportedError("adds a value that may or may not be broadcast over its rows")
        inputs[last] = _operand(b, inputs[last], layout, 2, near)
    inputs[0] = b.placed(x, layout._replace(axis=axis), near)
    return call.results(b.again(inputs), layout)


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
        others[axes_at - count] = axes = b.constant(shifted)
        if call.node.op_type == "Slice" and others[0].value.dtype == ir.DataType.INT32:
            others[axes_at - count] = b.op("Cast", axes, to=ir.DataType.INT32.value)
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


@rule("MeanVarianceNormalization")
def mean_and_variance(b: Builder, call: Call) -> list[Rows]:
    if b.opset < 9:
        raise UnsupportedError("takes a batch only from opset 9")
    axes = call.integers("axes", 1) or [0, 2, 3]
    return along(b, call, [axis % call.inputs[0].rank for axis in axes])


@rule("CumProd CumSum")
def cumulative_sum(b: Builder, call: Call) -> list[Rows]:
    (axis,) = call.integers("axis", 1) or []
    return along(b, call, [axis % call.inputs[0].rank], axes_at=1)


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", domain=MICROSOFT)
def quantise(b: Builder, call: Call) -> list[Rows]:
    is_whole = set(call.inputs[1].shape) <= {1}
    return along(b, call, [] if is_whole else [call.axis(1)])


@rule("Trilu")
@rule("Trilu", domain=MICROSOFT)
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
