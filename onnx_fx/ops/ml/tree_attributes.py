"""From the attributes of the three tree operators to the tables that `forest` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_fx.errors import UnsupportedError
from onnx_fx.ops.ml import forest, scores
from onnx_fx.ops.ml.forest import check_range, integers
from onnx_fx.ops.registry import Exact

# In the order in which TreeEnsemble numbers them.
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
Ints = Sequence[int]
_NODE_LISTS = (
    *("nodes_treeids", "nodes_nodeids", "nodes_modes", "nodes_featureids"),
    *("nodes_truenodeids", "nodes_falsenodeids", "nodes_missing_value_tracks_true"),
)
HINTS = ("nodes_hitrates", "nodes_hitrates_as_tensor")


def ensemble(
    n_targets: int,
    tree_roots: Ints,
    nodes_modes: np.ndarray,
    nodes_featureids: Ints,
    nodes_splits: np.ndarray,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: np.ndarray,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: np.ndarray | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> dict[str, Any]:
    modes, weights = nodes_modes.ravel(), leaf_weights.ravel()
    count = len(modes)

    def branch(children: Ints, are_leaves: Ints) -> np.ndarray:
        positions = integers(children, count, "a list of branches")
        is_leaf = integers(are_leaves, count, "a list of leaf flags") != 0
        check_range(positions[is_leaf], len(weights), "a list of branches")
        check_range(positions[~is_leaf], count, "a list of branches")
        return positions + count * is_leaf

    nodes = forest.split_nodes(
        modes,
        integers(nodes_featureids, count, "nodes_featureids"),
        nodes_splits.ravel(),
        branch(nodes_truenodeids, nodes_trueleafs),
        branch(nodes_falsenodeids, nodes_falseleafs),
        nodes_missing_value_tracks_true,
    )
    nodes = forest.with_leaves(nodes, len(weights))
    members = np.empty(0) if membership_values is None else membership_values.ravel()
    nodes = forest.with_sets(nodes, np.flatnonzero(modes == forest.MEMBER), members)
    targets = integers(leaf_targetids, len(weights), "leaf_targetids")
    check_range(targets, scores.checked_width(n_targets), "leaf_targetids")
    roots = check_range(np.array(tree_roots, np.int64), count, "tree_roots")
    is_leaf = np.arange(count + len(weights)) >= count
    votes = np.flatnonzero(is_leaf), targets, weights
    return forest.tables(nodes, roots, is_leaf, votes, n_targets) | {
        "aggregate_function": AGGREGATES[aggregate_function],
        "post_transform": scores.TRANSFORMS[post_transform],
    }


def _numbers(attributes: dict[str, Any], name: str) -> np.ndarray:
    """Take out a list of floats, or the tensor that may stand for it to keep double precision."""
    listed, tensor = attributes.pop(name, []), attributes.pop(f"{name}_as_tensor", None)
    if listed and tensor is not None:
        raise ValueError(f"both {name} and {name}_as_tensor are given")
    return np.array(listed, np.float32) if tensor is None else tensor.ravel()


def _listed(
    attributes: dict[str, Any], prefix: str, width: int
) -> tuple[forest.ListedNodes, tuple[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """The nodes, votes and base values. The two operators differ in the `prefix` of the votes."""
    thresholds, base = _numbers(attributes, "nodes_values"), _numbers(attributes, "base_values")
    weights = _numbers(attributes, f"{prefix}_weights")
    trees, leaves, columns = (
        integers(attributes.pop(name, []), len(weights), name)
        for name in (f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    )
    lists = [attributes.pop(name, []) for name in _NODE_LISTS]
    for name in attributes.keys() - set(HINTS):
        raise UnsupportedError(f"the attribute {name!r} is not known")
    listed = forest.ListedNodes(thresholds, *lists)
    check_range(columns, scores.checked_width(width), f"{prefix}_ids")
    return listed, (listed.positions(trees, leaves), columns, weights), base


def _base(given: np.ndarray, width: int) -> np.ndarray:
    if len(given) not in (0, width):
        raise ValueError(f"there are {len(given)} base values for {width} columns")
    return np.pad(given, (0, width - len(given))).view(Exact)


def regressor(
    n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **lists: Any
) -> dict[str, Any]:
    listed, votes, base = _listed(lists, "target", n_targets)
    return forest.tables(listed.nodes, listed.roots, listed.is_leaf, votes, n_targets) | {
        "base": _base(base, n_targets),
        "aggregate_function": aggregate_function,
        "post_transform": post_transform,
    }


def classifier(
    classlabels_int64s: Ints = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> dict[str, Any]:
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    count = width = len(labels)
    listed, votes, base = _listed(lists, "class", count)
    leaves, columns, weights = votes
    result = {"labels": labels, "post_transform": post_transform, "like": np.empty(0, np.float32)}
    if count == 2 and len(np.unique(columns)) == 1:
        # Exporters write one score for two classes: a probability, or a margin if any is negative.
        result["cutoff"] = 0.5 if (weights >= 0).all() else 0.0
        if columns[0] == 0 and len(base) < 2:
            count = width = 1
        else:
            base = np.pad(base, (0, max(0, 2 - len(base))))
            base[1 - columns[0]] = 0
    elif count == 2 and len(base) == 1:
        base = np.pad(base, (0, 1))
    elif not len(base) and (weights <= 0).any() and len(weights) < count * listed.is_leaf.sum():
        # A class that no tree voted for cannot win, although its 0 may be the highest score.
        counts = leaves, columns + count, np.ones_like(weights)
        votes, width = tuple(map(np.concatenate, zip(votes, counts))), 2 * count  # type: ignore[assignment]
    result["base"] = _base(base, count)
    return forest.tables(listed.nodes, listed.roots, listed.is_leaf, votes, width) | result
