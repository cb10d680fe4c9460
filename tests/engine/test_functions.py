"""The arithmetic that kernels spell out, against float64 and against torch's conversions."""

import math

import pytest
import torch

from tests.support.kernels import Function, check_kernel

_SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-40, 1.0, -1.0, 0.5, -2.5, 3.4e38]
_SPECIAL += [88.7, 88.8, -87.5, -103.9, -104.1, 7999.0, 1e6, -(2.0**23), 2.0**23 + 1]


def _samples():
    sizes = torch.logspace(-12, 4.2, 20001)
    return torch.cat([torch.tensor(_SPECIAL), sizes, -sizes, torch.linspace(-10, 10, 20001)])


# The relative error that is allowed, and the absolute one near a zero that is not at 0.
_ERRORS = dict.fromkeys(("exp", "expm1", "tanh", "log", "log1p", "erf", "sigmoid"), (5e-7, 3e-39))
_ERRORS |= {"sin": (3e-7, 1e-9), "cos": (3e-7, 1e-9), "erfc": (6e-6, 1e-44)}
_ERRORS |= dict.fromkeys(("round", "floor", "ceil", "trunc"), (0, 0))


@pytest.mark.parametrize("name", _ERRORS)
def test_a_function_of_float32_in_vectors_and_as_a_scalar(name):
    function, x, (rtol, atol) = getattr(torch, name), _samples(), _ERRORS[name]
    kernel = Function(lambda x, one: (function(x), function(one)), 2)
    everywhere = kernel(x, x[0])[0]
    exact = function(x.double()).float()
    torch.testing.assert_close(everywhere, exact, rtol=rtol, atol=atol, equal_nan=True)
    positions = [*range(len(_SPECIAL)), *range(0, len(x), 499)]
    alone = torch.stack([kernel(x[:9], x[i])[1] for i in positions])
    torch.testing.assert_close(alone, everywhere[positions], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_and_the_ties_between_them(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every[1:].double() + every[:-1].double()).div(2).float()
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), _samples()])

    def convert(narrow, wide):
        return narrow.float(), wide.to(dtype), wide.to(dtype).float()

    check_kernel(convert, (every, wide), rtol=0, atol=0)


def test_a_long_sum_keeps_its_precision():
    x = torch.full([2_000_000, 4], 0.1)
    kernel = Function(lambda x: (x.sum(), x.sum(0)), 1)
    torch.testing.assert_close(kernel(x), (x.sum(), x.sum(0)), rtol=5e-5, atol=0)
