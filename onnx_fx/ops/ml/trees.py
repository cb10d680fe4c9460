"""Tree ensembles: all rows step through all trees together. `forest` describes the tables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_fx._torch.modes import is_exporting
from onnx_fx.library import kernels
from onnx_fx.library.kernels import Kernel
from onnx_fx.ops import c_kernels
from onnx_fx.ops.guards import guard_or_false
from onnx_fx.ops.ml import forest, ml_op, scores, tree_attributes
from onnx_fx.ops.registry import choices, ignores, prepared_by
from onnx_fx.ops.text_codes import coded_by

REDUCTIONS = ("sum", "amin", "amax")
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


def kernel_for(x: Tensor, tables: Sequence[Tensor]) -> Kernel | None:
    """None for types that the kernel lacks, and for tables that do not fit each other."""
    roots, features, thresholds, successors, columns, weights = tables
    floats = {"DOUBLE_INPUT": x, "DOUBLE_THRESHOLDS": thresholds, "DOUBLE_WEIGHTS": weights}
    has_types = all(part.dtype in (torch.float32, torch.float64) for part in floats.values())
    has_types &= all(part.dtype == torch.int64 for part in (roots, features, successors, columns))
    nodes, ranks = features.numel(), [part.dim() for part in (x, *tables)]
    sizes = thresholds.numel(), successors.numel(), weights.shape
    fits = sizes == (nodes, 4 * nodes, columns.shape) and ranks == [2, 1, 1, 1, 1, 2, 2]
    if not (has_types and fits and all(part.is_cpu for part in (x, *tables))):
        return None
    are_double = {name: part.dtype == torch.float64 for name, part in floats.items()}
    return Kernel.of("trees", **are_double)


def _fastest_totals(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    """An index that is out of range is left for torch to report."""
    if kernel := kernel_for(x, tables):
        totals = tables[-1].new_empty([x.size(0), width + 1])
        operands = [y.contiguous() for y in (x, *tables)]
        if kernels.call(kernel, totals, operands, depth, width + 1, REDUCTIONS.index(reduce)):
            return totals
    return _totals_in_parts(x, tables, depth, width, reduce)


# A compiled graph can hold neither the kernel nor a loop over a symbolic number of parts.
c_kernels.OPERATORS.define(
    "tree_totals(Tensor x, Tensor[] tables, int depth, int width, str reduce) -> Tensor"
)
c_kernels.OPERATORS.impl("tree_totals", _fastest_totals, "CompositeExplicitAutograd")


@torch.library.register_fake("onnx_fx::tree_totals")
def _(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    return tables[-1].new_empty([x.size(0), width + 1])


@torch.jit.unused
def _unscripted_totals(
    x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str
) -> Tensor:
    is_opaque = c_kernels.may_be_opaque() and not c_kernels.needs_gradient(tables[-1])
    if is_opaque and x.is_cpu:
        return torch.ops.onnx_fx.tree_totals(x, tables, depth, width, reduce)
    if is_exporting() or not guard_or_false(x.size(0) > _rows_at_once(tables)):
        return _totals(x, tables, depth, width, reduce)
    in_parts = torch.ops.onnx_fx.tree_totals if is_opaque else _totals_in_parts
    return in_parts(x, tables, depth, width, reduce)


def _evaluate(x: Tensor, tables: list[Tensor], depth: int, width: int, reduce: str) -> Tensor:
    """For each row and column, the sum, least or greatest of the weights that the trees give it."""
    x = scores.as_rows(x).detach()
    if x.dtype == torch.float64:
        tables = tables[:-1] + [tables[-1].double()]
    if not torch.jit.is_scripting():
        return _unscripted_totals(x, tables, depth, width, reduce)[:, :width]
    return _totals_in_parts(x, tables, depth, width, reduce)[:, :width]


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
