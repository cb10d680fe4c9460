"""`torch.compile`'s controls mean for programs what they mean for dynamo's graphs."""

import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.routes import Route
from tests.support.arrays import Draw
from tests.support.loops import sources, taking
from tests.support.models import with_weights

pytestmark = pytest.mark.every_torch


@pytest.fixture
def module():
    torch.compiler.reset()
    text = "g (float[n, 8] x) => (float[n, 4] y) { z = MatMul(x, w)  y = Tanh(z) }"
    with torch.no_grad():
        yield onnx_fx.load(with_weights(text, w=Draw().floats(8, 4)))


def check(compiled, module, rows):
    x = torch.randn(rows, 8)
    torch.testing.assert_close(compiled(x), module(x))


@pytest.mark.parametrize(("dynamic", "programs"), [(None, 2), (True, 1), (False, 3)])
def test_dynamic(module, dynamic, programs):
    compiled = torch.compile(module, dynamic=dynamic)
    with sources() as built, taking(Route.KERNEL):
        for rows in 3, 5, 7, 3:
            check(compiled, module, rows)
    assert len(built) == programs


def test_a_marked_axis_varies_from_the_first_call(module):
    compiled, x = torch.compile(module), torch.randn(3, 8)
    torch._dynamo.mark_dynamic(x, 0)
    with sources() as built:
        compiled(x)
        check(compiled, module, 5)
    assert len(built) == 1


@pytest.mark.parametrize("stance", ["force_eager", "eager_on_recompile"])
def test_a_stance_that_builds_nothing(module, stance):
    compiled = torch.compile(module)
    check(compiled, module, 3)
    with torch.compiler.set_stance(stance), sources() as built, routes.recording() as records:
        check(compiled, module, 5)
        check(compiled, module, 3)
    assert not built
    assert [x.route for x in records].count(Route.KERNEL) == (stance != "force_eager")


def test_eager_then_compile(module):
    compiled = torch.compile(module)
    with torch.compiler.set_stance("eager_then_compile"), sources() as built:
        check(compiled, module, 3)
        assert not built
        check(compiled, module, 3)
        assert len(built) == 1


@pytest.mark.parametrize("is_stance", [False, True])
def test_a_forbidden_recompile_raises(module, is_stance):
    compiled = torch.compile(module)
    check(compiled, module, 3)
    with (
        torch.compiler.set_stance("fail_on_recompile")
        if is_stance
        else torch._dynamo.config.patch(error_on_recompile=True)
    ):
        check(compiled, module, 3)
        with pytest.raises(RuntimeError, match="no program of the ONNX model serves this call"):
            compiled(torch.randn(5, 8))
    check(compiled, module, 5)


def test_reset_forgets_the_programs(module):
    compiled = torch.compile(module)
    for _ in range(3):
        check(compiled, module, 3)
    torch.compiler.reset()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError):
        compiled(torch.randn(3, 8))


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"options": {"freezing": True}}])
def test_with_a_mode_or_options_inductor_gets_the_model(module, monkeypatch, options):
    graphs = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx",
        lambda graph, *_, **__: graphs.append(graph) or graph,
    )
    with sources() as built:
        check(torch.compile(module, **options), module, 3)
    assert not built and "tanh" in graphs[0].code


def test_the_profiler_shows_a_program_and_all_of_eager_mode(module):
    compiled, x = torch.compile(module), torch.randn(3, 8)
    for run, name in (compiled, "onnx_fx::program"), (module, "aten::tanh"):
        for _ in range(3):
            run(x)
        with torch.profiler.profile() as profile:
            run(x)
        assert any(event.name.startswith(name) for event in profile.events())
