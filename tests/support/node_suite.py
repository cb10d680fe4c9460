"""ONNX's own node tests, which the onnx package generates on demand."""

import functools
import pickle
import uuid
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.support.cases import assert_same


def _generate():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        return {case.name: case for case in collect_testcases()}


@functools.cache
def node_tests(config):
    """The tests by name. Generating them is slow, so they are kept in pytest's cache."""
    if not hasattr(config, "cache"):
        return _generate()
    path = config.cache.mkdir("node_tests") / f"onnx-{onnx.__version__}-{np.__version__}.pickle"
    if not path.exists():
        # Parallel workers must not read half a file.
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(pickle.dumps(_generate()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def as_numpy(value):
    if isinstance(value, list | tuple):
        return [as_numpy(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check_outputs(case, actual, expected):
    """As ONNX's runner compares, which allows bfloat16 two units in the last place."""
    assert len(actual) == len(expected)
    for result, wanted in zip(actual, as_numpy(expected)):
        is_bfloat16 = str(getattr(wanted, "dtype", "")) == "bfloat16"
        assert_same(result, wanted, max(case.rtol, 2**-6) if is_bfloat16 else case.rtol, case.atol)


@functools.cache
def one_node_tests(config):
    """The tests whose model is a single node of the default domain, by operator."""
    found = defaultdict(list)
    for case in node_tests(config).values():
        nodes = case.model.graph.node
        if len(nodes) == 1 and not nodes[0].domain and "_expanded" not in case.name:
            found[nodes[0].op_type].append(case)
    return found


def feeds_of(case):
    names = [value.name for value in case.model.graph.input]
    inputs = as_numpy(case.data_sets[0][0])
    return {name: np.asarray(x) if np.isscalar(x) else x for name, x in zip(names, inputs)}
