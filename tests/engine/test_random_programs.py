"""Random chains of operators at sizes around a vector's, in a loop, exactly as torch gives them.

The elements are small whole numbers, so no order of additions rounds.
"""

import random

import pytest
import torch
from torch.nn import functional

from onnx_fx.ops import opaque
from tests.support.kernels import as_if_large, check_gradients, check_kernel

_SIZES = (2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 35)


def _positions(x, axis):
    return torch.arange(x.size(axis)).reshape([-1 if i == axis else 1 for i in range(3)])


def _regrouped(x, a, b, n):
    return x.transpose(a, b).reshape(x.size(0), x.size(1), x.size(2))


def _product(x, a, b, n):
    y = x.transpose(a, 2)
    return (y @ (y[n % 2].t() @ y[0]).clamp(-2, 2)).transpose(a, 2)


def _written(x, a, b, n):
    return x.index_put((torch.arange(0, 5) * n % x.size(0),), x[-1], accumulate=True)


# Each takes a tensor of rank 3, two of its axes and a small number. No axis gets shorter than 2.
_STEPS = [
    lambda x, a, b, n: x.transpose(a, b),
    lambda x, a, b, n: x.flip(a) - x,
    lambda x, a, b, n: torch.cat([x, x.narrow(a, 1, 1) * 2], a),
    lambda x, a, b, n: torch.cat([x.flip(b), x], a).narrow(a, 1, x.size(a)),
    lambda x, a, b, n: torch.cat([x, x], 2)[..., n % 2 :: 2],
    lambda x, a, b, n: functional.pad(x, (n, 1, 0, n % 2), value=1),
    lambda x, a, b, n: x + x.sum(a, True),
    lambda x, a, b, n: x - x.amax((a, b), True),
    lambda x, a, b, n: x + x.argmin(a, True),
    lambda x, a, b, n: x.cumsum(a),
    lambda x, a, b, n: x * (_positions(x, a) - n).clamp(-1, 2),
    lambda x, a, b, n: torch.where(_positions(x, a) % 3 < _positions(x, b) // 2, x, n),
    lambda x, a, b, n: x.index_select(a, (torch.arange(x.size(a)) * n + 1) % x.size(a)),
    lambda x, a, b, n: x.gather(a, x.long().abs() % x.size(a)),
    lambda x, a, b, n: x + x.sort(dim=a, stable=True)[1],
    lambda x, a, b, n: (x.unsqueeze(a) * x.unsqueeze(a + 1)).sum(a),
    _regrouped,
    _product,
    _written,
]


def _program(rng):
    def chain():
        steps = [(rng.choice(_STEPS), *rng.sample(range(3), 2), rng.randint(1, 3)) for _ in "abc"]

        def run(x):
            for step, *options in steps:
                x = step(x, *options).clamp(-9, 9)
            return x

        return run

    before, inside, after = chain(), chain(), chain()

    def step(state, rows, captured):
        made = inside(state[0] + rows[0] + captured[0])
        return [(state[0] - made[:1, :1, :1] + rows[0].flip(2)).clamp(-9, 9)], [made]

    def program(x, sequence):
        first, rows = [before(x)], []
        captured, scanned = [first[0].flip(0)], sequence.reshape(-1, 1, 1, 1) * first[0]
        if opaque.is_staged():
            state, (made,) = opaque.scan(step, first, [scanned], captured)
            return after(state[0]), made
        for row in scanned:
            first, made = step(first, [row], captured)
            rows += made
        return after(first[0]), torch.stack(rows)

    return program


def _inputs(rng, dtype, shape):
    return torch.randint(-3, 4, shape).to(dtype), torch.randint(-1, 2, [rng.randint(2, 6)]).to(
        dtype
    )


def _seeds(quick, count):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(count)]


@pytest.mark.parametrize("seed", _seeds(10, 200))
def test_values(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.int64])
    shapes = [rng.choices(_SIZES, k=3)] * 2
    shapes[1] = [rng.choice([size, rng.choice(_SIZES)]) for size in shapes[0]]
    check_kernel(_program(rng), *(_inputs(rng, dtype, shape) for shape in shapes), rtol=0, atol=0)


@pytest.mark.parametrize("seed", _seeds(3, 60))
def test_values_as_if_large(seed):
    with as_if_large(threads=2 + seed % 2):
        test_values(1000 + seed)


@pytest.mark.parametrize("seed", _seeds(2, 40))
def test_gradients(seed):
    rng = random.Random(seed)
    inputs = _inputs(rng, torch.float64, rng.choices(_SIZES[:8], k=3))
    check_gradients(_program(rng), *inputs)


@pytest.mark.parametrize("seed", _seeds(2, 40))
def test_gradients_as_if_large(seed):
    rng = random.Random(2000 + seed)
    inputs = _inputs(rng, torch.float32, rng.choices(_SIZES[:8], k=3))
    with as_if_large(threads=1 + seed % 3):
        check_gradients(_program(rng), *inputs, rtol=1e-3, atol=1e-2)
