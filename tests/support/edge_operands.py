"""Variants of a node whose operands are at an edge, and their comparison with onnxruntime."""

import faulthandler
import multiprocessing
import random
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

import onnx_fx
from onnx_fx.checking.comparing import arrays_in
from tests.support import ordinary_nodes
from tests.support.cases import assert_same
from tests.support.models import node_model, run_module, run_onnxruntime

_MAX_SECONDS = 1.0


def _is_data(x):
    return x is not None and (x.dtype.kind != "i" or x.itemsize < 8 or x.ndim > 1)


def _emptied(x, axis, size):
    """`x` without elements along `axis`, or along its first axis of this size if that is None."""
    if x is None or size not in x.shape:
        return x
    axis = x.shape.index(size) if axis is None else axis
    return x.take([], axis) if -x.ndim <= axis < x.ndim and x.shape[axis] == size else x


def with_empty_axes(inputs):
    """One axis emptied: in one input, and in all inputs that have an axis of that size."""
    for index, x in enumerate(inputs):
        for axis, size in enumerate(() if x is None else x.shape):
            yield [_emptied(y, axis, size) if i == index else y for i, y in enumerate(inputs)]
            if _is_data(x):
                for position in (axis, axis - x.ndim):
                    yield [_emptied(y, position, size) if _is_data(y) else y for y in inputs]
                yield [
                    _emptied(y, axis if i == index else None, size) for i, y in enumerate(inputs)
                ]


def with_empty_batch(inputs):
    """No rows in the first input, and in it with each following one that has as many."""
    first = inputs[0]
    for count in range(1, len(inputs) + 1 if first is not None and first.ndim else 0):
        yield [_emptied(x, 0, len(first)) for x in inputs[:count]] + inputs[count:]


def with_low_ranks(inputs):
    """One input, or all, as a scalar, a vector of one element, or its first row."""
    changes = [
        lambda x: x.ravel()[:1].reshape([]),
        lambda x: x.ravel()[:1],
        lambda x: np.atleast_1d(x)[(0,) * (x.ndim - 1)],
    ]
    given = [i for i, x in enumerate(inputs) if x is not None and x.size]
    for change in changes:
        for chosen in [*([i] for i in given), given]:
            yield [change(x) if i in chosen else x for i, x in enumerate(inputs)]


def with_float16_limits(inputs):
    """Floats as float16, of which the first ones are so large that sums and squares overflow."""
    floats = [i for i, x in enumerate(inputs) if x is not None and x.dtype == np.float32]
    for largest in (400, 60000, 2e-4):
        for count in (1, 2, 3)[: len(floats)]:
            changed = list(inputs)
            for i in floats:
                finite = np.abs(inputs[i][np.isfinite(inputs[i])]).max(initial=1e-9)
                factor = largest / finite if i in floats[:count] and inputs[i].size > 1 else 1
                changed[i] = np.asarray(inputs[i] * factor, np.float16)
            yield changed


EDGES = {
    "batch": with_empty_batch,
    "empty": with_empty_axes,
    "rank": with_low_ranks,
    "float16": with_float16_limits,
}


class Variant(NamedTuple):
    node: ordinary_nodes.Node
    inputs: list
    # Whether all inputs but the first are stored, so that the node may become a layer.
    has_weights: bool = False

    def model(self):
        """Without declared sizes, so that onnxruntime's kernels decide and not its inference."""
        op_type, domain, opset, _, outputs, attributes = self.node
        stored = range(1, len(self.inputs) if self.has_weights else 0)
        options = {"outputs": outputs, "domain": domain, "constant": stored}
        model, feeds = node_model(op_type, self.inputs, opset, **options)
        model.graph.node[0].attribute.extend(attributes)
        for value in model.graph.input:
            declared = value.type.tensor_type
            for axis in declared.shape.dim:
                axis.Clear()
            if not self.has_weights:
                declared.ClearField("shape")
        return model, feeds

    def __str__(self):
        inputs = [x if x is None else f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        attributes = " ".join(map(helper.printable_attribute, self.node.attributes))
        kept = "stored " if self.has_weights else ""
        return f"{self.node.op_type}-{self.node.opset} {kept}{inputs} {attributes[:150]}"


def variants(nodes, edge):
    """The distinct variants, in a seeded order."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # casts to float16 overflow on purpose
        found = [Variant(node, inputs) for node in nodes for inputs in EDGES[edge](node.inputs)]
    found += [variant._replace(has_weights=True) for variant in found if variant.inputs[1:]]
    if edge != "float16":
        found = list({str(variant): variant for variant in found}.values())
    return random.Random(0).sample(found, len(found))


def _run(model, feeds):
    faulthandler.disable()  # pytest's, which would print each crash
    # The timer's signal ends the process. It counts CPU time, so a busy machine does not trip it.
    signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)
    try:
        return run_onnxruntime(onnx.ModelProto.FromString(model), feeds)
    except Exception:
        return None


class Oracle:
    """onnxruntime in a process of its own, since some empty operands crash it or make it hang."""

    def __init__(self):
        self._pool = None

    def run(self, model, feeds):
        """None if it refuses or crashes."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(_run, model.SerializeToString(), feeds).result()
        except BrokenProcessPool:
            self.close()
            return None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def compare(oracle, variant, mode=lambda module: module):
    """Whether onnxruntime runs the variant without overflow. If so, the module gives the same."""
    model, feeds = variant.model()
    if (expected := oracle.run(model, feeds)) is None:
        return False
    floats = [x for x in arrays_in(expected) if x.dtype.kind == "f"]
    is_half = any(x is not None and x.dtype == np.float16 for x in variant.inputs)
    if is_half and not all(np.isfinite(x).all() for x in floats):
        return False
    # Relative to the largest result, since the others may be differences of terms of that size.
    scale = max([np.abs(x[np.isfinite(x)]).max(initial=1e-2) for x in floats], default=0)
    tolerance = (1e-2, 1e-2 * float(scale)) if is_half else (1e-3, max(1e-4, 1e-6 * float(scale)))
    module = onnx_fx.load(model)
    assert_same(run_module(mode(module), feeds), expected, *tolerance)
    return True
