"""With `dynamic_batch=True`: rewrite a model for one row into a model for any number.

Each value that follows from the inputs' data gets the batch along one of its axes, and all else,
sizes included, stays as it is for a single row. `facts` finds what holds for every call, `rules`
says from that where each operator leaves the batch, and `checking` compares the result with single
rows. The file's own graph is edited, so that `save` writes the free batch too.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching import checking, facts, running
from onnx_fx.frontend.batching.rewriting import Rewriter
from onnx_fx.frontend.read.normalise import normalised
from onnx_fx.runtime.signature import ROWS, RequiredSizes


def _compute_alike(first: ir.Graph, second: ir.Graph, names: list[str | None]) -> bool:
    """Whether the same nodes lead to these values in two rewrites of one graph."""
    numbers: dict[Hashable, int] = {}

    def numbered(graph: ir.Graph) -> list[Any]:
        found: dict[ir.Value | None, Any] = {value: value.name for value in graph.inputs}
        for value in graph.initializers.values():
            is_ours = value.meta.get("is_batch_constant")
            found[value] = str(value.const_value.numpy().tolist()) if is_ours else value.name  # type: ignore[union-attr]
        for node in graph:
            call = node.op_type, repr([*node.attributes.values()]), *map(found.get, node.inputs)
            for index, value in enumerate(node.outputs):
                found[value] = numbers.setdefault((call, index), len(numbers))
        by_name = {value.name: number for value, number in found.items() if value}
        return [by_name[name] for name in names]

    return numbered(first) == numbered(second)


def _holds_for_any_size(
    untouched: ir.Model, rewritten: ir.Model, single: ir.Graph, example: running.Example
) -> bool:
    """Whether the rewrite is the same without the knowledge of the declared sizes."""
    try:
        Rewriter(untouched, single, facts.find(single, example, trusts_sizes=False)).run()
    except UnsupportedError:
        return False
    return _compute_alike(untouched.graph, rewritten.graph, [v.name for v in single.outputs])


def _required_sizes(value: ir.Value, are_fixed: bool) -> RequiredSizes:
    sizes = [n if are_fixed and isinstance(n, int) else None for n in running.declared_shape(value)]
    return (ROWS, *sizes[1:]) if running.takes_rows(value) else tuple(sizes)


def free_batch(
    original: ir.Model, outputs: Sequence[str] | None
) -> tuple[ir.Model, list[RequiredSizes]]:
    """Edit the file's model, as far as `outputs` need it.

    Returns its normalised copy, and the sizes that the edit relies on, for each input.
    """
    if original.functions:
        common.InlinePass()(original)
    original.graph.sort()
    single = normalised(original, outputs).graph
    try:
        example, other = running.examples(single)
        untouched = original.clone()
        layouts = Rewriter(original, single, facts.find(single, example, trusts_sizes=True)).run()
        model = normalised(original, outputs)
        checking.compare_with_rows(model.graph, single, other, layouts)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"dynamic_batch=True cannot free the batch: {error}. Load the model without the "
            "option, or cut it before that point with outputs=[...]"
        ) from error
    are_fixed = not _holds_for_any_size(untouched, original, single, example)
    required = {value.name: _required_sizes(value, are_fixed) for value in single.inputs}
    return model, [required[value.name] for value in model.graph.inputs]
