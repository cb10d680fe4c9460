"""A slice of the random models. tests/support/differential.py says how to run more."""

import pytest

from tests.support.cases import assert_same
from tests.support.differential import ROADS, Trial, run_sanitised
from tests.support.random_models import random_model

_QUICK = {
    "eager": [*range(120), 2972, 7753],
    "saved": range(30),
    "hoisted_gradients": range(40),
    "scripted": range(8),
    "compiled": range(6),
    "compiled_gradients": range(3),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TorchScript
@pytest.mark.parametrize(("road", "seed"), [(r, n) for r, seeds in _QUICK.items() for n in seeds])
def test_a_random_model_gives_what_onnxruntime_gives(road, seed):
    ROADS[road](Trial(seed))


@pytest.mark.parametrize(("road", "seeds"), [("kernel", range(12)), ("kernel_gradients", range(5))])
def test_random_models_through_kernels(road, seeds):
    outcomes = [ROADS[road](Trial(seed)) for seed in seeds]
    assert outcomes.count(None) >= len(seeds) * 0.75, outcomes


def test_hostile_indices_under_the_sanitisers():
    report = run_sanitised("--roads", "hostile", "--count", "10")
    assert "hostile: raises as eager mode does" in report and "hostile: agrees" in report


@pytest.mark.slow
@pytest.mark.parametrize("road", ["inductor", "inductor_gradients"])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_under_inductor(road, seed):
    ROADS[road](Trial(seed))


def test_a_seed_always_gives_the_same_model_and_inputs():
    for seed in range(10):
        (model, feeds), (again, same_feeds) = random_model(seed), random_model(seed)
        assert model == again
        assert_same(feeds, same_feeds, rtol=0, atol=0)
