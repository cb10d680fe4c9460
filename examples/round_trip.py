"""Fine-tune a model that holds a Loop, and take it back to onnxruntime, with and without a head."""

import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import onnx_fx

MODEL = Path(__file__).parent / "models" / "lstm_loop.onnx"


def batch(steps, size):
    """Sequences and initial states. The task is to output the mean of the first feature."""
    x, state = torch.randn(steps, size, 8), torch.zeros(size, 16)
    return (x, state, state), x[..., 0].mean(0)


def check(path, module, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs)}
    for theirs, ours in zip(session.run(None, feeds), module(*inputs)):
        torch.testing.assert_close(torch.from_numpy(theirs), ours.detach())
    print(f"{path.name} matches in onnxruntime. Inputs:")
    for port in session.get_inputs():
        print(f"  {port.name} {port.shape}")


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(16, 3)

    def forward(self, x, h, c):
        _, last, _ = self.encoder(x, h, c)
        return (self.head(last).softmax(-1),)


torch.manual_seed(0)
module = onnx_fx.load(MODEL)
optimiser = torch.optim.Adam(module.parameters(), lr=0.02)
for step in range(101):
    inputs, target = batch(steps=6, size=64)
    _, last, _ = module(*inputs)
    loss = nn.functional.mse_loss(last[:, 0], target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")

with tempfile.TemporaryDirectory() as folder:
    tuned, classifying = Path(folder, "tuned.onnx"), Path(folder, "classifier.onnx")
    other_sizes, _ = batch(steps=11, size=3)

    # Only the weights changed, so the original graph can be written again.
    onnx_fx.save(module, tuned)
    check(tuned, module, other_sizes)

    # A new head needs an export. The example's length and batch size are not fixed in the file.
    classifier = Classifier(module)
    onnx_fx.export(classifier, batch(steps=4, size=1)[0], classifying)
    check(classifying, classifier, other_sizes)
