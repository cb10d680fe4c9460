"""A model as several programs, and as one operator in the user's own compiled code."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.routes import Route
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.loops import sources, taking
from tests.support.models import run_module, run_onnxruntime, with_weights

floats = Draw().floats


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def around(middle="Relu(a)"):
    text = f"""g (float[n, 4, 4] x) => (float[n, 4, 4] y) {{
        a = MatMul(x, u)  b = {middle}  c = Mul(a, b)  d = MatMul(c, v)  e = Tanh(d)
        y = MatMul(e, w)
    }}"""
    weights = {name: floats(4, 4) / 2 for name in "uvw"}
    return onnx_fx.load(with_weights(text, **weights))


def linears(module):
    return [x for x in module.modules() if isinstance(x, nn.Linear)]


def check(run, module, rows=3):
    x = torch.randn(rows, 4, 4)
    torch.testing.assert_close(run(x), module(x), rtol=1e-4, atol=1e-4)


def test_an_operator_without_a_rule_runs_between_two_programs():
    module = around("com.microsoft.Inverse(a)")
    compiled = torch.compile(module)
    with taking(Route.PARTS) as records, sources() as built:
        check(compiled, module)
        check(compiled, module)
    assert len(built) == 2 and "Inverse" in str(records[0])


def test_a_hook_runs_once_between_programs_and_may_edit_what_follows():
    module, calls = around(), []
    _, middle, last = linears(module)

    def hook(*_):
        calls.append(None)
        last.bias = nn.Parameter(torch.full([4], float(len(calls))))

    compiled, x = torch.compile(module), torch.randn(3, 4, 4)
    plain = compiled(x)
    with middle.register_forward_hook(hook), taking(Route.PARTS):
        for count in 1, 2, 3:
            torch.testing.assert_close(compiled(x), plain + count)
    with taking(Route.KERNEL):
        check(compiled, module)


def test_a_hook_that_raises_has_run_once():
    module, calls = around(), []
    linears(module)[1].register_forward_hook(lambda *_: calls.append(None) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.compile(module)(torch.randn(3, 4, 4))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.functional, "linear"), (nn.Linear, "forward"), (torch, "tanh")]
)
def test_a_patch_that_comes_after_the_first_calls_is_run(monkeypatch, owner, name):
    module = around()
    type(module)._forward_to_compile = torch.compiler.disable(lambda self, x: self.forward(x))
    compiled, original = torch.compile(module), getattr(owner, name)
    for _ in range(3):
        check(compiled, module)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) + 1)
    with routes.recording() as records:
        check(compiled, module)
    assert records[-1].route is not Route.KERNEL


def test_eager_mode_builds_nothing():
    with sources() as built:
        around()(torch.randn(3, 4, 4))
    assert not built


def test_a_compiled_model_is_freed():
    module = around()
    for _ in range(3):
        check(torch.compile(module), module)
    weight = weakref.ref(linears(module)[0].weight)
    del module
    gc.collect()
    assert weight() is None


@pytest.mark.every_torch
@pytest.mark.parametrize("fullgraph", [False, True])
def test_in_the_users_own_code_it_is_one_operator(fullgraph):
    module = around()
    compiled = torch.compile(lambda x: module(x), fullgraph=fullgraph)
    with taking(Route.KERNEL):
        for rows in 3, 5, 7:
            check(compiled, module, rows)
        linears(module)[0].weight.mul_(2)
        check(compiled, module)
        linears(module)[1].bias = nn.Parameter(torch.randn(4))
        check(compiled, module)


def _with_selections(count, between):
    steps = "".join(
        f"""above{i} = Greater(x{i}, zero)
        found{i} = NonZero(above{i})
        places{i} = Transpose(found{i})
        picked{i} = GatherND(x{i}, places{i})
        sum{i} = ReduceMean(picked{i})
        less{i} = Sub(x{i}, sum{i})
        x{i + 1} = {between.format(f"less{i}")}
        """
        for i in range(count)
    )
    text = f"g (float[n, 4] x0) => (float[n, 4] y) {{ {steps} y = Add(x{count}, x0) }}"
    return with_weights(text, zero=np.float32(0), w=floats(4, 4))


@pytest.mark.parametrize(
    ("count", "between", "fullgraph", "graphs"),
    [(12, "Neg({})", False, 2), (3, "MatMul({}, w)", False, 4), (3, "Neg({})", True, 1)],
)
def test_only_heavy_work_between_breaks_gets_a_graph(count, between, fullgraph, graphs):
    model, counter, feeds = _with_selections(count, between), CompileCounter(), [floats(9, 4)]
    compiled = torch.compile(onnx_fx.load(model), backend=counter, fullgraph=fullgraph)
    assert_same(run_module(compiled, feeds), run_onnxruntime(model, feeds))
    assert counter.frame_count == graphs


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 3, 3), "pads = [1, 1, 1, 1, 1, 1], group = 1"),
        ((2, 3, 1), "strides = [2, 1, 2], dilations = [3, 1, 1], pads = [2,0,1,1,1,0], group = 2"),
        ((1, 1, 1), "group = 1"),
    ],
)
def test_a_convolution_of_volumes_is_one_of_slices(kernel, options):
    text = f"g (float[n, 8, d, h, w] x) => (float[n, 6, a, b, c] y) {{ y = Conv<{options}>(x, f) }}"
    model = with_weights(text, f=floats(6, 8 // int(options[-1]), *kernel))
    compiled = torch.compile(onnx_fx.load(model))
    for shape in (2, 8, 5, 9, 12), (3, 8, 7, 6, 17), (1, 8, 4, 5, 3):
        with taking(Route.KERNEL):
            actual = run_module(compiled, x := [floats(*shape)])
        assert_same(actual, run_onnxruntime(model, x), atol=1e-4)
