"""Encoders, scalers and maps, against onnxruntime."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx_fx
from tests.support.cases import assert_same
from tests.support.ml import check_ml, check_traced, floats, ml_model, run_ml, strings
from tests.support.models import run_onnxruntime

X = floats([[-3, 1, np.nan], [0, 0, 0], [-1, -2, -4], [0.5, 7, 2], [4, 4, 1]])
FINITE = np.nan_to_num(X)
IDS = np.array([[4, 2], [9, -1], [0, 4], [2, 2]])
WORDS = strings([["b", "zz"], ["", "a"]])
CATEGORIES = {"cats_strings": ["a", "b", "a", "c"], "cats_int64s": [2, 4, 9, 4]}
NUMERIC = [
    ("ArrayFeatureExtractor", [X, np.array([[2, 0]])], {"constant": (1,)}),
    ("Binarizer", [FINITE], {}),
    ("Binarizer", [FINITE], {"threshold": 0.5}),
    ("FeatureVectorizer", [FINITE, FINITE[:, :2]], {"inputdimensions": [2, 3]}),
    ("Imputer", [X], {"imputed_value_floats": [1.0, 2, 3], "replaced_value_float": np.nan}),
    ("Imputer", [X], {"imputed_value_floats": [9.0]}),
    ("Imputer", [IDS], {"imputed_value_int64s": [7, 8], "replaced_value_int64": 4}),
    *[("Normalizer", [FINITE], {"norm": norm}) for norm in ("MAX", "L1", "L2")],
    ("Normalizer", [IDS], {"norm": "L1"}),
    ("Scaler", [X], {"offset": [1.0, 2, 3], "scale": [0.5, 2, -1]}),
    ("Scaler", [IDS], {"offset": [0.5], "scale": [3.0]}),
    ("Scaler", [X.astype(np.float64)], {"offset": [0.5], "scale": [3.0]}),
    ("OneHotEncoder", [IDS], {"cats_int64s": [9, 2, 4]}),
    ("OneHotEncoder", [floats([2.7, 9, 4, 2])], {"cats_int64s": [9, 2, 4], "zeros": 0}),
    ("LabelEncoder", [IDS], {"opset": 2, "keys_int64s": [4, 2, 4], "values_floats": [1.0, 2, 3]}),
    ("LabelEncoder", [X], {"opset": 4, "keys_floats": [np.nan, 0.0], "values_int64s": [5, 6]}),
]
OTHERS = [
    ("ArrayFeatureExtractor", [X[0], np.array([[1, 2], [0, 0]])], {}),
    ("ArrayFeatureExtractor", [WORDS, np.array(1)], {}),
    ("FeatureVectorizer", [IDS[0], IDS[None]], {"inputdimensions": [4, 3]}),
    ("Normalizer", [FINITE[0]], {}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b", "a"]}),
    ("CategoryMapper", [WORDS], CATEGORIES),
    ("CategoryMapper", [WORDS], {**CATEGORIES, "default_int64": 77, "constant": (0,)}),
    ("CategoryMapper", [WORDS[:0]], CATEGORIES),
    ("CategoryMapper", [strings("a")], CATEGORIES),
    ("CategoryMapper", [IDS], CATEGORIES),
    ("CategoryMapper", [IDS], {**CATEGORIES, "default_string": "?"}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"], "default_int64": 5}),
    ("LabelEncoder", [IDS], {"classes_strings": ["a", "b", "c"], "default_string": "?"}),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), NUMERIC + OTHERS)
def test_operator(op_type, inputs, options):
    check_ml(op_type, inputs, **options)


@pytest.mark.parametrize("case", {case[0]: case for case in NUMERIC}.values(), ids=lambda c: c[0])
def test_traced(case):
    op_type, inputs, options = case
    check_traced(*ml_model(op_type, inputs, **options))


KINDS = {"strings": WORDS, "int64s": IDS, "floats": FINITE}


@pytest.mark.parametrize("opset", [2, 4])
@pytest.mark.parametrize("values", KINDS)
@pytest.mark.parametrize("keys", KINDS)
def test_label_encoder(keys, values, opset):
    table = {
        f"keys_{keys}": KINDS[keys][0, :2].tolist(),
        f"values_{values}": KINDS[values][0, :2].tolist(),
    }
    check_ml("LabelEncoder", [KINDS[keys]], opset, **table)


@pytest.mark.parametrize(("keys", "values"), [(WORDS, IDS.astype(np.int16)), (IDS / 3, WORDS)])
def test_label_encoder_with_tensors(keys, values):
    tensors = {"keys_tensor": keys[0], "values_tensor": values[0], "default_tensor": values[1, 1:]}
    check_ml(
        "LabelEncoder", [keys], 4, **{k: numpy_helper.from_array(v) for k, v in tensors.items()}
    )


def test_the_last_of_repeated_keys_wins_from_version_4():
    """So says the specification; onnxruntime takes the first."""
    result = run_ml("LabelEncoder", [np.array([1])], 4, keys_int64s=[1, 1], values_int64s=[5, 6])
    assert result[0].tolist() == [6]


def test_an_unknown_category_is_an_error_without_zeros():
    with pytest.raises(Exception, match="unknown category"):
        run_ml("OneHotEncoder", [WORDS], cats_strings=["a"], zeros=0)


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(onnx_fx.ModelError, match="2 keys, but 1 values"):
        run_ml("CategoryMapper", [WORDS], cats_strings=["a"], cats_int64s=[1, 2])


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, 1, 3]}, {"classlabels_strings": ["x", "y", "z"]}]
)
@pytest.mark.parametrize("x", [FINITE, FINITE[0]])
def test_zip_map(x, labels):
    check_ml("ZipMap", [x], **labels)


def map_model(op_type, feed, value_type, **attributes):
    key_type = TensorProto.STRING if isinstance(next(iter(feed)), str) else TensorProto.INT64
    held = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(value_type, []))
    model, _ = ml_model(op_type, [IDS], **attributes)
    model.graph.input[0].type.CopyFrom(held)
    return model


NAMES = {"string_vocabulary": ["c", "a", "b"]}
NUMBERS = {"int64_vocabulary": [3, 0, 1]}
CASTS = [
    ("CastMap", {2: 1.5, 0: -3.25}, {"cast_to": to, "map_form": form, "max_map": 4})
    for to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
    for form in ("DENSE", "SPARSE")
]


@pytest.mark.parametrize(
    ("op_type", "feed", "attributes"),
    [("DictVectorizer", {"a": 4.5, "c": 8.0, "other": 1.0}, NAMES), *CASTS],
)
def test_map_of_floats(op_type, feed, attributes):
    model = map_model(op_type, feed, TensorProto.FLOAT, **attributes)
    assert_same([onnx_fx.load(model)(feed)], run_onnxruntime(model, [feed]))


@pytest.mark.parametrize(
    ("op_type", "feed", "value_type", "attributes", "expected"),
    [
        ("DictVectorizer", {"b": 2**53 + 1}, TensorProto.INT64, NAMES, np.array([0, 0, 2**53 + 1])),
        ("DictVectorizer", {1: 0.1}, TensorProto.DOUBLE, NUMBERS, np.array([0, 0, 0.1])),
        ("DictVectorizer", {1: "one"}, TensorProto.STRING, NUMBERS, strings(["", "", "one"])),
        ("CastMap", {2: "1.5", 0: "-3"}, TensorProto.STRING, {}, floats([-3, 1.5])),
    ],
)
def test_maps_that_onnxruntime_cannot_be_fed(op_type, feed, value_type, attributes, expected):
    model = map_model(op_type, feed, value_type, **attributes)
    assert_same(onnx_fx.load(model)(feed), expected[None])


def test_maps_compile_nothing_new_for_other_keys_or_rows():
    model = map_model("DictVectorizer", {"a": 1.0}, TensorProto.FLOAT, **NAMES)
    model.graph.node[0].output[0] = "row"
    model.graph.node.append(helper.make_node("Sin", ["row"], ["sine"]))
    labels = {"classlabels_int64s": [1, 2, 3], "domain": "ai.onnx.ml"}
    model.graph.node.append(helper.make_node("ZipMap", ["sine"], ["out0"], **labels))
    graphs = []
    compiled = torch.compile(onnx_fx.load(model), backend=lambda g, _: graphs.append(g) or g)
    for feed in [{"a": 1.0}, {"a": 2.0, "b": 3.0}, {"c": 4.0}]:
        assert_same([compiled(feed)], run_onnxruntime(model, [feed]))
    assert len(graphs) == 1
