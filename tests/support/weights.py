"""Models with seeded weights, and a stand-in for training."""

import numpy as np
import torch
from onnx import numpy_helper

from onnx_fx.runtime.recurrent import Recurrent
from tests.support.models import parse


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def with_weights(text, weights, opset=18):
    """A model from ONNX's text syntax. A weight is an array, or the shape of a random one."""
    model = parse(text, opset)
    for seed, (name, weight) in enumerate(weights.items(), 1):
        array = normal(*weight, seed=seed) if isinstance(weight, tuple) else np.asarray(weight)
        array = np.abs(array) + 0.5 if name.endswith("var") else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def change_weights(module):
    """Move every parameter and running statistic by a few per cent."""
    with torch.no_grad():
        for key, tensor in module.state_dict(keep_vars=True).items():
            if tensor.requires_grad or "running_" in key:
                tensor.mul_(1 + 0.05 * torch.rand_like(tensor))
                tensor.add_(1e-4 * torch.rand_like(tensor))


def layer_names(module):
    """The classes of the layers, in order."""
    containers = torch.nn.Module, torch.nn.ModuleList, torch.nn.Sequential
    return [
        kind.__name__
        for kind in map(type, module.modules())
        if kind not in containers
        and (issubclass(kind, Recurrent) or kind.__module__.startswith("torch.nn.modules."))
    ]
