"""Questions that operators ask so that one trace serves every size."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def certainly(condition: bool) -> bool:
    """The condition, or False where it depends on a symbolic size. For shortcuts only."""
    if not torch.jit.is_scripting():
        # Under `torch.jit.trace`, sizes are tensors.
        return not isinstance(condition, torch.Tensor) and statically_known_true(condition)
    return condition


def is_exporting() -> bool:
    """In torch 2.11, dynamo takes `torch.compiler.is_exporting()` for True in any compile."""
    return torch.compiler._is_exporting_flag
