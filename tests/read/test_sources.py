"""Kinds of source, external data and ways of storing a tensor."""

import gzip
import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx_fx
from onnx_fx.frontend.read import read, to_proto
from tests.support.models import check_model, parse

X = torch.tensor([1.0, 2.0])
SCALED = "g(float[2] x) => (float[2] y) <float[2] w = {3, 4}> { y = Mul(x, w) }"


def raw_model():
    model = parse(SCALED)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([3, 4]), "w"))
    return model


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(raw_model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


@pytest.mark.parametrize(
    "wrap", [bytes, bytearray, io.BytesIO, onnx.ModelProto.FromString], ids=lambda f: f.__name__
)
def test_sources_in_memory(wrap):
    assert onnx_fx.load(wrap(parse(SCALED).SerializeToString()))(X).tolist() == [3, 8]


@pytest.mark.parametrize("wrap", [str, ir.load, onnx.load], ids=["str", "ir", "proto"])
def test_sources_with_external_data(external, wrap):
    assert onnx_fx.load(wrap(external))(X).tolist() == [3, 8]


def test_an_open_file_finds_its_external_data(external):
    with external.open("rb") as file:
        assert onnx_fx.load(file)(X).tolist() == [3, 8]


def test_bytes_cannot_find_external_data(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(onnx_fx.ModelError, match="'w.bin'.*by its path"):
        onnx_fx.load(external.read_bytes())


def test_a_linked_model_finds_data_beside_its_target(external):
    link = external.parent / "elsewhere" / "link.onnx"
    link.parent.mkdir()
    link.symlink_to(external)
    assert onnx_fx.load(link)(X).tolist() == [3, 8]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"1234", "cut short")],
)
def test_wrong_external_data(external, content, cause):
    external.with_name("w.bin").write_bytes(content)
    with pytest.raises(onnx_fx.ModelError, match=f"'w.bin'.*{cause}"):
        onnx_fx.load(external)


def overwrite_weights(module):
    (weight,) = module.parameters()
    weight.data.zero_()


def test_training_leaves_a_proto_alone():
    model = raw_model()
    overwrite_weights(onnx_fx.load(model))
    assert model == raw_model()


def test_training_leaves_an_ir_model_alone():
    model, array = ir.from_proto(parse(SCALED)), np.float32([3, 4])
    tensor = model.graph.initializers["w"].const_value = ir.tensor(array, name="other")
    before = str(model)
    overwrite_weights(onnx_fx.load(model))
    assert (str(model), tensor.name, array.tolist()) == (before, "other", [3, 4])


def test_training_leaves_external_data_alone(external):
    overwrite_weights(onnx_fx.load(external))
    assert external.with_name("w.bin").read_bytes() == np.float32([3, 4]).tobytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x14\0\0\0ORTM\0\0", "onnxruntime's own format"),
        (b"PK\x03\x04data", "zip archive"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (onnx.printer.to_text(parse(SCALED)).encode(), "text"),
        (str(parse(SCALED)).encode(), "text"),
        (numpy_helper.from_array(np.float32([1])).SerializeToString(), "not an ONNX model"),
    ],
    ids=["ort", "zip", "gzip", "safetensors", "onnx_text", "proto_text", "tensor"],
)
def test_other_formats_are_named(content, cause):
    with pytest.raises(onnx_fx.ModelError, match=cause):
        onnx_fx.load(content)


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.onnx") as caught:
        onnx_fx.load(tmp_path / "absent.onnx")
    assert isinstance(caught.value, onnx_fx.ModelError)
    with pytest.raises(onnx_fx.ModelError, match="cannot be read"):
        onnx_fx.load(tmp_path)
    for source in (None, io.StringIO("text")):
        with pytest.raises(onnx_fx.InputError, match="must be a path"):
            onnx_fx.load(source)


def sparse(indices, dims=(2, 2)):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), dims)


def sparse_model(tensor, as_constant=False):
    model = parse("g(float[2] x) => (float[2, 2] y) { y = Add(x, w) }")
    if as_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("as_constant", [False, True])
@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_tensors(indices, as_constant):
    assert onnx_fx.load(sparse_model(sparse(indices), as_constant))(X).tolist() == [[1, 7], [8, 2]]


def test_bad_sparse_tensors():
    with pytest.raises(onnx_fx.ModelError, match="'w' has invalid indices"):
        onnx_fx.load(sparse_model(sparse([1, 4])))
    with pytest.raises(onnx_fx.UnsupportedError, match="when dense; the limit"):
        onnx_fx.load(sparse_model(sparse([1, 2], (2**30, 2))))


def test_a_tensor_without_data_is_not_zeros():
    model = parse(SCALED)
    model.graph.initializer[0].ClearField("float_data")
    with pytest.raises(onnx_fx.ModelError, match="'w' holds 0 numbers"):
        onnx_fx.load(model)


def test_data_in_the_field_of_another_type():
    model = parse(SCALED)
    model.graph.initializer[0].int32_data.extend([1, 2])
    with pytest.raises(onnx_fx.ModelError, match="'w' is of type FLOAT but has int32_data"):
        onnx_fx.load(model)


def test_names_need_not_be_utf8():
    data = parse("g(float[2] abcd) => (float[2] y) { y = Neg(abcd) }").SerializeToString()
    module = onnx_fx.load(data.replace(b"abcd", "重み".encode("shift_jis")))
    assert module(X).tolist() == [-1, -2]


def test_initializers_listed_as_inputs_are_weights():
    model = parse(SCALED)
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [2]))
    assert onnx_fx.load(model).input_names == ["x"]
    check_model(model, {"x": X.numpy()})


def test_map_types_survive_the_way_back():
    model = parse("g(map(string, float) m) => (seq(map(int64, float)) y) { y = local.F(m) }")
    graph = to_proto(read(model, None)[0]).graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)
