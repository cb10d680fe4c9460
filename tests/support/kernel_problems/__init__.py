"""Seeded models for each hand-written kernel, with sizes around the edges of its tiles and blocks.

A model holds several unrelated nodes, and for an even seed its axes are free, so that one build
meets many sizes. The last calls hold NaN and infinities.
"""

import math
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from onnx_fx.library import toolchain
from tests.support.cases import assert_same
from tests.support.kernel_problems import floats, quantised
from tests.support.models import IR_VERSION, run_module

KINDS = floats.KINDS | quantised.KINDS
WILD = (math.inf, -math.inf, math.nan)
_DOMAINS = {"MatMulNBits": "com.microsoft", "TreeEnsembleRegressor": "ai.onnx.ml"}


class Input(NamedTuple):
    shape: list[int | str]
    make: Callable[[list[int], bool], np.ndarray]  # given its sizes, and whether it may be wild


class Problem:
    """A model under construction, and the calls that it is to be given."""

    def __init__(self, kind, seed, processor=None):
        self.processor = processor or toolchain.this_processor()
        self.kind, self.is_free = kind, seed % 2 == 0
        self.rng, self.numbers = random.Random(f"{kind} {seed}"), np.random.default_rng(seed)
        self._nodes, self._weights, self._inputs, self._outputs = [], [], {}, []
        self._axes: dict[str, list[int]] = {}
        self.oracle = None  # for what eager mode would give to the same kernel
        self.kernels = {kind.removesuffix("_rounded")}
        KINDS[kind](self)

    def choose(self, *options):
        return self.rng.choice(options)

    def axis(self, name, sizes):
        """A free axis that takes these sizes, or else one of them."""
        if not self.is_free:
            return self.rng.choice(sizes)
        self._axes.setdefault(name, [size for size in sizes if size > 1])
        return name

    def floats(self, shape, is_wild=False):
        x = self.numbers.standard_normal(shape).astype(np.float32)
        for number in WILD if is_wild else ():
            x.flat[self.choose(0, x.size - 1, *self.numbers.integers(x.size, size=4))] = number
        return x

    def levels(self, shape, dtype):
        """Of all sizes, with many at the ends of the range."""
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return self.numbers.integers(low - 64, high + 64, shape).clip(low, high).astype(dtype)

    def input(self, shape, make=None):
        self._inputs[name := f"x{len(self._inputs)}"] = Input(shape, make or self.floats)
        return name

    def weight(self, array):
        self._weights.append(numpy_helper.from_array(array, name := f"w{len(self._weights)}"))
        return name

    def node(self, op_type, *inputs, **attributes):
        name, domain = f"y{len(self._nodes)}", _DOMAINS.get(op_type)
        self._nodes.append(helper.make_node(op_type, inputs, [name], domain=domain, **attributes))
        return name

    def output(self, name):
        self._outputs.append(helper.make_empty_tensor_value_info(name))

    def with_epilogue(self, sums, bias_shape):
        if self.choose(True, False):
            sums = self.node("Add", sums, self.weight(self.floats(bias_shape)))
        return self.node("Relu", sums) if self.choose(True, False, False) else sums

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.make([1] * len(x.shape), False).dtype),
                x.shape,
            )
            for name, x in self._inputs.items()
        ]
        graph = helper.make_graph(self._nodes, self.kind, inputs, self._outputs, self._weights)
        versions = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}
        imports = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)

    def calls(self, count):
        """In the first, no two free axes are equal, which a program would assume to stay so."""
        for call in range(count := count if self.is_free else 2):
            sizes: dict[str, int] = {}
            for name, options in self._axes.items():
                unused = [n for n in options if n not in sizes.values()]
                sizes[name] = self.rng.choice(options if call else unused)
            yield {
                name: x.make([sizes.get(n, n) for n in x.shape], 3 * call >= 2 * count - 1)
                for name, x in self._inputs.items()
            }

    def check(self, module, feeds, actual):
        expected = self.oracle(feeds) if self.oracle else run_module(module, feeds)
        slack = 0 if self.kind == "levels" else 1e-5
        assert_same(list(actual), list(expected), rtol=slack, atol=2 * slack)

    def assert_kernel_in(self, sources):
        called = {*re.findall(r"\bkernel_([a-z]+(?:_one_filter|_pools|_dot\d)?)", "".join(sources))}
        assert self.kernels <= called, called
