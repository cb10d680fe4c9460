"""A program that was recorded on some values gives, on others, what the function itself gives."""

import math
import random
from collections import Counter

import pytest
import torch
from torch.nn import functional

import onnx_fx
from onnx_fx.compiler.replay import placing
from onnx_fx.compiler.replay.recorder import Recorder
from onnx_fx.fallbacks import Refused
from onnx_fx.library import library
from onnx_fx.library.convolution import convolution
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.node_suite import as_numpy, one_node_tests
from tests.support.products import kernels_run, strided

pytestmark = pytest.mark.skipif(not library.lanes(), reason="this CPU has no kernels")

_RANDOM = ("Bernoulli", "Dropout", "RandomUniformLike", "RandomNormalLike")


def _check(function, inputs, weights=()):
    """Return the names of the kernels and of torch's operators that the program calls."""
    program = Recorder(weights, []).program(function, [torch.randn(x.shape) for x in inputs])
    for weight in weights:
        weight.mul_(1.25)
    with kernels_run() as names:
        (results,) = program.run(inputs)
    program.run([torch.randn(x.shape) for x in inputs])  # which must leave the results alone
    torch.testing.assert_close(results, function(*inputs), rtol=2e-5, atol=2e-5, equal_nan=True)
    return names, [step.operator.name().removeprefix("aten::") for step in program.left_to_torch]


def _halves(x, axis):
    return x.chunk(2, axis) if x.size(axis) > 1 else (x, x)


def _shuffled(x):
    return x.unflatten(1, [2 - x.size(1) % 2, -1]).transpose(1, 2).flatten(1, 2)


def _doubled_in_place(x):
    return x.cumsum(1).mul_(2)


_OF_ONE = [
    *(torch.relu, torch.sigmoid, functional.silu, functional.hardswish, functional.gelu),
    *(torch.tanh, torch.clone, _shuffled, _doubled_in_place),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.leaky_relu(x, 0.3),
    lambda x: x.clamp(max=0.5),
    lambda x: x * -0.5 + 1,
    lambda x: torch.add(x, x, alpha=-0.5),
    lambda x: x.transpose(2, 3),
    lambda x: x[:, :, ::2],
    lambda x: _halves(x, 1)[1],
    lambda x: torch.cat(_halves(x, 3)[::-1], 3),
    lambda x: x * x.mean([2, 3], keepdim=True).sigmoid(),
    lambda x: x.mean(-1)[..., None] - x,
    lambda x: x / (x.mean(1, keepdim=True).abs() + 1),
    lambda x: x + torch.arange(x.size(3)) / 8,
    lambda x: functional.avg_pool2d(x, 3, 1, 1),
    lambda x: functional.pad(x, [1, 0, 0, 2]),
]


def _random_function(seed):
    def function(x):
        rng, values = random.Random(seed), [x]
        for _ in range(12):
            a = rng.choice(values[-3:])
            if rng.random() < 0.6:
                values.append(rng.choice(_OF_ONE)(a))
            elif rng.random() < 0.3:
                values.append(a + rng.choice([b for b in values if b.shape == a.shape]))
            else:
                fitting = [b for b in values if b.shape[2:] == a.shape[2:]]
                values.append(torch.cat([a, *rng.choices(fitting, k=rng.randint(1, 2))], 1))
        return [values[-1], rng.choice(values), values[-2] + 1]

    return function


@pytest.mark.parametrize("threads", ["one", "two"])
def test_random_functions(request, threads):
    if threads == "two":
        request.getfixturevalue("two_threads")
    rng, counts = random.Random(threads), Counter()
    for _ in range(150):
        sizes = rng.choice([(1, 1), (3, 5), (7, 7), (8, 16), (9, 33), (70, 90)])
        x = strided(rng, rng.choice([1, 1, 2]), rng.choice([1, 4, 6]), *sizes)
        for names in _check(_random_function(rng.random()), [x]):
            counts.update(names)
    assert min(counts[name] for name in ("elementwise", "means", "depthwise", "mul_.Tensor")) > 10


@pytest.mark.parametrize("function", _OF_ONE)
def test_values_that_are_not_finite(function):
    x = torch.randn(1, 4, 5, 9)
    x[0, [0, 1, 2], 2, 3] = torch.tensor([math.inf, -math.inf, math.nan])
    # torch's GELU makes NaN of an infinity, or does not, by where in a vector it lies.
    _check(function, [x.nan_to_num(math.nan, 50, -50) if function is functional.gelu else x])


def test_average_pools():
    rng = random.Random(0)
    for _ in range(100):
        kernel, strides = ([rng.choice([1, 2, 3, 3, 5]) for _ in range(2)] for _ in range(2))
        settings = (
            strides,
            [rng.randint(0, n // 2) for n in kernel],
            *rng.choices([False, True], k=2),
        )
        x = strided(rng, rng.randint(1, 2), rng.randint(1, 5), *rng.choices(range(5, 20), k=2))
        given = kernel, *settings[: rng.randint(0, 4)]
        assert not _check(lambda x, given=given: functional.avg_pool2d(x, *given), [x])[1]


def test_layers_read_the_current_weights():
    weights = [*(torch.rand(6) + 0.5 for _ in range(4)), torch.randn(5, 6), torch.randn(5)]

    def function(x):
        active = functional.batch_norm(x, *weights[:4]).relu()
        return functional.linear(active.mean([2, 3]), *weights[4:])

    names, others = _check(function, [torch.randn(2, 6, 7, 9)], weights)
    assert names == ["elementwise", "means", "few_rows"] and not others


def test_parts_are_written_into_their_concatenation():
    def function(x):
        inner = torch.cat([x.relu(), x.sigmoid()], 1)
        return torch.cat([x * 2, inner], 1).mean(-1)

    assert _check(function, [torch.randn(1, 3, 5, 7)]) == (["elementwise"] * 3 + ["means"], [])


@pytest.mark.parametrize(
    ("pairs", "value", "others"),
    [
        ([0, 1, 2, 3], 0, []),
        ([2, 1], 0, []),
        ([0, 1, 2, 3], 1, ["constant_pad_nd"]),
        ([1, -1], 0, ["constant_pad_nd"]),
        ([0, 0, 0, 0, 0, 0, 1, 0], 0, ["constant_pad_nd"]),
    ],
)
def test_a_convolution_takes_on_a_border_of_zeros(pairs, value, others):
    weight, options = torch.randn(4, 3, 3, 2), "[[[2, 1], [1, 1], [1, 0, 0, 2], 1], []]"

    def function(x):
        return convolution(options, [functional.pad(x, pairs, value=value), weight])

    assert _check(function, [torch.randn(1, 3, 8, 9)], [weight])[1] == others


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x[0].item(), "values decide"),
        (lambda x: x[x > 0], "values decide"),
        (lambda x: x * x.tolist()[0], "reads values"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "reads values"),
        (lambda x: torch.tensor([x[0], x[1]]), "reads values"),
        (lambda x: x.relu().add_(1), "in place"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: torch.zeros(3).add_(x), "in place"),
        (lambda x: x.view(torch.int32) + 1, "another type"),
        (torch.ones(3).add, "unknown origin"),
        (lambda x: x.expand(40, 3).relu(), "activations take more"),
    ],
)
def test_refusals(monkeypatch, function, reason):
    monkeypatch.setattr(placing, "MAX_ARENA", 100)
    with pytest.raises(Refused, match=reason):
        Recorder([], []).program(function, [torch.randn(3)])


def _other_values(x):
    return x.flatten().roll(1).reshape(x.shape) * 0.5 if x.is_floating_point() else x


@torch.no_grad()
def test_every_operator(request):
    replayed = set()
    for name, cases in one_node_tests(request.config).items():
        for case in cases[:: -(-len(cases) // 3)]:
            inputs = to_torch(as_numpy(case.data_sets[0][0]))
            types = {getattr(x, "dtype", None) for x in inputs}
            if not types <= {torch.float32, torch.int64, torch.bool} or name in _RANDOM:
                continue
            module = onnx_fx.load(case.model)
            recorder = Recorder([*module.parameters(), *module.buffers()], [])
            try:
                program = recorder.program(module.forward, list(map(_other_values, inputs)))
            except Refused:
                continue
            assert_same(as_outputs(program.run(inputs)[0]), as_outputs(module(*inputs)))
            replayed.add(name)
    assert len(replayed) > 100
