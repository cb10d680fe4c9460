"""Lay out the trees of an ensemble as tables, once, at load.

Every node compares one feature with one threshold, and has a successor for each of the four
outcomes: missing, greater, less and equal. That covers every kind of split. A leaf is its own
successor, so all rows can take the same number of steps through all trees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_fx.ops.registry import Exact

# In the order in which TreeEnsemble numbers them.
MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
MEMBER = MODES.index("BRANCH_MEMBER")
_MISSING, _GREATER, _LESS, _EQUAL = range(4)
# For each mode and outcome, whether the condition holds.
_HOLDS = np.array(
    [
        [0, 0, 1, 1],
        [0, 0, 1, 0],
        [0, 1, 0, 1],
        [0, 1, 0, 0],
        [0, 0, 0, 1],
        [1, 1, 1, 0],
        [0, 0, 0, 1],
    ],
    dtype=bool,
)


@dataclass
class Nodes:
    features: np.ndarray
    thresholds: np.ndarray
    successors: np.ndarray  # four to a node


def integers(values: Sequence[int] | np.ndarray, count: int, name: str) -> np.ndarray:
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, but should have {count}")
    return np.array(values, np.int64)


def check_range(values: np.ndarray, count: float, name: str) -> np.ndarray:
    if len(outside := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{name} holds {outside[0]}, which is out of range")
    return values


def split_nodes(
    modes: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    if_true: np.ndarray,
    if_false: np.ndarray,
    missing_is_true: Sequence[int],
) -> Nodes:
    count = len(modes)
    if len(thresholds) != count:
        raise ValueError(f"there are {len(thresholds)} thresholds for {count} nodes")
    holds = _HOLDS[modes]
    # Nothing compares with NaN, but that does not make the feature a missing one.
    is_nan = np.isnan(thresholds) & (modes != MEMBER)
    holds[is_nan] = holds[is_nan, :1]
    if len(missing_is_true):
        holds[:, _MISSING] |= integers(missing_is_true, count, "the list of missing tracks") != 0
    successors = np.where(holds, if_true[:, None], if_false[:, None])
    check_range(features, np.inf, "nodes_featureids")
    return Nodes(features, np.where(is_nan, 0, thresholds).astype(thresholds.dtype), successors)


def with_leaves(nodes: Nodes, count: int) -> Nodes:
    own = len(nodes.features) + np.arange(count)
    return Nodes(
        np.pad(nodes.features, (0, count)),
        np.pad(nodes.thresholds, (0, count)),
        np.concatenate([nodes.successors, np.repeat(own[:, None], 4, 1)]),
    )


def with_sets(nodes: Nodes, tests: np.ndarray, members: np.ndarray) -> Nodes:
    """Make each test of membership a binary search. In `members`, NaN ends each test's set."""
    ends = np.flatnonzero(np.isnan(members))
    sets = np.split(members, ends + 1)
    sets = sets if len(sets[-1]) else sets[:-1]
    if len(sets) != len(tests):
        raise ValueError(f"there are {len(sets)} sets for {len(tests)} tests of membership")
    added: list[tuple[int, Any, list[int]]] = []

    def search(values: np.ndarray, feature: int, inside: int, outside: int) -> int:
        if not len(values):
            return outside
        middle = len(values) // 2
        less = search(values[:middle], feature, inside, outside)
        greater = search(values[middle + 1 :], feature, inside, outside)
        added.append((feature, values[middle], [outside, greater, less, inside]))
        return len(nodes.features) + len(added) - 1

    for test, values in zip(tests, sets):
        row = nodes.successors[test]
        values = np.unique(values[~np.isnan(values)])
        row[_GREATER:] = search(values, nodes.features[test], row[_EQUAL], row[_LESS])
        nodes.thresholds[test] = 0
    if not added:
        return nodes
    features, thresholds, successors = zip(*added)
    return Nodes(
        np.concatenate([nodes.features, features]),
        np.concatenate([nodes.thresholds, np.array(thresholds, nodes.thresholds.dtype)]),
        np.concatenate([nodes.successors, successors]),
    )


def _depth(successors: np.ndarray, is_leaf: np.ndarray) -> int:
    """The most steps to a leaf, found by taking away the nodes without a parent, level by level."""
    parents = np.bincount(successors[~is_leaf].ravel(), minlength=len(is_leaf))
    level, depth = np.flatnonzero((parents == 0) & ~is_leaf), 0
    while len(level):
        reached, counts = np.unique(successors[level], return_counts=True)
        parents[reached] -= counts
        level, depth = reached[(parents[reached] == 0) & ~is_leaf[reached]], depth + 1
    if parents.any():
        raise ValueError("the nodes form a cycle, which no tree has")
    return depth


def tables(
    nodes: Nodes,
    roots: np.ndarray,
    is_leaf: np.ndarray,
    votes: tuple[np.ndarray, np.ndarray, np.ndarray],
    width: int,
) -> dict[str, Any]:
    """The attributes of the operators in `trees`.

    `votes` are the leaves, the columns that they add to and their weights. Every leaf gets as many
    votes as the one with the most; those that fill up go to an extra column at `width`.
    """
    count = len(nodes.features)
    is_leaf = np.pad(is_leaf, (0, count - len(is_leaf)))
    # Leaves come first, so that the tables of votes need no rows for other nodes.
    order = np.argsort(~is_leaf, kind="stable")
    renamed = np.argsort(order)
    counted = np.flatnonzero(is_leaf[votes[0]])
    counted = counted[np.argsort(renamed[votes[0][counted]], kind="stable")]
    leaves = renamed[votes[0][counted]]
    slots = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    columns = np.full((is_leaf.sum(), slots.max(initial=0) + 1), width)
    weights = np.zeros(columns.shape, np.result_type(votes[2], np.float32))
    columns[leaves, slots], weights[leaves, slots] = votes[1][counted], votes[2][counted]
    return {
        "roots": renamed[roots],
        "features": nodes.features[order],
        "thresholds": nodes.thresholds[order].view(Exact),
        "successors": renamed[nodes.successors[order]].ravel(),
        "columns": columns,
        "weights": weights.view(Exact),
        "depth": _depth(nodes.successors, is_leaf),
        "width": width,
    }


class ListedNodes:
    """The nodes of the older operators, which name each by its tree and its number in the tree."""

    def __init__(
        self,
        thresholds: np.ndarray,
        nodes_treeids: Sequence[int],
        nodes_nodeids: Sequence[int],
        nodes_modes: Sequence[str],
        nodes_featureids: Sequence[int],
        nodes_truenodeids: Sequence[int],
        nodes_falsenodeids: Sequence[int],
        nodes_missing_value_tracks_true: Sequence[int] = (),
    ) -> None:
        count = len(nodes_treeids)
        trees = np.array(nodes_treeids, np.int64)
        numbers = integers(nodes_nodeids, count, "nodes_nodeids")
        self._trees, self._numbers = np.unique(trees), np.unique(numbers)
        self._keys, self._positions = np.unique(self._key(trees, numbers), return_index=True)
        if len(self._keys) != count:
            raise ValueError("two nodes of a tree have the same number")
        by_name = {"LEAF": -1} | {name: mode for mode, name in enumerate(MODES)}
        modes = integers([by_name[name] for name in nodes_modes], count, "nodes_modes")
        self.is_leaf = modes < 0
        splits = ~self.is_leaf
        branches = np.arange(count), np.arange(count)
        for positions, named in zip(branches, (nodes_truenodeids, nodes_falsenodeids)):
            children = integers(named, count, "a list of branches")
            positions[splits] = self.positions(trees[splits], children[splits])
        features = integers(nodes_featureids, count, "nodes_featureids") * splits
        self.nodes = split_nodes(
            modes, features, thresholds, *branches, nodes_missing_value_tracks_true
        )
        orphans = np.setdiff1d(np.arange(count), self.nodes.successors[splits])
        self.roots = np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])

    def _key(self, trees: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """One integer for each pair. Ranks stand for the numbers, which may be of any size."""
        ranks = np.searchsorted(self._trees, trees), np.searchsorted(self._numbers, numbers)
        known = np.isin(trees, self._trees) & np.isin(numbers, self._numbers)
        return np.where(known, ranks[0] * len(self._numbers) + ranks[1], -1)

    def positions(self, trees: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        keys = self._key(trees, numbers)
        places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        if len(absent := np.flatnonzero(self._keys[places] != keys)):
            raise ValueError(f"tree {trees[absent[0]]} has no node {numbers[absent[0]]}")
        return self._positions[places]
