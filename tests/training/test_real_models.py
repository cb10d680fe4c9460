"""Published models train, and keep their results in half precision."""

import pytest
import torch
from torch import nn

import onnx_fx
from tests.support import real_models
from tests.support.cases import as_outputs, to_torch
from tests.support.models import run_module

pytestmark = pytest.mark.slow


def _load(name, size):
    return onnx_fx.load(real_models.path(name)), to_torch([*real_models.feeds(name, size).values()])


@pytest.mark.parametrize("name", [name for name in real_models.MODELS if name != "minilm_int8"])
def test_a_training_step_has_finite_gradients(name):
    module, inputs = _load(name, 0)
    outputs = as_outputs(module.train()(*inputs))
    sum((y - torch.rand_like(y)).square().mean() for y in outputs).backward()
    gradients = {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
    assert [key for key, gradient in gradients.items() if not gradient.isfinite().all()] == []
    assert sum(bool(gradient.any()) for gradient in gradients.values()) > len(gradients) / 2
    torch.optim.SGD(module.parameters(), 1e-6).step()
    assert all(y.isfinite().all() for y in run_module(module, real_models.feeds(name, 0)))


@pytest.mark.parametrize(
    ("name", "rate", "loss_of"),
    [
        ("minilm", 1e-4, lambda y: nn.functional.cross_entropy(y[:, 0, :3], torch.arange(3))),
        (
            "ch_ppocr_mobile_v2.0_cls_infer",
            1e-3,
            lambda y: nn.functional.nll_loss(y.log(), torch.tensor([0, 1, 0])),
        ),
    ],
)
def test_the_loss_falls_under_adamw(name, rate, loss_of):
    module, inputs = _load(name, 1)
    optimiser, losses = torch.optim.AdamW(module.train().parameters(), rate, fused=True), []
    for _ in range(10):
        optimiser.zero_grad()
        loss = loss_of(module(*inputs))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_minilm_in_half_precision(dtype):
    module, (ids, mask, segments) = _load("minilm", 1)
    mask[2] = 0  # a row of padding alone
    expected = module(ids, mask, segments)
    with torch.autocast("cpu", dtype):
        mixed = module(ids, mask, segments)
    cast = module.to(dtype)(ids, mask, segments)
    assert cast.dtype == dtype
    for actual in (cast, mixed):
        assert actual.isfinite().all()
        similarity = torch.cosine_similarity(actual.float(), expected, -1)[:2].min()
        print(f"{actual.dtype}: least cosine similarity of a token {similarity:.5f}")
        assert similarity > 0.98


@pytest.mark.parametrize("name", [name for name in real_models.MODELS if name != "kokoro"])
@torch.no_grad()
def test_half_precision_keeps_shapes_and_makes_no_nan(name):
    module, inputs = _load(name, 0)
    expected = as_outputs(module(*inputs))
    # In this order the weights lose least.
    for dtype in (torch.float16, torch.bfloat16):
        actual = as_outputs(module.to(dtype)(*inputs))
        assert all(y.dtype == dtype and y.isfinite().all() for y in actual)
        if name != "piper":  # its weights compute the length
            assert [y.shape for y in actual] == [y.shape for y in expected]
