"""Torch's control flow takes flat tensors that alias nothing, and bodies that capture nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onnx_fx._torch import pytree
from onnx_fx._torch.exporting import evaluate, with_weights
from onnx_fx._torch.operators import check
from onnx_fx.loops.operands import FlatLayer
from onnx_fx.loops.spec import Values

pytree.register_pytree_node(
    FlatLayer,
    lambda layer: (layer.tensors, layer.layout),
    lambda tensors, layout: FlatLayer(layout, list(tensors)),
)


def fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def scalar(value: Any, dtype: torch.dtype) -> Tensor:
    """A new tensor of rank 0. Counters and conditions stay on the CPU."""
    if isinstance(value, Tensor):
        return fresh(value.reshape([]).to("cpu", dtype))
    return torch.scalar_tensor(value, dtype=dtype)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymBool) and bool(value.node.expr.free_symbols)


def plain(value: Any) -> Any:
    """A symbolic number that has only one value as that value."""
    if isinstance(value, torch.SymInt | torch.SymBool) and not _is_symbolic(value):
        return int(value) if isinstance(value, torch.SymInt) else bool(value)
    return value


def read_size(x: Tensor) -> Any:
    size = x.item()
    check(size >= 0)
    return size


def _weights(layer: nn.Module) -> dict[str, Tensor]:
    return dict([*layer.named_parameters(), *layer.named_buffers()])


def tensors_in(values: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(values)
    weights = [x for leaf in leaves if isinstance(leaf, nn.Module) for x in _weights(leaf).values()]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)] + weights


def _operand(value: Any) -> Any:
    if isinstance(value, torch.SymBool):
        return scalar(value, torch.bool)
    return fresh(value) if isinstance(value, Tensor) else value


class Operands:
    """Values as a flat tuple of tensors and sizes. A layer of any kind is there as its weights."""

    def __init__(self, values: Any, detach: bool) -> None:
        leaves, self._spec = pytree.tree_flatten(values)
        self._leaves = [plain(leaf) for leaf in leaves]
        self._weights = {x: _weights(x) for x in leaves if isinstance(x, nn.Module)}
        found = [x for x in self._leaves if isinstance(x, Tensor) or _is_symbolic(x)]
        weights = [x for held in self._weights.values() for x in held.values()]
        self._flat = {id(x): _operand(x) for x in found} | {id(x): x for x in weights}
        self.flat = tuple(
            x.detach() if detach and isinstance(x, Tensor) else x for x in self._flat.values()
        )

    @contextmanager
    def rebuilt(self, flat: Values) -> Iterator[Any]:
        """The values, made of what a body was given for `self.flat`."""
        inner = dict(zip(self._flat, flat))
        with ExitStack() as stack:
            for layer, held in self._weights.items():
                weights = {name: inner[id(x)] for name, x in held.items()}
                stack.enter_context(with_weights(layer, weights))
            leaves = [
                inner[id(x)].item() if isinstance(x, torch.SymBool) else inner.get(id(x), x)
                for x in self._leaves
            ]
            yield pytree.tree_unflatten(leaves, self._spec)

    def outside(self, size: Any) -> Any:
        """A size that a body found, computed from the operands' sizes. None if it cannot be."""
        if not _is_symbolic(size):
            return int(size)
        sizes: list[Any] = [
            n for x in self.flat for n in (x.shape if isinstance(x, Tensor) else [x])
        ]
        known = {n.node.expr: n for n in sizes if _is_symbolic(n)}
        expression = size.node.expr
        if expression in known:
            return known[expression]
        if not expression.free_symbols <= known.keys():
            return None
        return evaluate(expression, known)
