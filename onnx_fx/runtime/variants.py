"""Calls that pass initializers, and so go to a variant of the module. See overriding.py."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.runtime.signature import Port, in_order, other_keywords


@dataclass
class Variant:
    module: nn.Module
    # The key of each of its tensors, and that of the tensor which it shares.
    shared: list[tuple[str, str]]
    # Weights that it cannot share, as its layers differ, are its last inputs. For each, the keys
    # of the module's tensors, and what makes the file's tensor of them.
    fed: Sequence[tuple[tuple[str, ...], Callable[[list[Tensor]], Tensor]]]


@eager_frame
def _table(module: nn.Module, key: str) -> tuple[dict[str, Any], str]:
    """The dict that has the parameter or buffer, and its name there."""
    *path, name = key.split(".")
    for part in path:
        module = getattr(module, part)
    return module._parameters if name in module._parameters else module._buffers, name


@eager_frame
def tensor_at(module: nn.Module, key: str) -> Tensor:
    table, name = _table(module, key)
    return table[name]


@eager_frame
def share(variant: Variant, module: nn.Module) -> None:
    """At every call, since `functional_call` and `load_state_dict` may replace tensors."""
    for ours, theirs in variant.shared:
        (table, name), tensor = _table(variant.module, ours), tensor_at(module, theirs)
        if table[name] is not tensor:
            table[name] = tensor


@eager_frame
def _arguments(
    module: nn.Module, ports: tuple[Port, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[nn.Module, list[Any]]:
    names = other_keywords(ports, kwargs)
    key = module._prepare_variant(names, module.training)  # type: ignore[operator]
    variant: Variant = module._variants[key]  # type: ignore[assignment, index]
    values = in_order(ports, args, {name: x for name, x in kwargs.items() if name not in names})
    share(variant, module)
    fed = [to_file([tensor_at(module, key) for key in keys]) for keys, to_file in variant.fed]
    return variant.module, [*values, *[kwargs[name] for name in names], *fed]


@not_a_frame
def call_variant(
    module: nn.Module, ports: tuple[Port, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    variant, values = _arguments(module, ports, args, kwargs)
    return variant(*values)
