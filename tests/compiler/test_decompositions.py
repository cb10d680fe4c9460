"""What a step's operators are spelled out as gives what they give."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnx_fx.compiler.native import decompositions
from onnx_fx.ops import sorting


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("k", [2, 5, 6])
def test_top_k_with_ties_infinities_and_nan(k, axis):
    pool = torch.tensor([-torch.inf, -1.0, 0.0, -0.0, 2.0, torch.inf, torch.nan])
    for _ in range(30):
        x = pool[torch.randint(len(pool), (6, 6))]
        actual, expected = decompositions.top_k(x, k, axis), sorting.top_k(x, k, axis)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _check_spelled_out(function, *args):
    graph = make_fx(function, decompositions.decompositions())(*args)
    assert not {node.target for node in graph.graph.nodes} & decompositions.decompositions().keys()
    torch.testing.assert_close(graph(*args), function(*args))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 32, 20), (8, 32, 20), (3, 18, 5), (40, 7, 1), (2, 0, 3)]
)
def test_small_products(rows, depth, columns, transposed):
    weight = torch.randn(columns, depth).t() if transposed else torch.randn(depth, columns)
    _check_spelled_out(torch.addmm, torch.randn(columns), torch.randn(rows, depth), weight)
    _check_spelled_out(torch.bmm, torch.randn(2, rows, depth), weight.expand(2, -1, -1))


def test_layer_norm():
    def norm(x, weight):
        return torch.nn.functional.layer_norm(x, [3, 8], weight)

    _check_spelled_out(norm, torch.randn(2, 3, 8) + 5, torch.randn(3, 8))
