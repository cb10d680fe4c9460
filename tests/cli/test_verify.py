import io

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.checking import verification
from onnx_fx.checking.comparing import Tolerance, compare
from tests.support import real_models
from tests.support.cases import CASES, ROOT, model_path
from tests.support.models import parse

CHAIN = parse("""g (float[batch, n] x, float[n] b) => (float[batch, n] y) {
    a = Add(x, b)  s = Softsign(a)  y = Exp(s)
}""")
# With positions that are made up, every slice is empty.
NEEDS_REAL_INPUTS = {"corners/slice_negative_steps_and_int64_extremes"}


def break_softsign():
    onnx_fx.op("Softsign")(lambda input: input.tanh())


@pytest.mark.parametrize("case", CASES)
def test_every_case_on_generated_and_on_stored_inputs(case):
    expected = "inconclusive" if case in NEEDS_REAL_INPUTS else "match"
    assert onnx_fx.verify(model_path(case)).status == expected
    assert onnx_fx.verify(model_path(case), ROOT / case).status == "match"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*real_models.MODELS} - {"kokoro", "minilm_int8", "piper"}))
def test_real_models_need_no_options(name):
    assert onnx_fx.verify(real_models.path(name))


@pytest.mark.slow
def test_a_real_model_with_its_noise_turned_off(cli):
    options = ["--value", "scales=[0,1,0]", "--shape", "input=1x12"]
    assert cli("verify", real_models.path("piper"), *options).code == 0


def test_shapes_and_values(cli):
    for options, inputs in {
        "": {"x": "float32[2, 2]", "b": "float32[2]"},
        "--shape x=5x7": {"x": "float32[5, 7]", "b": "float32[7]"},
        "--shape batch=3 --value b=[4]": {"x": "float32[3, 1]", "b": "float32[1] = 4.0"},
    }.items():
        run = cli("verify", CHAIN, "--json", *options.split())
        assert (run.code, run.data["status"], run.data["inputs"]) == (0, "match", inputs)


def test_every_way_to_give_inputs(tmp_path):
    x, b = np.ones((4, 3)), np.ones(3, np.float32)
    np.savez(tmp_path / "named.npz", b=b, x=x)
    np.savez(tmp_path / "plain.npz", x, b)
    for inputs in ([x, b], {"b": torch.ones(3), "x": x}, *tmp_path.iterdir()):
        result = onnx_fx.verify(io.BytesIO(CHAIN.SerializeToString()), inputs)
        assert result
        assert result.inputs == {"x": "float32[4, 3]", "b": "float32[3]"}


def test_bad_inputs_are_explained(cli, tmp_path):
    np.savez(tmp_path / "short.npz", x=np.ones((1, 1)))
    np.savez(tmp_path / "pickled.npz", x=np.array([None]))
    np.save(tmp_path / "bare.npy", np.ones(3))
    for name, cause in {
        "short.npz": "'b' is missing",
        "pickled.npz": "cannot be read",
        "bare.npy": "not an .npz",
        ".": "has 0 files",
    }.items():
        run = cli("verify", CHAIN, "--inputs", tmp_path / name)
        assert run.code == 2
        assert cause in run.err


def test_a_mismatch_names_the_node(cli):
    break_softsign()
    run = cli("verify", CHAIN)
    assert run.code == 1
    assert "output 'y'" in run.out
    assert "The first node that differs is Softsign 's'" in run.out
    assert not onnx_fx.verify(CHAIN)
    assert onnx_fx.verify(CHAIN, atol=10)


def test_a_node_that_only_magnifies_is_not_blamed():
    model = parse("""g (float[n] x) => (float[n] y) <float k = {1000}> {
        s = Softsign(x)  a = Mul(s, k)  y = Sin(a) }""")
    onnx_fx.op("Softsign")(lambda input: input / (1.0005 + input.abs()))
    result = onnx_fx.verify(model)
    assert (result.status, result.node) == ("mismatch", "Sin 'y'")
    assert "magnifies" in result.reason
    break_softsign()
    assert "magnifies" not in onnx_fx.verify(model).reason


BODIES = {
    "Loop 'y' > body > If 'z' > then_branch > Softsign 's'": """
        g (int64 n, float[3] x) => (float[3] y) <int64 late = {4}, float[3] w = {1, 2, 3}> {
            y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] h) => (bool go, float[3] z) {
                go = Identity(c)  now = Greater(i, late)
                z = If(now) <
                    then_branch = t () => (float[3] s) { a = Add(h, x)  s = Softsign(a) },
                    else_branch = e () => (float[3] a) { a = Mul(h, w) }> }> }""",
    "Scan 'y' > body > Softsign 'z'": """
        g (float[3] h, float[3, t] x) => (float[3] y) {
            y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
                body = b (float[3] u, float[3] r) => (float[3] z) {
                    a = Add(u, r)  z = Softsign(a) }> }""",
    "SequenceMap 'y' > body > Softsign 'z'": """
        g (seq(float[3]) x) => (seq(float[3]) y) {
            y = SequenceMap(x) <body = b (float[3] u) => (float[3] z) { z = Softsign(u) }> }""",
    "Squash 'y' > Softsign 'v'": """
        g (float[3] x) => (float[3] y) { y = local.Squash(x) }
        <domain: "local", opset_import: ["" : 18]> Squash (u) => (v) { v = Softsign(u) }""",
}


@pytest.mark.parametrize("place", BODIES)
def test_the_node_is_found_inside_bodies(place):
    model = parse(BODIES[place])
    assert onnx_fx.verify(model)
    break_softsign()
    assert onnx_fx.verify(model).node == place


def test_a_module_that_fails_is_a_mismatch():
    onnx_fx.op("Softsign")(lambda input: input.reshape(11))
    result = onnx_fx.verify(CHAIN)
    assert result.status == "mismatch"
    assert "Softsign 's'" in result.reason


def test_compiled_results_are_checked_too(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module: lambda *inputs: module(*inputs) + 1)
    result = onnx_fx.verify(CHAIN, compiled=True)
    assert result.status == "mismatch"
    assert "only when compiled" in result.reason


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = local.Warp(x)", "refuses the model"),
        ("s = Constant<value_ints = [7]>()  y = Reshape(x, s)", "refuses the inputs"),
        ("y = RandomUniformLike(x)", "random"),
        ("d = Sub(x, x)  y = Div(d, d)", "NaN"),
        (
            """y = Loop("", go, x) <body = b (int64 i, bool c, float[n] h) => (bool d, float[n] z) {
                d = Identity(c)  z = Neg(h) }>""",
            "did not finish",
        ),
    ],
)
def test_no_comparison_is_not_a_pass(cli, monkeypatch, nodes, cause):
    monkeypatch.setattr(verification, "MAX_LOOP_SECONDS", 0.1)
    onnx_fx.op("Warp", domain="local")(lambda x: x)
    run = cli("verify", parse(f"g (bool go, float[n] x) => (float[m] y) {{ {nodes} }}"), "--json")
    assert (run.code, run.data["status"]) == (4, "inconclusive")
    assert cause in run.data["reason"]


def test_noise_that_is_turned_off_can_be_compared():
    model = parse("g (float[3] x) => (float[3] y) { r = RandomNormalLike(x)  y = Mul(r, x) }")
    before = torch.get_rng_state()
    assert onnx_fx.verify(model, [np.zeros(3)])
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.float32([1]), np.float64([1])),
        (np.float32([1]), np.float32(1)),
        (np.float32([np.nan]), np.float32([1])),
        (np.float32([1e30]), np.float32([np.inf])),
        (np.float32([2e-4]), np.float32([1e-4])),
        (np.int64([2**60 + 1]), np.int64([2**60])),
        (np.array(["a"], object), np.array(["b"], object)),
        ([np.float32(1)], [np.float32(2)]),
        ([], None),
        ({1: 0.5}, {2: 0.5}),
        ({1: 0.5}, {1: 0.6}),
    ],
)
def test_what_counts_as_different(ours, theirs):
    assert compare(ours, theirs, Tolerance()).problem
    assert not compare(theirs, theirs, Tolerance()).problem


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_device_that_is_not_there(cli, command):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    run = cli(command, model, "--device", "cuda:99")
    assert run.code == 3 and "'cuda:99' is not available" in run.err
