"""Yardsticks for four of the benchmark loops: each as one Triton kernel, written for that model.

They have the sizes of the cases and random weights, and leave out the work around each loop.
"""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _scan(u, delta, b, c, a, y, steps, D: tl.constexpr, N: tl.constexpr, PART: tl.constexpr):
    d, n = tl.program_id(0) * PART + tl.arange(0, PART), tl.arange(0, N)
    rates, h = tl.load(a + d[:, None] * N + n), tl.zeros((PART, N), tl.float32)
    for t in tl.range(steps, num_stages=3, loop_unroll_factor=4):
        dt, x = tl.load(delta + t * D + d), tl.load(u + t * D + d)
        h = tl.exp(dt[:, None] * rates) * h + (dt * x)[:, None] * tl.load(b + t * N + n)[None]
        tl.store(y + t * D + d, tl.sum(h * tl.load(c + t * N + n)[None], 1))


@triton.jit
def _viterbi(emissions, transitions, pointers, last, steps, K: tl.constexpr):
    k = tl.arange(0, K)
    moves, score = tl.load(transitions + k[:, None] * K + k), tl.load(emissions + k)
    for t in range(1, steps):
        best, which = tl.max(score[:, None] + moves, 0, return_indices=True)
        score = best + tl.load(emissions + t * K + k)
        tl.store(pointers + t * K + k, which)
    tl.store(last + k, score)


@triton.jit
def _gated(inputs, w, y, steps, B: tl.constexpr, H: tl.constexpr):
    row, k = tl.program_id(0), tl.arange(0, H)
    gate_w, new_w = tl.load(w + k[:, None] * H + k), tl.load(w + (H + k[:, None]) * H + k)
    h = tl.zeros((H,), tl.float32)
    for t in range(steps):
        at = inputs + (t * B + row) * 2 * H + k
        gate = tl.sigmoid(tl.load(at) + tl.sum(gate_w * h[None], 1))
        h += gate * (_tanh(tl.load(at + H) + tl.sum(new_w * (gate * h)[None], 1)) - h)
        tl.store(y + (t * B + row) * H + k, h)


@triton.jit
def _gate(inputs, w, h, index, H: tl.constexpr):
    k = tl.arange(0, H)
    weights = tl.load(w + (index * H + k[:, None]) * H + k)
    return tl.load(inputs + index * H + k) + tl.sum(weights * h[None], 1)


@triton.jit
def _lstm(inputs, w, y, steps, H: tl.constexpr):
    h, c = tl.zeros((H,), tl.float32), tl.zeros((H,), tl.float32)
    for t in tl.range(steps, disable_licm=True):  # the weights would fill every register
        at = inputs + t * 4 * H
        c = tl.sigmoid(_gate(at, w, h, 1, H)) * c
        c += tl.sigmoid(_gate(at, w, h, 0, H)) * _tanh(_gate(at, w, h, 2, H))
        h = tl.sigmoid(_gate(at, w, h, 3, H)) * _tanh(c)
        tl.store(y + t * H + tl.arange(0, H), h)


def random(*shape, scale=1.0):
    return scale * torch.randn(shape, device="cuda")


# Each loop gives `step(weights, state, rows)`, its operands, the kernel, and which result of the
# steps the kernel returns.
def selective_scan():
    a, rows = -random(128, 16).abs(), [random(512, 128), random(512, 128, scale=0.1).abs()]
    rows += [random(512, 16), random(512, 16)]

    def step(a, h, rows):
        u, dt, b, c = rows
        h = torch.exp(dt[:, None] * a) * h + (dt * u)[:, None] * b
        return h, (h * c).sum(1)

    def kernel(warps):
        y = torch.empty(512, 128, device="cuda")
        _scan[(64 // warps,)](*rows, a, y, 512, 128, 16, 2 * warps, num_warps=warps)
        return y

    return step, a, torch.zeros_like(a), rows, kernel, 1


def viterbi_forward():
    moves, emissions = random(32, 32), random(256, 32)

    def step(moves, score, rows):
        paths = score[:, None] + moves
        return torch.amax(paths, 0) + rows[0], paths.argmax(0)

    def kernel(warps):
        pointers, last = torch.empty(256, 32, dtype=torch.int64, device="cuda"), random(32)
        _viterbi[(1,)](emissions, moves, pointers, last, 256, 32, num_warps=warps)
        return last

    return step, moves, emissions[0], [emissions[1:]], kernel, 0


def gated_rnn():
    w, inputs = random(128, 64, scale=0.1), random(200, 8, 128)

    def step(w, h, rows):
        gate = torch.sigmoid(rows[0][:, :64] + h @ w[:64].T)
        h = h + gate * (torch.tanh(rows[0][:, 64:] + (gate * h) @ w[64:].T) - h)
        return h, h

    def kernel(warps):
        y = torch.empty(200, 8, 64, device="cuda")
        _gated[(8,)](inputs, w, y, 200, 8, 64, num_warps=warps)
        return y

    return step, w, torch.zeros(8, 64, device="cuda"), [inputs], kernel, 1


def lstm():
    w, inputs = random(512, 128, scale=0.05), random(256, 512)

    def step(w, state, rows):
        i, f, g, o = (rows[0] + w @ state[0]).reshape(4, 128)
        c = torch.sigmoid(f) * state[1] + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return torch.stack([h, c]), h

    def kernel(warps):
        y = torch.empty(256, 128, device="cuda")
        _lstm[(1,)](inputs, w, y, 256, 128, num_warps=warps)
        return y

    return step, w, torch.zeros(2, 128, device="cuda"), [inputs], kernel, 1


LOOPS = {
    "selective_scan": (selective_scan, (1, 4, 16)),
    "viterbi": (viterbi_forward, (1, 4, 16)),
    "keras_rnn_loop": (gated_rnn, (1, 4, 16)),
    "lstm_cell_loop": (lstm, (8, 16, 32)),
}


def checked_kernels(name):
    """A loop's kernel for each number of warps, after a check against its steps in PyTorch."""
    make, choices = LOOPS[name]
    step, weights, state, rows, kernel, which = make()
    outputs = []
    for row in zip(*rows):
        state, output = step(weights, state, row)
        outputs.append(output)
    for warps in choices:
        expected = (state, torch.stack(outputs))[which]
        torch.testing.assert_close(kernel(warps), expected, rtol=1e-3, atol=1e-3)
    return {warps: partial(kernel, warps) for warps in choices}
