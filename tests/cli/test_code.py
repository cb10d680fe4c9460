import importlib
import re
import runpy
import sys
import uuid

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import onnx_fx
from tests.microsoft.test_written_by_onnxruntime import write
from tests.support import authored, families, real_models, small_networks
from tests.support.cases import CASES, assert_same, check_case, model_path
from tests.support.models import parse, run_module
from tests.support.node_suite import feeds_of, one_node_tests


@pytest.fixture
def package(cli, tmp_path, monkeypatch):
    """Writes a model's package, lets `edit` change its source, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"written_{uuid.uuid4().hex}"

    def write(model, *options, edit=str):
        assert cli("code", model, "--out", tmp_path / name, *options).code == 0
        source = tmp_path / name / "model.py"
        source.write_text(edit(source.read_text()))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for module in (name, f"{name}.model"):
        sys.modules.pop(module, None)


def assert_same_weights(written, loaded):
    assert list(written.state_dict()) == list(loaded.state_dict())
    assert [*dict(written.named_parameters())] == [*dict(loaded.named_parameters())]
    torch.testing.assert_close(written.state_dict(), loaded.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_package_is_the_same_model(package, case):
    written = package(model_path(case)).load()
    check_case(written, case)
    assert_same_weights(written, onnx_fx.load(model_path(case)))


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.MODELS)
def test_a_real_model(package, name):
    written, loaded = package(real_models.path(name)).load(), onnx_fx.load(real_models.path(name))
    assert_same_weights(written, loaded)
    feeds = real_models.feeds(name, 0)
    assert_same(run_module(written, feeds), run_module(loaded, feeds))


COUNTING = parse("""g (int64 n, float[2] x) => (float[2] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] h) => (bool go, float[2] z) {
        go = Identity(c)  z = Tanh(h) }>
}""")


def test_the_printed_source_has_the_bodies(cli):
    source = cli("code", COUNTING).out
    assert "class LoopBody(nn.Module):" in source
    assert "z = torch.tanh(h)" in source
    compile(source, "model.py", "exec")


def test_equal_blocks_share_a_class_that_reads_as_written(cli):
    source = cli("code", authored.hybrid_file()).out
    classes = re.findall(r"^class (\w+)", source, re.M)
    assert sorted(classes) == ["Attn", "Block", "LayerBlock", "Model"]
    for line in [
        "self.blocks = nn.ModuleList(Block() for _ in range(3))",
        "for block in self.blocks:",
        "x = x + self.attn(self.norm(x))",
        "return self.relu(self.conv2(self.relu(self.conv1(x))) + x)",
        "batch = x.size(0)",
    ]:
        assert f" {line}\n" in source
    assert "batch = " in onnx_fx.load(authored.hybrid_file()).code


@pytest.mark.parametrize(
    ("family", "dynamo"), families.with_both_exporters("llama", "t5", "whisper")
)
def test_a_family_is_written_in_short_lines(package, family, dynamo):
    path, sources = families.exported(family, dynamo), []
    written = package(path, edit=lambda text: sources.append(text) or text).load()
    loaded = onnx_fx.load(path)
    given = [families.inputs(family)[name] for name in loaded.input_names]
    assert_same_weights(written, loaded)
    torch.testing.assert_close(written(*given), loaded(*given))
    lines = sources[0].splitlines()
    assert sum(len(line) > 100 for line in lines) <= len(lines) // 50


def test_blocks_of_one_kind_take_their_sizes_as_arguments(package, tmp_path):
    model = nn.Sequential(authored.Residual(4), nn.Conv2d(4, 6, 1), authored.Residual(6))
    x, sources = torch.randn(1, 4, 3, 3), []
    path = families.export(model, {"x": x}, tmp_path / "model.onnx")
    written = package(path, edit=lambda text: sources.append(text) or text).load()
    assert re.findall(r"Block\(\d\)|__init__\(self, .*", sources[0]) == [
        "__init__(self, in_channels):",
        "Block(4)",
        "Block(6)",
    ]
    torch.testing.assert_close(written(x), model(x))


def test_a_block_with_several_forms_and_a_frozen_layer(cli, tmp_path):
    for model, x in [
        (authored.Reusing(), torch.randn(2, 4)),
        (authored.Detector(), torch.randn(1, 3, 4, 4)),
    ]:
        path = families.export(model, {"x": x}, tmp_path / "model.onnx")
        folder = tmp_path / type(model).__name__
        assert cli("code", path, "--out", folder).code == 0
        written = runpy.run_path(folder / "model.py")["load"]()
        assert_same_weights(written, onnx_fx.load(path))
        torch.testing.assert_close(written(x), model(x))


def test_an_edit_takes_effect_also_when_compiled(package):
    model = package(COUNTING, edit=lambda text: text.replace("torch.tanh(h)", "h * 2")).load()
    for call in (model, torch.compile(model, backend="eager")):
        assert call(x=torch.ones(2), n=torch.tensor(20)).tolist() == [2**20] * 2


def test_a_package_trains_and_changes_dtype(package):
    case = "exported/torchscript_lstm_cell_loop"
    models = package(model_path(case)).load().double(), onnx_fx.load(model_path(case)).double()
    inputs = torch.randn(5, 2, 8), torch.randn(2, 16), torch.randn(2, 16)
    for model in models:
        model(*inputs)[0].sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in models))


def test_text_operators_and_maps(package):
    model = parse("""g (string[n] s) => (string[m] kept, seq(map(string, float)) y) {
        kept = StringNormalizer<stopwords = ["a", "b", "c", "d", "e"]>(s)
        counts = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 1,
            max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1],
            pool_strings = ["x", "a"]>(kept)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["xs", "as"]>(counts)
    }""")
    kept, counts = package(model).load()(np.array(["x", "a", "x"]))
    assert (kept.tolist(), counts) == (["x", "x"], [{"xs": 2, "as": 0}])


def test_scales_keep_their_dtype_as_in_the_loaded_module(package):
    model = parse("g (int8[2000] x) => (float[2000] y) { y = DequantizeLinear<axis = 0>(x, s) }")
    model.graph.initializer.append(numpy_helper.from_array(np.full(2000, 1e-9, np.float32), "s"))
    written = package(model).load().half()
    assert_same_weights(written, onnx_fx.load(model).half())
    assert written.s.dtype == torch.float32


@pytest.mark.slow
def test_a_model_of_each_operator(cli, pytestconfig, tmp_path):
    for op_type, cases in one_node_tests(pytestconfig).items():
        case, folder = cases[-1], tmp_path / op_type
        assert cli("code", case.model, "--out", folder).code == 0, op_type
        results = []
        for model in (runpy.run_path(folder / "model.py")["load"](), onnx_fx.load(case.model)):
            torch.manual_seed(0)
            results.append(run_module(model, feeds_of(case)))
        assert_same(*results, rtol=0, atol=0)


def test_text_from_the_model_never_becomes_code(package, tmp_path):
    marker = tmp_path / "ran"
    attack = f"\n'''\"\"\"')\nopen({str(marker)!r}, 'w')\n#\\"
    model = parse("""g (string[n] s, float[2] nn, float[2] ops) => (int64[n] y, float[2] rt) {
        y = ai.onnx.ml.CategoryMapper<cats_int64s = [5], cats_strings = ["a"]>(s)
        a = Mul(nn, w)  b = Softmax(a)  rt = Add(b, ops)
    }""")
    graph = model.graph
    graph.node[0].attribute[1].CopyFrom(helper.make_attribute("cats_strings", [attack]))
    graph.node[0].name = graph.node[0].input[0] = graph.input[0].name = attack
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = attack
    graph.node[1].input[1] = f"class.0.{attack}"
    graph.initializer.append(numpy_helper.from_array(np.float32([1, 2]), graph.node[1].input[1]))
    written = package(model).load()
    feeds = [np.array([attack, "b"]), np.float32([1, 2]), np.float32([3, 4])]
    assert_same(run_module(written, feeds), run_module(onnx_fx.load(model), feeds))
    assert not marker.exists()


def test_a_supplied_operator_is_imported(package, tmp_path):
    (tmp_path / "warps.py").write_text(
        "import onnx_fx\n@onnx_fx.op('Warp', domain='local')\ndef warp(x): return x + 1"
    )
    model = parse("g (float[1] warps) => (float[1] y) { y = local.Warp(warps) }")
    assert package(model, "--import", "warps").load()(torch.ones(1)).item() == 2


def test_nothing_is_overwritten(cli, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    assert cli("code", COUNTING, "--out", folder).code == 0
    (folder / "model.py").write_text("edited")
    for target in (folder, folder / "model.py", folder / "model.py" / "inner"):
        assert cli("code", COUNTING, "--out", target).code == 2
    assert (folder / "model.py").read_text() == "edited"


@pytest.mark.parametrize("steps", ["four_bits", "dynamic_by_channel"])
def test_a_package_has_quantised_layers(package, steps, tmp_path):
    source = small_networks.export(small_networks.Encoder, tmp_path / "float.onnx")
    path, feeds = write(source, steps, None, tmp_path), small_networks.Encoder.feeds(0)
    written, loaded = package(path).load(), onnx_fx.load(path)
    assert_same_weights(written, loaded)
    torch.testing.assert_close(run_module(written, feeds), run_module(loaded, feeds))
