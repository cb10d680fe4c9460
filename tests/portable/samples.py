"""Small models with all that a copy, a pickle or a script has to keep."""

import io

import numpy as np
import torch
from torch import nn

from tests.support.cases import assert_same
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.weights import normal, with_weights

_TAGGER = """
tagger (float[T, 1, 3] "input:0", int64 steps, bool flip) => (float[T, 1, 4] y, float[N, 4] sums)
<int64[1] one = {1}, int64[1] last = {-1}> {
  all = LSTM<hidden_size = 4>("input:0", w, r)
  h = Squeeze(all, one)
  [mix] mixed = MatMul(h, mix_weight)
  [repeat] y, sums = Loop(steps, , mixed) <body = body (int64 i, bool on, float[T, 1, 4] s)
      => (bool go, float[T, 1, 4] next, float[4] row) {
    go = Identity(on)
    [mix_again] product = MatMul(s, mix_weight)
    [choose] next = If(flip) <
      then_branch = a () => (float[T, 1, 4] scaled) { [scale] scaled = Mul(product, gain) },
      else_branch = b () => (float[T, 1, 4] normed) {
        [norm] normed = LayerNormalization(product, norm_weight)
      }>
    [pick] picked = Gather(next, i)
    row = Reshape(picked, last)
  }>
}"""

_WORDS = """
words (string[N] text) => (string[M] joined, int64[N] ids) <string[1] end = {"<end>"}> {
  joined = Concat<axis = 0>(text, end)
  ids = ai.onnx.ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [7, 9]>(text)
}"""

# 20 comes to level 199. With the scale rounded to bfloat16, it would come to 200.
_QUANTISER = """
quantiser (float[N] x) => (uint8[N] y) <float scale = {0.1003}> { y = QuantizeLinear(x, scale) }"""

TEXT = np.array(["b", "c", "a"], object)


def tagger():
    """A recurrent layer, a loop with a branch, and a layer that both the graph and a body call."""
    shapes = {"w": (1, 16, 3), "r": (1, 16, 4), "mix_weight": (4, 4), "gain": (4,)}
    return with_weights(_TAGGER, shapes | {"norm_weight": (4,)})


def words():
    return parse(_WORDS)


def quantiser():
    return parse(_QUANTISER)


def feeds(length=5, steps=3, flip=False):
    return [normal(length, 1, 3), np.array(steps), np.array(flip)]


def inputs(*args, **kwargs):
    return [torch.from_numpy(value) for value in feeds(*args, **kwargs)]


FEEDS = [feeds(), feeds(2, 1, True), feeds(3, 0), feeds(20, 17)]


def check_tagger(run):
    for given in FEEDS:
        assert_same(run_module(run, given), run_onnxruntime(tagger(), given))


def check_equal(run, other):
    for given in FEEDS:
        assert_same(run_module(run, given), run_module(other, given))


def pickled(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def find(graph, target):
    (node,) = [node for node in graph.nodes if node.target == target and node.op != "get_attr"]
    return node


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.head = nn.Linear(4, 2)

    def forward(self, x, steps, flip):
        y, sums = self.inner(x, steps, flip)
        return self.head(y), sums
