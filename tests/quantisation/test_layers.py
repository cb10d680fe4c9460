"""MatMulNBits and the dynamic int8 products as layers."""

import copy
import pickle

import ml_dtypes
import numpy as np
import onnx
import peft
import pytest
import torch
from onnx import numpy_helper

import onnx_fx
from onnx_fx.runtime.quantised import (
    BlockQuantisedLinear,
    DequantisedLinear,
    DynamicInt8Linear,
    QuantisedLinear,
)
from tests.microsoft import test_written_by_onnxruntime as tools
from tests.support import small_networks
from tests.support.arrays import Draw
from tests.support.cases import assert_same, to_torch
from tests.support.models import parse, run_module, run_onnxruntime, run_reference, with_weights
from tests.support.modes import compile_whole
from tests.support.pretrained import slow
from tests.support.quantised import quantised
from tests.support.small_networks import Classifier, Encoder

NAMES = ["query", "key", "value", "out", "up", "down"]
KINDS = {
    "four_bits": BlockQuantisedLinear,
    "dynamic": DynamicInt8Linear,
    "four_bits optimise": BlockQuantisedLinear,
    "dynamic_unsigned": DynamicInt8Linear,
    "dynamic_by_channel optimise": DynamicInt8Linear,
}
FEEDS = Encoder.feeds(1)


@pytest.fixture(scope="module", params=[*list(KINDS)[:2], *slow(*list(KINDS)[2:])])
def file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    source = small_networks.export(Encoder, folder / "float.onnx")
    return tools.write(source, request.param, Encoder.feeds, folder), KINDS[request.param]


def adapted(path, **options):
    config = peft.LoraConfig(target_modules=NAMES, r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(onnx_fx.load(path), config).eval()


def check_file(path, module):
    tools.assert_alike(run_module(module, FEEDS), tools.expected(path, FEEDS))


def test_layers_have_their_authors_names_and_no_float_weight(file):
    module = onnx_fx.load(file[0])
    layers = {name: m for name, m in module.named_modules() if isinstance(m, torch.nn.Linear)}
    assert {name: type(layer) for name, layer in layers.items()} == dict.fromkeys(NAMES, file[1])
    assert all(dict(layer.named_parameters()).keys() <= {"bias"} for layer in layers.values())
    check_file(file[0], module)


def test_gradients_are_those_of_the_dequantised_weight(file):
    layer, x, saved = onnx_fx.load(file[0]).query, torch.randn(2, 3, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    assert all(t.numel() < 32 * 32 for t in saved if t.is_floating_point())
    torch.testing.assert_close(y, x @ layer.weight.T + layer.bias, rtol=0, atol=0.03)
    expected = layer.weight.sum(0).expand_as(x)
    for run in layer, torch.jit.script(layer), compile_whole(layer):
        torch.testing.assert_close(torch.autograd.grad(run(x).sum(), x)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), expected)


def test_every_adapter_gets_a_gradient(file):
    model = adapted(file[0])
    (model(*to_torch([*FEEDS.values()])) * torch.randn(32)).sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    assert len(gradients) == 12 and all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("options", [{}, pytest.param({"use_dora": True}, marks=pytest.mark.slow)])
def test_export_keeps_the_packed_weights_beside_the_adapters(file, options, tmp_path):
    model = adapted(file[0], **options)
    onnx_fx.export(model, tuple(to_torch([*Encoder.feeds(0).values()])), tmp_path / "model.onnx")
    check_file(tmp_path / "model.onnx", model)
    tensors = map(numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    stored = {tensor.tobytes() for tensor in tensors}
    layers = [layer for layer in model.modules() if isinstance(layer, QuantisedLinear)]
    assert all(layer.levels.numpy().tobytes() in stored for layer in layers)


def test_copies_and_other_dtypes(file):
    module = onnx_fx.load(file[0])
    expected = run_module(module, FEEDS)
    for other in (
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module),
        torch.jit.script(module),
    ):
        torch.testing.assert_close(run_module(other, FEEDS), expected)
    up = module.bfloat16().up
    assert (up.scales.dtype, up.weight.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(run_module(module, FEEDS)[0].float(), expected[0], rtol=0, atol=0.15)


def four_bit_model(body, **names):
    model = parse(f"g (float[n, 64] x, bool c) => (float[n, 48] y) {{ {body} }}", 21)
    draw = Draw()
    arrays = {"w": draw.levels(np.uint8, 48, 2, 16), "s": draw.scales(96)}
    model.graph.initializer.extend(
        numpy_helper.from_array(array, names.get(name, name)) for name, array in arrays.items()
    )
    return model


PRODUCT = "com.microsoft.MatMulNBits <K=64, N=48, block_size=32>"
X = {"x": Draw().floats(3, 64), "c": np.array(True)}


def test_a_checkpoint_of_the_first_release_loads():
    """That release kept a large tensor under the file's name, and a small one as a constant."""
    key = "fc.MatMul.weight_Q4"
    model = four_bit_model(f'y = {PRODUCT} (x, "{key}", s)', w=key)
    module, levels = onnx_fx.load(model), Draw(1).levels(np.uint8, 48, 2, 16)
    assert [*module.state_dict()] == ["fc.levels", "fc.scales"]
    module.load_state_dict({key: torch.from_numpy(levels)})
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(levels, key))
    assert_same(run_module(module, X), run_onnxruntime(model, X))


def test_branches_share_one_layer():
    model = four_bit_model(
        f"""y = If (c) <then_branch = a () => (float[n, 48] p) {{ p = {PRODUCT} (x, w, s) }},
        else_branch = b () => (float[n, 48] q) {{ m = Neg (x) q = {PRODUCT} (m, w, s) }}>"""
    )
    module = onnx_fx.load(model)
    assert sum(isinstance(layer, QuantisedLinear) for layer in module.modules()) == 1
    for run in module, compile_whole(module):
        for feeds in X, X | {"c": np.array(False)}:
            assert_same(run_module(run, feeds), run_onnxruntime(model, feeds))


def test_a_weight_that_another_node_reads_stays_with_its_operator():
    model = four_bit_model(f"p = {PRODUCT} (x, w, s) m = ReduceSum (s) y = Add (p, m)")
    module = onnx_fx.load(model)
    assert not any(isinstance(layer, QuantisedLinear) for layer in module.modules())
    assert_same(run_module(module, X), run_onnxruntime(model, X))


def test_a_quantised_gemm_has_its_authors_name_and_takes_the_keys_of_release_0_2():
    module = onnx_fx.load(quantised(Classifier, "dynamic_unsigned"))
    assert isinstance(module.head, DynamicInt8Linear)
    state = {key: x.clone() for key, x in module.state_dict().items()}
    state["head.bias"] += 1
    module.load_state_dict({k.replace("head.", "head.Transposed."): x for k, x in state.items()})
    torch.testing.assert_close(dict(module.state_dict()), state)


def test_a_pickle_of_release_0_2_has_no_residual():
    layer, x = onnx_fx.load(quantised(Encoder, "four_bits")).up, torch.randn(32)
    expected = layer(x)
    del layer.residual
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


@pytest.mark.parametrize(
    ("product", "options", "dtype", "grid"),
    [
        ("MatMul(x, d)", "", np.uint8, ()),
        ("MatMul(x, d)", "<axis=-1>", np.int8, (40,)),
        ("Gemm<transB=1>(x, d, b)", "<axis=0>", np.int8, (40,)),
        ("MatMul(x, d)", "<axis=0, block_size=16>", ml_dtypes.int4, (3, 40)),
        ("Gemm(x, d, b)", "", ml_dtypes.float8_e4m3fn, ()),
    ],
)
def test_a_weight_that_stays_behind_dequantize_linear(product, options, dtype, grid, tmp_path):
    draw, key = Draw(), "fc.weight_quantized"
    arrays = {key: draw.rng.integers(0, 7, (40, 40)).astype(dtype), "s": draw.scales(*grid)}
    arrays |= {"z": np.full(grid, "int" in np.dtype(dtype).name).astype(dtype)}
    body = f'd = DequantizeLinear{options}("{key}", s, z) y = {product}'
    model = with_weights(f"g (float[n, 40] x) => (y) {{ {body} }}", **arrays, b=draw.floats(40))
    model.opset_import[0].version = 21
    module, feeds = onnx_fx.load(model), {"x": draw.floats(3, 40)}
    assert isinstance(module.fc, DequantisedLinear)
    for run in module, torch.jit.script(module):
        assert_same(run_module(run, feeds), run_reference(model, feeds))
    # Release 0.2 had the levels and the bias under the file's names.
    former = {key: module.fc.levels.clone()} | ({"b": module.fc.bias} if "Gemm" in product else {})
    module.fc.weight[:5] *= 1.3
    onnx_fx.save(module, tmp_path / "edited.onnx")
    assert_same(
        run_module(module, feeds), run_reference(onnx.load(tmp_path / "edited.onnx"), feeds)
    )
    module.load_state_dict(former)
    assert_same(run_module(module, feeds), run_reference(model, feeds))


def test_an_edit_of_a_copy_of_the_file_s_tensor_is_not_saved_silently(tmp_path):
    product = "com.microsoft.DynamicQuantizeMatMul"
    shared = with_weights(
        f"g (float[n, 4] x) => (y) {{ h = {product}(x, a, s, z) y = {product}(h, b, t, z) }}",
        **{name: Draw().levels(np.uint8, 4, 4) for name in "ab"},
        s=np.float32(0.1),
        t=np.float32(0.2),
        z=np.uint8(128),
    )
    for source, key in (
        (shared, "a.zero_points"),
        (quantised(Classifier, "qdq"), "head.weight_scale"),
    ):
        module = onnx_fx.load(source)
        onnx_fx.save(module, tmp_path / "same.onnx")
        module.get_buffer(key).add_(1)
        with pytest.raises(onnx_fx.InputError, match="was edited"):
            onnx_fx.save(module, tmp_path / "edited.onnx")
