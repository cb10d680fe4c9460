"""`load(..., inputs=[...])` cuts off the front of a model."""

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from tests.support.cases import assert_same
from tests.support.exporting import check_export, check_file, shapes, wrapped
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.weights import change_weights, normal, with_weights

ENCODER = """g (int64[batch, time] ids, float[batch, time, 1] mask) => (float[batch, time, 2] y) {
    embedded = Gather(words, ids)
    hidden = MatMul(embedded, inner)
    masked = Mul(hidden, mask)
    y = MatMul(masked, outer)
}"""
IDS, MASK = np.array([[0, 4, 2], [1, 1, 3]]), normal(2, 3, 1)


def encoder():
    return with_weights(ENCODER, {"words": (5, 4), "inner": (4, 3), "outer": (3, 2)})


def test_two_parts_compute_the_whole_and_keep_its_keys():
    model = encoder()
    front = onnx_fx.load(model, outputs=["embedded"])
    back = onnx_fx.load(model, inputs=["embedded"])
    assert back.input_names == ["embedded", "mask"]
    (embedded,) = run_module(front, [IDS])
    assert_same(run_module(back, [embedded.numpy(), MASK]), run_onnxruntime(model, [IDS, MASK]))
    assert [*front.state_dict(), *back.state_dict()] == list(onnx_fx.load(model).state_dict())
    with pytest.raises(onnx_fx.InputError, match="must have rank 3"):
        back(embedded[0], torch.from_numpy(MASK))


@pytest.mark.parametrize(
    ("inputs", "outputs", "names"),
    [
        (["mask", "hidden"], None, ["mask", "hidden"]),
        (["masked"], None, ["masked"]),
        (["embedded"], ["hidden"], ["embedded"]),
        (["embedded", "mask"], ["hidden"], ["embedded", "mask"]),
        (["hidden"], ["hidden", "embedded"], ["hidden", "ids"]),
        (["outer"], None, ["outer", "ids", "mask"]),
    ],
)
def test_saved_file_has_the_cut(inputs, outputs, names, tmp_path):
    module = onnx_fx.load(encoder(), inputs=inputs, outputs=outputs)
    change_weights(module)
    onnx_fx.save(module, tmp_path / "cut.onnx")
    saved = onnx.load(tmp_path / "cut.onnx").graph
    assert module.input_names == [value.name for value in saved.input] == names
    assert len(saved.initializer) == len(module.state_dict())
    feeds = {"ids": IDS, "mask": MASK, "embedded": normal(2, 3, 4), "outer": normal(3, 2)}
    feeds |= {"hidden": normal(2, 3, 3), "masked": normal(1, 7, 3)}
    check_file(tmp_path / "cut.onnx", module, [[feeds[name] for name in names]])


def test_exported_input_has_names_but_no_stale_sizes(tmp_path):
    model = encoder()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("masked", 1, [1, "time", 3]))
    module = wrapped(onnx_fx.load(model, inputs=["masked"]))
    exported = check_export(module, [[normal(1, 3, 3)], [normal(4, 5, 3)]], tmp_path / "cut.onnx")
    assert shapes(exported.graph.input)["masked"][1:] == ["time", 3]


def test_unknown_operator_can_be_cut_off(tmp_path):
    text = "g (uint8[n] jpeg) => (float[n, 2] y) { x = local.Decode(jpeg) y = MatMul(x, w) }"
    module = onnx_fx.load(with_weights(text, {"w": (3, 2)}), inputs=["x"])
    onnx_fx.save(module, tmp_path / "cut.onnx")
    x = normal(4, 3)
    assert_same(run_onnxruntime(tmp_path / "cut.onnx", [x]), run_module(module, [x]))


def test_one_output_of_a_node_that_a_body_reads(tmp_path):
    model = parse("""g (float[4] x, bool c) => (float[2] y) {
        a, b = Split<num_outputs = 2>(x)
        y = If(c) <then_branch = t () => (float[2] p) { p = Sub(a, b) },
                   else_branch = e () => (float[2] q) { q = Neg(b) }>
    }""")
    module = onnx_fx.load(model, inputs=["b"])
    feeds = [np.float32([10, 20]), np.float32([1, 2, 3, 4]), np.array(True)]
    assert run_module(module, feeds)[0].tolist() == [-9, -18]
    onnx_fx.save(module, tmp_path / "cut.onnx")
    check_file(tmp_path / "cut.onnx", module, [feeds])


def test_value_inside_a_function(tmp_path):
    model = parse("""g (float[n] x) => (float[n] y) { [f] y = local.F(x) }
        <domain: "local", opset_import: ["" : 18]>
        F (a) => (c) { b = Relu(a) c = Neg(b) }""")
    module = onnx_fx.load(model, inputs=["f/b"])
    assert module(torch.tensor([-1.0])).tolist() == [1]
    onnx_fx.save(module, tmp_path / "cut.onnx")
    check_file(tmp_path / "cut.onnx", module, [[normal(3)]])


def test_free_batch_starts_at_the_new_input():
    text = """g (float[1, 2, 3] x) => (float[1, 2] y) <int64[2] row = {1, 6}> {
        h = Tanh(x) flat = Reshape(h, row) y = MatMul(flat, w) }"""
    module = onnx_fx.load(with_weights(text, {"w": (6, 2)}), inputs=["h"], dynamic_batch=True)
    h, (weight,) = torch.randn(4, 2, 3), module.parameters()
    torch.testing.assert_close(module(h), h.flatten(1) @ weight.t())


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (["hiden"], "similar names are.*hidden"),
        ("hidden", "inputs must be a list"),
        ([], "one or more"),
        (["hidden", "hidden"], "more than once"),
    ],
)
def test_wrong_inputs(inputs, cause):
    with pytest.raises(onnx_fx.InputError, match=cause):
        onnx_fx.load(encoder(), inputs=inputs)
