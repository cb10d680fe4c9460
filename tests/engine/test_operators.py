"""Each rule of the lowering gives what torch gives, for fixed sizes and for ones that vary."""

import pytest
import torch
from torch.nn import functional

from onnx_fx.compiler.routes import Suspect
from onnx_fx.fallbacks import Refused
from tests.support.kernels import Function, check_gradients, check_kernel

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
EXACT = {"rtol": 0, "atol": 0}


def _extremes(dtype, *shape):
    """Few distinct values, so that there are ties, and all the special ones."""
    if dtype.is_floating_point:
        pool = [-torch.inf, -2.5, -0.0, 0.0, 1.0, 3.0, 7.5, torch.inf, torch.nan]
    else:
        pool = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 3, 7, -1 * dtype.is_signed]
    return torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), shape)]


def _exact_arithmetic(a, b):
    divisor = torch.where((b == 0) | (b == -1), 3, b)
    arithmetic = a + b, a - b, a * b, -a, a.abs(), a.sign(), a % divisor, a.fmod(divisor), a * a + 1
    orders = a < b, a >= b, a == b, a != 3, a + 1 > a, a.maximum(b), a.minimum(b), a.clamp(0, 5)
    return *arithmetic, *orders, torch.where(a > b, a, 2), a.bool() ^ b.bool(), a.relu(), a.double()


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_arithmetic_wraps_rounds_and_keeps_nan(dtype):
    pairs = [(_extremes(dtype, 5, n), _extremes(dtype, n)) for n in (19, 27, 3)]
    check_kernel(_exact_arithmetic, *pairs, **EXACT)


def _ordering(x):
    extremes = x.amax(1), x.amin(0), x.argmax(1), x.argmin(0), x.argmax(), *x.max(0)
    return *extremes, *x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8])
def test_ties_go_to_the_first_and_nan_is_the_largest(dtype):
    check_kernel(_ordering, *[(_extremes(dtype, 9, n),) for n in (21, 35, 2)], **EXACT)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_any_amount(dtype):
    amounts = torch.tensor([0, 1, 7, 8, 15, 31, 32, 63, 64, 100, 3]).to(dtype)
    check_kernel(lambda a, b: (a << b, a >> b), (_extremes(dtype, 9, 11), amounts), **EXACT)


def test_casts_between_all_types():
    x = torch.tensor([0.0, -0.9, 1.5, -2.5, 100.7, 127.0, 3.0, 0.1, 64.2])
    kinds = [*FLOATS, *INTEGERS[:4], torch.bool]
    check_kernel(lambda x: [x.to(a).to(b) for a in kinds for b in kinds], (x,), **EXACT)


_FUNCTIONS = {
    "views": lambda x: (
        x.permute(2, 0, 1).reshape(-1, 4)[1::2],
        x.flip(0, 2)[:, -3:, 1:-1].transpose(0, 1).flatten(),
        x.repeat(2, 1, 2)[-1].t().unsqueeze(1).expand(-1, 3, -1),
        *x.split([1, 3], 1),
        x[0].diagonal(1),
        x[1].triu(1),
    ),
    "joins": lambda x: (torch.cat([x, x[:, :1] * 2, x], 1), torch.stack([x, -x], -1)),
    "pads": lambda x: [functional.pad(x, (2, 1), mode) for mode in ("constant", "replicate")],
    "sums": lambda x: (x.sum(), x.mean((0, 2)), x.sum((1, 2), True), x.var(1), x.cumsum(2)),
    "norms": lambda x: (
        x.softmax(-1),
        x.log_softmax(0),
        x.logsumexp(1),
        functional.layer_norm(x.transpose(1, 2), [4], x[0, :, 0], x[1, :, 0]),
        functional.rms_norm(x.transpose(1, 2), [4]),
        torch.linalg.vector_norm(x, 2, 2),
        functional.group_norm(x, 2),
    ),
    "activations": lambda x: [
        function(x)
        for function in (
            *(functional.gelu, functional.silu, functional.elu, functional.softplus),
            *(functional.leaky_relu, functional.hardswish, functional.mish, torch.atan),
        )
    ],
    "products": lambda x: (
        x @ x.transpose(1, 2),
        x.transpose(1, 2) @ x[0],
        x[0, 0] @ x[1].t(),
        x[0] @ x[1, 0],
        torch.einsum("abc,dbc->ad", x, x),
        functional.scaled_dot_product_attention(x, x, x),
    ),
    "gathers": lambda x: (
        x[:, x[0, 0].argmin().reshape(1) % 4 - 4],
        x.gather(2, x.argmax(2, True)),
        functional.embedding(x.argmax(1), x[0]),
        x.index_put((x[0].argmax(0) % 3,), x[1], accumulate=True),
        x.scatter_add(1, x.argmin(1, True), x[:, :1]),
    ),
}


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_values_for_sizes_that_vary(name):
    check_kernel(_FUNCTIONS[name], *[(torch.randn(3, 4, n),) for n in (10, 17, 6, 40)])


@pytest.mark.parametrize("name", sorted(_FUNCTIONS.keys() - {"pads"}))
def test_gradients(name):
    check_gradients(_FUNCTIONS[name], torch.randn(3, 4, 10), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 40, 72), (7, 72, 40), (50, 33, 13), (13, 5, 3), (2, 0, 3)]
)
def test_products_of_any_width_in_any_layout(rows, depth, columns, dtype):
    a, b = (
        torch.randint(-9, 9, (rows, depth)).to(dtype),
        torch.randint(-9, 9, (depth, columns)).to(dtype),
    )
    check_kernel(
        lambda a, b, c: (a @ b, a @ c, c.t() @ a.t()), (a, b, b.t().contiguous().t()), **EXACT
    )


def _windows(x, weight, bias):
    return (
        functional.conv2d(x, weight, bias, padding=1),
        functional.conv2d(x, weight[:, :2], None, (2, 1), (0, 2), (1, 2), 2),
        functional.conv1d(x[:, :, 0], weight[:4, :1, 0], groups=4),
        functional.max_pool2d(x, 3, 2, 1),
    )


def test_convolutions_and_pools():
    def windows(x, *rest):
        padded = functional.pad(x, (2, 1, 0, 1), "reflect")
        spread = functional.conv_transpose2d(
            x, rest[0][:4], None, (2, 3), (1, 0), (1, 2), 2, (1, 2)
        )
        return *_windows(x, *rest), functional.avg_pool2d(padded, 3, 2, 1, False, False), spread

    weights = torch.randn(10, 4, 3, 3), torch.randn(10)
    inputs = [(torch.randn(n, 4, 7, 12), *weights) for n in (1, 2, 3)]
    check_kernel(windows, *inputs, rtol=1e-4, atol=1e-4)
    check_gradients(_windows, *inputs[1], rtol=1e-4, atol=1e-3)


def test_sizes_that_the_data_decides():
    def positives(x):
        return x.gt(0).nonzero(), x.flatten()[: x.gt(0).sum().item()].sum()

    check_kernel(positives, *[(torch.randn(3, 11) + shift,) for shift in (0, -9, 9)])


def test_what_is_proved_of_an_index_holds_in_every_lane():
    def clamped(x):
        steps = torch.arange(-1, x.size(0) + 1)
        return steps.clamp(0, x.size(0) - 1), x[steps % x.size(0)], (steps // 4).float().sum()

    check_kernel(clamped, *[(torch.randn(n),) for n in (5, 14, 30)], **EXACT)
    check_kernel(clamped, (torch.randn(14),), **EXACT)


def test_inputs_that_are_not_dense():
    x = torch.randn(6, 20)
    check_kernel(
        lambda x: x + 1, (x[:, ::2],), (x.t(),), (x[2:, 3:9],), (x[0].expand(3, -1),), **EXACT
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[i][:0].sum(),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: functional.embedding(i, x),
        lambda x, i: x.select(0, i[0].item()),
        lambda x, i: i // (i - i[0]),
    ],
)
def test_a_bad_index_stops_the_kernel(function):
    kernel = Function(function, 2)
    for index in (5, -6, 2**62, -(2**63)):
        with pytest.raises(Suspect):
            kernel(torch.ones(5, 8), torch.tensor([index, 0]))


def test_python_integers_that_would_wrap_and_huge_sizes_are_left_to_python():
    for function in (
        lambda n: torch.arange(9)[: n.item() * 4],
        lambda n: torch.ones([n.item()] * 2),
    ):
        with pytest.raises(Refused, match="assumes"):
            Function(function, 1)(torch.tensor(2**62))


def test_an_operator_that_kernels_lack_is_named():
    with pytest.raises(Refused, match="kernels have no aten::_linalg_det"):
        Function(torch.linalg.det, 1)(torch.eye(3))
