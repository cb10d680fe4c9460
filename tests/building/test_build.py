"""What `build` takes, refuses and writes."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from onnx_fx import InputError, UnsupportedError
from onnx_fx.building import writing
from onnx_fx.cli import main
from tests.support.built import built, session_in
from tests.support.cases import assert_same
from tests.support.loop_models import floats, integers
from tests.support.models import parse, run_module, run_onnxruntime, with_weights

ROOT = Path(__file__).parents[2]
X = {"x": floats(3, 16)}


def perceptron():
    text = """g (float[batch, 16] x) => (float[batch, 8] y) <float ratio = {0.5}> {
        h = Gemm<transB = 1>(x, "fc.weight", "fc.bias")
        d = Dropout(h, ratio)
        y = Tanh(d)
    }"""
    return with_weights(text, **{"fc.weight": floats(8, 16), "fc.bias": floats(8)})


def contents(folder):
    return {x: x.read_bytes() if x.is_file() else None for x in folder.rglob("*")}


def test_free_axes_stay_free_unless_they_are_fixed(tmp_path):
    session = built(model := perceptron(), tmp_path)
    for feeds in ({"x": floats(rows, 16)} for rows in (0, 1, 7, 300)):
        assert_same(session.run(None, feeds), run_onnxruntime(model, feeds))
    fixed = built(model, tmp_path, shapes={"batch": 3})
    assert fixed.get_inputs()[0].shape == fixed.get_outputs()[0].shape[:1] + [16] == [3, 16]
    assert_same(fixed.run(None, X), session.run(None, X))
    with pytest.raises(ValueError, match="must have the size 3 on axis 0"):
        fixed.run(None, {"x": floats(4, 16)})


def test_axes_without_names_may_differ_or_broadcast(tmp_path):
    model = parse("g (float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { y = Add(a, b) }")
    session = built(model, tmp_path)
    for a, b in ((3, 5), (3, 5)), ((3, 5), (1, 5)), ((4, 1), (4, 6)):
        feeds = {"a": floats(*a), "b": floats(*b)}
        assert_same(session.run(None, feeds), run_onnxruntime(model, feeds))
    with pytest.raises(ValueError, match="two sizes are equal|no program"):
        session.run(None, {"a": floats(3, 5), "b": floats(3, 4)})


def test_axes_that_are_equal_by_chance_are_not_tied(tmp_path):
    model = parse("g (float[?, ?, ?, ?, ?] x) => (float[?, ?, ?, ?, ?] y) { y = Transpose(x) }")
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = "?"
    session, x = built(model, tmp_path, inputs=[floats(*[2] * 5)]), floats(2, 3, 4, 5, 6)
    assert_same(session.run(None, {"x": x}), [x.T])


def test_a_slice_that_leaves_its_axis_has_a_program_too(tmp_path):
    model = parse("""g (float[n] x, int64 steps) => (float[steps] y)
        <int64[1] three = {3}, int64[1] zero = {0}, bool yes = {1}> {
        y = Loop(steps, yes) <body = body (int64 i, bool go) => (bool on, float total) {
            on = Identity(go)
            start = Unsqueeze(i, zero)
            end = Add(start, three)
            part = Slice(x, start, end)
            total = ReduceSum<keepdims = 0>(part)
        }>
    }""")
    session = built(model, tmp_path, inputs={"x": floats(40), "steps": np.array(2)})
    feeds = {"x": floats(9), "steps": np.array(12)}
    assert_same(session.run(None, feeds), run_onnxruntime(model, feeds))


def test_weights_are_those_of_the_moment_and_the_mode_is_eval(tmp_path):
    module = onnx_fx.load(perceptron())
    first, before = built(module, tmp_path), run_module(module, X)
    module.fc.weight.data.mul_(-2)
    second = built(torch.compile(module.train()), tmp_path)
    assert module.training
    assert_same(second.run(None, X), run_module(module.eval(), X))
    assert_same(first.run(None, X), before)


def test_adapters(tmp_path):
    from peft import LoraConfig, get_peft_model

    before = run_module(module := onnx_fx.load(perceptron()), X)
    tuned = get_peft_model(module, LoraConfig(r=2, target_modules=["fc"], init_lora_weights=False))
    results = built(tuned, tmp_path).run(None, X)
    assert_same(results, run_module(module.eval(), X))
    assert not np.allclose(results, before, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_inputs_and_outputs_have_the_modules_types(dtype, tmp_path):
    from onnx_fx.common.dtypes import to_numpy

    module, x = onnx_fx.load(perceptron()).to(dtype), torch.from_numpy(X["x"]).to(dtype)
    results = built(module, tmp_path).run(None, {"x": to_numpy(x)})
    assert_same(results, [module(x)], atol=0.02)


def test_work_on_weights_alone_is_done_when_building(tmp_path):
    text = "g (float[64] x) => (float[64] y) { p = MatMul(a, b) q = Exp(p) y = Add(x, q) }"
    model = with_weights(text, a=floats(512) / 30, b=floats(512, 64))
    feeds = {"x": floats(64)}
    assert_same(built(model, tmp_path).run(None, feeds), run_onnxruntime(model, feeds))
    assert (tmp_path / "weights.bin").stat().st_size < 1024


@pytest.mark.parametrize(("depth", "columns"), [(130, 77), (801, 200)])
def test_large_weights_are_packed_and_stored_once(depth, columns, tmp_path):
    text = """g (float[n, ?] x) => (float[n, ?] y) { h = Gemm<transB = 1>(x, w, b) y = Relu(h) }"""
    model = with_weights(
        text.replace("?", str(depth), 1), w=floats(columns, depth), b=floats(columns)
    )
    built(model, tmp_path, inputs=[floats(300, depth)])
    assert "kernel_panels" in (tmp_path / "src" / "program0.c").read_text()
    assert (tmp_path / "weights.bin").stat().st_size < 4 * depth * (columns + 64) + 2**13
    for session in session_in(tmp_path, 1), session_in(tmp_path, 2):
        for feeds in ({"x": floats(rows, depth)} for rows in (0, 1, 6, 7, 13, 800)):
            assert_same(session.run(None, feeds), run_onnxruntime(model, feeds), atol=1e-3)


def test_a_branch_on_a_size_that_changes_the_rank_has_a_program_for_each_side(tmp_path):
    model = parse("""g (float[n, k] x) => (float total) <int64[1] one = {1}> {
        size = Shape<start = 1>(x)
        is_one = Equal(size, one)
        y = If(is_one) <
            then_branch = squeezed () => (float[n] a) { a = Squeeze(x, one) },
            else_branch = negated () => (float[n, k] b) { b = Neg(x) }
        >
        total = ReduceSum<keepdims = 0>(y)
    }""")
    session = built(model, tmp_path)
    for x in floats(5, 1), floats(3, 9):
        assert_same(session.run(None, {"x": x}), [x.sum() if x.shape[1] == 1 else -x.sum()])


def test_a_model_that_magnifies_rounding_errors_is_not_taken_for_wrong(tmp_path):
    text = """g (float[8, 256] x) => (float[8, 64] y) <float large = {1e5}> {
        h = MatMul(x, w)
        angle = Mul(h, large)
        y = Sin(angle)
    }"""
    module, feeds = onnx_fx.load(with_weights(text, w=floats(256, 64))), {"x": floats(8, 256)}
    results = built(module, tmp_path).run(None, feeds)
    assert not np.allclose(results, run_module(module, feeds), atol=0.01)


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_decoder_takes_its_own_cache(name, tmp_path):
    module = onnx_fx.load(ROOT / "tests/pretrained/exported" / name / "model.onnx")
    session, past = built(module, tmp_path), 0
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    cache = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in ports]
    for count in 5, 1, 1, 2:
        feeds = {
            "input_ids": integers(90, 1, count),
            "attention_mask": np.ones((1, past + count), np.int64),
            **{port.name: x for port, x in zip(ports, cache)},
            "position_ids": np.arange(past, past := past + count)[None],
        }
        feeds = {name: feeds[name] for name in module.input_names}
        logits, *cache = session.run(None, feeds)
        assert_same([logits, *cache], run_module(module, feeds))


def test_one_error_names_each_node_that_cannot_be_built(tmp_path):
    model = parse("""g (string[n] words, float[3, 3] m) => (float[n] y, float z) {
        ids = ai.onnx.ml.CategoryMapper<cats_strings = ["a"], cats_int64s = [1]>(words)
        x = Cast<to = 1>(ids)
        noise = RandomNormalLike(x)
        y = Add(x, noise)
        z = Det(m)
    }""")
    with pytest.raises(UnsupportedError) as caught:
        onnx_fx.build(onnx_fx.load(model), tmp_path / "new" / "out")
    for text in "CategoryMapper 'ids'", "RandomNormalLike 'noise'", "Det 'z'", "inputs=":
        assert text in str(caught.value)
    assert not contents(tmp_path)
    session = built(onnx_fx.load(model, inputs=["ids"], outputs=["x"]), tmp_path)
    assert session.run(None, {"ids": np.array([4, 5])})[0].tolist() == [4, 5]


@pytest.mark.parametrize("path", ["", "fc"])
def test_hooks_are_refused(path, tmp_path):
    module = onnx_fx.load(perceptron())
    module.get_submodule(path).register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.raises(UnsupportedError, match="hooks"):
        onnx_fx.build(module, tmp_path)


def test_inputs_that_no_program_takes_are_told_of(tmp_path):
    text = "g (seq(float[?]) s) => (seq(float[?]) y) <int64 i = {0}> { y = SequenceErase(s, i) }"
    with pytest.warns(UserWarning, match="differ in shape"):
        onnx_fx.build(onnx_fx.load(parse(text)), tmp_path)
    with pytest.raises(ValueError, match="no program"):
        session_in(tmp_path).run(None, {"s": [floats(2), floats(3)]})


def test_a_wrong_library_leaves_the_earlier_one(tmp_path, monkeypatch):
    built(module := onnx_fx.load(perceptron()), tmp_path)
    before, add = contents(tmp_path), writing.Weights.add

    def add_wrongly(self, x):
        return add(self, x if isinstance(x, str) else 1.02 * x)

    monkeypatch.setattr(writing.Weights, "add", add_wrongly)
    with pytest.raises(UnsupportedError, match="the library is wrong for x: float32"):
        onnx_fx.build(module, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", [2, 9])
def test_an_interrupted_replacement_is_taken_back(failing, tmp_path, monkeypatch):
    built(module := onnx_fx.load(perceptron()), tmp_path)
    before, rename, moves = contents(tmp_path), Path.rename, iter(range(100))

    def interrupted(source, to):
        rename(source, to)
        if next(moves) == failing:
            raise KeyboardInterrupt

    module.fc.bias.data += 1
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        onnx_fx.build(module, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["notes.txt", "src/mine.c"])
def test_a_folder_with_other_files_is_never_cleared(name, tmp_path):
    built(module := onnx_fx.load(perceptron()), tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for folder in tmp_path, tmp_path / "src", tmp_path / name:
        with pytest.raises(InputError, match="no part of an earlier build|not a folder"):
            onnx_fx.build(module, folder)
    assert contents(tmp_path) == before


def test_no_text_of_the_model_becomes_code(tmp_path):
    model, name = perceptron(), 'hostile"*/ %s%n\n\\ é'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    session = built(model, folder := tmp_path / "1 odd-name")
    assert_same(session.run(None, {name: X["x"]}), run_onnxruntime(model, {name: X["x"]}))
    with pytest.raises(ValueError, match="hostile.*%s%n"):
        session.run(None, {name: floats(3)})
    holders = {x.name for x, data in contents(folder).items() if b"hostile" in (data or b"")}
    assert holders == {"weights.bin", "build.json"}
    assert json.loads((folder / "build.json").read_bytes())["format"] == 1


def test_make_gives_the_same_library_and_leaves_a_folder_to_build_into(tmp_path):
    expected = built(model := perceptron(), folder := tmp_path / "model").run(None, X)
    (folder / "libmodel.so").unlink()
    subprocess.run(["make", "-s", "-C", folder], check=True)
    os.rename(folder, moved := tmp_path / "moved")
    assert_same(session_in(moved).run(None, X), expected, rtol=0, atol=0)
    built(model, moved)
    assert not (moved / "libmodel.so").exists()


def test_other_modules_and_processors_are_refused(tmp_path):
    with pytest.raises(InputError, match="onnx_fx.export"):
        onnx_fx.build(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(UnsupportedError, match="cannot build for the processor 'abacus'"):
        onnx_fx.build(onnx_fx.load(perceptron()), tmp_path, cpu="abacus")


def test_the_command(tmp_path, capsys):
    onnx.save(model := perceptron(), file := tmp_path / "model.onnx")
    assert main(["build", str(file), "--out", str(tmp_path / "out"), "--shape", "x=3x16"]) == 0
    assert_same(session_in(tmp_path / "out").run(None, X), run_onnxruntime(model, X))
    assert main(["build", str(file), "--out", str(tmp_path)]) == 2
    assert "no part of an earlier build" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "build_loop.py"), run_name="__main__")
    lines = capfd.readouterr().out.splitlines()
    assert [line.partition(":")[2].split() for line in lines[-2:]] == [[*"31415726"]] * 2
