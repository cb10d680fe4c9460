"""Pass, for one call, an initializer that the file also lists as an input.

A loaded module has folded such a tensor into its code, or into a layer. So the call goes to a
variant: the same file, loaded once more with those tensors as inputs, on the module's own weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.frontend import origin
from onnx_fx.frontend.layers.layout import Layout
from onnx_fx.frontend.loading import load
from onnx_fx.frontend.origin import constants, contents, structure
from onnx_fx.frontend.reloading import with_all_constants
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import no_such_input
from onnx_fx.runtime.variants import Variant, share, tensor_at


def _make_inputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Turn stored values of the main graph into its last inputs."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    declared = {value.name: value for value in graph.input}
    inputs = [
        declared.get(name)
        or onnx.helper.make_tensor_value_info(name, stored[name].data_type, stored[name].dims)
        for name in names
    ]
    gone = set(names)
    for field in (graph.input, graph.initializer, graph.node):
        for index in reversed(range(len(field))):
            item = field[index]
            if gone.intersection(item.output if isinstance(item, onnx.NodeProto) else [item.name]):
                del field[index]
    graph.input.extend(inputs)


def _layouts(record: dict[str, Any]) -> dict[str, Layout]:
    """The layout of each held tensor, by the mark in its `doc_string`."""
    places = contents.places(onnx.ModelProto.FromString(record["model"]))
    entries = {place.doc_string: record["tensors"][index] for index, place in places.items()}
    return {mark: Layout(**entry) for mark, entry in entries.items() if "keys" in entry}


def _is_held_alike(module: nn.Module, ours: Layout, other: nn.Module, theirs: Layout) -> bool:
    shapes = [tensor_at(module, key).shape for key in ours.keys]
    return ours[1:] == theirs[1:] and shapes == [tensor_at(other, k).shape for k in theirs.keys]


def _move_like(variant: nn.Module, module: nn.Module) -> None:
    """Do to the variant what `.to()` has done to the module."""
    ours, theirs = (
        {**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (variant, module)
    )
    changed = {x.dtype for key, x in theirs.items() if ours.get(key, x).dtype != x.dtype}
    devices = [x.device for x in theirs.values()]
    variant.to(device=next(iter(devices), None), dtype=next(iter(changed), None))


def _build(module: OnnxModule, record: dict[str, Any], names: tuple[str, ...]) -> Variant:
    model = onnx.ModelProto.FromString(record["model"])
    graph = model.graph
    defaults = {value.name for value in graph.input} & {t.name for t in graph.initializer}
    for name in set(names) - defaults:
        raise no_such_input(name, module.input_names, sorted(defaults))
    in_main = {origin.index_of(tensor): tensor.name for tensor in graph.initializer}
    in_main |= {
        origin.index_of(a.t): n.output[0]
        for n in graph.node
        if n.op_type == "Constant"
        for a in n.attribute
    }
    held, shapes = {}, {}
    for index, place in contents.places(model).items():
        place.doc_string, shapes[index] = str(index), tuple(place.dims)
        if "keys" in record["tensors"][index] and in_main.get(index) not in names:
            held[index] = Layout(**record["tensors"][index])
    contents.fill(model, record, module)
    _make_inputs(graph, names)
    fed = []
    while True:
        variant = load(model)
        theirs = _layouts(vars(variant)["_origin"])
        unlike = [
            index
            for index, layout in held.items()
            if str(index) not in theirs
            or not _is_held_alike(module, layout, variant, theirs[str(index)])
        ]
        if not unlike:
            break
        for index in unlike:
            if index not in in_main or held[index].grid:
                raise UnsupportedError(
                    f"passing {list(names)} changes how {held[index].keys[0]!r} is held; remove "
                    "the initializer from the model and load that"
                )
            layout = held.pop(index)
            fed.append((layout.keys, partial(layout.to_file, shape=shapes[index])))
        _make_inputs(graph, [in_main[index] for index in unlike])
    now = vars(variant)["_origin"]["supplied"]
    if (before := record.get("supplied", now)) != now:
        name = next(name for name in before | now if before.get(name) != now.get(name))
        raise InputError(
            f"passing {names[0]!r} loads the graph again, but {name} has another definition than "
            "when the module was loaded; load the model again"
        )
    _move_like(variant, module)
    shared = [pair for i, ours in held.items() for pair in zip(theirs[str(i)].keys, ours.keys)]
    return Variant(variant, shared, fed)


def _change(module: OnnxModule, record: dict[str, Any]) -> str | None:
    """What the module does that its file does not say."""
    for path, child in structure.walk(module):
        if has_hooks(child):
            return f"{repr(path) if path else 'the module'} has a hook"
    for path in constants.edited(module, with_all_constants(module, record)):
        return f"{path!r} was edited"
    for path in record.get("borrowed", ()):
        return f"an onnx2torch converter made {path!r}"
    return structure.difference(record["structure"], structure.describe(module))


def prepare(module: OnnxModule, names: tuple[str, ...], training: bool) -> str:
    """Make the variant ready, and return its key."""
    record, key = vars(module).get("_origin"), repr((names, training))
    if record is None or record["model"] is None or record["version"] > origin.VERSION:
        raise no_such_input(names[0], module.input_names, [])
    variants = vars(module).setdefault("_variants", {})
    if key not in variants:
        with torch.inference_mode(False):
            variants[key] = _build(module, record, names)
    if change := _change(module, record):
        raise InputError(f"passing {names[0]!r} runs the original graph, but {change}")
    share(variants[key], module)
    modes = {path: child.training for path, child in structure.walk(module)}
    for path, child in variants[key].module.named_modules():
        child.training = modes.get(path, training)
    return key
