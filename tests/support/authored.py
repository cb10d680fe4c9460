"""Small models with the habits of real ones: nested blocks, reused activations, shared layers."""

import functools

import torch
from torch import nn

from tests.support import families


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.conv2(self.relu(self.conv1(x))) + x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-2, -1) * 0.5).softmax(-1) @ v
        return self.proj(mixed.transpose(1, 2).reshape(batch, length, width))


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 12), nn.GELU(), nn.Dropout(), nn.Linear(12, width)
        )

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Hybrid(nn.Module):
    """Convolutions as in a ResNet, then a vision transformer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 2, 2)
        self.layer1 = nn.Sequential(Residual(8), Residual(8))
        self.cls_token = nn.Parameter(torch.randn(1, 1, 8))
        self.blocks = nn.ModuleList(Transformer(8) for _ in range(3))
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        x = self.layer1(self.stem(image)).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.size(0), -1, -1), x], 1)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 0])


def hybrid():
    torch.manual_seed(0)
    return families.as_if_trained(Hybrid())


def images(rows):
    return torch.randn(rows, 3, 8, 8)


@functools.cache
def hybrid_file(dynamo=False, dynamic=True):
    path = families.folder() / f"hybrid_{dynamo}_{dynamic}.onnx"
    return families.export(hybrid(), {"image": images(1 + dynamic)}, path, dynamo, dynamic)


class Reusing(nn.Module):
    """Calls one block on several inputs, back to back, and in two ways."""

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, other=None):
            return self.fc(x) * 2 if other is None else self.fc(x) + other

    def __init__(self):
        super().__init__()
        self.twin, self.again, self.either = self.Scaled(), self.Scaled(), self.Scaled()
        self.pool = nn.MaxPool1d(3, 1, 1)

    def forward(self, x):
        x = self.again(self.again(self.twin(x) * self.twin(x.exp())))
        x = self.either(self.either(x).sin(), x).unsqueeze(1)
        once = self.pool(x)
        return torch.cat([once, self.pool(once)], 1)


class Detector(nn.Module):
    """The fixed tensors of YOLO, Swin and Mask R-CNN, beside small ones that train."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 16, 1, bias=False), nn.Module()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.norm.register_buffer(name, torch.rand(16) + 0.5)
        self.dfl = nn.Conv2d(16, 1, 1, bias=False).requires_grad_(False)
        self.dfl.weight.copy_(torch.arange(16.0).view(1, 16, 1, 1))
        self.anchors = torch.rand(16)
        self.register_buffer("strides", torch.tensor([8.0] * 12 + [16.0] * 4))
        self.register_buffer("window", torch.eye(16) * 100 - 100)
        self.token, self.logit_scale = nn.Parameter(torch.rand(16)), nn.Parameter(torch.tensor(2.6))

    def forward(self, x):
        weight, bias, mean, var = (buffer.reshape(1, -1, 1, 1) for buffer in self.norm.buffers())
        scale = weight * (var + 1e-5).rsqrt()
        x = self.dfl(self.conv(x) * scale + (bias - mean * scale)).flatten(1)
        x = (x + self.anchors) * self.strides + self.token
        return (x * self.logit_scale + self.window).softmax(-1)
