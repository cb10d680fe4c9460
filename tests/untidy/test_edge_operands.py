"""Wherever onnxruntime runs an operator at an edge, the module gives its result.

The edges are empty batches and other empty axes, operands of rank 0 and 1, and float16 near its
limits. By default each operator gets a seeded sample of them, and with `-m slow` many more.
"""

import itertools

import pytest
import torch

from tests.support import ordinary_nodes
from tests.support.edge_operands import EDGES, Oracle, compare, variants

_INTEGER_PRODUCTS = (
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "DynamicQuantizeMatMul"),
    *("MatMulIntegerToFloat", "QAttention", "QGemm"),
)
_UNCHECKED = (
    *("CausalConvWithState", "CenterCropPad", "GatherND", "LayerNormalization", "LinearAttention"),
    *("LinearClassifier", "LinearRegressor", "NonMaxSuppression", "SplitToSequence", "Inverse"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)


def _sizes(variant):
    return [x.size for x in variant.inputs if x is not None]


def _attributes(variant):
    return {attribute.name: attribute for attribute in variant.node.attributes}


def _has_no_reference(variant):
    """Whether onnxruntime's result is memory that it never wrote, random, or plainly wrong."""
    name, inputs, attributes = variant.node.op_type, variant.inputs, _attributes(variant)
    if name in _INTEGER_PRODUCTS or name in ("GRU", "LSTM", "RNN"):  # sums of no terms
        return 0 in _sizes(variant)[1:]
    if name in ("Concat", "QLinearConcat"):  # room for an empty input
        parts = inputs if name == "Concat" else inputs[2::3]
        axis = attributes["axis"].i
        return (
            any(not x.size and x.shape[axis] for x in parts) and parts[0].shape != parts[-1].shape
        )
    if name.endswith("Pool"):
        is_same = "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME")
        return is_same and "dilations" in attributes
    if name == "Attention" and not variant.node.domain:  # scores that it rounds to float16
        return inputs[0].dtype == "float16" and abs(inputs[0]).max() > 1
    if name == "Dropout":
        return len(inputs) == 3 and inputs[2].any()
    if name == "Range":  # a function body for float16, which keeps the operands' rank
        return inputs[0].dtype.itemsize == 2 and any(x.ndim for x in inputs)
    if name == "MeanVarianceNormalization":  # 0 / 0
        return inputs[0].ndim < 2
    # A scalar has no axis to index, nor one to normalise.
    return name in ("LogSoftmax", "NonZero") and inputs[0].ndim == 0


def _does_not_fit(variant):
    """Whether the operands contradict each other or the node, which onnxruntime overlooks."""
    if variant.node.op_type == "Attention":  # a cache of values for another batch than of keys
        return len({len(x) for x in variant.inputs[4:6] if x is not None and x.ndim}) > 1
    if variant.node.op_type not in _UNCHECKED:
        return False
    if variant.node.op_type in ("LinearClassifier", "LinearRegressor", "Inverse"):
        shape, usual = variant.inputs[0].shape, variant.node.inputs[0].shape
        return shape[1:] != usual[1:] and shape != usual[1:]
    pairs = zip(variant.inputs, variant.node.inputs)
    changed = [(new.shape, old.shape) for new, old in pairs if old is not None]
    batch = changed[0][1][:1]
    # An empty batch in all the inputs that have a batch is the one change that is sure to fit.
    fits = [new == ((0, *old[1:]) if old[:1] == batch else old) for new, old in changed]
    return not all(fits) and any(new != old for new, old in changed)


def _known_failure(variant):
    name, x = variant.node.op_type, variant.inputs[0]
    if name.startswith("Conv") and variant.has_weights and 0 in x.shape[2:]:
        return "a layer of torch's refuses an image without pixels"
    return None


KNOWN_FAILURES = [
    ("ConvTranspose", "empty", "a layer of torch's refuses an image without pixels"),
]


def pytest_generate_tests(metafunc):
    if "operator" in metafunc.fixturenames:
        found = ordinary_nodes.by_operator(metafunc.config)
        metafunc.parametrize("operator", found.values(), ids=list(found))


@pytest.fixture(scope="module")
def oracle():
    yield (oracle := Oracle())
    oracle.close()


def _check(oracle, nodes, edge, count, **options):
    """Up to `count` variants that onnxruntime runs, of a few times as many."""
    chosen = (
        variant
        for variant in variants(nodes, edge)
        if not (_has_no_reference(variant) or _does_not_fit(variant) or _known_failure(variant))
    )
    for variant in itertools.islice(chosen, 4 * count):
        try:
            count -= compare(oracle, variant, **options)
        except Exception as error:
            error.add_note(str(variant))
            raise
        if not count:
            return


def test_a_sample(operator, oracle):
    for edge in EDGES:
        _check(oracle, operator, edge, 2)


@pytest.mark.slow
def test_many(operator, oracle):
    for edge in EDGES:
        _check(oracle, operator, edge, 50)


@pytest.mark.slow
def test_an_empty_batch_compiled(operator, oracle):
    def compiled(module):
        torch.compiler.reset()
        return torch.compile(module, backend="aot_eager")

    _check(oracle, operator, "batch", 2, mode=compiled)


@pytest.mark.parametrize(
    ("name", "edge", "reason"),
    [pytest.param(*row, marks=pytest.mark.xfail(reason=row[2])) for row in KNOWN_FAILURES],
)
def test_a_known_failure(name, edge, reason, oracle, pytestconfig):
    for variant in variants(ordinary_nodes.by_operator(pytestconfig)[name], edge):
        if _known_failure(variant) == reason:
            compare(oracle, variant)
