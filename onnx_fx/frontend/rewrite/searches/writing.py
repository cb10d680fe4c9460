"""Write the nodes of a search, and move those of its graphs in among them."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.rewrite.editing import Writer

# The element type and the rank of a result.
Form = tuple[ir.DataType | None, int | None]
# Values by name: what a step reads, and what it leaves for the next.
State = dict[str, ir.Value]

TOKENS: Form = ir.DataType.INT32, 2


def form_of(value: ir.Value) -> Form:
    return value.dtype, None if value.shape is None else len(value.shape)


def _declare(value: ir.Value, form: Form) -> None:
    dtype, rank = form
    value.type = None if dtype is None else ir.TensorType(dtype)
    value.shape = None if rank is None else ir.Shape([None] * rank)
    value.meta["rank"] = rank  # for inference, which knows no internal operator


class SearchWriter(Writer):
    def several(
        self, op_type: str, inputs: Sequence[ir.Value | None], forms: dict[str, Form], **given: Any
    ) -> State:
        """The results of an internal operator, under the names that `forms` has for them."""
        node = self.node(f"{graphs.INTERNAL}::{op_type}", inputs, len(forms), **given)
        for value, (name, form) in zip(node.outputs, forms.items()):
            value.name = name or value.name
            _declare(value, form)
        return dict(zip(forms, node.outputs))

    def one(
        self, op_type: str, inputs: Sequence[ir.Value | None], form: Form, **given: Any
    ) -> ir.Value:
        return self.several(op_type, inputs, {"": form}, **given)[""]

    def standard(
        self, op_type: str, inputs: Sequence[ir.Value], form: Form, **given: Any
    ) -> ir.Value:
        (value,) = self.node(op_type, inputs, **given).outputs
        _declare(value, form)
        return value

    def inline(self, graph: ir.Graph, feeds: Sequence[ir.Value]) -> list[ir.Value]:
        """Move a graph's nodes and weights here, and return its outputs for these inputs."""
        if len(feeds) != len(graph.inputs):
            names = ", ".join(repr(value.name) for value in graph.inputs)
            raise ModelError(
                f"a graph takes {names}, but the search has {len(feeds)} values for it"
            )
        fed = dict(zip(graph.inputs, feeds))
        results, nodes = [fed.get(value, value) for value in graph.outputs], list(graph)
        graph.outputs.clear()
        for formal, feed in fed.items():
            formal.replace_all_uses_with(feed)
        graph.remove(nodes)
        if self._anchor is None:
            self._graph.extend(nodes)
        else:
            self._graph.insert_before(self._anchor, nodes)
        for key in list(graph.initializers):
            weight = graph.initializers.pop(key)
            while weight.name in self._graph.initializers:
                weight.name = f"{weight.name}_"
            self._graph.register_initializer(weight)
        return results
