"""Run the nodes of a graph one by one, with its loops and branches left to a subclass."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops import shape

# From the path of a weight or a layer to the thing itself.
Fetch = Callable[[str], Any]


def is_loop(module: Any) -> bool:
    return getattr(module, "is_loop", False) is True


def is_branch(module: Any) -> bool:
    return isinstance(getattr(module, "then_branch", None), fx.GraphModule)


def fetching_from(module: Any) -> Fetch:
    return lambda path: attrgetter(path)(module)


def _squeeze(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Comparing adds a guard, where `squeeze` may assume that a symbol is not 1."""
    if any((*args, *kwargs.values())):
        return shape.squeeze(x, *args, **kwargs)
    return x.reshape([size for size in x.shape if size != 1])


class BodyRunner:
    # The built-in ones would compare, and so fix which of two sizes is the larger.
    stand_ins: dict[Any, Any] = {min: torch.sym_min, max: torch.sym_max, shape.squeeze: _squeeze}

    def run(self, body: fx.GraphModule, *args: Any) -> Values:
        return self.run_graph(body.graph, fetching_from(body), args)

    def run_graph(self, graph: fx.Graph, fetch: Fetch, args: Sequence[Any]) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        self.run_nodes([node for node in graph.nodes if node.op.startswith("call")], values, fetch)
        return read(graph.output_node().args[0], values, fetch)

    def run_nodes(
        self,
        nodes: Iterable[fx.Node],
        values: dict[fx.Node, Any],
        fetch: Fetch,
        last_reads: Mapping[fx.Node, list[fx.Node]] | None = None,
    ) -> None:
        """Add each node's result to the values, and drop those that it is the last to read."""
        for node in nodes:
            args, kwargs = read((node.args, node.kwargs), values, fetch)
            target = fetch(str(node.target)) if node.op == "call_module" else node.target
            values[node] = self.call(node, target, args, kwargs)
            for ended in last_reads.get(node, ()) if last_reads else ():
                del values[ended]

    def call(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if node.op == "call_function":
            return self.stand_ins.get(target, target)(*args, **kwargs)
        if is_loop(target):
            return self.loop(target.body, LoopCall(*args))
        if is_branch(target):
            return self.branch(target.then_branch, target.else_branch, *args)
        return target(*args, **kwargs)

    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        raise NotImplementedError

    def loop(self, body: fx.GraphModule, call: LoopCall) -> Values:
        raise NotImplementedError


def read(argument: Any, values: Mapping[fx.Node, Any], fetch: Fetch) -> Any:
    """The argument of a node with values in the place of nodes, and in plain containers."""
    if isinstance(argument, fx.Node):
        return fetch(str(argument.target)) if argument.op == "get_attr" else values[argument]
    if isinstance(argument, list | tuple):
        items = [read(item, values, fetch) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    if isinstance(argument, dict):
        return {key: read(item, values, fetch) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*read((argument.start, argument.stop, argument.step), values, fetch))
    return argument


def nodes_at_fault(error: BaseException) -> list[fx.Node]:
    """The nodes that a runner stood at when the error was raised, from the outermost."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [x.f_locals["node"] for x in frames if x.f_code is BodyRunner.run_nodes.__code__]
