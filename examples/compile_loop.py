"""Convert a model that holds a Loop, compile it, check it against onnxruntime and time both."""

from pathlib import Path

import onnxruntime
import torch

import onnx_fx
from onnx_fx.checking.timing import race

MODEL = Path(__file__).parent / "models" / "viterbi.onnx"

torch.set_num_threads(1)
torch.set_grad_enabled(False)
emissions = torch.randn(256, 1, 32)

module = onnx_fx.load(MODEL)
print(f"{MODEL.name}: {module.input_names} -> {module.output_names}")
print("Compiling, which takes a few seconds.", flush=True)
compiled = torch.compile(module)
results = compiled(emissions)

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(MODEL, options, providers=["CPUExecutionProvider"])
feeds = {"emissions": emissions.numpy()}
for ours, theirs in zip(results, session.run(None, feeds)):
    torch.testing.assert_close(ours, torch.from_numpy(theirs))
print("The outputs match onnxruntime's.")

times = race(
    {
        "onnxruntime": lambda: session.run(None, feeds),
        "eager": lambda: module(emissions),
        "compiled": lambda: compiled(emissions),
    }
)
for name, seconds in times.items():
    print(f"{name:<12}{seconds * 1e3:7.2f} ms{times['onnxruntime'] / seconds:7.2f}x")
