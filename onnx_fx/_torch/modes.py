"""Which of torch's modes and tracers are active."""

import torch


def is_exporting() -> bool:
    """In torch 2.11, dynamo takes `torch.compiler.is_exporting()` for True in any compile."""
    return torch.compiler._is_exporting_flag
