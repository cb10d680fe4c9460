"""Loops of the kinds and sizes that people run, with random weights."""

import numpy as np
from onnx import numpy_helper

from tests.support.loop_models import floats
from tests.support.models import parse


def _model(text, **shapes):
    """The weights have these shapes, and are scaled so that a product keeps its size."""
    model, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[max(len(shape) - 2, 0)]
        values = (rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def _scan(state, row, body, constants="", **shapes):
    """`body` makes `h2` of the state `h` and the row `x`. All the states are collected."""
    rows = f"[T, {str(list(row))[1:]}"
    model = _model(
        f"""g (float{rows} xs, float{list(state)} h0) => (float[T, {str(list(state))[1:]} hs)
        {f"<{constants}>" if constants else ""} {{
          hn, hs = Scan(h0, xs) <num_scan_inputs = 1, body = step
              (float{list(state)} h, float{list(row)} x)
              => (float{list(state)} h2, float{list(state)} out) {{ {body}  out = Identity(h2) }}>
        }}""",
        **shapes,
    )
    return model, lambda steps: [floats(steps, *row), floats(*state)]


def _gru(batch, width, norm=False):
    normalised = "LayerNormalization(raw, gain, bias)" if norm else "Add(raw, bias)"
    body = f"""
        xw = MatMul(x, w)  raw = MatMul(h, r)  hr = {normalised}
        xr, xz, xn = Split<axis = 1, num_outputs = 3>(xw)
        hr1, hz, hn1 = Split<axis = 1, num_outputs = 3>(hr)
        a = Add(xr, hr1)  reset = Sigmoid(a)  b = Add(xz, hz)  z = Sigmoid(b)
        c = Mul(reset, hn1)  d = Add(xn, c)  n = Tanh(d)  e = Sub(h, n)  f = Mul(z, e)
        h2 = Add(n, f)"""
    shapes = {"w": (width, 3 * width), "r": (width, 3 * width), "bias": (3 * width,)}
    return _scan(
        (batch, width), (batch, width), body, **shapes, **{"gain": (3 * width,)} if norm else {}
    )


def _conv_gru(channels, side, batch=1):
    body = """
        both = Concat<axis = 1>(x, h)  gates = Conv<pads = [1, 1, 1, 1]>(both, wg)
        s = Sigmoid(gates)
        reset, z = Split<axis = 1, num_outputs = 2>(s)  kept = Mul(reset, h)
        again = Concat<axis = 1>(x, kept)  c = Conv<pads = [1, 1, 1, 1]>(again, wc)  n = Tanh(c)
        e = Sub(n, h)  f = Mul(z, e)  h2 = Add(h, f)"""
    shape = (batch, channels, side, side)
    return _scan(
        shape, shape, body, wg=(2 * channels, 2 * channels, 3, 3), wc=(channels, 2 * channels, 3, 3)
    )


_DELTA_RULE = """
    k = Transpose<perm = [0, 1, 3, 2]>(x)  seen = MatMul(x, h)  v = MatMul(x, w)
    error = Sub(v, seen)
    update = MatMul(k, error)  scaled = Mul(update, rate)  h2 = Add(h, scaled)"""

_KALMAN_BANK = """
    fp = MatMul(f, h)  ft = Transpose<perm = [0, 2, 1]>(f)  p = MatMul(fp, ft)  g = MatMul(p, x)
    gt = Transpose<perm = [0, 2, 1]>(g)  outer = MatMul(g, gt)  s = MatMul(gt, g)  s1 = Add(s, one)
    gain = Div(outer, s1)  less = Sub(p, gain)  faded = Mul(less, small)  h2 = Add(faded, f)"""

_MEAN_SHIFT = """
    centres = Unsqueeze(h, first)  moved = Mul(x, small)  all = Add(points, moved)
    column = Unsqueeze(all, second)
    gaps = Sub(column, centres)  far = ReduceSumSquare<keepdims = 0>(gaps, third)  near = Neg(far)
    weights = Softmax<axis = 0>(near)  h2 = Gemm<transA = 1>(weights, all)"""

_PARTICLES = """
    a = Unsqueeze(h, first)  b = Unsqueeze(h, second)  gaps = Sub(a, b)
    squares = ReduceSumSquare(gaps, third)  soft = Add(squares, one)  root = Sqrt(soft)
    cube = Mul(soft, root)  pulls = Div(gaps, cube)  force = ReduceSum<keepdims = 0>(pulls, second)
    pushed = Add(force, x)  move = Mul(pushed, small)  h2 = Add(h, move)"""

_QUEUE = """
    rest = Slice(h, second, end, second)  taps = Reshape(h, flat)  mixed = MatMul(taps, w)
    sum = Add(mixed, x)  new = Tanh(sum)  row = Unsqueeze(new, second)
    h2 = Concat<axis = 1>(rest, row)"""

_HEAT = """
    blurred = Conv<pads = [1, 1, 1, 1]>(h, stencil)  sum = Add(blurred, x)  h2 = Tanh(sum)"""

_STAGE = """
    a{0} = MatMul({1}, w1)  t{0} = Tanh(a{0})  k{0} = MatMul(t{0}, w2)  d{0} = Mul(k{0}, small)
    y{0} = Add(h, d{0})"""
_RUNGE_KUTTA = "".join(_STAGE.format(*pair) for pair in enumerate(["h", "y0", "y1", "y2"]))
_RUNGE_KUTTA += "  k = Sum(d0, d1, d2, d3)  forced = Mul(x, small)  h2 = Sum(h, k, forced)"

_ATTENDING = """
    q = MatMul(h, wq)  column = Unsqueeze(q, second)  both = Add(keys, column)  t = Tanh(both)
    scores = MatMul(t, v)  weights = Softmax(scores)  row = Unsqueeze(weights, second)
    pooled = MatMul(row, keys)  context = Squeeze(pooled, second)
    all = Concat<axis = 1>(x, context, h)
    mixed = MatMul(all, w)  h2 = Tanh(mixed)"""

_AXES = "int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}, int64[1] end = {999}, "
_AXES += "float one = {1}, float small = {0.05}"

_CONJUGATE_GRADIENTS = """
    g (float[N, N] root, float[N] b, int64 steps) => (float[N] solution)
        <float zero = {0}, float floor = {1e-20}> {
      square = Gemm<transA = 1, alpha = 0.001>(root, root)  eye = EyeLike(square)
      a = Add(square, eye)
      x0 = Mul(b, zero)  rr0 = MatMul(b, b)
      solution, rn, pn, rrn = Loop(steps, , x0, b, b, rr0) <body = step
          (int64 t, bool on, float[N] x, float[N] r, float[N] p, float rr)
          => (bool go, float[N] x2, float[N] r2, float[N] p2, float rr2) {
        go = Identity(on)  ap = MatMul(a, p)  pap = MatMul(p, ap)  safe = Max(pap, floor)
        alpha = Div(rr, safe)
        dx = Mul(alpha, p)  x2 = Add(x, dx)  dr = Mul(alpha, ap)  r2 = Sub(r, dr)
        new = MatMul(r2, r2)  rr2 = Max(new, floor)  beta = Div(new, rr)  kept = Mul(beta, p)
        p2 = Add(r2, kept)
      }>
    }"""

_BEAM_SEARCH = """
    g (float[5, 128] h0, int64 steps) => (float[5, 1] score, int64[T, 5] tokens)
    <float[5, 1] s0 = {0, -1, -2, -3, -4}, int64[1] flat = {-1}, int64[1] beams = {5},
     int64[2] column = {5, 1}, int64 words = {1000}> {
      hn, score, tokens = Loop(steps, , h0, s0)
          <body = step (int64 t, bool on, float[5, 128] h, float[5, 1] s)
          => (bool go, float[5, 128] h2, float[5, 1] s2, int64[5] token) {
        go = Identity(on)  logits = MatMul(h, head)  odds = LogSoftmax(logits)  total = Add(odds, s)
        line = Reshape(total, flat)  best, where = TopK(line, beams)  s2 = Reshape(best, column)
        parent = Div(where, words)  token = Mod(where, words)  kept = Gather(h, parent)
        e = Gather(embed, token)  mixed = Gemm(kept, r, e)  h2 = Sin(mixed)
      }>
    }"""


def _layer(kind, gates, batch, width):
    model = _model(
        f"""g (float[T, {batch}, {width}] x) => (float[T, 2, {batch}, {width}] y) {{
          y = {kind}<hidden_size = {width}, direction = "bidirectional">(x, w, r)
        }}""",
        w=(2, gates * width, width),
        r=(2, gates * width, width),
    )
    return model, lambda steps: [floats(steps, batch, width)]


def sized_loops():
    """By name: the model, its inputs for a number of steps, and a usual number of steps."""
    return {
        "gru_1x40": (*_gru(1, 40), 300),
        "gru_3x72": (*_gru(3, 72), 300),
        "gru_8x72_normalised": (*_gru(8, 72, norm=True), 200),
        "gru_4x256": (*_gru(4, 256), 100),
        "delta_rule_2x4x32": (
            *_scan((2, 4, 32, 32), (2, 4, 1, 32), _DELTA_RULE, "float rate = {0.01}", w=(32, 32)),
            200,
        ),
        "kalman_bank_64x6": (
            *_scan((64, 6, 6), (64, 6, 1), _KALMAN_BANK, _AXES, f=(64, 6, 6)),
            100,
        ),
        "mean_shift_500x3": (*_scan((8, 3), (3,), _MEAN_SHIFT, _AXES, points=(500, 3)), 50),
        "particles_200x3": (*_scan((200, 3), (200, 3), _PARTICLES, _AXES), 20),
        "queue_2x16x24": (
            *_scan(
                (2, 16, 24), (2, 24), _QUEUE, f"{_AXES}, int64[2] flat = {{2, -1}}", w=(384, 24)
            ),
            300,
        ),
        "runge_kutta_4x40": (
            *_scan((4, 40), (4, 40), _RUNGE_KUTTA, _AXES, w1=(40, 72), w2=(72, 40)),
            100,
        ),
        "attention_2x120x72": (
            *_scan(
                (2, 72),
                (2, 72),
                _ATTENDING,
                _AXES,
                keys=(2, 120, 72),
                wq=(72, 72),
                v=(72,),
                w=(216, 72),
            ),
            100,
        ),
        "stencil_64x64": (*_scan((1, 1, 64, 64), (1, 1, 64, 64), _HEAT, stencil=(1, 1, 3, 3)), 100),
        "conjugate_gradients_200": (
            parse(_CONJUGATE_GRADIENTS),
            lambda steps: [floats(200, 200), floats(200), np.array(steps)],
            100,
        ),
        "beam_search_5x1000": (
            _model(_BEAM_SEARCH, embed=(1000, 128), r=(128, 128), head=(128, 1000)),
            lambda steps: [floats(5, 128), np.array(steps)],
            30,
        ),
        "lstm_operator_1x128": (*_layer("LSTM", 4, 1, 128), 200),
        "gru_operator_8x72": (*_layer("GRU", 3, 8, 72), 200),
        "conv_gru_8x12x12": (*_conv_gru(8, 12), 50),
        "conv_gru_32x28x28": (*_conv_gru(32, 28), 10),
        "conv_gru_64x40x40": (*_conv_gru(64, 40), 4),
        "gru_32x1024": (*_gru(32, 1024), 10),
    }


def _lstm(batch, width):
    """As Keras writes one, but with both states in one tensor."""
    body = """
        a, c = Split<axis = 1, num_outputs = 2>(h)  xw = MatMul(x, w)  ar = MatMul(a, r)
        s = Add(xw, ar)  z = Add(s, bias)  zi, zf, zg, zo = Split<axis = 1, num_outputs = 4>(z)
        i = Sigmoid(zi)  f = Sigmoid(zf)  g = Tanh(zg)  o = Sigmoid(zo)
        kept = Mul(f, c)  new = Mul(i, g)  c2 = Add(kept, new)  t = Tanh(c2)  a2 = Mul(o, t)
        h2 = Concat<axis = 1>(a2, c2)"""
    shapes = {"w": (width, 4 * width), "r": (width, 4 * width), "bias": (4 * width,)}
    return _scan((batch, 2 * width), (batch, width), body, **shapes)


def trained_loops():
    """As `sized_loops`, at the batches of training."""
    attending = {"keys": (16, 50, 72), "wq": (72, 72), "v": (72,), "w": (216, 72)}
    return {
        "gru_8x256": (*_gru(8, 256), 100),
        "gru_32x128": (*_gru(32, 128), 100),
        "normed_gru_16x128": (*_gru(16, 128, norm=True), 100),
        "lstm_8x128": (*_lstm(8, 128), 100),
        "lstm_32x64": (*_lstm(32, 64), 100),
        "lstm_32x256": (*_lstm(32, 256), 50),
        "attention_16x50x72": (*_scan((16, 72), (16, 72), _ATTENDING, _AXES, **attending), 50),
        "conv_gru_8x16x16x16": (*_conv_gru(16, 16, batch=8), 10),
    }
