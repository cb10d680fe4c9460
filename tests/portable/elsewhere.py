"""Run saved modules in a process of their own: `python elsewhere.py <pickle or script> <folder>`.

For each `<name>.module` it reads calls from `<name>.calls`, and writes `<name>.results`: what each
call returned, or a traceback.
"""

import sys
import traceback
from pathlib import Path

import torch


def load(kind, file):
    if kind == "script":
        return torch.jit.load(file)
    module = torch.load(file, weights_only=False)
    sys.modules["onnx_fx"].save(module, file.with_suffix(".onnx"))
    return module


def run(kind, module, args):
    torch.manual_seed(0)
    return module(*args) if kind == "script" else module(**dict(zip(module.input_names, args)))


def main(kind, folder):
    if kind == "script":
        sys.modules["onnx_fx"] = None  # which makes importing it fail
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for file in Path(folder).glob("*.module"):
        try:
            module, calls = (
                load(kind, file),
                torch.load(file.with_suffix(".calls"), weights_only=False),
            )
            results = [run(kind, module, args) for args in calls]
        except Exception:
            results = traceback.format_exc()
        torch.save(results, file.with_suffix(".results"))


if __name__ == "__main__":
    main(*sys.argv[1:])
