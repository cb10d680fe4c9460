"""Put layers and tensors at their paths, and make the graph read them there."""

from collections.abc import Collection, Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers.calls import describe_call
from onnx_fx.frontend.layers.layout import Layout, regroup
from onnx_fx.frontend.layers.matching import Match, Step
from onnx_fx.frontend.layers.stored import Stored
from onnx_fx.frontend.rewrite.editing import Writer, replace
from onnx_fx.runtime.containers import Container, ContainerList


def make_layer(match: Match, fixed: Collection[str]) -> nn.Module:
    """The tensors that are named in `fixed` become buffers."""
    layer = match.build(device="meta")
    for name in filter(layer._parameters.__contains__, fixed):
        delattr(layer, name)
        layer.register_buffer(name, None)

    def put(name: str, tensor: Tensor) -> None:
        setattr(layer, name, nn.Parameter(tensor) if name in layer._parameters else tensor)

    for name, view in match.tensors.items():
        put(name, view.stored.read(view.transposed, view.shape))
    for names, gates in match.stacks.items():
        for name, part in zip(names, gates.view.stored.read().view(len(names), -1)):
            put(name, regroup(part.view(getattr(layer, name).shape), gates.order))
    if "running_mean" in match.tensors:
        layer.num_batches_tracked = torch.tensor(0, device="cpu")
    return layer


def assemble(members: dict[str, nn.Module | Tensor]) -> nn.Module:
    """A tree with the members at their dotted paths."""
    nested: dict[str, Any] = {}
    for path, member in members.items():
        *parents, name = path.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = member
    return _container(nested, nn.Module())


def _container(members: dict[str, Any], module: nn.Module | None = None) -> nn.Module:
    numbers = [str(index) for index in range(len(members))]
    if module is None and all(isinstance(members.get(n), nn.Module | dict) for n in numbers):
        module, members = ContainerList(), {number: members[number] for number in numbers}
    module = Container() if module is None else module
    for name, member in members.items():
        if isinstance(member, nn.Parameter | nn.Module | dict):
            setattr(module, name, _container(member) if isinstance(member, dict) else member)
        else:
            module.register_buffer(name, member)
    return module


def _apply(writer: Writer, steps: Iterable[Step], value: ir.Value) -> ir.Value:
    for step in steps:
        value = step(writer, value)
    return value


def call_layer(match: Match, path: str) -> list[tuple[ir.Value, ir.Value]]:
    """Write the call. Returns each of the match's outputs with the value that replaces it."""
    last, (x, *others) = match.outputs[0].producer(), match.inputs
    assert last is not None and last.graph is not None and x is not None
    writer = Writer(last.graph, last, match.node)
    inputs: list[ir.Value | None] = [_apply(writer, match.before, x)]
    if others:  # a recurrent layer's states, then its lengths
        inputs += [state and _apply(writer, match.around_states, state) for state in others[:-1]]
        inputs.append(others[-1])
    count = max(len(others), 1)
    while inputs[-1] is None:
        inputs.pop()
    call = writer.node(f"{graphs.INTERNAL}::Layer", inputs, count, path=path)
    pairs = []
    for index, (old, result) in enumerate(zip(match.outputs, call.outputs)):
        result.name, result.type = old.name, old.type
        new = _apply(writer, match.around_states if index else match.after, result)
        new.name, new.shape = old.name, old.shape
        pairs.append((old, new))
    call.meta["call"] = describe_call(match, writer.written, [new for _, new in pairs])
    return pairs


def read_from_tree(stored: Stored, layout: Layout, shape: tuple[int, ...], is_table: bool) -> None:
    """Make the graph's remaining readers of a tensor take it from the module, which has `shape`."""
    for value in filter(graphs.is_used, stored.values):
        graph = value.graph
        assert graph is not None
        origin = next((use.node for use in value.uses()), ir.node("Constant", [], name=value.name))
        writer = Writer(graph, graph[0] if len(graph) else None, origin)
        holds = ir.TensorType(stored.tensor.dtype)
        (key,) = layout.keys
        new = writer.value(f"{graphs.INTERNAL}::Weight", [], holds, path=key)
        new.producer().meta["is_table"] = is_table  # type: ignore[union-attr]
        turned = stored.shape[::-1] if layout.transposed else stored.shape
        if shape != turned:
            new = writer.value("Reshape", [new, writer.constant(turned)], holds)
        if layout.transposed:
            new = writer.value("Transpose", [new], holds, perm=[1, 0])
        new.name, new.shape = value.name, ir.Shape(stored.shape)
        replace(value, new)
