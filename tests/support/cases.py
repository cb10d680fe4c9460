"""The models in tests/cases, and how results are compared."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from onnx_fx.common import dtypes

ROOT = Path(__file__).parents[1] / "cases"
_ALL = sorted(path.parent.relative_to(ROOT).as_posix() for path in ROOT.glob("*/*/model.onnx"))
# Files that bend the specification, which ONNX's checker and shape inference may refuse.
UNTIDY = [case for case in _ALL if case.startswith("untidy/")]
CASES = [case for case in _ALL if case not in UNTIDY]


def tolerance_of(case):
    """The untidy float16 cases hold onnxruntime's results to two places."""
    return {"rtol": 1e-2, "atol": 1e-2} if case in UNTIDY and "float16" in case else {}


def model_path(case):
    return ROOT / case / "model.onnx"


def _read(path, declared):
    proto, convert = {
        "tensor_type": (onnx.TensorProto(), numpy_helper.to_array),
        "sequence_type": (onnx.SequenceProto(), numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto(), numpy_helper.to_optional),
    }[declared.type.WhichOneof("value")]
    proto.ParseFromString(path.read_bytes())
    # Older releases of onnx cannot read an absent optional that has an element type.
    is_absent = isinstance(proto, onnx.OptionalProto) and not any(
        field.name.endswith("_value") for field, _ in proto.ListFields()
    )
    return None if is_absent else convert(proto)


def data_sets(case):
    """Pairs of inputs and expected outputs, as lists of NumPy values."""
    graph = onnx.load(model_path(case)).graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    return [
        (
            [_read(folder / f"input_{i}.pb", value) for i, value in enumerate(inputs)],
            [_read(folder / f"output_{i}.pb", value) for i, value in enumerate(graph.output)],
        )
        for folder in sorted((ROOT / case).glob("test_data_set_*"))
    ]


def to_torch(value):
    if isinstance(value, list | tuple):
        return [to_torch(item) for item in value]
    return value if value is None or isinstance(value, dict) else dtypes.from_numpy(value)


def as_outputs(result):
    """What a module returned, as one entry per output."""
    return list(result) if isinstance(result, tuple) else [result]


def assert_same(actual, expected, rtol=1e-3, atol=1e-4):
    """Structure, shapes, dtypes, integers and strings exactly; floats to the tolerance."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple)
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, rtol, atol)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        np.testing.assert_allclose(
            [actual[key] for key in expected], [*expected.values()], rtol, atol
        )
    else:
        actual, expected = (
            dtypes.to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
            for value in (actual, expected)
        )
        assert actual.shape == expected.shape
        if expected.dtype.kind in "OSU":
            assert dtypes.from_numpy(actual).tolist() == dtypes.from_numpy(expected).tolist()
            return
        assert actual.dtype == expected.dtype
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check_case(run, case, **tolerance):
    """`run` is a loaded, compiled or scripted module."""
    for inputs, expected in data_sets(case):
        assert_same(as_outputs(run(*to_torch(inputs))), expected, **tolerance)
