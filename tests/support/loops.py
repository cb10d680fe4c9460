"""Look at how a module's loops were converted, and at how they ran."""

import sys

import torch

from onnx_fx.compiler import plans
from onnx_fx.runtime.control import Loop
from tests.support.cases import as_outputs, to_torch


def loops_of(module):
    return [child for child in module.modules() if isinstance(child, Loop)]


def plan_of(module):
    """What was derived from the module's first loop, once it has run."""
    return plans._KEPT_ALIVE[loops_of(module)[0].body]


def as_written(module):
    """The module, with hooks that keep every loop from being rearranged."""
    for loop in loops_of(module):
        loop.body.register_forward_pre_hook(lambda *_: None)
    return module


def python_calls(function, *args):
    """How many Python functions a call enters."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


def gradients(run, module, inputs):
    """Those of all weights and float inputs, for a fixed weighted sum of the float outputs."""
    inputs = [x.requires_grad_() if x.is_floating_point() else x for x in to_torch(inputs)]
    outputs = [y for y in as_outputs(run(*inputs)) if y.requires_grad]
    loss = sum((y.flatten() * torch.linspace(-1, 2, y.numel())).sum() for y in outputs)
    leaves = [x for x in (*module.parameters(), *inputs) if x.requires_grad]
    return torch.autograd.grad(loss, leaves, materialize_grads=True)
