"""Random operands for the kernels, and a record of which ones run."""

import math
from contextlib import contextmanager
from unittest import mock

import torch

from onnx_fx.library import library
from onnx_fx.library.epilogue import Step
from onnx_fx.library.series import Series


def strided(rng, *shape):
    """Normal numbers, whose axes may lie in any order in memory, and with gaps."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    gaps = [rng.choice([1] * 7 + [2]) for _ in shape]
    whole = torch.randn([shape[axis] * gaps[axis] for axis in order])
    part = whole[tuple(slice(None, None, gaps[axis]) for axis in order)]
    return part.permute([order.index(axis) for axis in range(len(shape))])


def random_epilogue(rng, shape):
    steps, operands = [], []
    for _ in range(rng.randrange(4)):
        step = rng.choice(
            [
                *map(Step, ("add", "sub", "mul", "div", "sigmoid", "gelu", "hard_swish")),
                *(Step("clamp", 0, math.inf), Step("shift", 2), Step("scale", -0.5)),
                *([Step("batch_norm", 1e-3), Step("mul_by_channel")] if shape[2:] else []),
            ]
        )
        steps.append(step)
        if step.kind in ("batch_norm", "mul_by_channel"):
            operands += [torch.rand(shape[1]) + 0.5 for _ in range(4 if step.a else 1)]
        elif step.has_operands:
            sizes = [rng.choice([1, n, n]) for n in shape[rng.randint(0, len(shape)) :]]
            operands.append(strided(rng, *sizes).clamp_(0.5, 2))
    return steps, operands


def assert_close(actual, expected):
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=2e-5, equal_nan=True)


@contextmanager
def kernels_run():
    """Yield the list of the names of the kernels that are called, alone or in a series."""
    names, call, call_all = [], library.Launch.into, Series.run

    def recorded(launch, y, tensors):
        names.append(launch._kernel.__name__)
        return call(launch, y, tensors)

    def all_recorded(series, bases):
        names.extend(launch._kernel.__name__ for launch in series.launches)
        return call_all(series, bases)

    with (
        mock.patch.object(library.Launch, "into", recorded),
        mock.patch.object(Series, "run", all_recorded),
    ):
        yield names
