"""Fake tensors and their symbolic sizes, for finding the shapes of an operator's results."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from onnx_fx._torch.lookup import constant_result, has

_FAKE = "torch._subclasses.fake_tensor"
_UNDECIDED = ("DataDependentOutputException", "DynamicOutputShapeException")
_UNDECIDED += ("UnsupportedOperatorException",)  # type: ignore[assignment]


@constant_result
def can_find_shapes() -> bool:
    """Whether the rest of this file works."""
    return all(has(f"{_FAKE}:{name}") for name in (*_UNDECIDED, "FakeTensorMode"))


def is_undecided(error: Exception) -> bool:
    """Whether it says that a fake run could not go on, and nothing about a real one."""
    kinds = [getattr(torch._subclasses.fake_tensor, name) for name in _UNDECIDED]
    return isinstance(error, (GuardOnDataDependentSymNode, *kinds))


def breaks_graph(operator: Any) -> Exception:
    """An error for a fake kernel to raise, at which dynamo runs the call between two graphs."""
    return torch._subclasses.fake_tensor.DynamicOutputShapeException(operator)


def shape_env_of(tensor: Tensor) -> ShapeEnv:
    return tensor.fake_mode.shape_env or ShapeEnv()  # type: ignore[attr-defined]


def fake_mode(env: ShapeEnv) -> Any:
    return torch._subclasses.fake_tensor.FakeTensorMode(shape_env=env, static_shapes=True)
