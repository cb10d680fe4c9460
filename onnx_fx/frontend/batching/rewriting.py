"""The walk that gives each node of the file's graph to its rule."""

from collections import deque
from dataclasses import replace

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching import running, shape_rules  # noqa: F401 (it registers rules)
from onnx_fx.frontend.batching.rows import FIRST, Builder, Layout, Rows, with_item
from onnx_fx.frontend.batching.rules import NO_RULE, Call, rule_for
from onnx_fx.ops.registry import is_standard


def _declare(value: ir.Value, shape: ir.Shape | None, axis: int, size: str | None) -> None:
    value.shape = None if shape is None else ir.Shape(with_item(list(shape), axis, size))


class Rewriter:
    """`single` is the normalised graph, which has only the nodes that the outputs need."""

    def __init__(self, model: ir.Model, single: ir.Graph, facts: dict[str, Rows]) -> None:
        self._model, self._facts, self._single = model, facts, single
        names = [value.name for value in single.inputs if running.takes_rows(value)]
        self._inputs = [value for value in model.graph.inputs if value.name in names]
        self._builder = Builder(model, self._inputs[0])
        self._rows = self._builder.rows
        self._layouts: dict[str, Layout] = {}

    def _read(self, value: ir.Value) -> Rows:
        if value not in self._rows:
            return replace(self._facts[value.name or ""], value=value)
        return self._rows[value]

    def _holds_batch(self, value: ir.Value | None) -> bool:
        return value in self._rows and self._rows[value].layout is not None

    def _take_over(self, old: ir.Value, new: Rows) -> None:
        """Give the new value the old one's name, its readers and its place in the check."""
        name, value = old.name or "", new.value
        old.name = self._builder.new_name("batch")
        value.name, value.type, value.shape = name, old.type, old.shape
        value.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(value, replace_graph_outputs=True)
        self._rows[value] = replace(new, elements=self._facts[name].elements)
        if new.layout is not None:
            self._layouts[name] = new.layout
            _declare(value, old.shape, new.layout.axis, None)

    def _rewrite(self, node: ir.Node) -> None:
        b, facts = self._builder, self._facts
        if (rule := rule_for(node)) is None:
            raise UnsupportedError(NO_RULE)
        for index, value in enumerate(node.inputs):
            if self._holds_batch(value) and not rule.takes_batch(index):
                raise UnsupportedError(
                    f"takes its input {index} from the data, but once for all rows"
                )
        shapes = [facts[v.name].shape if v.name in facts else (1,) for v in node.outputs]
        inputs = [value and self._read(value) for value in node.inputs]
        b.node = node
        results = rule.rewrite(b, Call(node, inputs, shapes))
        for old, new, shape in zip(node.outputs, results, shapes):
            if old.name not in facts:
                new.value.name = old.name and new.value.name  # which may be omitted
                continue
            new = b.reshaped(new, shape or (1,)) if new.layout else new
            if new.value in node.inputs:
                new = replace(new, value=b.op("Identity", new.value))
            self._take_over(old, new)
        b.graph.remove(node, safe=True)

    def _inline(self, branch: ir.Node) -> list[ir.Node]:
        """Put the branch that is always taken in the place of the If, and return its nodes."""
        (is_true,) = self._facts[branch.inputs[0].name].elements  # type: ignore[union-attr, index, misc]
        body = branch.attributes["then_branch" if is_true else "else_branch"].as_graph()
        graph, nodes, results = self._model.graph, list(body), list(body.outputs)
        body.outputs.clear()
        body.remove(nodes)
        for name in list(body.initializers):
            graph.register_initializer(body.initializers.pop(name))
        for old, result in zip(branch.outputs, results):
            nodes.append(
                ir.node("Identity", [result], outputs=[ir.Value(name=old.name, type=old.type)])
            )
            old.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
        graph.insert_before(branch, nodes)
        for _, other in graphs.bodies(branch):
            other.outputs.clear()
            graphs.drop_dead_nodes(other)
        graph.remove(branch, safe=True)
        return nodes

    def _axis_name(self) -> str:
        shapes = [running.declared_shape(value) for value in self._single.inputs]
        given = [shape[0] for shape in shapes if shape and isinstance(shape[0], str)]
        taken = {size for shape in shapes for size in shape[1:]}
        return next(name for name in (*given, "batch", "rows") if name not in taken)

    def _finish_output(self, value: ir.Value, axis_name: str) -> None:
        """Put the batch first, unless it has an axis to itself, as a recurrent state has."""
        b, x = self._builder, self._read(value)
        if isinstance(value.type, ir.SequenceType):
            raise UnsupportedError(f"the output {value.name!r} is a sequence")
        is_apart = x.layout is not None and x.shape[x.at.axis] == 1 and x.shape[0] != 1
        if x.layout is None and x.shape[:1] != (1,):
            return
        if not is_apart and x.layout != FIRST:
            b.graph.append(end := ir.node("Identity", [value], name=b.new_name("Identity")))
            b.node, end.outputs[0].name = end, b.new_name("batch")
            x = b.placed(x, FIRST, self._rows[self._inputs[0]])
            name, value.name = value.name, b.new_name("batch")
            x.value.name, x.value.type, x.value.shape = name, value.type, value.shape
            b.graph.outputs[:] = [x.value if out is value else out for out in b.graph.outputs]
            b.graph.remove(end, safe=True)
            self._layouts[name or ""] = FIRST
        size = axis_name if x.shape[x.at.axis] == 1 else None
        _declare(x.value, x.value.shape, x.at.axis, size)

    def run(self) -> dict[str, Layout]:
        """Edit the model, and return the layouts of the batched values by name."""
        graph, name = self._model.graph, self._axis_name()
        # The rewrite relies on the initializers, so a call may not pass others. Before version 4,
        # each had to be an input.
        graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
        self._model.ir_version = max(self._model.ir_version, 4)
        for value in self._inputs:
            self._rows[value] = Rows(value, self._facts[value.name or ""].shape, FIRST)
            _declare(value, value.shape, 0, name)
        pending = deque(graph)
        while pending:
            node = pending.popleft()
            if not any(value.name in self._facts for value in node.outputs):
                continue
            if is_standard(node, "If"):
                pending.extendleft(reversed(self._inline(node)))
            elif any(map(self._holds_batch, node.inputs)):
                try:
                    self._rewrite(node)
                except UnsupportedError as error:
                    raise UnsupportedError(f"{graphs.label(node)} {error}") from None
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        wanted = [
            values[name or ""] for name in dict.fromkeys(v.name for v in self._single.outputs)
        ]
        for value in wanted:
            self._finish_output(value, name)
        return self._layouts
