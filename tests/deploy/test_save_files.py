"""`save` keeps all of the file, edited constants too, and treats its path as other tools do."""

import codecs
import itertools
import os
import stat
import sys

import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import onnx_fx
from onnx_fx.deploy.files import staging
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.models import parse, run_module, run_onnxruntime

X = Draw().floats(3, 2)
SCALER = """g (float[N, 2] x) => (float[N, 2] y) <float[2] mean = {0.1, 0.2}> {
    std = Constant<value = float[2] {0.1, 0.2}>()
    centred = Sub(x, mean)
    y = Div(centred, std)
}"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def with_external_data(folder):
    model = parse("g (float[N, 2] x) => (float[N, 200] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(Draw().floats(2, 200), "w"))
    onnx.save(model, folder / "source.onnx", save_as_external_data=True, location="source.data")
    return onnx_fx.load(folder / "source.onnx")


def constant(module, name):
    return next(buffer for key, buffer in module.named_buffers() if key.endswith(f".{name}"))


@pytest.mark.every_torch
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("names", [["mean"], ["std"], ["mean", "std"]])
def test_an_edited_constant_is_written(names, dtype, path):
    module = onnx_fx.load(parse(SCALER)).to(dtype)
    for name in names:
        constant(module, name).add_(10)
    onnx_fx.save(module, path)
    assert_same(run_onnxruntime(path, [X]), run_module(module.float(), [X]), rtol=2e-3)


class Normalise(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x - torch.tensor([0.1, 0.2]))


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "old pickle"])
@pytest.mark.parametrize("blocks", [False, True])
def test_an_edit_is_seen_in_a_block_and_without_a_record(blocks, is_recorded, path):
    from tests.support import families  # which needs transformers

    model = torch.nn.Sequential(torch.nn.Sequential(Normalise(2, 2), torch.nn.Tanh()))
    module = onnx_fx.load(families.export(model, {"x": torch.tensor(X)}, path), blocks=blocks)
    if not is_recorded:
        del module._origin["constants"]
    (mean,) = [buffer for buffer in module.buffers() if buffer.numel()]
    mean.add_(1)
    onnx_fx.save(module, path)
    assert_same(run_onnxruntime(path, [X]), run_module(module, [X]))


def test_an_unrecorded_constant_that_the_file_does_not_explain_is_refused(path):
    module = onnx_fx.load(parse(SCALER))
    del module._origin["constants"]
    module._constants.register_buffer("folded", torch.tensor([7.0, 8.0]))
    with pytest.raises(onnx_fx.InputError, match="'_constants.folded' was edited"):
        onnx_fx.save(module, path)


def test_rounding_is_no_edit(path):
    onnx_fx.save(onnx_fx.load(parse(SCALER)).half().bfloat16().double(), path)
    assert onnx.load(path).graph.initializer[0] == parse(SCALER).graph.initializer[0]


@pytest.mark.parametrize(
    ("index", "cause"), [(0, "ways that the edit did not reach"), (1, "no tensor")]
)
def test_an_edit_that_the_file_cannot_hold_is_refused_and_exports(index, cause, path):
    module = onnx_fx.load(
        parse("""g (int64[N, 2] x) => (int64[N, 2] y) <int64[2] floor = {-1, -2}> {
            ceiling = Neg(floor)  raised = Max(x, floor)  y = Min(raised, ceiling) }""")
    )
    name, buffer = list(module.named_buffers())[index]
    buffer.mul_(3)
    with pytest.raises(onnx_fx.InputError, match=f"{name}' was edited, but .*{cause}"):
        onnx_fx.save(module, path)
    assert not path.exists()
    x = (X * 9).astype("int64")
    onnx_fx.export(module, (torch.from_numpy(x),), path)
    assert_same(run_onnxruntime(path, [x]), run_module(module, [x]))


def _with_every_field():
    model = parse(
        """g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}, float[N, 2] t> {
            [scale] t = Mul(x, w)  y = local.f<alpha = 0.5>(t) }
        <domain: "local", opset_import: ["" : 18]>
        f <alpha> (a) => (b) { b = Elu<alpha: float = @alpha>(a) }"""
    )
    graph, function = model.graph, model.functions[0]
    model.ir_version, model.model_version = 11, 3
    model.producer_name, model.producer_version, model.domain = "maker", "2", "org.example"
    graph.initializer[0].CopyFrom(numpy_helper.from_array(X[0], "w"))
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in (model, graph, function, *graph.node, *function.node, *values):
        part.doc_string = "about it"
        part.metadata_props.add(key="key", value="value")
    graph.node[1].attribute[0].doc_string = "about it"
    graph.input[0].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    annotation = graph.quantization_annotation.add(tensor_name="t")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    info = model.training_info.add()
    info.algorithm.name = "step"
    info.algorithm.node.append(helper.make_node("Neg", ["w"], ["next"]))
    info.update_binding.add(key="w", value="next")
    model.configuration.add(name="pair", num_devices=2)
    graph.node[0].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    return model


def test_every_field_stays(path):
    onnx_fx.save(onnx_fx.load(_with_every_field()), path)
    # onnx_ir declares stored values too, and so may add lines.
    saved = iter(str(onnx.load(path)).splitlines())
    for line in str(_with_every_field()).splitlines():
        assert '""' in line or line in saved


def test_a_cut_model_has_no_training_info(path):
    onnx_fx.save(onnx_fx.load(_with_every_field(), outputs=["t"]), path)
    assert not onnx.load(path).training_info


def test_external_data_in_training_info_is_refused(path):
    model = _with_every_field()
    rate = model.training_info[0].algorithm.initializer.add(name="rate", data_type=1)
    rate.data_location = rate.EXTERNAL
    rate.external_data.add(key="location", value="elsewhere")
    with pytest.raises(onnx_fx.UnsupportedError, match="'rate' in the file's training_info"):
        onnx_fx.save(onnx_fx.load(model), path)


@pytest.mark.every_torch
@pytest.mark.parametrize("suffix", [".json", ".textproto", ".pbtxt", ".pb", ".bin", ""])
def test_the_extension_chooses_the_format(suffix, path):
    module, path = with_external_data(path.parent), path.with_suffix(suffix)
    onnx_fx.save(module, path)
    for saved in (onnx.load(path), path):
        assert_same(run_module(onnx_fx.load(saved), [X]), run_module(module, [X]))


@pytest.mark.parametrize("suffix", [".json", ".textproto"])
def test_text_with_a_byte_order_mark_and_an_extension_in_capitals(suffix, path):
    onnx.save(parse(SCALER), path := path.with_suffix(suffix))
    (other := path.with_suffix(suffix.upper())).write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert_same(run_module(onnx_fx.load(other), [X]), run_onnxruntime(parse(SCALER), [X]))


def test_the_text_syntax_is_refused(path):
    with pytest.raises(onnx_fx.InputError, match="use .onnx"):
        onnx_fx.save(onnx_fx.load(parse(SCALER)), path.with_suffix(".onnxtxt"))
    assert not list(path.parent.iterdir())


def test_a_file_under_a_text_extension_is_binary_or_that_text(path):
    path = path.with_suffix(".json")
    path.write_bytes(parse(SCALER).SerializeToString())
    assert onnx_fx.load(path).input_names == ["x"]
    path.write_text('{"architectures": []}')
    with pytest.raises(onnx_fx.ModelError, match="not an ONNX model as json"):
        onnx_fx.load(path)


def test_modes_stay_and_new_data_has_that_of_its_model(path):
    module, data = with_external_data(path.parent), path.with_name("model.onnx.data")
    path.touch(0o600)
    onnx_fx.save(module, path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, data)] == [0o600, 0o600]
    data.chmod(0o640)
    onnx_fx.save(module, path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, data)] == [0o600, 0o640]


def test_links_are_written_through(path):
    module, data = with_external_data(path.parent), path.with_name("model.onnx.data")
    (store := path.parent / "store").mkdir()
    path.symlink_to("store/one")
    data.symlink_to("store/two")
    onnx_fx.save(module, path)
    assert path.is_symlink() and data.is_symlink()
    assert sorted(file.name for file in store.iterdir()) == ["one", "two"]
    assert_same(run_module(onnx_fx.load(path), [X]), run_module(module, [X]))


def test_a_link_is_refused_if_its_target_would_keep_old_weights(path):
    module, real = with_external_data(path.parent), path.parent / "store" / path.name
    real.parent.mkdir()
    onnx_fx.save(module, real)
    path.symlink_to(real)
    with pytest.raises(onnx_fx.InputError, match="old weights"):
        onnx_fx.save(module, path)


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(onnx_fx.InputError, match="not a regular file"):
        onnx_fx.save(onnx_fx.load(parse(SCALER)), path)
    assert path.is_fifo()


@pytest.mark.parametrize("route", ["snapshot", "blob", "link", "data", "without links"])
def test_the_hub_cache_is_never_changed(route, path):
    module, root = with_external_data(path.parent), path.parent / "models--maker--name"
    blob, entry = root / "blobs" / ("a" * 64), root / "snapshots" / ("b" * 40) / "model.onnx"
    for file in blob, entry:
        file.parent.mkdir(parents=True)
    blob.write_bytes(b"published")
    entry.write_bytes(b"published") if route == "without links" else entry.symlink_to(blob)
    if route in ("link", "data"):
        path.with_name("model.onnx" + ".data" * (route == "data")).symlink_to(entry)
    with pytest.raises(onnx_fx.InputError, match="Hugging Face cache"):
        onnx_fx.save(module, {"blob": blob, "link": path, "data": path}.get(route, entry))
    assert blob.read_bytes() == entry.read_bytes() == b"published"


def _is_killed_while_saving(module, path, moment):
    """Save in a process that ends, with no cleaning up, at the given step on the file system."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def end(event, _):
            if event in ("os.rename", "os.remove", "shutil.copyfile") and next(steps) == moment:
                os._exit(9)

        try:
            sys.addaudithook(end)
            onnx_fx.save(module, path)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_killed_save_leaves_a_whole_model_and_the_next_clears_up(path):
    old, new = with_external_data(path.parent), with_external_data(path.parent)
    next(new.parameters()).data.neg_()
    weights = [next(module.parameters()).detach().t().numpy() for module in (old, new)]
    onnx_fx.save(old, path)
    clean, found = set(path.parent.iterdir()), set()
    for moment in itertools.count():
        # Twice, since the second save must not remove what the first left the model to read.
        for _ in range(2):
            is_killed = _is_killed_while_saving(new, path, moment)
            saved = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
            found.add([(saved == weight).all() for weight in weights].index(True))
        onnx_fx.save(old, path)
        assert set(path.parent.iterdir()) == clean
        if not is_killed:
            break
    assert found == {0, 1} and moment > 5


def test_a_save_leaves_the_files_of_one_that_is_at_work(path):
    with staging(path) as files:
        onnx_fx.save(onnx_fx.load(parse(SCALER)), path)
        files.commit(parse("g (float[2] z) => (float[2] y) { y = Neg(z) }"))
    assert onnx_fx.load(path).input_names == ["z"] and list(path.parent.iterdir()) == [path]
