"""Tree ensembles: every kind of split, vote and transform."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from onnx_fx.ops.ml import trees
from onnx_fx.ops.ml.forest import MODES
from onnx_fx.ops.ml.scores import TRANSFORMS
from tests.support.cases import assert_same
from tests.support.ml import check_ml, check_traced, floats, ml_model, run_ml
from tests.support.models import check_model, run_onnxruntime

VALUES = floats([-np.inf, -1, 0, 0.1, 1, 2, np.inf, np.nan])
X = np.random.default_rng(0).choice(VALUES, (200, 3))
WHOLE = np.where(VALUES[3] == X, 3, X)  # onnxruntime truncates a feature to look it up in a set
SIDES = floats([[-1], [1]])


def random_forest(seed, prefix="target", width=3, trees=5, thresholds=VALUES):
    """Uneven trees with every mode, and leaves with 1 to `width` votes."""
    rng = np.random.default_rng(seed)
    nodes, votes = [], []

    def grow(tree, depth):
        node = [tree, len(nodes), "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and rng.random() < 0.8:
            node[2:5] = MODES[rng.integers(6)], int(rng.integers(3)), float(rng.choice(thresholds))
            node[5:] = grow(tree, depth - 1), grow(tree, depth - 1), int(rng.integers(2))
        else:
            for column in rng.permutation(width)[: rng.integers(width) + 1]:
                votes.append([tree, node[1], int(column), rng.normal()])
        return node[1]

    for tree in range(trees):
        grow(2 * tree, 4)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*votes)])))


def stump(prefix, columns, weights):
    half = len(columns) // 2
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0, 0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0] * len(columns),
        f"{prefix}_nodeids": [1] * half + [2] * half,
        f"{prefix}_ids": columns,
        f"{prefix}_weights": weights,
    }


@pytest.mark.parametrize("opset", [1, 3])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("seed, aggregate", list(enumerate(["SUM", "AVERAGE", "MIN", "MAX"])))
def test_regressor(seed, aggregate, width, opset):
    options = {"n_targets": width, "aggregate_function": aggregate}
    options["base_values"] = [0.5] if width == 1 else None
    check_ml("TreeEnsembleRegressor", [X], opset, **random_forest(seed, width=width), **options)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, width):
    forest = random_forest(1, width=width, trees=1)
    forest["target_weights"] = (np.abs(forest["target_weights"]) % 1).tolist()
    check_ml("TreeEnsembleRegressor", [X], 3, **forest, n_targets=width, post_transform=transform)


@pytest.mark.parametrize("x", [X[:0], X.astype(np.float64)])
def test_other_inputs(x):
    check_ml("TreeEnsembleRegressor", [x], 3, **random_forest(2), n_targets=3)


@pytest.mark.parametrize("opset", [1, 3])
@pytest.mark.parametrize("base", [None, [0.1, -0.2, 0.3]])
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [9, 4, 6]}, {"classlabels_strings": ["a", "b", "c"]}]
)
@pytest.mark.parametrize("x", [X, np.nan_to_num(X).clip(-9, 9).astype(np.int64)])
def test_classifier(x, labels, base, opset):
    forest = random_forest(3, "class", trees=2)
    options = {"base_values": base, "post_transform": "SOFTMAX", **labels}
    check_ml("TreeEnsembleClassifier", [x], opset, **forest, **options)


@pytest.mark.parametrize(("op_type", "prefix"), [("Regressor", "target"), ("Classifier", "class")])
def test_deprecated_versions(op_type, prefix):
    """onnxruntime no longer loads them; they mean what version 3 does."""
    options = {"n_targets": 3} if prefix == "target" else {"classlabels_int64s": [1, 2, 3]}
    old, new = (
        ml_model(f"TreeEnsemble{op_type}", [X], opset, **random_forest(4, prefix), **options)
        for opset in (3, 5)
    )
    check_model(*new, lambda *_: run_onnxruntime(*old))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("weights", [[0.2, 0.7], [-0.2, 0.3]])
@pytest.mark.parametrize(
    ("column", "base"), [(0, None), (0, [0.05]), (0, [0.01, 0.05]), (1, None), (1, [0.05])]
)
def test_one_score_for_two_classes(column, base, weights, transform):
    options = {"base_values": base, "post_transform": transform, "classlabels_int64s": [5, 7]}
    check_ml(
        "TreeEnsembleClassifier", [SIDES], 3, **stump("class", [column] * 2, weights), **options
    )


def test_of_two_scores_the_higher_wins():
    """onnxruntime answers 1 for both rows, which is neither label."""
    tree = stump("class", [0, 1, 0, 1], [0.8, 0.2, 0.3, 0.7])
    results = run_ml("TreeEnsembleClassifier", [SIDES], 3, **tree, classlabels_int64s=[5, 7])
    assert_same(results, [np.array([5, 7]), floats([[0.8, 0.2], [0.3, 0.7]])])


def test_double_thresholds_stay_double():
    tree = stump("target", [0, 0], [1.0, 2.0])
    del tree["nodes_values"]
    tree["nodes_values_as_tensor"] = numpy_helper.from_array(np.array([0.1, 0, 0]))
    x = np.array([[0.1], [np.nextafter(0.1, 1)]])
    check_ml("TreeEnsembleRegressor", [x], 3, **tree, n_targets=1)


def test_thresholds_do_not_follow_half():
    tree = stump("target", [0, 0], [1.0, 2.0]) | {"nodes_values": [0.9999, 0, 0]}
    model, _ = ml_model("TreeEnsembleRegressor", [SIDES], 3, **tree, n_targets=1)
    result = onnx_fx.load(model).half()(torch.tensor([[0.999], [1.0]]).half())
    assert (result.dtype, result.tolist()) == (torch.float16, [[1.0], [2.0]])


def ensemble(seed, dtype, width=2):
    """Version 5, whose nodes may share their successors."""
    rng = np.random.default_rng(seed)
    count, leaves = 30, 12
    modes = rng.permutation(np.arange(count, dtype=np.uint8) % 7)
    sets = [[*rng.integers(-2, 4, rng.integers(1, 6)), np.nan] for _ in modes[modes == 6]]
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": rng.choice(VALUES[1:6], count).astype(dtype),
        "leaf_weights": rng.random(leaves).astype(dtype),
        "membership_values": np.concatenate(sets).astype(dtype),
    }
    attributes = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    for offset, side in enumerate(["true", "false"]):
        children = 2 * np.arange(count) + 3 + offset
        attributes[f"nodes_{side}leafs"] = (children >= count).astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(children < count, children, children % leaves)
    return attributes | {
        "n_targets": width,
        "tree_roots": [0, 1, 2],
        "nodes_featureids": rng.integers(3, size=count),
        "nodes_missing_value_tracks_true": rng.integers(2, size=count),
        "leaf_targetids": rng.integers(width, size=leaves),
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 4), (1, 0), (2, 0), (3, 0)])
def test_ensemble(aggregate, transform, width, dtype):
    options = {"aggregate_function": aggregate, "post_transform": transform}
    check_ml(
        "TreeEnsemble", [WHOLE.astype(dtype)], 5, **ensemble(aggregate, dtype, width), **options
    )


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("transform", "function"), [(1, torch.nn.Softmax(1)), (2, torch.sigmoid)])
def test_ensemble_transforms_as_specified(transform, function, width):
    """onnxruntime swaps these two, and skips them for one target."""
    trees = ensemble(0, np.float32, width)
    (raw,) = run_ml("TreeEnsemble", [X], 5, **trees)
    assert_same(run_ml("TreeEnsemble", [X], 5, **trees, post_transform=transform), [function(raw)])


def test_a_target_without_votes_has_its_base_value():
    """onnxruntime gives it 0."""
    tree = stump("target", [0, 1], [1.0, 2.0]) | {"n_targets": 2, "base_values": [0.5, 0.25]}
    assert_same(
        run_ml("TreeEnsembleRegressor", [SIDES], 3, **tree), [floats([[1.5, 0.25], [0.5, 2.25]])]
    )


def test_ensemble_in_half_precision():
    """onnxruntime has no kernel for it, but the same numbers in float32 take the same paths."""
    half, single = (
        ml_model("TreeEnsemble", [WHOLE.astype(dtype)], 5, **ensemble(0, dtype))
        for dtype in (np.float16, np.float32)
    )
    check_model(*half, lambda *_: [run_onnxruntime(*single)[0].astype(np.float16)], rtol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same number"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids holds -1"),
        ({"nodes_values": [0.0]}, "1 thresholds for 3 nodes"),
        ({"target_ids": [0, 1]}, "target_ids holds 1"),
        ({"n_targets": 2**40}, "columns"),
    ],
)
def test_broken_trees_are_refused(change, message):
    tree = stump("target", [0, 0], [1.0, 2.0]) | {"n_targets": 1} | change
    with pytest.raises(onnx_fx.ModelError, match=message):
        run_ml("TreeEnsembleRegressor", [SIDES], 3, **tree)


TRACED = {
    "TreeEnsembleRegressor": {"opset": 3, "n_targets": 3, **random_forest(5)},
    "TreeEnsembleClassifier": {"classlabels_int64s": [1, 2, 3], **random_forest(6, "class")},
    "TreeEnsemble": {"opset": 5, "aggregate_function": 3, **ensemble(1, np.float32)},
}


@pytest.mark.parametrize("op_type", TRACED)
def test_traced(op_type):
    check_traced(*ml_model(op_type, [X], **TRACED[op_type]))


@pytest.mark.slow
@pytest.mark.parametrize("op_type", TRACED)
def test_inductor(op_type):
    check_traced(*ml_model(op_type, [X], **TRACED[op_type]), backend="inductor")


@pytest.mark.parametrize("compiled", [False, True])
def test_without_the_kernel_a_large_batch_goes_in_parts(compiled, monkeypatch):
    monkeypatch.setattr(trees, "kernel_for", lambda *_: None)
    forest = random_forest(7, trees=300)
    x = np.tile(X, (15, 1))
    model, feeds = ml_model("TreeEnsembleRegressor", [x], 3, **forest, n_targets=3)
    module, parts, totals = onnx_fx.load(model), [], trees._totals
    monkeypatch.setattr(trees, "_totals", lambda x, *rest: parts.append(len(x)) or totals(x, *rest))
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    assert_same([run(torch.from_numpy(x))], run_onnxruntime(model, feeds))
    assert sum(parts) == len(x) > max(parts)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("function", ["SUM", "MIN", "MAX"])
def test_the_kernel_takes_many_rows(function, threads, monkeypatch, request):
    x = np.tile(X, (3, 1))
    attributes = random_forest(7, trees=20) | {"n_targets": 3, "aggregate_function": function}
    model, feeds = ml_model("TreeEnsembleRegressor", [x], 3, **attributes)
    module = onnx_fx.load(model)
    monkeypatch.delattr(trees, "_totals")
    if threads == 2:
        request.getfixturevalue("two_threads")
    for run in module, torch.compile(module, backend="aot_eager", fullgraph=True):
        assert_same([run(torch.from_numpy(x))], run_onnxruntime(model, feeds))


def test_the_kernel_reads_no_feature_that_is_missing():
    model, _ = ml_model("TreeEnsembleRegressor", [X], 3, **random_forest(7), n_targets=3)
    with pytest.raises(Exception, match="out of bounds"):
        onnx_fx.load(model)(torch.from_numpy(X[:, :1]))
