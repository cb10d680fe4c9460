"""Random graphs on other sizes and values than the trial's: right for each row, or refused."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx_fx
from tests.support.cases import assert_same
from tests.support.models import parse, run_module
from tests.support.weights import normal

END = 2**62


class Graph:
    """A chain of steps on `x`. Each row has an index `i`, and all share `k` and the vector `v`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.stored, self._numbers = [], [], itertools.count()
        self.x, self.rank = "x", 3
        steps = [getattr(self, name) for name in sorted(vars(Graph)) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 5)):
            self.x = self.random.choice(steps)(self.random.randrange(self.rank))
        # The sizes are part of the result, which then has the batch first whatever came before.
        parts = [self.op("Reshape", self.x, [-1]), self.op("Cast", self.op("Shape", self.x), to=1)]
        y = self.op("Unsqueeze", self.op("Concat", *parts, axis=0), [0])
        self.nodes.append(helper.make_node("Identity", [y], ["y"]))

    def model(self, sizes):
        signature = f"float[1, {sizes}] x, int64[1] i, int64 k, float[2, m] v"
        model = parse(f"g ({signature}) => (float[] y) {{ }}")
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.stored)
        return model

    def op(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        results = [f"t{next(self._numbers)}" for _ in range(1 + (op_type == "TopK"))]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0]

    def _constant(self, numbers):
        name = f"c{next(self._numbers)}"
        self.stored.append(numpy_helper.from_array(np.array(numbers, np.int64), name))
        return name

    def size(self, axis):
        return self.op("Shape", self.x, start=axis, end=axis + 1)

    def count(self):
        """A number that is fixed, or that an input sets."""
        k = self.op("Unsqueeze", "k", [0])
        return self.random.choice([[1], [2], k, self.op("Add", k, [1]), self.op("Sub", k, [1])])

    def at(self, axis, item, others, length):
        return self.op("Concat", *[item if i == axis else [others] for i in range(length)], axis=0)

    def step_transpose(self, _):
        return self.op("Transpose", self.x, perm=self.random.sample(range(self.rank), self.rank))

    def step_stride(self, axis):
        return self.op("Slice", self.x, [0], [END], [axis], [self.random.choice([2, 12])])

    def step_shorten(self, axis):
        return self.op("Slice", self.x, [0], self.count(), [axis])

    def step_reshape(self, axis):
        sizes = [[-1], self.random.choice([self.size(axis), self.count(), [0], [1]])]
        sizes += [[1]] * self.random.randrange(2)
        self.random.shuffle(sizes)
        self.rank = len(sizes)
        return self.op("Reshape", self.x, self.op("Concat", *sizes, axis=0))

    def step_flatten_and_back(self, axis):
        flat = self.op("Softmax", self.op("Flatten", self.x, axis=axis), axis=axis % 2)
        return self.op("Reshape", flat, self.op("Shape", self.x))

    def step_unsqueeze(self, axis):
        self.rank += 1
        return self.op("Unsqueeze", self.x, [axis])

    def step_squeeze(self, axis):
        if self.rank == 1:
            return self.x
        self.rank -= 1
        return self.op("Squeeze", self.step_shorten(axis), [axis])

    def step_centre(self, axis):
        return self.op("Sub", self.x, self.op("ReduceMean", self.x, [axis]))

    def step_running_sum(self, axis):
        return self.op("CumSum", self.x, axis)

    def step_add_part(self, axis):
        return self.op("Add", self.x, self.step_shorten(axis))

    def step_add_shared(self, axis):
        positions = self.op("Range", 0, self.op("Squeeze", self.size(axis), [0]), 1)
        vector = self.random.choice([self.op("Cast", positions, to=1), self.op("Gather", "v", 0)])
        along_axis = self.op("Reshape", vector, [-1] + [1] * (self.rank - axis - 1))
        return self.op("Mul", self.x, self.op("Cos", along_axis))

    def step_concat(self, axis):
        return self.op("Concat", self.x, self.op("Tanh", self.x), axis=axis)

    def step_shift(self, axis):
        return self.op("Pad", self.x, [1, -1], "", [axis])

    def step_pad(self, axis):
        return self.op("Pad", self.x, self.at(axis, self.count(), 0, 2 * self.rank))

    def step_repeat(self, axis):
        counts = self.at(axis, self.count(), 1, self.rank)
        return self.op(self.random.choice(["Tile", "Expand"]), self.x, counts)

    def step_product(self, _):
        if self.rank == 1:
            return self.x
        order = [*range(self.rank - 2), self.rank - 1, self.rank - 2]
        return self.op("Tanh", self.op("MatMul", self.x, self.op("Transpose", self.x, perm=order)))

    def step_pick(self, axis):
        return self.op("Gather", self.x, self.random.choice(["i", self.count()]), axis=axis)

    def step_largest(self, axis):
        return self.op("TopK", self.x, self.count(), axis=axis)

    def step_branch(self, axis):
        def branch(op_type):
            result = helper.make_tensor_value_info(f"t{next(self._numbers)}", 1, None)
            node = helper.make_node(op_type, [self.x], [result.name])
            return helper.make_graph([node], op_type, [], [result])

        is_one = self.op("Equal", self.random.choice([self.size(axis), self.count()]), [1])
        return self.op("If", is_one, then_branch=branch("Neg"), else_branch=branch("Abs"))


def rows_alone(single, x, i, *shared):
    """None if a row fails alone."""
    try:
        return [run_module(single, [a[None], b[None], *shared])[0] for a, b in zip(x, i)]
    except (RuntimeError, IndexError, ValueError):
        return None


def compared_calls(seed):
    """Check one graph, and return the number of calls whose results were compared."""
    graph, compared = Graph(seed), 0
    model = graph.model(graph.random.choice(["n, 6", "n, w", "4, 6"]))
    try:
        module = onnx_fx.load(model, dynamic_batch=True)
    except onnx_fx.UnsupportedError:
        return 0
    single = onnx_fx.load(model)
    for n, w, k in (4, 6, 2), (4, 6, 1), (1, 6, 1), (26, 6, 3), (3, 1, 2), (13, 3, 0):
        indices = np.array([graph.random.choice([0, 0, -1, 1, 3]) for _ in range(3)])
        feeds = [normal(3, n, w), indices, np.array(k), normal(2, graph.random.choice([1, n, w]))]
        rows = rows_alone(single, *feeds)
        try:
            (batch,) = run_module(module, feeds)
        except (RuntimeError, IndexError, ValueError, onnx_fx.InputError) as error:
            is_empty = rows and 0 in rows[0][0, -graph.rank :]
            assert rows is None or is_empty or "relied on the file's" in str(error), error
            continue
        assert rows is not None, onnx.printer.to_text(model)
        assert_same([batch], [np.concatenate(rows)], rtol=1e-4, atol=1e-4)
        compared += 1
    return compared


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.slow)], ids=str
)
def test_each_row_gets_its_own_result(seeds):
    counts = []
    for seed in seeds:
        print("seed", seed)
        counts.append(compared_calls(seed))
    assert np.count_nonzero(counts) > len(seeds) / 3
