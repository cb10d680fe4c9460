"""The one list of layers that are functions of their tensors and settings alone.

A layer counts only if its exact class is listed, and nothing on it or on its class is patched.
"""

import contextlib
import inspect
import os
import sys
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnx_fx._torch.guards import can_guard, version_reader
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modules import has_hooks

_STATELESS: tuple[type, ...] = (
    *(nn.Linear, nn.PReLU, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Identity, nn.Flatten),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Softplus, nn.Softmax, nn.LogSoftmax),
)
_CONVOLUTIONS: tuple[type, ...] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PURE_IN_EVAL = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Dropout)

# What a call of any module goes through, and the modules whose functions the layers call.
_CALLING = ("__call__", "_call_impl", "__getattr__")
NAMESPACES: tuple[dict[str, Any], ...] = vars(torch), vars(functional)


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


@cache
def _homes(module: str) -> tuple[str, ...]:
    """Where the code of a package's own functions lies, with that of the usual decorators."""
    files = torch.__file__, sys.modules[module.partition(".")[0]].__file__ or ""
    return *(
        os.path.dirname(file) + os.sep for file in files
    ), contextlib.contextmanager.__code__.co_filename


def _is_patch(member: Any, module: str) -> bool:
    if inspect.isfunction(member):
        return not member.__code__.co_filename.startswith(_homes(module))
    is_native = inspect.isbuiltin(member) or isinstance(member, type | staticmethod)
    return callable(member) and not (is_native or type(member).__module__.startswith("torch."))


@lru_cache(1)
def _patched_function(_versions: tuple[int, ...]) -> str | None:
    for namespace in NAMESPACES:
        names = [name for name, x in list(namespace.items()) if _is_patch(x, "torch")]
        for name in names:
            is_used = namespace is NAMESPACES[1] and name[0].islower() and name[0] != "_"
            if is_used or hasattr(torch.ops.aten, name):
                return f"{namespace['__name__']}.{name}"
    return None


@constant_result
def patched_function() -> str | None:
    """The name of an operator of torch's that has been replaced, if there is one."""
    return _patched_function(tuple(map(version_reader(), NAMESPACES)) if can_guard() else ())


@constant_result
def _methods_if_intact(kind: type, *_guarded: Any) -> tuple[str, ...] | None:
    """The names of the class's methods, or None if one is not its own."""
    found = [(name, getattr(kind, name), kind.__module__) for name in _CALLING]
    # Other libraries give nn.Module methods that no call goes through.
    for owner in [base for base in kind.__mro__ if base not in (nn.Module, object)]:
        found += [(name, x, owner.__module__) for name, x in vars(owner).items() if callable(x)]
    is_patched = any(_is_patch(member, module) for _, member, module in found)
    return None if is_patched or patched_function() else tuple({name for name, _, _ in found})


def _is_untouched(layer: nn.Module) -> bool:
    kind = type(layer)
    # Dynamo guards on the functions that are read here.
    methods = _methods_if_intact(kind, kind.forward, getattr(kind, "_conv_forward", None))
    if methods is None or has_hooks(layer):
        return False
    return not any([name in layer.__dict__ for name in methods])  # noqa: C419


@constant_result
def _is_ours(kind: type, mark: str = "is_pure") -> bool:
    return kind.__module__.startswith("onnx_fx.") and getattr(kind, mark, False) is True


def _is_listed(layer: nn.Module) -> bool:
    kind = type(layer)
    if kind in _PURE_IN_EVAL or _is_ours(kind, "is_pure_in_eval"):
        return not layer.training
    if kind in _CONVOLUTIONS:
        return layer.padding_mode == "zeros"
    if kind in _INSTANCE_NORMS:
        return not layer.track_running_stats
    if kind is nn.Embedding:
        return layer.max_norm is None and not layer.sparse
    return (kind in _STATELESS and not getattr(layer, "inplace", False)) or _is_ours(kind)


def is_pure_layer(layer: nn.Module) -> bool:
    """Whether it is one of torch's plain layers or our own, and equal calls give equal results."""
    return _is_listed(layer) and _is_untouched(layer)


@constant_result
def _is_lora(kind: type) -> bool:
    names = "Linear", "Conv1d", "Conv2d"
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ in names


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
    is_listed = _is_listed(layer)
    is_dropout = kind is nn.Dropout and not layer.inplace
    if not (is_listed or is_dropout or kind is nn.Sequential or _is_lora(kind)):
        return None
    if not _is_untouched(layer):
        return None
    if kind is nn.Sequential:
        return Parts(kind, [], [], list(layer._modules.items()))
    if _is_lora(kind):
        return _lora_parts(layer)
    # Pruning and older weight norms leave a weight as a plain attribute.
    if "weight" in layer.__dict__ or isinstance(layer.__dict__.get("bias"), Tensor):
        return None
    settings = [(name, getattr(layer, name)) for name in getattr(kind, "__constants__", ())]
    return Parts(kind, settings if is_listed else [*settings, ("training", True)], held, [])
