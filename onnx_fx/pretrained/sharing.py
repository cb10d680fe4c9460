"""Make the graphs of several files, and the model that transformers sees, use the same weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onnx_fx.frontend.origin.structure import tensors_of, walk
from onnx_fx.runtime.generated import Generated


class Link(NamedTuple):
    """A member of one module that is whatever another module has now, such as a layer's adapter."""

    members: dict[str, Any]
    name: str
    owners: dict[str, Any]
    owned_name: str

    def follow(self) -> None:
        self.members[self.name] = self.owners[self.owned_name]


class _Member(NamedTuple):
    path: str
    holder: dict[str, Any]
    name: str
    tensors: list[Tensor]


def _members(root: nn.Module) -> Iterator[_Member]:
    """The layers, and the tensors that no layer holds."""
    holders = {
        path: m
        for path, m in walk(root)
        if m._modules or isinstance(m, Generated) or not _is_layer(m)
    }
    for path, module in holders.items():
        for holder in module._modules, module._parameters, module._buffers:
            for name, item in holder.items():
                key = f"{path}.{name}".lstrip(".")
                if isinstance(item, Tensor):
                    yield _Member(key, holder, name, [item])
                elif item is not None and key not in holders and not name.startswith("_"):
                    yield _Member(key, holder, name, [*tensors_of(item).values()])


def _is_layer(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _outline(tensors: list[Tensor]) -> tuple[Any, ...]:
    """Equal for equal tensors, and quick."""
    return tuple((x.shape, x.dtype, *x.flatten()[:4].tolist()) for x in tensors)


def _are_equal(one: _Member, other: _Member) -> bool:
    kinds = type(one.holder[one.name]), type(other.holder[other.name])
    return kinds[0] is kinds[1] and all(map(torch.equal, one.tensors, other.tensors))


def link_decoders(later: nn.Module, first: nn.Module) -> tuple[list[Link], list[str]]:
    """Link each weight of the decoder for later tokens to its twin in the decoder for the first.

    Also returns the paths of the layers and the parameters that have no twin.
    """
    twins: dict[Any, list[_Member]] = defaultdict(list)
    for member in _members(first):
        twins[_outline(member.tensors)].append(member)
    links, strays = [], []
    for member in filter(lambda member: member.tensors, _members(later)):
        equal = [twin for twin in twins[_outline(member.tensors)] if _are_equal(member, twin)]
        equal = [twin for twin in equal if twin.path == member.path] or equal
        if len(equal) == 1:
            links.append(Link(member.holder, member.name, equal[0].holder, equal[0].name))
        elif isinstance(member.holder[member.name], nn.Module | nn.Parameter):
            strays.append(member.path)
    return links, strays


def tie_tables(roots: Sequence[nn.Module], ties_output: bool) -> None:
    """Make one parameter of an embedding's copies: those in other files, and the output layer's."""
    tables: list[Tensor] = []
    layers = [layer for root in roots for layer in root.modules()]
    for kind in (nn.Embedding, nn.Linear) if ties_output else (nn.Embedding,):
        for layer in (layer for layer in layers if type(layer) is kind):
            weight = layer._parameters.get("weight")
            if weight is None:
                continue
            equal = (x for x in tables if x.shape == weight.shape and x.dtype == weight.dtype)
            table = next((x for x in equal if x.equal(weight)), None)
            if table is not None and (table != table[0]).any():
                layer._parameters["weight"] = table  # type: ignore[assignment]
            elif kind is nn.Embedding:
                tables.append(weight)
