"""Models for the tests of the GPU's routes."""

import numpy as np

from tests.support.cases import CASES, data_sets, model_path
from tests.support.models import parse

BENCHMARKS = [case.removeprefix("bench/") for case in CASES if case.startswith("bench/")]


def benchmark(name, steps=None, batch=None):
    """A benchmark's model and its inputs, cut to so many steps, with the first row repeated."""
    inputs = data_sets(f"bench/{name}")[0][0]
    if steps is not None:
        first = np.s_[:2, :steps] if name == "keras_rnn_loop" else np.s_[:steps]
        inputs = [x[first] if x.ndim == 3 else x if x.ndim else np.array(steps) for x in inputs]
    if batch is not None:
        axis = lambda x: int(x.ndim == 3 and name != "keras_rnn_loop")  # noqa: E731
        inputs = [x.take([0] * batch, axis(x)) if x.ndim else x for x in inputs]
    return model_path(f"bench/{name}"), inputs


LOOK_UP = parse("""
    g (int64[T, K] picks, float[V, 8] table, float[K, 8] s0) => (float[K, 8] s) {
      s = Scan(s0, picks) <num_scan_inputs = 1,
          body = step (float[K, 8] a, int64[K] j) => (float[K, 8] o) {
        [look] r = Gather(table, j)  p = Add(a, r)  o = Tanh(p)
      }>
    }""")

# It follows a chain until the next link is negative. A step past the end would read outside it.
CHAIN = parse("""
    g (int64[N] links, float[N, 4] table, int64 first, float[4] h0) => (float[4] h, float[T, 4] y)
    <bool yes = {1}, int64 zero = {0}> {
      last, h, y = Loop("", yes, first, h0) <body = step (int64 t, bool on, int64 at, float[4] a)
          => (bool go, int64 next, float[4] b, float[4] row) {
        next = Gather(links, at)  r = Gather(table, at)  p = Add(a, r)  b = Tanh(p)
        row = Mul(b, r)  go = GreaterOrEqual(next, zero)
      }>
    }""")


def chain_inputs(steps):
    links = np.arange(1, 41)
    links[steps - 1] = -1000
    table = np.random.default_rng(0).standard_normal((40, 4), np.float32)
    return [links, table, np.array(0), table[7]]


ENDLESS = parse("""
    g (float[4] x) => (float[4] y) <bool yes = {1}, float two = {2}> {
      y = Loop("", yes, x) <body = step (int64 t, bool on, float[4] a) => (bool go, float[4] b) {
        b = Sin(a)  most = ReduceMax<keepdims = 0>(b)  go = Less(most, two)
      }>
    }""")
