"""Describe all that a module computes with, apart from the values of its weights."""

import hashlib
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from onnx_fx._torch.modules import unwrapped_child
from onnx_fx.pickles import name_of
from onnx_fx.runtime.residual import Widenable

Description = dict[str, dict[str, str]]

# Options of layers that matter only in training.
_TRAINING_ONLY = ("inplace", "momentum", "p", "padding_idx", "scale_grad_by_freq", "sparse")


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but it sees through wrappers and lists a module at each path."""
    module = unwrapped_child(module)
    yield path, module
    for name, child in module._modules.items():
        # Private children hold constants, and what is derived from the others.
        if child is not None and not name.startswith("_"):
            yield from walk(child, f"{path}.{name}" if path else name)


def tensors_of(module: nn.Module) -> dict[str, Any]:
    owned = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in owned.items() if tensor is not None}


def is_encoded(tensor: object) -> bool:
    """Whether it wraps other tensors, as after torchao's `quantize_`. Shards do not count."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "full_tensor")


def fingerprint(graph: fx.Graph) -> str:
    """The same after pickling, which may rename nodes and reorder reads of attributes."""
    digest = hashlib.sha256()
    labels: dict[fx.Node, str] = {}
    count = 0
    for node in graph.nodes:
        if node.op == "get_attr":
            labels[node] = f"self.{node.target}"
            continue
        labels[node], count = f"%{count}", count + 1
        called = name_of(node.target) or getattr(node.target, "__name__", node.target)
        target = "" if node.op == "placeholder" else called
        args, kwargs = fx.map_arg((node.args, node.kwargs), labels.get)
        digest.update(repr((node.op, target, args, sorted(kwargs.items()))).encode())
    return digest.hexdigest()


def _kind(module: nn.Module) -> str:
    if isinstance(module, fx.GraphModule):
        return "GraphModule"
    layer = type(module)
    if layer.__module__.startswith("torch.distributed.fsdp"):  # it adds a base class
        layer = layer.__bases__[-1]
    return f"{layer.__module__.partition('.')[0]} {name_of(layer) or layer.__name__}"


def _facts(module: nn.Module) -> dict[str, str]:
    facts = {"type": _kind(module)}
    facts |= {f"shape of {name}": str(tuple(t.shape)) for name, t in tensors_of(module).items()}
    facts |= {
        f"class of {name}": type(tensor).__name__
        for name, tensor in tensors_of(module).items()
        if is_encoded(tensor)
    }
    for name in module.copies if isinstance(module, Widenable) else ():
        if (buffer := module._buffers.get(name)) is not None and not buffer.is_meta:
            facts[f"values of {name}"] = hashlib.sha256(repr(buffer.tolist()).encode()).hexdigest()
    if isinstance(module, fx.GraphModule):
        facts["graph"] = fingerprint(module.graph)
    elif not module._modules:
        options = [
            name for name in getattr(module, "__constants__", ()) if name not in _TRAINING_ONLY
        ]
        facts |= {name: repr(getattr(module, name, None)) for name in options}
    return facts


def describe(module: nn.Module) -> Description:
    return {path: _facts(child) for path, child in walk(module)}


def difference(before: Description, now: Description) -> str | None:
    """The first change, in words."""
    for path, facts in now.items():
        name = repr(path) if path else "the module"
        if path not in before:
            return f"{name} was added"
        # Another version of torch may list more options.
        added = [fact for fact in facts if fact.startswith(("shape of", "class of"))]
        for fact in [*before[path], *added]:
            old, new = before[path].get(fact, "absent"), facts.get(fact, "absent")
            if old != new and fact == "graph":
                return f"the fx graph of {name} was edited"
            if old != new and fact.startswith("values of"):
                return f"the {fact.removeprefix('values of ')} of {name} was edited"
            if old != new and fact.startswith("class of"):
                return f"the {fact.removeprefix('class of ')} of {name} has become a {new}"
            if old != new:
                return f"the {fact} of {name} was {old} and is now {new}"
    return next((f"{path!r} was removed" for path in before if path not in now), None)
