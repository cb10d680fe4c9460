"""Functions, scopes, domains, schemas and cutting."""

import numpy as np
import pytest
import torch
from onnx import helper

import onnx_fx
from onnx_fx.common import graphs
from onnx_fx.frontend.read import read
from onnx_fx.frontend.read.external import stored_tensors
from tests.support.models import check_model, parse

X = torch.tensor([1.0, -2.0])
FEEDS = {"x": X.numpy()}
YES = {**FEEDS, "c": np.array(True)}
MAIN = "g(float[2] x) => (float[2] y)"
BRANCHING = "g(float[2] x, bool c) => (float[2] y)"
OTHERWISE = "else_branch = e() => (float[2] o) { o = Abs(x) }"


def function(text, opset=18, header=""):
    return f'<domain: "local", {header} opset_import: ["" : {opset}, "local" : 1]> {text}\n'


def test_attributes_defaults_and_nested_calls():
    inner = "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    outer = "Twice <s> (a) => (b) { t = local.Leak <slope: float = @s> (a)  b = local.Leak(t) }"
    main = MAIN + "{ t = local.Twice <s = 3.0> (x)  y = local.Twice(t) }"
    assert onnx_fx.load(parse(main + function(inner) + function(outer)))(X).tolist() == [1, -0.75]


def test_calls_in_bodies_and_attributes_that_reach_into_bodies():
    pick = """Pick <v> (x, c) => (b) { b = If(c) <
        then_branch = t() => (r) { k = Constant <value_floats: floats = @v> ()  r = Add(x, k) },
        else_branch = e() => (o) { o = Abs(x) }> }"""
    then = "then_branch = t() => (float[2] r) { r = local.Pick <v = [1.0, 5.0]> (x, c) }"
    check_model(parse(f"{BRANCHING} {{ y = If(c) <{then}, {OTHERWISE}> }}" + function(pick)), YES)


def test_a_graph_passed_to_a_function_reads_the_callers_values():
    run = """Run <branch> (x, c) => (b) { b = If(c) <then_branch: graph = @branch,
        else_branch = e() => (o) { o = Abs(x) }> }"""
    call = "n = Neg(x)  y = local.Run <branch = t() => (r) { r = Add(x, x) }> (n, c)"
    module = onnx_fx.load(parse(f"{BRANCHING} {{ {call} }}" + function(run)))
    assert module(X, torch.tensor(True)).tolist() == [2, -4]


def test_overloads():
    first = function("F(a) => (b) { b = Neg(a) }", header='overload: "one",')
    second = function("F(a) => (b) { b = Add(a, a) }", header='overload: "two",')
    model = parse(MAIN + "{ t = local.F:one(x)  y = local.F:two(t) }" + first + second)
    assert onnx_fx.load(model)(X).tolist() == [-2, 4]


def test_a_function_keeps_its_own_opset():
    old = function("F(a) => (b) { b = Softmax <axis = 0> (a) }", opset=11)
    module = onnx_fx.load(parse("g(float[2, 2] x) => (float[2, 2] y) { y = local.F(x) }" + old))
    assert module(torch.zeros(2, 2)).unique().tolist() == [0.25]


def test_omitted_inputs_and_outputs_that_repeat_a_value():
    clip = function("F(a, low) => (b, b, a, unused) { b = Clip(a, low)  unused = Neg(a) }")
    main = "g(float[2] x) => (p, q, r) { n = Neg(x)  p, q, r = local.F(n) }"
    module = onnx_fx.load(parse(main + clip))
    assert module.output_names == ["p", "q", "r"]
    assert [y.tolist() for y in module(X)] == [[-1, 2]] * 3


def test_a_supplied_operator_comes_before_a_function():
    onnx_fx.op("F", domain="local")(torch.abs)
    model = parse(MAIN + "{ y = local.F(x) }" + function("F(a) => (b) { b = Neg(a) }"))
    assert onnx_fx.load(model)(X).tolist() == [1, 2]


def test_tensors_keep_their_identity_and_nodes_their_names():
    scale = "F(a) => (b) { w = Constant <value_floats = [2.0, 3.0]> ()  [mul] b = Mul(a, w) }"
    main = "<float[2] v = {1, 2}> { [first] t = local.F(v)  [second] u = local.F(x) y = Add(t, u) }"
    original, model = read(parse(MAIN + main + function(scale)), None)
    used = [value.const_value for value in model.graph.initializers.values()]
    assert len(used) == 3
    assert set(map(id, used)) == set(map(id, stored_tensors(original)))
    assert [node.name for node in model.graph] == ["first/mul", "second/mul", ""]
    assert graphs.place(model.graph[1]) == "F 'second' > Mul 'mul'"


def test_call_depth_is_limited():
    chain = "".join(function(f"F{i}(a) => (b) {{ b = local.F{i + 1}(a) }}") for i in range(2000))
    with pytest.raises(onnx_fx.UnsupportedError, match="levels deep"):
        onnx_fx.load(parse(MAIN + "{ y = local.F0(x) }" + chain))


def test_nesting_is_limited_after_inlining():
    text = """F{0}(x, c) => (b) {{ b = If(c) <then_branch = t() => (r) {{ r = local.F{1}(x, c) }},
        else_branch = e() => (o) {{ o = Abs(x) }}> }}"""
    chain = "".join(function(text.format(i, i + 1)) for i in range(40))
    with pytest.raises(onnx_fx.UnsupportedError, match="nested more than"):
        onnx_fx.load(parse(BRANCHING + "{ y = local.F0(x, c) }" + chain))


SHADOWING = "then_branch = t() => (float[2] r) <float[2] w = {5, 6}> { r = Add(x, w) }"


@pytest.mark.parametrize(
    "text",
    [
        f"{{ w = Neg(x)  t = If(c) <{SHADOWING}, {OTHERWISE}>  y = Mul(t, w) }}",
        f"<float[2] w = {{3, 4}}> {{ t = If(c) <{SHADOWING}, {OTHERWISE}>  y = Mul(t, w) }}",
        f"<float[2] w = {{3, 4}}> {{ y = If(c) <{SHADOWING}, {OTHERWISE}> }}",
    ],
    ids=["result", "initializer", "unused_initializer"],
)
@pytest.mark.parametrize("otherwise", ["Abs(x)", "Abs(w)"])
def test_a_bodys_initializer_with_an_outer_name(text, otherwise):
    check_model(parse(BRANCHING + text.replace("Abs(x)", otherwise)), YES)


def test_the_outer_graph_may_reuse_a_bodys_name_later():
    nodes = f"t = If(c) <{SHADOWING}, {OTHERWISE}>  w = Neg(t)  r = Neg(w)  y = Mul(r, w)"
    check_model(parse(f"{BRANCHING} {{ {nodes} }}"), YES)


def test_a_bodys_input_hides_an_outer_value():
    body = (
        "b(int64 i, bool c, float[2] x) => (bool d, float[2] z) { d = Identity(c) z = Add(x, x) }"
    )
    check_model(parse(f'{MAIN} <int64 n = {{3}}> {{ y = Loop(n, "", x) <body = {body}> }}'), FEEDS)


def test_a_body_may_return_an_outer_value_that_comes_later():
    text = f"{{ y = If(c) <then_branch = t() => (float[2] n) {{}}, {OTHERWISE}>  n = Neg(x) }}"
    assert onnx_fx.load(parse(BRANCHING + text))(X, torch.tensor(True)).tolist() == [-1, 2]


def test_the_default_domain_by_its_long_name():
    model = parse(MAIN + "{ y = Neg(x) }")
    model.graph.node[0].domain = model.opset_import[0].domain = "ai.onnx"
    assert onnx_fx.load(model)(X).tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ('y = onnx_fx.Weight <path = "training"> ()', "reserved domain"),
        ("y = Add(x)", "Add 'y'.*1 inputs"),
        ('y = Add(x, "")', "'B' is required"),
        ("y, z = Neg(x)", "2 outputs"),
        ("y = Concat(x, x)", "'axis' is required"),
        ("y = Elu <alpha = 1> (x)", "'alpha' must be FLOAT"),
        ("y = Elu <alpha = 1.0, alpha = 2.0> (x)", "'alpha' is defined 2 times"),
        ("y = Elu <alpha: float = @a> (x)", "outside any function"),
        ("n = Shape(x)  y = Add(x, n)", "one type, not FLOAT and INT64"),
        ("y = Reshape(x, x)", "'shape' takes integers, not floats"),
        ("s = SequenceConstruct(x)  y = Neg(s)", "not a sequence"),
        ("y = Cast <to = 99> (x)", "to=99 is not an element type"),
        (
            "o = Optional <type: type_proto = bool> ()"
            f"y = If(o) <then_branch = t() => (x) {{}}, {OTHERWISE}>",
            "empty optional",
        ),
        ("y = Unsqueeze <axes = 1.0> (x, x)", "'axes' must be INTS"),
        ("y = Constant()", "needs one attribute"),
        ("x = Neg(x)  y = Neg(x)", "'x' is defined 2 times"),
        (f"y = If(x) <then_branch = t() => (x, x) {{}}, {OTHERWISE}>", "then_branch has"),
    ],
)
def test_invalid_nodes(nodes, cause):
    with pytest.raises(onnx_fx.ModelError, match=cause):
        onnx_fx.load(parse(f"{MAIN} {{ {nodes} }}"))


def test_the_default_opset_must_be_imported():
    model = helper.make_model(parse(MAIN + "{ y = Neg(x) }").graph, opset_imports=[])
    with pytest.raises(onnx_fx.ModelError, match="imports no valid opset"):
        onnx_fx.load(model)


HEAD = """g(float[2] x, float[2] z) => (float[2] y) <float[2] w = {3, 4}, float[2] v = {5, 6}> {
    hidden = Mul(x, w)  t = local.Unknown(hidden, v)  y = Add(t, z) }"""


def test_cutting_drops_what_is_not_needed():
    module = onnx_fx.load(parse(HEAD), outputs=["hidden", "x", "hidden"])
    assert (module.input_names, module.output_names) == (["x"], ["hidden", "x", "hidden"])
    assert [y.tolist() for y in module(X)] == [[3, -8], [1, -2], [3, -8]]
    assert len(list(module.parameters())) == 1


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [(["hiden"], "similar names are.*hidden"), ("hidden", "must be a list"), ([], "one or more")],
)
def test_wrong_outputs(outputs, cause):
    with pytest.raises(onnx_fx.InputError, match=cause):
        onnx_fx.load(parse(HEAD), outputs=outputs)


def test_a_value_in_a_body_cannot_be_an_output():
    model = parse(f"{BRANCHING} {{ y = If(c) <{SHADOWING}, {OTHERWISE}> }}")
    with pytest.raises(onnx_fx.InputError, match="inside a body"):
        onnx_fx.load(model, outputs=["r"])
