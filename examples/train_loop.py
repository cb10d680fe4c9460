"""Train a model through its Loop: an LSTM cell learns to repeat what it read two steps ago."""

import argparse
from pathlib import Path

import torch
from torch import nn

import onnx_fx

MODEL = Path(__file__).parent / "models" / "lstm_loop.onnx"
SYMBOLS, WIDTH, LENGTH, DELAY, BATCH = 8, 16, 24, 2, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--compile", action="store_true", help="train with torch.compile")
args = parser.parse_args()

torch.manual_seed(0)
module, head = onnx_fx.load(MODEL), nn.Linear(WIDTH, SYMBOLS)
run = torch.compile(module) if args.compile else module
unseen = torch.randint(SYMBOLS, [LENGTH, BATCH])


def predict(symbols):
    """Scores for each step that has something to repeat, and the right answers."""
    zeros = torch.zeros(2, BATCH, WIDTH)
    states, _, _ = run(nn.functional.one_hot(symbols, SYMBOLS).float(), *zeros)
    return head(states[DELAY:]).flatten(0, 1), symbols[:-DELAY].flatten()


def accuracy():
    scores, answers = predict(unseen)
    return (scores.argmax(1) == answers).float().mean()


if args.compile:
    print("Compiling. The first time, this takes a minute or two.", flush=True)
print(f"Accuracy on unseen data before: {accuracy():.0%}")
optimiser = torch.optim.AdamW([*module.parameters(), *head.parameters()], lr=0.03)
for step in range(1, args.steps + 1):
    loss = nn.functional.cross_entropy(*predict(torch.randint(SYMBOLS, [LENGTH, BATCH])))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step:4}/{args.steps}  loss {loss.item():.3f}", flush=True)
print(f"Accuracy on unseen data after: {accuracy():.0%}")
