"""A loop's values, errors and memory are those of the loop as written, on every route."""

import _thread
import gc
import re
import signal
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import onnx_fx
from onnx_fx.compiler.routes import Route
from onnx_fx.engine.targets import cpu
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.hoisting.schedule import MAX_SOLVED
from tests.support.cases import assert_same
from tests.support.loop_models import LOOPS
from tests.support.loops import as_written, gradients, loops_of, python_calls, sources, taking
from tests.support.models import parse, run_module

T = torch.tensor


@pytest.fixture(params=[Route.KERNEL, Route.COMPILED_STEP], ids=lambda route: route.name)
def route(request, monkeypatch):
    torch.compiler.reset()
    if request.param is Route.COMPILED_STEP:
        monkeypatch.setattr(cpu, "compile", mock.Mock(side_effect=Refused("of this test")))
    return request.param


@torch.no_grad()
def test_each_operation_rounds_and_wraps_by_itself(route):
    module = onnx_fx.load(parse("""
        g (float[T, 8] x, int32[T] n, float[8] s0) => (float[T, 8] y, float[T, 8] z, bool[T] up) {
          s, y, z, up = Scan(s0, x, n) <num_scan_inputs = 2, body = step
              (float[8] a, float[8] r, int32 k)
              => (float[8] o, float[8] root, float[8] lost, bool is) <int32 one = {1}> {
            o = Neg(a)  p = Add(r, a)  rr = Mul(r, r)  pp = Mul(p, p)  d = Sub(rr, pp)
            root = Sqrt(d)  h = Cast<to = 10>(p)  f = Cast<to = 1>(h)  lost = Sub(p, f)
            next = Add(k, one)  is = Greater(next, k)
          }>
        }"""))  # fmt: skip
    inputs = (
        torch.rand(20, 8) * 1000,
        torch.full([20], 2**31 - 1, dtype=torch.int32),
        torch.zeros(8),
    )
    with taking(route):
        actual = torch.compile(module)(*inputs)
    assert_same(actual, as_written(module)(*inputs), rtol=0, atol=0)


@torch.no_grad()
@pytest.mark.usefixtures("two_threads")
def test_a_bad_index_in_a_step_that_is_large_enough_for_threads(route):
    compiled = torch.compile(onnx_fx.load(parse("""
        g (int64[T, K] picks, float[V, 256] table, float[K, 256] s0) => (float[K, 256] s) {
          s = Scan(s0, picks) <num_scan_inputs = 1,
              body = step (float[K, 256] a, int64[K] j) => (float[K, 256] o) {
            [look] r = Gather(table, j)  p = Add(a, r)  o = Tanh(p)
          }>
        }""")))  # fmt: skip
    picks, others = (
        torch.zeros(8, 1024, dtype=torch.long),
        (torch.rand(10, 256), torch.zeros(1024, 256)),
    )
    with taking(route):
        compiled(picks, *others)
    for index in (10, -11):
        picks[6, 3] = index
        with pytest.raises(IndexError, match="Gather 'look'"):
            compiled(picks, *others)


@torch.no_grad()
def test_a_nested_loop_that_runs_past_its_table():
    compiled = torch.compile(onnx_fx.load(parse("""
        g (int64[T] counts, float[V, 4] table, float[4] a0) => (float[4] a) {
          a = Scan(a0, counts) <num_scan_inputs = 1,
              body = outer (float[4] p, int64 k) => (float[4] u) {
            u, rows = Loop(k, , p) <body = inner (int64 j, bool c, float[4] e)
                => (bool go, float[4] e2, float[4] row) {
              go = Identity(c)  [look] row = Gather(table, j)  e2 = Add(e, row)
            }>
          }>
        }""")))  # fmt: skip
    counts, others = torch.full([10], 3), (torch.ones(6, 4), torch.zeros(4))
    with taking(Route.KERNEL):
        assert compiled(counts, *others).tolist() == [30] * 4
    for trips in (7, 10**9, 2**63 - 1):
        counts[6] = trips
        with pytest.raises(IndexError, match="Gather 'look'"):
            compiled(counts, *others)


@torch.no_grad()
def test_ctrl_c_stops_an_endless_loop_inside_another():
    compiled = torch.compile(onnx_fx.load(parse("""
        g (int64 n, float x0, float limit) => (float y) <bool yes = {1}, float one = {1}> {
          y = Loop(n, , x0) <body = outer (int64 i, bool c, float x) => (bool go, float x2) {
            go = Identity(c)
            x2 = Loop(, yes, x) <body = inner (int64 j, bool c2, float z) => (bool go2, float z2) {
              z2 = Add(z, one)  go2 = Less(z2, limit)
            }>
          }>
        }""")))  # fmt: skip
    with taking(Route.KERNEL):
        assert compiled(T(8), T(0.0), T(100.0)) == 107
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(T(8), T(0.0), T(1e9))  # float32 never gets there by adding 1
    signal.signal(signal.SIGINT, before)
    assert compiled(T(2), T(0.0), T(5.0)) == 6


@torch.no_grad()
@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_result_shares_memory(is_compiled):
    module = onnx_fx.load(parse(f"""
        g (float[16, 2] x, float[2] s0)
          => (float[2] last, float[16, 2] a, float[16, 2] b, float[16, 2] c)
        <float[16, 2] table = {{{", ".join(map(str, np.arange(32) + 0.5))}}}, int64 n = {{16}}> {{
          last, a, b, c = Loop(n, , s0) <body = step (int64 i, bool on, float[2] s)
              => (bool go, float[2] s2, float[2] r, float[2] q, float[2] p) {{
            go = Identity(on)  r = Gather(table, i)  q = Gather(x, i)  s2 = Neg(q)  p = Identity(s2)
          }}>
        }}"""))  # fmt: skip
    inputs = torch.rand(16, 2), torch.zeros(2)
    with taking(Route.KERNEL if is_compiled else Route.REARRANGED):
        results = (torch.compile(module) if is_compiled else module)(*inputs)
    tensors = [*results, *inputs, *module.parameters(), *module.buffers()]
    memories = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    assert len(set(memories)) == len(memories)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("update", ["Sqrt(r)", "Max(a, r)"])
def test_gradients_of_an_overwritten_state_and_of_ties(update, is_compiled):
    model = parse(f"""
        g (float[T] x, float s0) => (float s) {{
          s = Scan(s0, x) <num_scan_inputs = 1, body = step (float a, float r) => (float o) {{
            o = {update}
          }}>
        }}""")
    x = np.zeros(20, np.float32)
    x[[2, 5, 19]] = 1
    module, written, inputs = onnx_fx.load(model), as_written(onnx_fx.load(model)), [x, -x[2]]
    actual = gradients(torch.compile(module) if is_compiled else module, module, inputs)
    assert_same(actual, gradients(written, written, inputs), rtol=0, atol=0)
    assert not actual[0].isnan().any()


def test_the_work_of_finding_closed_forms_grows_no_faster_than_the_body():
    def calls(count):
        def each(text, separator=", "):
            return separator.join(
                text.format(i=i, last=f"o{i - 1}" if i else "r") for i in range(count)
            )

        module = onnx_fx.load(parse(f"""
            g (float[T] x, float s) => ({each("float y{i}")}) {{
              {each("y{i}")} = Scan({each("s")}, x) <num_scan_inputs = 1, body = step
                  ({each("float a{i}")}, float r) => ({each("float o{i}")}) {{
                {each("o{i} = Max(a{i}, {last})", " ")}
              }}>
            }}"""))  # fmt: skip
        with taking(Route.REARRANGED):
            return python_calls(module, torch.rand(16), T(0.0))

    assert calls(16 * MAX_SOLVED) < 8 * calls(2 * MAX_SOLVED)


def test_a_body_with_a_random_operator_is_freed():
    module = onnx_fx.load(parse("""
        g (int64 n, float[2] h0) => (float[2] h) {
          h = Loop(n, , h0) <body = step (int64 i, bool on, float[2] a) => (bool go, float[2] o) {
            go = Identity(on)  u = RandomUniformLike(a)  o = Add(a, u)
          }>
        }"""))  # fmt: skip
    module(T(20), torch.zeros(2))
    body = weakref.ref(loops_of(module)[0].body)
    del module
    gc.collect()
    gc.collect()
    assert body() is None


def test_no_text_of_a_file_reaches_the_source():
    model, inputs = LOOPS["beam_search"]
    model = type(model).FromString(model.SerializeToString())
    for graph in (model.graph, model.graph.node[0].attribute[0].g):
        for number, node in enumerate(graph.node):
            node.name = f'*/ marker{number}"\n#error'
    with sources() as built, taking(Route.KERNEL):
        run_module(torch.compile(onnx_fx.load(model)), inputs(5))
    assert not re.search("marker|logits|embed", built[-1])
