"""Give a ViT that was exported for one image a new head, train it in batches, and export it.

    python examples/fine_tune_vit.py [MODEL.onnx] [--head PATH] [--blocks PATH] [--steps N]

Without a file, it makes a small one. A ViT from timm has `--head head --blocks blocks`.
"""

import argparse
import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import onnx_fx

CLASSES = 3


def small_vit(path):
    """A file as they are usually published: for a batch of 1, and for someone else's classes."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = ViTConfig(**sizes, intermediate_size=64, image_size=32, patch_size=8, num_labels=10)
    model = ViTForImageClassification(config).eval()
    for parameter in model.parameters():  # or the exporter would store all the zeros once
        parameter.data += 0.01 * torch.randn_like(parameter)
    torch.onnx.export(model, (torch.randn(1, 3, 32, 32),), path, dynamo=False)
    return path


def stripes(count, shape):
    """Noise with stripes that lie across, stand upright or are missing, and which of these."""
    labels = torch.randint(CLASSES, [count])
    across = (torch.arange(shape[-1]) // 2 % 2 * 2.0 - 1).expand(shape)
    patterns = torch.stack([across, across.mT, torch.zeros(shape)])
    return torch.randn(count, *shape) + patterns[labels], labels


def report(when, logits, labels):
    print(f"accuracy on unseen data {when}: {(logits.argmax(1) == labels).float().mean():.0%}")


def main(options, folder):
    torch.manual_seed(0)
    source = options.model or small_vit(folder / "vit.onnx")
    shape = onnxruntime.InferenceSession(source).get_inputs()[0].shape[1:]
    model = onnx_fx.load(source, blocks=True, dynamic_batch=True)

    width = model.get_submodule(options.head).in_features
    model.set_submodule(options.head, nn.Linear(width, CLASSES))
    blocks = model.get_submodule(options.blocks)
    for index, block in enumerate(blocks):
        blocks[index] = checkpoint_wrapper(block)

    unseen, answers = stripes(60, shape)
    with torch.no_grad():
        report("before", model(unseen), answers)
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=3e-4)
    for _ in range(options.steps):
        images, labels = stripes(16, shape)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()

    onnx_fx.export(model, unseen[:2], folder / "tuned.onnx")
    session = onnxruntime.InferenceSession(folder / "tuned.onnx")
    (port,) = session.get_inputs()
    logits = torch.from_numpy(session.run(None, {port.name: unseen.numpy()})[0])
    with torch.no_grad():
        torch.testing.assert_close(logits, model.eval()(unseen), rtol=1e-3, atol=1e-3)
    print(f"onnxruntime takes {port.shape}, and gives the module's results")
    report("after", logits, answers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--head", default="classifier")
    parser.add_argument("--blocks", default="vit.layers")
    parser.add_argument("--steps", type=int, default=60)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
