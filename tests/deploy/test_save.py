"""What `save` accepts, what it refuses, and what it leaves on the disk."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import onnx_fx
from tests.support.cases import assert_same, data_sets, model_path
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.weights import change_weights, normal, with_weights

FEEDS = {"x": normal(2, 4, 30)}


def small_model():
    text = """g (float[N, 4, 30] x) => (float[N, 4, 40] y) {
        c = Conv<pads=[1, 1]>(x, "conv.weight") n = BatchNormalization(c, "bn.weight", b, mean, var)
        hidden = Relu(n) m = MatMul(hidden, "fc.weight") y = Add(m, "fc.bias") }"""
    weights = {"conv.weight": (4, 4, 3), "fc.weight": (30, 40), "fc.bias": (40,)}
    return with_weights(text, weights | dict.fromkeys(["bn.weight", "b", "mean", "var"], (4,)))


@pytest.fixture
def module():
    module = onnx_fx.load(small_model())
    change_weights(module)
    return module


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check_saved(module, path, feeds=FEEDS):
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_module(module, feeds), run_onnxruntime(path, feeds))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_after_compiling(module, path):
    compiled = torch.compile(module, backend="eager")
    run_module(compiled, FEEDS)
    module.fc = torch.compile(module.fc, backend="eager")
    onnx_fx.save(compiled, str(path))
    check_saved(module, path)


def test_running_statistics_after_training(module, path):
    module.train()(torch.randn(8, 4, 30))
    onnx_fx.save(module, path)
    check_saved(module.eval(), path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_file_keeps_its_dtype(module, path, dtype):
    onnx_fx.save(module.to(dtype), path)
    check_saved(module.float(), path)


@pytest.mark.parametrize("dtype", ["BFLOAT16", "FLOAT8E4M3FN", "INT4", "UINT8", "BOOL"])
def test_types_of_large_tensors(dtype, path):
    model = parse("g (float[1] x) => (float[] y) { c = Cast<to=1>(t) y = Add(x, c) }", 21)
    stored_as = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype))
    tensor = numpy_helper.from_array((np.arange(1111) % 7).astype(stored_as).reshape(11, -1), "t")
    model.graph.initializer.append(tensor)
    module = onnx_fx.load(model)
    onnx_fx.save(module.double(), path)
    assert list(module.state_dict()) == ["t"]
    assert onnx.load(path).graph.initializer[0] == tensor


def test_values_that_the_files_dtype_cannot_hold(path):
    text = "g (float16[2] x) => (float16[2] y) { y = Mul(x, w) }"
    module = onnx_fx.load(with_weights(text, {"w": np.array([2, 3], np.float16)})).float()
    nn.init.constant_(module.w, 1e6)
    with pytest.raises(onnx_fx.InputError, match="'w' has values too large"):
        onnx_fx.save(module, path)


def test_a_sparse_initializer_is_saved_dense(path):
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, w) }")
    parts = numpy_helper.from_array(normal(2), "w"), numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    module = onnx_fx.load(model)
    nn.init.normal_(module.linear.weight)
    onnx_fx.save(module, path)
    check_saved(module, path, {"x": normal(2, 2)})


def test_metadata_stays(path):
    model = small_model()
    model.doc_string, model.model_version, model.graph.node[0].doc_string = "about", 3, "first"
    model.graph.initializer[0].doc_string = "filters"
    for holder in (model, model.graph, model.graph.node[1], model.graph.initializer[1]):
        holder.metadata_props.add(key="key", value="value")
    onnx_fx.save(onnx_fx.load(model), path)
    saved = onnx.load(path)
    saved.graph.ClearField("value_info")
    for one in (model, saved):
        for node in one.graph.node:
            node.domain = ""
    assert saved == model


def test_lora(module, path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["fc"], init_lora_weights=False)
    adapted = get_peft_model(module, config).eval()
    expected = run_module(adapted, FEEDS)
    with pytest.raises(onnx_fx.InputError, match="merge_and_unload.*onnx_fx.export"):
        onnx_fx.save(adapted, path)
    onnx_fx.save(adapted.merge_and_unload(), path)
    assert_same(run_onnxruntime(path, FEEDS), expected)


def test_under_distributed_wrappers(module, path):
    from torch.distributed import fsdp

    expected = run_module(module, FEEDS)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        onnx_fx.save(nn.parallel.DistributedDataParallel(module), path)
        assert_same(run_onnxruntime(path, FEEDS), expected)
        fsdp.fully_shard(module.fc)
        onnx_fx.save(fsdp.fully_shard(module), path)
        assert_same(run_onnxruntime(path, FEEDS), expected)
    finally:
        torch.distributed.destroy_process_group()


def test_a_layer_replaced_by_its_like(module, path):
    module.fc, module.bn.momentum = nn.Linear(30, 40), 0.5
    onnx_fx.save(module, path)
    check_saved(module, path)


def edit_graph(module):
    node = next(node for node in module.graph.nodes if "relu" in str(node.target))
    node.target = torch.tanh
    module.recompile()


class Linear(nn.Linear):
    pass


CHANGES = {
    "'head' was added": lambda m: setattr(m, "head", nn.Linear(1, 1)),
    "'fc' was removed": lambda m: delattr(m, "fc"),
    "is now torch Identity": lambda m: setattr(m, "bn", nn.Identity()),
    "type of 'fc' was torch Linear": lambda m: setattr(m, "fc", Linear(30, 40)),
    "shape of weight of 'fc'": lambda m: setattr(m, "fc", nn.Linear(30, 2)),
    "shape of bias of 'conv'": lambda m: setattr(m, "conv", nn.Conv1d(4, 4, 3, padding=1)),
    "padding_mode of 'conv'": lambda m: setattr(m.conv, "padding_mode", "reflect"),
    "eps of 'bn'": lambda m: setattr(m.bn, "eps", 0.1),
    "ParametrizedLinear": lambda m: nn.utils.parametrizations.weight_norm(m.fc),
    "fx graph of the module": edit_graph,
}


@pytest.mark.parametrize(("message", "change"), CHANGES.items(), ids=CHANGES)
def test_a_changed_structure_is_refused(module, path, message, change):
    change(module)
    with pytest.raises(onnx_fx.InputError, match=f"{message}.*onnx_fx.export"):
        onnx_fx.save(module, path)
    assert not contents(path.parent)


def test_an_edited_body_is_refused(path):
    module = onnx_fx.load(model_path("exported/torchscript_lstm_cell_loop"))
    body = next(m for m in [*module.modules()][1:] if isinstance(m, torch.fx.GraphModule))
    next(node for node in body.graph.nodes if "tanh" in str(node.target)).target = torch.relu
    with pytest.raises(onnx_fx.InputError, match="fx graph of '.*body' was edited"):
        onnx_fx.save(module, path)


def test_other_modules_are_refused(module, path):
    with pytest.raises(onnx_fx.InputError, match="not a Sequential.*onnx_fx.export"):
        onnx_fx.save(nn.Sequential(module), path)
    with pytest.raises(onnx_fx.InputError, match="meta device"):
        onnx_fx.save(module.to("meta"), path)


def test_a_hook_gives_a_warning(module, path):
    module.fc.register_forward_hook(lambda *_: None)
    module.fc.forward = torch.autocast("cpu")(module.fc.forward)
    with pytest.warns(UserWarning, match="'fc' has a hook"):
        onnx_fx.save(module, path)


@pytest.mark.parametrize(
    "change",
    [
        lambda fc: fc.register_forward_hook(lambda _, x, y: -y),
        lambda fc: fc.register_forward_pre_hook(lambda _, x: -x[0] if x else None),
        lambda fc: setattr(fc, "forward", torch.neg),
        lambda fc: setattr(fc, "forward", nn.Linear(30, 40).forward),
    ],
)
def test_a_hook_that_may_change_results_is_refused(module, path, change):
    change(module.fc)
    with pytest.raises(onnx_fx.InputError, match="'fc' has a hook.*onnx_fx.export"):
        onnx_fx.save(module, path)


def test_a_cut_module_saves_the_cut_graph(path):
    module = onnx_fx.load(small_model(), outputs=["hidden"])
    change_weights(module)
    onnx_fx.save(module, path)
    check_saved(module, path)
    graph = onnx.load(path).graph
    assert [node.op_type for node in graph.node] == ["Conv", "BatchNormalization", "Relu"]
    assert len(graph.initializer) == 5


def test_the_record_is_plain_data_without_the_weights(module):
    record = pickle.dumps(module._origin)
    assert b"onnx_fx." not in record and len(record) < module.fc.weight.nbytes


def test_a_large_tensor_that_nothing_reads_stays(path):
    model = small_model()
    model.graph.initializer.append(numpy_helper.from_array(normal(200, 100), "spare"))
    onnx_fx.save(onnx_fx.load(model), path)
    assert onnx.load(path).graph.initializer[-1] == model.graph.initializer[-1]


@pytest.fixture
def external(path):
    """A module whose file, at `path`, has external data."""
    onnx.save(small_model(), path, save_as_external_data=True, location="model.onnx.data")
    module = onnx_fx.load(path)
    change_weights(module)
    return module


def test_over_the_file_that_was_loaded(external, path):
    onnx_fx.save(external, path)
    check_saved(external, path)
    assert contents(path.parent).keys() == {"model.onnx", "model.onnx.data"}
    assert path.stat().st_size < external.fc.weight.nbytes


def test_the_source_is_not_needed(external, path):
    for file in path.parent.iterdir():
        file.unlink()
    onnx_fx.save(external, path)
    check_saved(external, path)


@pytest.mark.parametrize("case", ["conv_weights_in_constant_nodes", "if_branches_hold_own_weights"])
def test_a_model_too_large_for_one_file(case, path, monkeypatch):
    monkeypatch.setattr("onnx_fx.deploy.save.MAX_FILE_BYTES", 0)
    monkeypatch.setattr("onnx_fx.deploy.save.SMALLEST_EXTERNAL_BYTES", 0)
    monkeypatch.setattr("onnx_fx.frontend.origin.contents._BLOCK_ELEMENTS", 2)
    module = onnx_fx.load(model_path(f"reported/{case}"))
    change_weights(module)
    onnx_fx.save(module, path)
    size = sum(parameter.nbytes for parameter in module.parameters())
    assert len(contents(path.parent)["model.onnx.data"]) == size
    check_saved(module, path, data_sets(f"reported/{case}")[0][0])


@pytest.mark.parametrize(
    ("name", "failing"),
    [*(("model.onnx", n) for n in range(1, 6)), ("new.onnx", 1), ("new.onnx", 2)],
)
def test_a_failure_leaves_the_old_files(external, path, monkeypatch, failing, name):
    before, calls, replace = contents(path.parent), [], Path.replace

    def unreliable(source, target):
        calls.append(target)
        if len(calls) == failing:
            raise OSError("the disk failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(OSError, match="the disk failed"):
        onnx_fx.save(external, path.with_name(name))
    assert contents(path.parent) == before
