"""Loops and branches as one operator in dynamo's graph."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import onnx_fx
from tests.support.cases import assert_same, to_torch
from tests.support.loop_models import LOOPS
from tests.support.loops import gradients
from tests.support.models import parse, run_module, run_onnxruntime

MODEL, INPUTS = LOOPS["torchscript_lstm_cell_loop"]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def _first_linear(module):
    return next(pair for pair in module.named_modules() if isinstance(pair[1], nn.Linear))


def test_the_graph_does_not_depend_on_the_trip_count():
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(onnx_fx.load(MODEL), backend=counter, fullgraph=True)
    for steps in (3, 4, 50, 200):
        assert_same(run_module(compiled, INPUTS(steps)), run_onnxruntime(MODEL, INPUTS(steps)))
    assert counter.frame_count == 2
    assert counter.op_count < 20


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "name", ["torchscript_nested_loops_if", "dynamo_while_sinkhorn", "torchscript_crf_viterbi"]
)
def test_gradients_match_eager_ones(name, fullgraph):
    model, inputs = LOOPS[name]
    module = onnx_fx.load(model)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=fullgraph)
    assert_same(gradients(compiled, module, inputs(6)), gradients(module, module, inputs(6)))


def test_a_replaced_layer_runs_after_compiling():
    module = onnx_fx.load(MODEL)
    compiled = torch.compile(module, backend="eager")
    before = run_module(compiled, INPUTS(5))
    name, layer = _first_linear(module)
    module.set_submodule(name, nn.Sequential(layer, nn.ReLU()))
    after = run_module(compiled, INPUTS(5))
    assert_same(after, run_module(module, INPUTS(5)))
    assert not torch.allclose(after[0], before[0])


def test_hooks_fire_at_every_step():
    module, calls = onnx_fx.load(MODEL), []
    _first_linear(module)[1].register_forward_hook(lambda *_: calls.append(1))
    run_module(torch.compile(module, backend="eager"), INPUTS(20))
    assert len(calls) == 20


def test_autocast_reaches_into_the_loop():
    module = onnx_fx.load(MODEL)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = run_module(torch.compile(module, backend="aot_eager"), INPUTS(20))
        assert_same(compiled, run_module(module, INPUTS(20)), rtol=0, atol=0)
    assert not torch.equal(compiled[0], run_module(module, INPUTS(20))[0])


@pytest.mark.parametrize("name", ["masked_lstm", "torchscript_selective_scan", "causal_pooling"])
def test_no_tensor_is_made_on_a_fixed_device(name):
    model, inputs = LOOPS[name]
    module, given = onnx_fx.load(model).to("meta"), [x.to("meta") for x in to_torch(inputs(20))]
    expected = [y.shape for y in run_onnxruntime(model, inputs(20))]
    for run in (module, torch.compile(module, backend="aot_eager")):
        results = run(*given)
        results = results if isinstance(results, tuple) else [results]
        assert [(y.device.type, y.shape) for y in results] == [("meta", s) for s in expected]


def test_a_sequence_of_any_length_is_returned_by_the_same_graphs():
    model = parse("""
        g (float[T, 2] x) => (seq(float[2]) rows) {
          steps = Shape<end = 1>(x)  none = SequenceEmpty()
          rows = Loop(steps, , none) <body = step (int64 t, bool on, seq(float[2]) before)
              => (bool go, seq(float[2]) after) {
            go = Identity(on)  xt = Gather(x, t)  row = Neg(xt)  after = SequenceInsert(before, row)
          }>
        }""")
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(onnx_fx.load(model), backend=counter)
    for steps in (40, 3, 4, 50, 200):
        x = torch.randn(steps, 2)
        assert_same(compiled(x), list(-x))
    assert counter.frame_count == 2
    assert counter.op_count < 20


@pytest.mark.parametrize(("length", "compiled_nodes"), [(2, 0), (30, 30)])
def test_a_large_branch_on_data_is_compiled(length, compiled_nodes):
    chain = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(length))
    model = parse(f"""
        g (float[2] v0, bool c) => (float[2] y) {{
          y = If(c) <then_branch = a () => (float[2] v{length}) {{ {chain} }},
                     else_branch = b () => (float[2] other) {{ other = Neg(v0) }}>
        }}""")
    counter, module = CompileCounterWithBackend("eager"), onnx_fx.load(model)
    inputs = torch.ones(2), torch.tensor(True)
    assert_same(torch.compile(module, backend=counter)(*inputs), module(*inputs))
    targets = [node.target for graph in counter.graphs for node in graph.graph.nodes]
    assert targets.count(torch.sin) == compiled_nodes


def test_with_fullgraph_a_loop_with_a_layer_of_the_users_is_unrolled():
    class Halved(torch.nn.Module):
        def forward(self, x):
            return x / 2

    model, inputs = LOOPS["torchscript_lstm_cell_loop"]
    module = onnx_fx.load(model)
    name = next(name for name, x in module.named_modules() if isinstance(x, torch.nn.Linear))
    module.set_submodule(name, torch.nn.Sequential(module.get_submodule(name), Halved()))
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same(run_module(compiled, inputs(3)), run_module(module, inputs(3)))


def test_no_graph_break_is_asked_for_inside_torchs_scan():
    from torch._higher_order_ops.scan import scan

    def chain(name, op):
        steps = " ".join(f"{name}{i + 1} = {op}({name}{i})" for i in range(20))
        return f"{name} () => (float[4] {name}20) {{ {name}0 = Neg(x) {steps} }}"

    branches = f"then_branch = {chain('p', 'Tanh')}, else_branch = {chain('q', 'Sin')}"
    module = onnx_fx.load(
        parse(f"g (float[4] x, bool c) => (float[4] y) {{ y = If(c) <{branches}> }}")
    )
    flag, rows = torch.tensor(True), torch.randn(3, 4)

    def step(state, row):
        return state.clone(), module(row, flag).clone()

    with torch.no_grad():
        actual = torch.compile(lambda: scan(step, torch.zeros(4), rows)[1], backend="eager")()
    torch.testing.assert_close(actual, torch.stack([module(row, flag) for row in rows]))
