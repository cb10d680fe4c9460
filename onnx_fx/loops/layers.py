"""Which layers are functions of their tensors and settings alone, and how to take them apart."""

import builtins
import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modules import has_hooks

_STATELESS = (nn.Linear, nn.PReLU, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Identity)
_CONVOLUTIONS: tuple[type, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PURE_IN_EVAL = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Dropout)

_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")
_PURE_BUILTINS = ("abs", "enumerate", "float", "int", "len", "max", "min", "range", "sum", "zip")
_PURE_BUILTINS += ("super",)  # type: ignore[assignment]
_PURE_LIBRARIES = ("torch", "torch.nn", "torch.nn.functional", "math")
_SETTINGS = (bool, int, float, str, torch.dtype, type(None))


class Parts(NamedTuple):
    """All that a layer's result depends on."""

    kind: type[nn.Module]
    settings: list[tuple[str, Any]]
    tensors: list[tuple[str, Tensor | None]]
    children: list[tuple[str, nn.Module]]


class LowRankAdapted(nn.Module):
    """What a LoRA layer of peft computes. Its children are the base, then three for an adapter."""

    scalings: tuple[float, ...]

    def forward(self, x: Tensor) -> Tensor:
        base, *others = self._modules.values()
        result = frozen = base(x)  # type: ignore[misc]
        for scaling, dropout, down, up in zip(self.scalings, *(others[i::3] for i in range(3))):
            x = x.to(down.weight.dtype)
            result = result + up(down(dropout(x))) * scaling
        return result.to(frozen.dtype)


def is_pure_layer(layer: nn.Module) -> bool:
    """Whether it is one of torch's plain layers or our own, and equal calls give equal results."""
    kind = type(layer)
    if has_hooks(layer):
        return False
    if kind in _PURE_IN_EVAL:
        return not layer.training
    if kind in _CONVOLUTIONS:
        return layer.padding_mode == "zeros"
    if kind in _INSTANCE_NORMS:
        return not layer.track_running_stats
    if kind is nn.Embedding:
        return layer.max_norm is None and not layer.sparse
    return kind in _STATELESS or getattr(kind, "is_pure", False) is True


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_harmless(instruction: dis.Instruction, names: dict[str, Any]) -> bool:
    name = instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        found = names.get(name, getattr(builtins, name, None))
        if inspect.ismodule(found):
            return found.__name__ in _PURE_LIBRARIES
        return name in _PURE_BUILTINS and name not in names
    is_in_place = instruction.opcode in dis.hasname and name.endswith("_")
    return not is_in_place and not instruction.opname.startswith(_EFFECTS)


@cache
def _read_by_forward(kind: type) -> tuple[str, ...] | None:
    """The attribute names in `forward` and the methods it calls, unless they may have effects."""
    found, pending = {"forward": None}, ["forward"]
    while pending:
        name = pending.pop()
        for member in [vars(c)[name] for c in kind.__mro__[:-2] if name in vars(c)]:
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, _SETTINGS):
                continue
            if not inspect.isfunction(function) or {*function.__code__.co_freevars} - {"__class__"}:
                return None
            for instruction in _instructions(function.__code__):
                if not _is_harmless(instruction, function.__globals__):
                    return None
                if instruction.opcode in dis.hasname and instruction.argval not in found:
                    found[instruction.argval] = None
                    pending.append(instruction.argval)
    is_called_plainly = kind.__call__ is nn.Module.__call__
    return tuple(n for n in found if not hasattr(kind, n)) if is_called_plainly else None


@constant_result
def _setting_names(kind: type) -> tuple[str, ...] | None:
    return _read_by_forward(kind)


@constant_result
def _is_lora(kind: type) -> bool:
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in ("Linear", "Conv2d")


def _lora_parts(layer: Any) -> Parts | None:
    if layer.lora_variant or (layer.merged and layer.disable_adapters):
        return None
    is_off = layer.merged or layer.disable_adapters
    names = [] if is_off else [name for name in layer.active_adapters if name in layer.lora_A]
    children = [layer.base_layer]
    for name in names:
        children += [layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name]]
    scalings = tuple([layer.scaling[name] for name in names])  # noqa: C409 (dynamo traces this)
    numbered = [(str(i), child) for i, child in enumerate(children)]
    return Parts(LowRankAdapted, [("scalings", scalings)], [], numbered)


def parts_of(layer: Any) -> Parts | None:
    """None if a call of the layer may have an effect, other than to draw random numbers."""
    kind, held = type(layer), [*layer._parameters.items(), *layer._buffers.items()]
    if is_pure_layer(layer):
        names = getattr(kind, "__constants__", ())
        return Parts(kind, [(name, getattr(layer, name)) for name in names], held, [])
    if has_hooks(layer):
        return None
    if _is_lora(kind):
        return _lora_parts(layer)
    names, children = _setting_names(kind), list(layer._modules.items())
    if names is None:
        return None
    settings = [(name, layer.__dict__[name]) for name in names if name in layer.__dict__]
    for _, setting in settings:
        for item in setting if isinstance(setting, tuple) else [setting]:
            if not isinstance(item, _SETTINGS):
                return None
    return Parts(kind, settings, held, children)
