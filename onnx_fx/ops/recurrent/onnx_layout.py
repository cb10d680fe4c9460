"""How ONNX spells a recurrent layer, and writing one as a single node during an export."""

from typing import Any

import torch
from torch import Tensor

from onnx_fx.ops.recurrent.cells import Options

# The defaults of alpha and beta, for the activations that take them.
ACTIVATIONS: dict[str, tuple[float, ...]] = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Affine": (1.0, 0.0),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "ScaledTanh": (1.0, 1.0),
    "HardSigmoid": (0.2, 0.5),
    "Elu": (1.0,),
    "Softsign": (),
    "Softplus": (),
}
SPELLINGS = {name.lower(): name for name in ACTIVATIONS}


def gate_order(kind: str) -> list[int]:
    """For each of torch's gates, its position among ONNX's."""
    if kind == "LSTM":
        return [0, 2, 3, 1]
    return [1, 0, 2] if kind == "GRU" else [0]


def node_attributes(kind: str, hidden_size: int, options: Options) -> dict[str, Any]:
    direction, activations, clip, input_forget, linear_before_reset = options
    taken = [(SPELLINGS[name], alpha, beta) for name, alpha, beta in activations]
    attributes = {
        "hidden_size": hidden_size,
        "direction": direction,
        "activations": [name for name, _, _ in taken],
        "activation_alpha": [alpha for name, alpha, _ in taken if len(ACTIVATIONS[name]) > 0],
        "activation_beta": [beta for name, _, beta in taken if len(ACTIVATIONS[name]) > 1],
        "clip": clip,
        "input_forget": int(input_forget),
        "linear_before_reset": int(linear_before_reset and kind == "GRU"),
    }
    return {name: value for name, value in attributes.items() if value}


@torch.jit.unused
def write_node(
    kind: str,
    x: Tensor,
    weights: list[Tensor],
    h: Tensor,
    c: Tensor,
    lengths: Tensor | None,
    peepholes: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    """Stands for `run.recurrent` under `torch.onnx.export`."""
    order, directions, hidden = gate_order(kind), h.size(0), int(weights[1].size(1))
    count = len(weights) // directions

    def stacked(*positions: int) -> Tensor:
        gates = [
            weights[direction * count + position].narrow(0, order.index(gate) * hidden, hidden)
            for direction in range(directions)
            for position in positions
            for gate in range(len(order))
        ]
        return torch.cat(gates).unflatten(0, [directions, -1])

    states = [h, c] if kind == "LSTM" else [h]
    inputs = [x, stacked(0), stacked(1), stacked(2, 3) if count == 4 else None]
    inputs += [None if lengths is None else lengths.int(), *states]
    shapes = [(x.size(0), directions, x.size(1), hidden), *(state.shape for state in states)]
    y, *states = torch.onnx.ops.symbolic_multi_out(
        kind,
        inputs if peepholes is None else [*inputs, peepholes],
        node_attributes(kind, hidden, options),
        dtypes=[x.dtype] * len(shapes),
        shapes=shapes,
    )
    return y.transpose(1, 2).flatten(2), states[0], states[-1]
