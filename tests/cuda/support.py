"""Models for the tests of the GPU's routes."""

import gc
import inspect

import numpy as np
import torch
from onnx import numpy_helper

from onnx_fx import backend
from onnx_fx.ops.quantisation.blockwise import dequantise_blocks
from tests.support.cases import CASES, data_sets, model_path
from tests.support.loop_models import floats
from tests.support.models import parse
from tests.support.node_suite import as_numpy, check_outputs

BENCHMARKS = [case.removeprefix("bench/") for case in CASES if case.startswith("bench/")]


def benchmark(name, steps=None, batch=None):
    """A benchmark's model and its inputs, cut to so many steps, with the first row repeated."""
    inputs = data_sets(f"bench/{name}")[0][0]
    if steps is not None:
        first = np.s_[:2, :steps] if name == "keras_rnn_loop" else np.s_[:steps]
        inputs = [x[first] if x.ndim == 3 else x if x.ndim else np.array(steps) for x in inputs]
    if batch is not None:
        axis = lambda x: int(x.ndim == 3 and name != "keras_rnn_loop")  # noqa: E731
        inputs = [x.take([0] * batch, axis(x)) if x.ndim else x for x in inputs]
    return model_path(f"bench/{name}"), inputs


def failure(case, device):
    """Why a node test fails on a device, or None."""
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            check_outputs(case, prepared.run(as_numpy(inputs)), expected)
    except Exception as error:
        return repr(error)[:300]
    return None


def forget_compiled_models():
    """Python 3.12.3 keeps the classes that dynamo has looked at, and each model has its own."""
    torch.compiler.reset()
    if cache := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):
        cache.cache_clear()
    gc.collect()


def wide_rnn(width, steps, batch):
    """A model whose step holds a Linear layer, and its inputs."""
    model = parse(f"""
        g (float[T, B, {width}] x, float[B, {width}] h0) => (float[B, {width}] h) {{
          h = Scan(h0, x) <num_scan_inputs = 1,
              body = step (float[B, {width}] a, float[B, {width}] r) => (float[B, {width}] b) {{
            p = MatMul(a, w)  q = Add(p, r)  b = Tanh(q)
          }}>
        }}""")
    weight = floats(width, width) / np.float32(2 * width**0.5)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model, [floats(steps, batch, width), floats(batch, width)]


# Rows, depth, bits, the size of a block, and the types of the floats and of the zero points.
PACKED = [
    (1, 576, 4, 32, torch.float32, None),
    (3, 300, 4, 128, torch.float16, torch.uint8),
    (8, 37, 8, 16, torch.bfloat16, torch.bfloat16),
    (2, 1100, 2, 16, torch.float32, torch.uint8),
]


def packed_operands(rows, depth, bits, block, dtype, zero_dtype, device="cpu"):
    """`x`, and the arguments of a `PackedWeight` of seven columns. One scale is tiny."""
    torch.manual_seed(0)
    blocks = -(-depth // block)
    levels = torch.randint(256, [7, blocks, block * bits // 8], dtype=torch.uint8)
    scales, zeros = torch.randn(7, blocks).to(dtype), None
    scales[3] *= 1e-5
    if zero_dtype == torch.uint8:
        zeros = torch.randint(256, [7, -(-blocks * bits // 8)], dtype=zero_dtype).to(device)
    elif zero_dtype:
        zeros = (torch.rand(7, blocks) * 2**bits).to(device, zero_dtype)
    x = torch.randn(depth, 1, rows).to(device, dtype).permute(2, 1, 0)
    return x, (levels.to(device), scales.to(device), zeros, None, 7, depth, block, bits)


def assert_packed_product(y, x, operands):
    weight = dequantise_blocks(*operands[:4], *operands[5:]).double()
    size = x.double().abs() @ weight.abs().T
    rounding = torch.finfo(x.dtype).eps + 1e-6
    assert y.dtype == x.dtype and ((y - x.double() @ weight.T).abs() <= rounding * size).all()


LOOK_UP = parse("""
    g (int64[T, K] picks, float[V, 8] table, float[K, 8] s0) => (float[K, 8] s) {
      s = Scan(s0, picks) <num_scan_inputs = 1,
          body = step (float[K, 8] a, int64[K] j) => (float[K, 8] o) {
        [look] r = Gather(table, j)  p = Add(a, r)  o = Tanh(p)
      }>
    }""")

# It follows a chain until the next link is negative. A step past the end would read outside it.
CHAIN = parse("""
    g (int64[N] links, float[N, 4] table, int64 first, float[4] h0) => (float[4] h, float[T, 4] y)
    <bool yes = {1}, int64 zero = {0}> {
      last, h, y = Loop("", yes, first, h0) <body = step (int64 t, bool on, int64 at, float[4] a)
          => (bool go, int64 next, float[4] b, float[4] row) {
        next = Gather(links, at)  r = Gather(table, at)  p = Add(a, r)  b = Tanh(p)
        row = Mul(b, r)  go = GreaterOrEqual(next, zero)
      }>
    }""")


def chain_inputs(steps):
    links = np.arange(1, 41)
    links[steps - 1] = -1000
    table = np.random.default_rng(0).standard_normal((40, 4), np.float32)
    return [links, table, np.array(0), table[7]]


ENDLESS = parse("""
    g (float[4] x) => (float[4] y) <bool yes = {1}, float two = {2}> {
      y = Loop("", yes, x) <body = step (int64 t, bool on, float[4] a) => (bool go, float[4] b) {
        b = Sin(a)  most = ReduceMax<keepdims = 0>(b)  go = Less(most, two)
      }>
    }""")
