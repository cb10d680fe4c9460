"""Loops of the kinds that people export, each with inputs for any number of steps."""

import numpy as np

from tests.support.cases import data_sets, model_path
from tests.support.models import parse

_RANDOM = np.random.default_rng(0)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(high, *shape, dtype=np.int64, low=0):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _weight(name, *shape):
    values = _RANDOM.standard_normal(np.prod(shape)) / np.sqrt(shape[0])
    return f"float{list(shape)} {name} = {{{', '.join(f'{value:.4f}' for value in values)}}}"


_MASKED_LSTM = f"""
g (float[T, B, 8] x, int64[B] lengths, float[B, 16] h0) => (float[B, 16] hn, float[T, B, 16] y)
<{_weight("w", 8, 64)}, {_weight("r", 16, 64)}, {_weight("b", 64)}, int64[1] one = {{1}}> {{
  steps = Shape<end = 1>(x)
  limits = Unsqueeze(lengths, one)
  hn, cn, y = Loop(steps, , h0, h0) <body = step (int64 t, bool on, float[B, 16] h, float[B, 16] c)
      => (bool go, float[B, 16] h2, float[B, 16] c2, float[B, 16] row) {{
    go = Identity(on)  xt = Gather(x, t)  xw = MatMul(xt, w)  hr = MatMul(h, r)
    s = Add(xw, hr)  gates = Add(s, b)
    i, f, u, o = Split<axis = 1, num_outputs = 4>(gates)
    si = Sigmoid(i)  sf = Sigmoid(f)  tu = Tanh(u)  so = Sigmoid(o)
    kept = Mul(sf, c)  new = Mul(si, tu)  c1 = Add(kept, new)  tc = Tanh(c1)  h1 = Mul(so, tc)
    live = Less(t, limits)  h2 = Where(live, h1, h)  c2 = Where(live, c1, c)  row = Identity(h2)
  }}>
}}"""

_BIQUAD = """
g (float[T, C] x, float[C] z) => (float[T, C] y)
<float b0 = {0.2}, float b1 = {0.4}, float a1 = {-0.6}, float a2 = {0.3}> {
  u, v, y = Scan(z, z, x) <num_scan_inputs = 1, body = step (float[C] z1, float[C] z2, float[C] xt)
      => (float[C] n1, float[C] n2, float[C] yt) {
    p = Mul(xt, b0)  yt = Add(p, z1)  q = Mul(xt, b1)  r = Mul(yt, a1)  s = Sub(q, r)
    n1 = Add(s, z2)  w = Mul(yt, a2)  n2 = Sub(p, w)
  }>
}"""

_KALMAN = """
g (float[T, 1, 1] seen) => (float[T, 2, 1] means)
<float[2, 2] f = {1, 0.1, 0, 1}, float[1, 2] h = {1, 0}, float[2, 2] q = {0.01, 0, 0, 0.02},
 float r = {0.5}, float[2, 1] m0 = {0.1, 0.2}, float[2, 2] p0 = {1.5, 0, 0, 1.5}> {
  m, p, means = Scan(m0, p0, seen) <num_scan_inputs = 1,
      body = step (float[2, 1] m1, float[2, 2] p1, float[1, 1] z)
      => (float[2, 1] m3, float[2, 2] p3, float[2, 1] row) {
    m2 = MatMul(f, m1)  fp = MatMul(f, p1)  p2 = Gemm<transB = 1>(fp, f, q)
    ht = Transpose(h)  ph = MatMul(p2, ht)  hph = MatMul(h, ph)  s = Add(hph, r)  k = Div(ph, s)
    hm = MatMul(h, m2)  e = Sub(z, hm)  ke = MatMul(k, e)  m3 = Add(m2, ke)
    hp = MatMul(h, p2)  khp = MatMul(k, hp)  p3 = Sub(p2, khp)  row = Identity(m3)
  }>
}"""

_EDIT_DISTANCE = """
g (int64[N] a, int64[M] b) => (int64[K] last)
<int64 zero = {0}, int64 one = {1}, int64[2] cell = {1, 1}, int64[1] single = {1}> {
  n = Size(a)  m = Size(b)  width = Add(m, one)  first = Range(zero, width, one)
  last = Loop(n, , first) <body = rows (int64 i, bool on, int64[K] above)
      => (bool go, int64[K] below) {
    go = Identity(on)  letter = Gather(a, i)  edge = Add(i, one)
    origin = Reshape(zero, cell)  edges = Reshape(edge, single)
    start = ScatterND(above, origin, edges)
    below = Loop(m, , start) <body = cells (int64 j, bool on2, int64[K] row)
        => (bool go2, int64[K] filled) {
      go2 = Identity(on2)  k = Add(j, one)  other = Gather(b, j)
      same = Equal(letter, other)  cost = Where(same, zero, one)
      diagonal = Gather(above, j)  up = Gather(above, k)  left = Gather(row, j)
      swap = Add(diagonal, cost)  near = Min(up, left)  gap = Add(near, one)  best = Min(swap, gap)
      at = Reshape(k, cell)  value = Reshape(best, single)  filled = ScatterND(row, at, value)
    }>
  }>
}"""

_TIME_WARPING = """
g (float[N] a, float[M] b, float[M] first) => (float[M] last) <float far = {1000}> {
  last = Scan(first, a) <num_scan_inputs = 1, body = rows (float[M] above, float ai)
      => (float[M] below) {
    l, d, below = Scan(far, far, above, b) <num_scan_inputs = 2,
        body = cells (float left, float diagonal, float up, float bj)
        => (float cell, float next, float row) {
      gap = Sub(ai, bj)  cost = Abs(gap)  best = Min(left, diagonal, up)  cell = Add(cost, best)
      next = Identity(up)  row = Identity(cell)
    }>
  }>
}"""

_HMM_FORWARD = f"""
g (float[T, B, 12] scores, float[B, 12] start) => (float[B, 12] alpha)
<{_weight("moves", 12, 12)}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
  alpha = Scan(start, scores) <num_scan_inputs = 1,
      body = step (float[B, 12] before, float[B, 12] seen) => (float[B, 12] after) {{
    column = Unsqueeze(before, two)  paths = Add(column, moves)
    total = ReduceLogSumExp<keepdims = 0>(paths, one)  after = Add(total, seen)
  }}>
}}"""

_BEAM_SEARCH = f"""
g (float[4, 16] h0, int64 steps) => (float[4, 1] score, int64[T, 4] tokens)
<{_weight("embed", 20, 16)}, {_weight("r", 16, 16)}, {_weight("head", 16, 20)},
 float[4, 1] s0 = {{0, -1, -2, -3}}, int64[1] flat = {{-1}}, int64[1] beams = {{4}},
 int64[2] column = {{4, 1}}, int64 words = {{20}}> {{
  hn, score, tokens = Loop(steps, , h0, s0)
      <body = step (int64 t, bool on, float[4, 16] h, float[4, 1] s)
      => (bool go, float[4, 16] h2, float[4, 1] s2, int64[4] token) {{
    go = Identity(on)  logits = MatMul(h, head)  odds = LogSoftmax(logits)  total = Add(odds, s)
    line = Reshape(total, flat)  best, where = TopK(line, beams)  s2 = Reshape(best, column)
    parent = Div(where, words)  token = Mod(where, words)  kept = Gather(h, parent)
    e = Gather(embed, token)  mixed = Gemm(kept, r, e)  h2 = Tanh(mixed)
  }}>
}}"""

_SKIPPING_RNN = f"""
g (float[T, 1, 8] x, float[1, 8] h0) => (float[T, 1, 8] y)
<{_weight("r", 8, 8)}, int64 three = {{3}}, int64 zero = {{0}}, float fade = {{0.9}}> {{
  steps = Shape<end = 1>(x)
  hn, y = Loop(steps, , h0) <body = step (int64 t, bool on, float[1, 8] h)
      => (bool go, float[1, 8] h2, float[1, 8] row) {{
    go = Identity(on)  phase = Mod(t, three)  due = Equal(phase, zero)
    h2 = If(due) <
      then_branch = update () => (float[1, 8] new) {{
        xt = Gather(x, t)  mixed = Gemm(h, r, xt)  new = Tanh(mixed)
      }},
      else_branch = skip () => (float[1, 8] old) {{ old = Mul(h, fade) }}>
    row = Identity(h2)
  }}>
}}"""

_CAUSAL_POOLING = """
g (float[T, 8] x, float[8] q0) => (float[T, 8] y)
<int64[1] zero = {0}, int64[1] one = {1}> {
  steps = Shape<end = 1>(x)
  qn, y = Loop(steps, , q0) <body = step (int64 t, bool on, float[8] q)
      => (bool go, float[8] q2, float[8] row) {
    go = Identity(on)  end = Add(t, one)  past = Slice(x, zero, end, zero)
    scores = MatMul(past, q)  weights = Softmax(scores)  pooled = MatMul(weights, past)
    q2 = Tanh(pooled)  row = Identity(q2)
  }>
}"""

# For each, the model and its inputs for about this many steps.
WRITTEN = {
    "masked_lstm": (
        parse(_MASKED_LSTM),
        lambda n: [floats(n, 3, 8), np.array([n, n // 2, 1]), floats(3, 16)],
    ),
    "biquad_filter": (parse(_BIQUAD), lambda n: [floats(n, 2), floats(2)]),
    "kalman_filter": (parse(_KALMAN), lambda n: [floats(n, 1, 1)]),
    "edit_distance": (parse(_EDIT_DISTANCE), lambda n: [integers(4, n // 8 + 2), integers(4, n)]),
    "time_warping": (parse(_TIME_WARPING), lambda n: [floats(n // 8 + 2), *floats(2, 24)]),
    "hmm_forward": (parse(_HMM_FORWARD), lambda n: [floats(n, 2, 12), floats(2, 12)]),
    "beam_search": (parse(_BEAM_SEARCH), lambda n: [floats(4, 16), np.array(n)]),
    "skipping_rnn": (parse(_SKIPPING_RNN), lambda n: [floats(n, 1, 8), floats(1, 8)]),
    "causal_pooling": (parse(_CAUSAL_POOLING), lambda n: [floats(n, 8), floats(8)]),
}


def _first_set(case, position, value):
    inputs = data_sets(f"exported/{case}")[0][0]
    return [*inputs[:position], value, *inputs[position + 1 :]]


_EXPORTED_INPUTS = {
    "dynamo_scan_linear_attention": lambda n: [floats(n, 2, 8), floats(2, 8, 8)],
    "dynamo_while_sinkhorn": lambda n: [12 * floats(4, 5, 5).clip(-2, 2), np.array(n)],
    "onnxscript_function_loops": lambda n: [
        # Power iteration drifts from one eigenvector to the next, and so does not settle early.
        np.diag(1.02 ** np.arange(7, dtype=np.float32)),
        np.exp(-np.square(np.arange(7, dtype=np.float32))),
        np.array(n),
    ],
    "tf2onnx_custom_cell_rnn": lambda n: [floats(2, n, 6)],
    "tf2onnx_decode_cond": lambda n: [
        floats(1, 16),
        integers(10, n // 2, dtype=np.int32, low=1),
        np.array(n, np.int32),
    ],
    "tf2onnx_map_fn_pooling": lambda n: [floats(n, 9, 8), integers(10, n, dtype=np.int32, low=1)],
    "tf2onnx_masked_bigru": lambda n: [integers(10, 2, n, dtype=np.int32)],
    "tf2onnx_scan_returns": lambda n: [floats(n, 4), floats(n + 1, 4), floats(n, 4) > 1],
    "torchscript_crf_viterbi": lambda n: [floats(n, 3, 7)],
    "torchscript_detection_lists": lambda n: [floats(n, 16, 4), floats(n, 16, 3)],
    "torchscript_kv_cache_decoder": lambda n: _first_set(
        "torchscript_kv_cache_decoder", 1, np.array(min(n, 16))
    ),
    "torchscript_lstm_cell_loop": lambda n: [floats(n, 2, 8), floats(2, 16), floats(2, 16)],
    "torchscript_nested_loops_if": lambda n: [floats(n, 2, 8)],
    "torchscript_selective_scan": lambda n: [floats(2, n, 8)],
    "torchscript_seq2seq_eos": lambda n: [integers(10, n)],
    "torchscript_split_unbind": lambda n: [floats(2, 4 * n - 1, 6)],
}
EXPORTED = {
    name: (model_path(f"exported/{name}"), inputs) for name, inputs in _EXPORTED_INPUTS.items()
}
LOOPS = EXPORTED | WRITTEN
