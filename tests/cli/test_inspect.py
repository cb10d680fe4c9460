import pytest

from tests.support.cases import CASES, model_path
from tests.support.models import parse


def loop(step, count="n", before=""):
    return parse(f"""g (int64 n, float[3] x) => (float[3] y) {{
        {before}
        y = Loop({count}, "", x) <body = b (int64 i, bool c, float[3] h) => (bool go, float[3] z) {{
            go = Identity(c)
            {step}
        }}>
    }}""")


def only_loop(cli, model, *options):
    run = cli("inspect", model, "--json", *options)
    assert run.code == 0
    (entry,) = run.data["control_flow"]
    return entry


def test_the_report(cli):
    path = model_path("exported/torchscript_nested_loops_if")
    data = cli("inspect", path, "--json").data
    assert [(x["name"], x["dtype"], x["shape"]) for x in data["inputs"]] == [
        ("x", "float", ["steps", "batch", 8])
    ]
    assert (data["parameters"], data["parameter_elements"]) == ({"weights": [3, 8, 8]}, 192)
    (outer,) = data["control_flow"]
    (inner,) = outer["bodies"]["body"]["control_flow"]
    (branch,) = inner["bodies"]["body"]["control_flow"]
    assert set(branch["bodies"]) == {"then_branch", "else_branch"}
    assert outer["fast_path"] and inner["fast_path"]
    text = cli("inspect", path).out
    assert all(part in text for part in ("float[steps, batch, 8]", "  fast path:", branch["node"]))


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("bench/")])
def test_the_benchmark_loops_are_fast(cli, case):
    entries = cli("inspect", model_path(case), "--json").data["control_flow"]
    assert {entry["fast_path"] for entry in entries if "fast_path" in entry} == {True}


def test_a_slow_loop_says_why(cli):
    entry = only_loop(
        cli, loop('m = Einsum<equation = "i,j->ij">(h, h)  d = Det(m)  z = Add(h, d)')
    )
    assert (entry["route"], entry["graph_break"]) == ("a compiled step, repeated", None)
    assert "not one kernel, as kernels have no aten::_linalg_det" in entry["reason"]
    entry = only_loop(cli, loop("r = RandomNormalLike(h)  z = Add(h, r)"))
    assert entry["fast_path"] is False
    assert "RandomNormalLike 'r' is random" in entry["graph_break"]
    assert entry["graph_break"] in entry["reason"]


def test_an_impure_branch_breaks_the_graph(cli):
    model = parse("""g (bool c, float[3] x) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] a) { a = RandomNormalLike(x) },
                   else_branch = e () => (float[3] b) { b = Neg(x) }>
    }""")
    assert "breaks the compiled graph: If 'y' > then_branch" in cli("inspect", model).out


def test_too_few_trips(cli):
    assert only_loop(cli, loop("z = Tanh(h)"))["fast_path"] is True
    assert only_loop(cli, loop("z = Tanh(h)"), "--value", "n=1")["route"] == "one kernel"
    entry = only_loop(cli, loop("z = Tanh(h)"), "--value", "n=0")
    assert entry["fast_path"] is None
    assert "trips" in entry["reason"]


@pytest.mark.parametrize("step", ["z = Tanh(h)", "z = Add(h, x)"])
@pytest.mark.parametrize("count", ['""', "n"])
def test_a_loop_that_never_ends(cli, step, count):
    assert only_loop(cli, loop(step, count), "--value", f"n={2**62}")["fast_path"] is True


def test_a_loop_around_one_that_never_ends(cli):
    inner = """z = Loop("", "", h) <body = d (int64 j, bool e, float[3] u) => (bool f, float[3] v) {
        f = Identity(e)  v = Tanh(u) }>"""
    entry = only_loop(cli, loop(inner))
    assert entry["fast_path"] is None
    assert "never end" in entry["reason"]


def test_a_loop_that_is_not_reached(cli):
    model = parse("""g (bool c, int64 n, float[3] x) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] a) { a = Neg(x) },
                   else_branch = e () => (float[3] b) {
            b = Loop(n, "", x) <body = d (int64 i, bool k, float[3] u) => (bool f, float[3] v) {
                f = Identity(k)  v = Tanh(u) }> }>
    }""")
    assert "do not reach it" in cli("inspect", model).out
    assert "  fast path:" in cli("inspect", model, "--value", "c=false").out


def test_inputs_on_which_the_model_fails(cli):
    before = "s = Constant<value_ints = [7]>()  r = Reshape(x, s)  m = ReduceSum(r)"
    model = loop("z = Add(h, m)", before=before)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "k"
    entry = only_loop(cli, model)
    assert entry["fast_path"] is None
    assert "fails on these inputs: Reshape 'r'" in entry["reason"]


def test_inputs_that_cannot_be_generated(cli):
    model = loop("z = Tanh(h)")
    model.graph.input.extend(parse("g (map(int64, float) m) => () {}").graph.input)
    assert "cannot be generated" in only_loop(cli, model)["reason"]


def test_an_unsupported_model_still_gets_its_report(cli):
    run = cli("inspect", loop("w = local.Warp(h)  z = local.Weft(w)"), "--json")
    assert run.code == 3
    assert [line.split()[0] for line in run.data["unsupported"]] == ["local::Warp", "local::Weft"]
    assert [port["name"] for port in run.data["inputs"]] == ["n", "x"]
    assert run.data["control_flow"][0]["node"] == "Loop 'y'"


def test_a_future_opset_still_gets_its_report(cli):
    run = cli("inspect", parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=99))
    assert run.code == 3
    assert all(part in run.out for part in ("ai.onnx 99", "float[2]", "upgrade"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_case(cli, case):
    assert cli("inspect", model_path(case)).code == 0
