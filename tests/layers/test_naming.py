"""The keys of `state_dict`. Users' checkpoints hold them, so no expectation here may change."""

import pytest

import onnx_fx
from tests.support.cases import assert_same, model_path
from tests.support.models import run_module, run_onnxruntime
from tests.support.weights import normal, with_weights


def chain(*steps):
    """A model with one node for each `(operator, node's name, stored tensor's name)`."""
    body = " ".join(f"v{i + 1} = {op}(v{i}, t{i})" for i, (op, _, _) in enumerate(steps))
    weights = {name: (2, 2) if op == "MatMul" else (2,) for op, _, name in steps}
    model = with_weights(f"g (float[N, 2] v0) => (float[N, 2] v{len(steps)}) {{ {body} }}", weights)
    for node, (_, node_name, name) in zip(model.graph.node, steps):
        node.name, node.input[1] = node_name, name
    return model


def keys(model, **options):
    return sorted(onnx_fx.load(model, **options).state_dict())


@pytest.mark.parametrize(
    ("node", "weight", "bias", "path"),
    [
        ("/other/MatMul", "a.0.fc.weight", "a.0.fc.bias", "a.0.fc"),
        ("/other/MatMul", "onnx::MatMul_7", "a.fc.bias", "a.fc"),
        ("/a/layer.0/self/MatMul", "onnx::MatMul_7", "8", "a.layer.0.self"),
        ("/cnn.0/cnn.0.1/MatMul", "onnx::MatMul_7", "8", "cnn.0.1"),
        ("", "attn.in_proj_weight", "attn.in_proj_bias", "attn.in_proj"),
        ("", "cell.weight_hh", "cell.bias_hh", "cell.hh"),
        ("", "0.weight", "0.bias", "0"),
        ("p2o.MatMul.0", "linear_77.w_0", "linear_77.b_0", "linear_77"),
        ("MatMul@0", "fc_weights", "fc_offset", "fc"),
        ("net/dense/Tensordot/MatMul", "net/dense/ReadVariableOp:0", "c", "net.dense"),
        ("net/relu/Relu;net/dense/MatMul", "const_fold_opt__7", "c", "net.dense"),
        ("", "dense/kernel:0", "dense/bias:0", "dense"),
        ("", "onnx::MatMul_7", "8", "linear_7"),
        ("node_linear", "val_12", "val_13", "linear_12"),
        ("", "W1", "B1", "W1"),
        ("", "W", "B", "linear"),
        ("", "weight_2", "bias_2", "linear_2"),
        ("", "class.forward._x.weight", "b", "class_.forward_.x"),
    ],
)
def test_layer(node, weight, bias, path):
    assert keys(chain(("MatMul", node, weight), ("Add", "", bias))) == [
        f"{path}.bias",
        f"{path}.weight",
    ]


@pytest.mark.parametrize(
    ("node", "name", "key"),
    [
        ("", "blocks.0.gain", "blocks.0.gain"),
        ("", "gain", "gain"),
        ("/block/Mul", "onnx::Mul_9", "block.weight_9"),
        ("", "/block/Constant_2_output_0", "block.Constant_2"),
        ("", "net/gain/ReadVariableOp:0", "net.gain"),
        ("", "training", "training_"),
        ("", "é", "weight"),
    ],
)
def test_plain_tensor(node, name, key):
    assert keys(chain(("Mul", node, name))) == [key]


def test_the_dynamo_exporters_scopes():
    model = chain(("MatMul", "node_MatMul_1", "val_0"))
    scopes = "['', 'blocks.0', 'blocks.0.up', 'linear']"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert keys(model) == ["blocks.0.up.weight"]


def test_nothing_is_put_below_a_layer():
    model = chain(
        ("MatMul", "", "a.weight"),
        ("MatMul", "", "a.b.weight"),
        ("Mul", "", "a.b.gain"),
        ("MatMul", "/a/b/MatMul_1", "7"),
    )
    assert keys(model) == ["a.b.weight", "a.b_1.weight", "a.b_gain", "a.linear.weight"]
    assert keys(model, outputs=["v1"]) == ["a.linear.weight"]


def test_a_cut_keeps_keys():
    text = (
        "g (float[2] x) => (float[2] y, float[2] z) { y = MatMul(x, val_1) z = MatMul(x, val_2) }"
    )
    model = with_weights(text, {"val_1": (2, 2), "val_2": (2, 2)})
    assert keys(model) == ["linear_1.weight", "linear_2.weight"]
    assert keys(model, outputs=["z"]) == ["linear_2.weight"]


@pytest.mark.parametrize("op", ["Mul", "MatMul"])
def test_awkward_names(op):
    names = ["a", "A", "a.b", "a/b", "a b", "_constants", "_modules", "__class__", "in", "graph"]
    names += ["x'); raise SystemExit #", "\n", "...", "0", "1.2", "n" * 999, "d." * 999 + "e", "_"]
    model, feeds = chain(*[(op, "", name) for name in names]), {"v0": normal(3, 2)}
    module = onnx_fx.load(model)
    assert len(module.state_dict()) == len(names)
    assert_same(run_module(module, feeds), run_onnxruntime(model, feeds))


def test_no_name_hides_an_attribute_of_the_module():
    # transformers gives every module the second, once it has made a model.
    attributes = {*dir(onnx_fx.load(chain(("Mul", "", "w"))))} - {"w", "smart_apply"}
    module = onnx_fx.load(
        chain(*[("Mul", "", name) for name in sorted(attributes)]), trainable=attributes
    )
    assert len(module.state_dict()) == len(attributes)
    assert attributes.isdisjoint(module.state_dict())


def test_numbered_layers_can_be_indexed():
    module = onnx_fx.load(chain(("MatMul", "", "stack.1.weight"), ("MatMul", "", "stack.0.weight")))
    assert module.stack[0] is module.get_submodule("stack.0") and len(module.stack) == 2


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (
            "dynamo_lstm_fused",
            """
            lstm_30.bias_hh_l0 lstm_30.bias_ih_l0 lstm_30.weight_hh_l0 lstm_30.weight_ih_l0
            """,
        ),
        (
            "tf2onnx_masked_bigru",
            """
            sequential.bidirectional.backward_gru.gru_cell.weight
            sequential.bidirectional.backward_gru.gru_cell_1.weight
            sequential.bidirectional.forward_gru.gru_cell.weight
            sequential.bidirectional.forward_gru.gru_cell_1.weight
            sequential.bidirectional.forward_gru.gru_cell_split sequential.dense.weight
            sequential.embedding.weight
            """,
        ),
        (
            "torchscript_seq2seq_eos",
            """
            cell.bias cell.weight embed.weight gru_7.bias_hh_l0 gru_7.bias_ih_l0
            gru_7.weight_hh_l0 gru_7.weight_ih_l0 head.bias head.weight
            """,
        ),
        (
            "torchscript_selective_scan",
            """
            conv.bias conv.weight log_a project_in.bias project_in.weight project_out.bias
            project_out.weight to_bc.bias to_bc.weight to_delta.bias to_delta.weight
            """,
        ),
    ],
)
def test_exported_model(case, expected):
    module, fresh = (onnx_fx.load(model_path(f"exported/{case}")) for _ in range(2))
    assert sorted(module.state_dict()) == expected.split()
    fresh.load_state_dict(module.state_dict())
