"""Recognise a block that is one of torch's activations, however the exporter spelled it."""

import operator

import torch
from torch import Tensor, fx, nn

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops import registry

_OPERATORS = (
    *("Add", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish"),
    *("Mul", "Pow", "Relu", "Selu", "Sigmoid", "Softplus", "Sub", "Swish", "Tanh"),
    *("FusedGelu", "FusedHardSwish", "FusedSwish"),
)
_TORCH = (operator.add, operator.mul, operator.sub, operator.truediv, torch.clamp, torch.pow)
# The constants in a spelled-out activation were rounded to float32.
_TOLERANCE = 1e-6


def _is_elementwise(node: fx.Node) -> bool:
    return node.target in _TORCH or any(
        node.target in registry.BUILT_IN.get((domain, name), {}).values()
        for name in _OPERATORS
        for domain in ("", INTERNAL)
    )


def _candidates(graph: fx.Graph) -> list[nn.Module]:
    found = [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.ReLU6()]
    found += [nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(), nn.SELU(), nn.Softplus(), nn.ELU()]
    slopes = [node.kwargs["alpha"] for node in graph.nodes if "alpha" in node.kwargs]
    return found + [nn.LeakyReLU(float(f"{slope:.7g}")) for slope in slopes]


def _samples() -> Tensor:
    """Numbers of every magnitude, so that no bend of a function lies outside them."""
    options = {"dtype": torch.float64, "device": "cpu"}
    magnitudes = torch.cat([torch.logspace(-9, 39, 97, **options), torch.arange(65, **options) / 8])  # type: ignore[call-overload]
    return torch.cat([-magnitudes, magnitudes])


def as_activation(graph: fx.Graph) -> nn.Module | None:
    """The layer that computes what the graph does, if that is one smooth elementwise function."""
    inner = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    is_unary = len(graph.find_nodes(op="placeholder")) == 1
    is_single = isinstance(graph.output_node().args[0], fx.Node)
    if not (is_unary and is_single and all(map(_is_elementwise, inner))):
        return None
    x = _samples()
    y = fx.Interpreter(nn.Module(), graph=graph).run(x)
    scale = torch.maximum(y.abs(), x.abs().clamp(max=1))
    return next(
        (f for f in _candidates(graph) if ((f(x) - y).abs() <= _TOLERANCE * scale).all()), None
    )
