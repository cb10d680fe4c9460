"""Tree ensembles: all rows step through all trees together. `forest` describes the tables."""

import torch
from torch import Tensor

from onnx_fx._torch.modes import is_exporting
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.ml import forest, ml_op, scores, tree_attributes
from onnx_fx.ops.registry import choices, ignores, prepared_by
from onnx_fx.ops.text_codes import coded_by

_LISTED_MODES = ("LEAF", *forest.MODES[: forest.MEMBER])


def _take(table: Tensor, nodes: Tensor) -> Tensor:
    return table.index_select(0, nodes.reshape(-1)).reshape(nodes.shape)


def _totals(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    roots, features, thresholds, successors, columns, weights = tables
    nodes = roots.expand(x.size(0), roots.size(0))
    for _ in range(depth):
        value, threshold = x.gather(1, _take(features, nodes)), _take(thresholds, nodes)
        outcome = torch.add(value >= threshold, nodes, alpha=4).add(value <= threshold, alpha=2)
        nodes = _take(successors, outcome)
    leaves, shape = nodes.reshape(-1), [x.size(0), roots.size(0) * columns.size(1)]
    places = columns.index_select(0, leaves).reshape(shape)
    votes = weights.index_select(0, leaves).reshape(shape)
    totals = votes.new_zeros([x.size(0), width + 1])
    # This adds tree by tree, as onnxruntime does. Another order would break ties differently.
    if reduce == "sum":
        return totals.scatter_add(1, places, votes)
    return totals.scatter_reduce(1, places, votes, reduce, include_self=False)


def _rows_at_once(tables: list[Tensor]) -> int:
    """As many as keep each intermediate tensor to two million elements."""
    return max(1, (1 << 21) // max(1, tables[0].size(0) * tables[4].size(1)))


def _totals_in_parts(
    x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str
) -> Tensor:
    parts = x.split(_rows_at_once(tables))
    return torch.cat([_totals(rows, tables, depth, width, reduce) for rows in parts])


# A compiled graph cannot hold a loop over a symbolic number of parts, but it can call one.
_opaque_totals = torch.library.custom_op("onnx_fx::tree_totals", _totals_in_parts, mutates_args=())


@_opaque_totals.register_fake
def _(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    return tables[-1].new_empty([x.size(0), width + 1])


@torch.jit.unused
def _traced_totals(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    in_parts = not is_exporting() and guard_or_false(x.size(0) > _rows_at_once(tables))
    return (_opaque_totals if in_parts else _totals)(x, tables, depth, width, reduce)


def _evaluate(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    """For each row and column, the sum, least or greatest of the weights that the trees give it."""
    x = scores.as_rows(x).detach()
    if x.dtype == torch.float64:
        tables = tables[:-1] + [tables[-1].double()]
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():
        return _traced_totals(x, tables, depth, width, reduce)[:, :width]
    if guard_or_false(x.size(0) > _rows_at_once(tables)):
        return _totals_in_parts(x, tables, depth, width, reduce)[:, :width]
    return _totals(x, tables, depth, width, reduce)[:, :width]


def _aggregate(x: Tensor, tables: list[Tensor], depth: int, width: int, function: str) -> Tensor:
    if function == "MIN" or function == "MAX":
        return _evaluate(x, tables, depth, width, "amin" if function == "MIN" else "amax")
    totals = _evaluate(x, tables, depth, width, "sum")
    return totals / tables[0].size(0) if function == "AVERAGE" else totals


@ml_op("TreeEnsemble", since=5)
@choices(aggregate_function=range(4), post_transform=range(5), nodes_modes=range(7))
@ignores(*tree_attributes.HINTS)
@prepared_by(tree_attributes.ensemble)
def tree_ensemble(
    x: Tensor,
    roots: Tensor,
    features: Tensor,
    thresholds: Tensor,
    successors: Tensor,
    columns: Tensor,
    weights: Tensor,
    depth: int,
    width: int,
    aggregate_function: str,
    post_transform: str,
) -> Tensor:
    tables = [roots, features, thresholds, successors, columns, weights]
    totals = _aggregate(x, tables, depth, width, aggregate_function)
    return scores.transformed(totals, post_transform).to(x.dtype)


@ml_op("TreeEnsembleRegressor")
@choices(
    aggregate_function=tree_attributes.AGGREGATES,
    post_transform=scores.TRANSFORMS,
    nodes_modes=_LISTED_MODES,
)
@ignores(*tree_attributes.HINTS)
@prepared_by(tree_attributes.regressor)
def tree_regressor(
    x: Tensor,
    roots: Tensor,
    features: Tensor,
    thresholds: Tensor,
    successors: Tensor,
    columns: Tensor,
    weights: Tensor,
    base: Tensor,
    depth: int,
    width: int,
    aggregate_function: str,
    post_transform: str,
    output_dtype: torch.dtype,
) -> Tensor:
    tables = [roots, features, thresholds, successors, columns, weights]
    totals = _aggregate(x, tables, depth, width, aggregate_function) + base
    return scores.transformed_targets(totals, post_transform).to(output_dtype)


@ml_op("TreeEnsembleClassifier")
@coded_by(scores.label_strings)
@choices(post_transform=scores.TRANSFORMS, nodes_modes=_LISTED_MODES)
@ignores(*tree_attributes.HINTS)
@prepared_by(tree_attributes.classifier)
def tree_classifier(
    x: Tensor,
    roots: Tensor,
    features: Tensor,
    thresholds: Tensor,
    successors: Tensor,
    columns: Tensor,
    weights: Tensor,
    base: Tensor,
    labels: Tensor,
    like: Tensor,
    depth: int,
    width: int,
    post_transform: str,
    cutoff: float | None = None,
) -> tuple[Tensor, Tensor]:
    """With a `cutoff`, there are two classes and the trees vote in only one column.

    Columns beyond those of `base` count the votes for each class. `like` has the scores' dtype.
    """
    tables = [roots, features, thresholds, successors, columns, weights]
    totals, count = _evaluate(x, tables, depth, width, "sum"), base.size(0)
    raw = totals[:, :count] + base
    if cutoff is not None:
        chosen = (raw.sum(1) > cutoff).long()
    elif width > count:
        chosen = raw.masked_fill(totals[:, count:] == 0, float("-inf")).argmax(1)
    else:
        chosen = raw.argmax(1)
    if cutoff is not None and count == 1:
        result = scores.both_classes(raw, post_transform, cutoff == 0.0)
    else:
        result = scores.transformed_targets(raw, post_transform)
    return labels[chosen], result.to(like.dtype)
