"""A release of torch that drops a private name costs a faster route, and no result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import onnx_fx
from onnx_fx._torch import dynamo, lookup, modes, modules, operators

FRAMES = "torch._C._dynamo.eval_frame:set_code_exec_strategy"
EAGER = ("torch:_assert_async", "torch:_check", "torch.fx._symbolic_trace:is_fx_symbolic_tracing")
EAGER += ("torch._C._dynamo.eval_frame:get_eval_frame_callback",)
COMPILED = (
    "torch._C:_is_any_autocast_enabled",
    "torch._dynamo:graph_break",
    "torch.compiler:_is_exporting_flag",
)


@pytest.mark.parametrize(
    ("mode", "warned", "unnoticed"),
    [
        ("eager", EAGER, (FRAMES, "torch:_int_mm", "torch._C._functorch:_add_batch_dim")),
        ("scripted", ("torch.fx.node:_get_qualified_name",), EAGER),
        ("compiled", EAGER + COMPILED, ()),
        ("compiled", (FRAMES,), ()),
    ],
    ids=["eager", "scripted", "compiled", "compiled without skipped frames"],
)
def test_models_run_and_each_name_that_was_missed_warns_once(mode, warned, unnoticed):
    process = subprocess.run(
        [sys.executable, "-m", "tests.portable.reduced_torch", mode, *warned, *unnoticed],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ONNX_FX_STRICT": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    lines = process.stdout.splitlines()
    for name in warned:
        assert sum(name.partition(":")[2] in line for line in lines) == 1, name


@pytest.fixture
def remove(monkeypatch):
    """Delete a name for this test, in which nothing has been looked up yet."""
    monkeypatch.setattr(lookup, "_FOUND", {})
    monkeypatch.setenv("ONNX_FX_STRICT", "0")
    caches = lookup._report, modules._can_see_hooks.__wrapped__
    for cached in caches:
        cached.cache_clear()
    yield monkeypatch.delattr
    for cached in caches:
        cached.cache_clear()


def _in_autocast():
    with torch.autocast("cpu"):
        inside = modes.is_autocast_enabled()
    return inside, modes.is_autocast_enabled()


def _int8_product():
    levels = torch.full([3, 3], -128, dtype=torch.int8)
    product = operators.int8_matmul(levels, levels)
    return product.dtype, product.unique().tolist()


@pytest.mark.parametrize(
    ("name", "ask", "answer"),
    [
        ("torch._C._is_any_autocast_enabled", _in_autocast, (True, False)),
        ("torch._int_mm", _int8_product, (torch.int32, [3 * 128 * 128])),
        ("torch.autograd.forward_ad._current_level", modes.may_use_forward_ad, True),
        ("torch._C._are_functorch_transforms_active", modes.may_be_transformed, True),
        ("torch._C._ForceDispatchKeyGuard", modes.ordinary_dispatch, None),
        ("torch._C._dynamo.eval_frame.get_eval_frame_callback", dynamo.eval_frame_callback, None),
        ("torch._dynamo.eval_frame.innermost_backend", lambda: dynamo.is_inductor(None), False),
        (
            "torch.nn.modules.module._global_forward_hooks",
            lambda: modules.has_hooks(nn.ReLU()),
            True,
        ),
    ],
    ids=lambda value: value.rpartition(".")[2] if isinstance(value, str) else "",
)
def test_a_question_gets_the_cautious_answer(name, ask, answer, remove):
    remove(name)
    with pytest.warns(RuntimeWarning, match=name.rpartition(".")[2]):
        assert ask() == answer


def test_a_graph_becomes_a_function_without_the_help_of_fx(remove):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.neg, (graph.placeholder("x"),)))
    remove("torch.fx.graph_module._forward_from_src")
    with pytest.warns(RuntimeWarning, match="_forward_from_src"):
        assert modules.function_of(graph)(None, torch.ones(())) == -1


def test_strict_mode_raises(remove, monkeypatch):
    remove("torch._check")
    monkeypatch.setenv("ONNX_FX_STRICT", "1")
    with pytest.raises(LookupError, match="torch:_check is missing"):
        operators.check(True)


def test_an_export_is_refused_by_name(module, remove, tmp_path):
    remove("torch.utils._pytree.tree_flatten_with_path")
    with pytest.raises(onnx_fx.UnsupportedError, match="needs torch.utils._pytree:tree_flatten"):
        onnx_fx.export(nn.Sequential(module), (torch.ones(1),), tmp_path / "model.onnx")
