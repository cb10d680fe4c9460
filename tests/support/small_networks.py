"""Small networks in the form that onnxruntime's optimisers and quantisers look for."""

import math

import numpy as np
import torch
from torch import nn

from tests.support.arrays import Draw

HEADS, HIDDEN = 2, 32


class Encoder(nn.Module):
    """One layer of BERT."""

    axes = {0: "batch", 1: "length"}

    def __init__(self):
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(n, HIDDEN) for n in (50, 16, 2))
        self.query, self.key, self.value, self.out, self.up, self.down = (
            nn.Linear(HIDDEN, HIDDEN) for _ in range(6)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(3))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter, 0.5, 0.3)
        self.register_buffer("steps", torch.arange(16).unsqueeze(0))

    def forward(self, ids, segments, mask):
        x = self.words(ids) + self.segments(segments) + self.positions(self.steps[:, : ids.size(1)])
        x = self.norms[0](x)
        q, k, v = (
            layer(x).view(x.size(0), x.size(1), HEADS, HIDDEN // HEADS)
            for layer in (self.query, self.key, self.value)
        )
        scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / math.sqrt(HIDDEN // HEADS)
        scores = scores + (1.0 - mask[:, None, None, :].float()) * -10000.0
        mixed = (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
        x = self.norms[1](self.out(mixed.reshape(x.size(0), x.size(1), HIDDEN)) + x)
        return self.norms[2](self.down(nn.functional.gelu(self.up(x))) + x)

    @staticmethod
    def feeds(seed):
        ids = Draw(seed).rng.integers(0, 50, (2 + seed % 2, 5 + seed))
        mask = np.ones_like(ids)
        mask[1, -2:] = 0
        return {"ids": ids, "segments": ids % 2, "mask": mask}


class Classifier(nn.Module):
    """Convolutions with a residual, a gate and pools, whose odd windows never average to a tie."""

    axes = {0: "batch"}

    def __init__(self):
        super().__init__()
        self.first, self.depthwise = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.wide, self.hidden, self.head = nn.Conv2d(32, 8, 3), nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, image):
        x = torch.max_pool2d(self.first(image).relu(), 2)
        y = nn.functional.leaky_relu(self.depthwise(x) + x)
        x = nn.functional.avg_pool2d(torch.cat([y * y.sigmoid(), x], 1), 3, 1)
        x = nn.functional.adaptive_avg_pool2d(self.wide(x), 1).flatten(1)
        x = self.head(self.hidden(x).relu())
        return x, x.softmax(1)

    @staticmethod
    def feeds(seed):
        return {"image": Draw(seed).floats(2 + seed % 2, 3, 16, 16, size=4)}


class Tagger(nn.Module):
    axes = {0: "length"}

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, bidirectional=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0])

    @staticmethod
    def feeds(seed):
        return {"x": Draw(seed).floats(4 + seed, 1, 6)}


def export(network, path):
    torch.manual_seed(0)
    feeds = network.feeds(0)
    torch.onnx.export(
        network().eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        dynamic_axes=dict.fromkeys(feeds, network.axes),
        opset_version=getattr(network, "opset", 14),
        dynamo=False,
    )
    return path
