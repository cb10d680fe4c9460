"""Pad, Slice and the reductions agree with onnxruntime on seeded random nodes.

Each operand is at random an input or an initializer.
"""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import check_node, node_model, run_module

TRIALS = 40
LIMITS = [-(2**63), -(2**31), 2**31 - 1, 2**63 - 1]
seeds = pytest.mark.parametrize("seed", range(3))


def _data(rng, dtypes, smallest=1):
    shape = rng.integers(smallest, 6, rng.integers(1, 5))
    return rng.uniform(-9, 9, shape).astype(rng.choice(dtypes))


def _axes(rng, rank):
    """Different axes in any order, some counted from the last."""
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return axes - rank * rng.integers(0, 2, len(axes))


def _some(rng):
    return range(1, 5) if rng.random() < 0.5 else np.flatnonzero(rng.random(5) < 0.5).tolist()


@seeds
def test_slice(seed):
    rng = np.random.default_rng(seed)
    for _ in range(3 * TRIALS):
        data = _data(rng, ["float32", "int64", "uint8"], smallest=0)
        axes = _axes(rng, data.ndim)
        starts, ends = rng.choice([*range(-7, 8), *LIMITS], (2, len(axes)))
        steps = rng.choice([1, 1, 1, 2, 3, -1, -1, -2, 2**40], len(axes))
        count = rng.choice([3, 4, 5, 5, 5])
        check_node("Slice", [data, starts, ends, axes, steps][:count], 13, constant=_some(rng))


def test_slice_by_computed_operands_compiles_as_one_graph():
    data, rng = np.arange(10, dtype=np.float32).reshape(2, 5), np.random.default_rng(0)
    model, _ = node_model("Slice", [data, *np.ones((4, 1), np.int64)], 13, constant=[3])
    module = onnx_fx.load(model)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for _ in range(3 * TRIALS):
        start, end = rng.choice([*range(-7, 8), *LIMITS], (2, 1))
        feeds = [data, start, end, rng.choice([1, 2, -1, -3, *LIMITS], 1)]
        assert_same(run_module(compiled, feeds), run_module(module, feeds))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("missing", [0, 0.01, 0.995])
def test_few_of_many_are_those_that_a_stable_sort_puts_first(largest, missing):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 150, (400, 20)).astype(np.float32)
    data[rng.random(data.shape) < missing] = np.nan
    model, feeds = node_model("TopK", [data, [5]], 21, outputs=2, axis=0, largest=largest)
    expected = torch.from_numpy(data).sort(dim=0, descending=bool(largest), stable=True)
    assert_same(run_module(onnx_fx.load(model), feeds), [part[:5] for part in expected])


@seeds
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, seed):
    rng = np.random.default_rng(seed)
    for _ in range(TRIALS):
        data = _data(rng, ["float32", "float64", "int64"], smallest=3)
        axes = _axes(rng, data.ndim) if rng.random() < 0.5 else None
        sizes = np.array(data.shape)[slice(None) if axes is None else axes]
        pads = rng.integers(-1, 5, (2, len(sizes)))
        if mode == "reflect":  # onnxruntime reflects only once
            pads = np.minimum(pads, sizes + np.minimum(pads, 0).sum(0) - 1)
        value = [None, data.dtype.type(0), data.dtype.type(-3)][rng.integers(3)]
        check_node("Pad", [data, pads.ravel(), value, axes], 19, mode=mode, constant=_some(rng))


@pytest.mark.parametrize(
    "kind", ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
)
def test_reduction(kind):
    rng = np.random.default_rng(list(kind.encode()))
    dtypes = ["float32"] if kind in ("LogSum", "LogSumExp", "Prod") else ["float32", "int32"]
    for _ in range(TRIALS):
        data = _data(rng, dtypes, smallest=1 if kind == "Mean" else 0)
        data = abs(data) / 4 if kind in ("LogSum", "Prod") else data
        axes = [None, np.int64([]), _axes(rng, data.ndim), _axes(rng, data.ndim)][rng.integers(4)]
        keepdims, noop = rng.integers(0, 2, 2).tolist()
        options = {"keepdims": keepdims, "noop_with_empty_axes": noop, "constant": _some(rng)}
        check_node(f"Reduce{kind}", [data, axes], 18, **options)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_position_of_extreme(name):
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        data = _data(rng, ["float32", "int32"]) // 4
        keepdims, last = rng.integers(0, 2, 2).tolist()
        axis = int(_axes(rng, data.ndim)[0])
        check_node(name, [data], 13, axis=axis, keepdims=keepdims, select_last_index=last)
