"""Tune a model with a Loop, build it into the folder `echo`, and call that from Python and C.

An LSTM cell learns to repeat the symbol that it read two steps ago.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import onnx_fx

HERE = Path(__file__).parent
SYMBOLS, WIDTH, DELAY, BATCH = 8, 16, 2, 64

torch.manual_seed(0)
module = onnx_fx.load(HERE / "models" / "lstm_loop.onnx")
optimiser = torch.optim.AdamW(module.parameters(), lr=0.03)
for step in range(1, 201):
    symbols = torch.randint(SYMBOLS, [24, BATCH])
    x = nn.functional.one_hot(symbols, SYMBOLS).float()
    states, _, _ = module(x, *torch.zeros(2, BATCH, WIDTH))
    scores = 8 * states[DELAY:, :, :SYMBOLS]  # the first half of the state says which symbol
    loss = nn.functional.cross_entropy(scores.flatten(0, 1), symbols[:-DELAY].flatten())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}", flush=True)

onnx_fx.build(module, "echo")

# From here on, nothing needs torch.
sys.path.insert(0, ".")
from echo import Session  # noqa: E402

x = np.eye(SYMBOLS, dtype=np.float32)[[3, 1, 4, 1, 5, 7, 2, 6, 0, 0], None]
zeros = np.zeros((1, WIDTH), np.float32)
(states,) = Session().run(["y"], {"x": x, "h0": zeros, "c0": zeros})
print("From Python:", *states[DELAY:, 0, :SYMBOLS].argmax(1), flush=True)

links = ["-Iecho", "-Lecho", "-lecho", "-Wl,-rpath,echo"]
subprocess.run(["cc", HERE / "call_echo.c", *links, "-o", "call_echo"], check=True)
subprocess.run(["./call_echo"], check=True)
