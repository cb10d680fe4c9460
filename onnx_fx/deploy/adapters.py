"""Write peft's LoRA adapters, and the residuals of widened layers, into a file's own graph."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.deploy.branches import Branches
from onnx_fx.fallbacks import LOG, Refused
from onnx_fx.frontend.origin import structure
from onnx_fx.runtime.residual import Widenable


def _factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """`a` and `b` such that the active adapters add `x @ a @ b`. None if they add nothing."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if any(map(has_hooks, layer.modules())) or (layer.merged and layer.disable_adapters):
        raise Refused("an adapter has hooks, or is both merged and disabled")
    if layer.merged or layer.disable_adapters or not names:
        return None
    if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names):
        raise Refused("an adapter is not plain LoRA")
    a = torch.cat([layer.lora_A[name].weight for name in names])
    b = torch.cat([layer.lora_B[name].weight * layer.scaling[name] for name in names], 1)
    return a.detach().t(), b.detach().t()


def _new_residuals(layer: Widenable, known: dict[str, str]) -> list[str]:
    held = [name for name in layer.residuals if getattr(layer, name) is not None]
    return [name for name in held if f"shape of {name}" not in known]


def with_residuals(record: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """The record of a file that also has what the module's layers were widened by.

    Raises:
        Refused: The graph has no place for a residual.
    """
    known = record["structure"]
    layers = {path: x for path, x in structure.walk(module) if isinstance(x, Widenable)}
    added = {
        path: names
        for path, layer in layers.items()
        if path in known and (names := _new_residuals(layer, known[path]))
    }
    if not added or record["model"] is None:
        return record
    branches, now = Branches(record, [layers[path] for path in added]), structure.describe(module)
    for path, names in added.items():
        branches.add_residuals(path, layers[path], names)
    widened = {
        path: known[path] | {f"shape of {name}": now[path][f"shape of {name}"] for name in names}
        for path, names in added.items()
    }
    return branches.record() | {"structure": known | widened}


@contextmanager
def written_beside(module: nn.Module) -> Iterator[None]:
    """Meanwhile the module has its own layers back, and its file has their adapters.

    Only `save` may use it then. If an adapter cannot be written in this way, nothing changes.
    """
    slots: list[tuple[str, dict[str, Any], str, Any]] = [
        (f"{prefix}.{name}".lstrip("."), parent._modules, name, child)
        for prefix, parent in module.named_modules()
        for name, child in parent.named_children()
        if (type(child).__module__, type(child).__name__) == ("peft.tuners.lora.layer", "Linear")
    ]
    record = edited = vars(module)["_origin"]
    try:
        if slots and record["model"] is not None:
            branches = Branches(record, [layer.base_layer for *_, layer in slots])
            for path, _, _, layer in slots:
                if factors := _factors(layer):
                    branches.add_adapter(path, layer.base_layer, *factors)
            edited = branches.record()
    except Refused as reason:
        LOG.info("adapters cannot be written into the file's graph: %s", reason)
        slots = []
    for _, children, name, layer in slots:
        children[name] = layer.base_layer
    try:
        with suppress(Refused):  # the layers then count as changed
            edited = with_residuals(edited, module)
        vars(module)["_origin"] = edited
        yield
    finally:
        vars(module)["_origin"] = record
        for _, children, name, layer in slots:
            children[name] = layer
