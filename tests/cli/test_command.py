"""What all subcommands share, and `bench`."""

import os
import subprocess
import sys

import pytest
import torch

import onnx_fx
from onnx_fx.cli import inspect
from tests.support.cases import ROOT, model_path
from tests.support.models import parse

COMMANDS = ["inspect", "code", "verify", "bench"]
RELU = parse("g (float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }")


def test_help_and_version(cli):
    run = cli("--help")
    assert run.code == 0
    assert all(command in run.out for command in COMMANDS)
    assert all("MODEL" in cli(command, "--help").out for command in COMMANDS)
    assert cli("--version").out.startswith("onnx-fx ")
    assert cli().code == cli("convert", "model.onnx").code == 2


@pytest.mark.parametrize("command", [["inspect"], ["code"], ["verify"], ["bench", "--no-compile"]])
def test_a_bad_file_is_named(cli, tmp_path, command):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for name, cause in [("absent.onnx", "no file"), ("pointer.onnx", "lfs"), (".", "be read")]:
        run = cli(*command, tmp_path / name)
        assert (run.code, run.out) == (2, "")
        assert cause in run.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--shape x", "is not like"),
        ("--shape x=2x-3", "is not like"),
        ("--shape z=2", "the named axes ['batch']"),
        ("--shape x=2x4", "has the shape ['batch', 3]"),
        ("--shape x=2", "has the shape ['batch', 3]"),
        ("--shape batch=2x2", "takes one size"),
        ("--shape batch=99999999999", "the limit is"),
        ("--shape batch=2 --inputs x.npz", "for generated inputs"),
        ("--value x=[1,", "is not like"),
        ("--value z=1", "no input 'z'"),
        ("--value x=[[1,2]]", "has the shape ['batch', 3]"),
        ("--value x=[[1],[1,2]]", "has the shape ['batch', 3]"),
        ('--value x="a"', "cannot take that value"),
        ("--inputs absent.npz", "cannot be read"),
        ("--rtol nan", "must be finite"),
        ("--import no_such_module", "No module named"),
    ],
)
def test_a_bad_option_is_explained(cli, options, cause):
    run = cli("verify", RELU, *options.split())
    assert run.code == 2
    assert cause in run.err


@pytest.mark.parametrize("command", COMMANDS[:3])
@pytest.mark.parametrize("op_type", ["Relu", "Warp\x1b[2J"])
def test_control_characters_do_not_reach_the_terminal(cli, command, op_type):
    model = parse("g (float[n] x) => (float[n] y) { y = local.Warp(x) }")
    node, nasty = model.graph.node[0], "\x1b]0;title\x07\r\x9b\u202e"
    node.op_type, node.domain = op_type, "" if op_type == "Relu" else "local"
    model.producer_name = node.name = node.input[0] = model.graph.input[0].name = nasty
    run = cli(command, model)
    assert run.code == (0 if op_type == "Relu" else 3)
    assert "\\x1b" in run.out + run.err
    assert (run.out + run.err).replace("\n", "").isprintable()


def test_progress_goes_to_stderr(cli):
    assert "Loading" in cli("verify", RELU).err
    assert cli("verify", RELU, "--quiet").err == ""


def test_an_interrupt_ends_quietly(cli, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(inspect, "load", interrupt)
    assert cli("inspect", RELU).code == 130


def test_python_m_ends_quietly_on_a_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "onnx_fx", "code", "-q", model_path("bench/viterbi")]
    with os.fdopen(writer) as pipe:
        run = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT.parents[1])
    assert (run.returncode, run.stderr) == (141, b"")


def test_a_missing_extra_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    run = cli("verify", RELU)
    assert run.code == 3
    assert "pip install 'onnx-fx[verify]'" in run.err
    assert cli("inspect", model_path("corners/loop_for_without_cond")).code == 0


@pytest.mark.parametrize("command", [["verify", "--compile"], ["bench"]])
def test_a_missing_compiler_says_what_to_install(cli, command):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        run = cli(*command, RELU)
    assert run.code == 3
    assert "install g++" in run.err


def test_bench_times_all_three(cli, monkeypatch):
    real, graphs = torch.compile, []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda module: real(module, backend=backend))
    run = cli("bench", RELU, "--json", "--rounds", 1, "--threads", 1)
    assert (run.code, run.data["status"], run.data["threads"]) == (0, "match", 1)
    assert list(run.data["seconds"]) == ["onnxruntime", "eager", "compiled"]
    assert run.data["compile_seconds"] > 0
    assert len(graphs) == 1, "a second compilation would be part of the timing"


def test_bench_does_not_time_wrong_results(cli):
    onnx_fx.op("Relu")(lambda x: x)
    run = cli("bench", RELU, "--json", "--no-compile")
    assert (run.code, run.data["seconds"], run.data["node"]) == (1, {}, "Relu 'y'")


def test_bench_times_a_random_model_without_passing_it(cli):
    model = parse("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }")
    run = cli("bench", model, "--no-compile", "--rounds", 1)
    assert run.code == 4
    assert "eager" in run.out


@pytest.mark.slow
def test_bench_with_inductor(cli):
    run = cli("bench", model_path("bench/running_argmax"), "--json", "--rounds", 1)
    assert (run.code, run.data["status"]) == (0, "match")
    assert "compiled" in run.data["seconds"]
