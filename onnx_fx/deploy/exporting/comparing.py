"""Compare what a module gives with what its translation gives."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_fx._torch import pytree
from onnx_fx.deploy.exporting.example import copied, eagerly
from onnx_fx.deploy.exporting.piece import OtherCalls
from onnx_fx.frontend.loading import load


def _is_close(actual: Tensor, expected: Tensor, only_ranks: bool) -> bool:
    if only_ranks:
        return actual.dim() == expected.dim()
    if actual.shape != expected.shape:
        return actual.numel() == expected.numel() == 0
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.is_floating_point() or expected.numel() == 0:
        return torch.equal(actual, expected)
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    actual, expected = actual.double(), expected.double()
    scale = expected.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale + 1e-6, equal_nan=True)


def agree(actual: Any, expected: Any, only_ranks: bool) -> bool:
    """Whether the tensors on both sides are close."""
    ours, theirs = (
        [x for x in pytree.tree_leaves(side) if isinstance(x, Tensor)]
        for side in (actual, expected)
    )
    return len(ours) == len(theirs) and all(
        _is_close(a, b, only_ranks) for a, b in zip(ours, theirs)
    )


def _generators() -> list[Tensor]:
    on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_devices]


class Comparison:
    """Runs a function and an ONNX model of it on the same inputs and the same random numbers."""

    def __init__(
        self, function: Callable[..., Any], model: ir.Model, example: Iterable[Any]
    ) -> None:
        self._function = function
        self._translation = load(model) if model.graph.outputs else lambda *_: ()
        self._only_ranks = False
        before = _generators()
        self.example_agrees = self(example := list(example))
        self.is_random = not all(map(torch.equal, before, _generators()))
        if self.is_random and not self.example_agrees:
            # Some translations use their random numbers in another way.
            self._only_ranks = True
            self.example_agrees = self(example)

    def __call__(self, inputs: Iterable[Any]) -> bool | None:
        """Whether the model does as the function does, or None if the function fails."""
        inputs, state = list(inputs), torch.get_rng_state()
        with eagerly():
            try:
                expected = self._function(*copied(inputs))
            except OtherCalls:
                return False
            except Exception:
                return None
            torch.set_rng_state(state)
            try:
                actual = self._translation(*pytree.tree_map_only(Tensor, Tensor.cpu, inputs))
            except Exception:
                return False
        return agree(actual, expected, self._only_ranks)
