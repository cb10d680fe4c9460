"""Small networks after onnxruntime's quantisers, each written once for all tests."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.microsoft import test_written_by_onnxruntime as tools
from tests.support import small_networks
from tests.support.arrays import Draw
from tests.support.cases import as_outputs, to_torch

_FOLDER = tempfile.TemporaryDirectory()


class Mixer(nn.Module):
    """An embedding, linear layers on sequences, norms and a transposed convolution."""

    axes = {0: "batch"}
    opset = 17

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(20, 8), nn.LayerNorm(8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 6))
        self.up, self.each = nn.ConvTranspose1d(6, 4, 3, 2), nn.InstanceNorm1d(4, affine=True)
        self.batch, self.head = nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.batch.running_mean.normal_()
        self.batch.running_var.uniform_(0.5, 2)
        for parameter in [
            *self.norm.parameters(),
            *self.each.parameters(),
            *self.batch.parameters(),
        ]:
            nn.init.normal_(parameter, 0.5, 0.3)

    def forward(self, ids):
        x = self.block(self.norm(self.words(ids)))
        return self.head(self.batch(self.each(self.up(x.transpose(1, 2)))).transpose(1, 2))

    @staticmethod
    def feeds(seed):
        return {"ids": Draw(seed).rng.integers(0, 20, (3, 7)).astype(np.int64)}


@functools.cache
def quantised(network, steps=""):
    """The path of the network after these of `tools.STEPS`."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    if not steps:
        return small_networks.export(network, folder / "float.onnx")
    return tools.write(quantised(network), steps, network.feeds, folder)


def call(module, network):
    """The first result, with its gradient."""
    return as_outputs(module(*to_torch([*network.feeds(0).values()])))[0]


def gradients(module, network):
    y = call(module, network)
    (y * torch.arange(y.numel()).sin().view_as(y)).sum().backward()
    return {key: weight.grad.flatten() for key, weight in module.named_parameters()}


def check_saved(path, module, network):
    feeds = network.feeds(0)
    tools.assert_alike([call(module, network).detach()], tools.expected(path, feeds)[:1])
