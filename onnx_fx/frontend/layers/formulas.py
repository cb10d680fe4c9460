"""Recognise tensors that a formula gives, and that no optimiser would have arrived at."""

import math

import torch
from torch import Tensor

# Fewer elements than this may fit a formula by chance, or be an initial value that someone typed.
_MIN_ELEMENTS = 8
# Tables are often stored in half precision, or were at some time.
_ROUNDING = 2e-3
# exp(-100) is 0 in effect, so that is what Swin adds to the scores of pairs that must not meet.
_MASKED_SCORE = -100


def is_count(values: Tensor) -> bool:
    """Whether the elements are 0, 1, 2 and so on, as in a layer that takes an expectation."""
    return values.numel() >= _MIN_ELEMENTS and values.flatten().equal(
        torch.arange(values.numel(), dtype=values.dtype, device=values.device)
    )


def is_grid(values: Tensor) -> bool:
    """Whether all elements are whole or half numbers, as anchors and strides are."""
    on_grid = values.numel() >= _MIN_ELEMENTS and not (values * 2).frac().any()
    return on_grid and bool(values.min() != values.max())


def is_soft_mask(values: Tensor) -> bool:
    low = values.min()
    return bool(low <= _MASKED_SCORE and ((values == 0) | (values == low)).all() and 0 in values)


def is_geometric(values: Tensor) -> bool:
    """Whether the elements fall by a constant ratio, as rotary frequencies and ALiBi slopes do."""
    if values.squeeze().dim() != 1 or values.numel() < _MIN_ELEMENTS // 2 or values.min() <= 0:
        return False
    steps = values.flatten().log().diff()
    return bool(steps.max() < -10 * _ROUNDING and steps.max() - steps.min() < _ROUNDING)


def is_sinusoidal(values: Tensor) -> bool:
    """Whether each row has the sines, the cosines or both of multiples of some frequencies."""
    table = values.squeeze()
    if table.dim() != 2 or len(table) < 3 or table.abs().max() > 1 + _ROUNDING:
        return False
    # A row of zeros stands for padding, or for a class token.
    squares = table[table.any(1)].square().mean(1)
    if len(squares) >= 3 and ((squares - 0.5).abs() < _ROUNDING).all():
        return True
    return any(
        (table[0] == wave(0)).all() and ((table[1:3, 0] - expected).abs() < _ROUNDING).all()
        for wave in (math.sin, math.cos)
        for expected in [table.new_tensor([wave(1), wave(2)])]
    )
