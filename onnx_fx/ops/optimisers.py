"""One step of an optimiser, from the domain `ai.onnx.preview.training`.

`r` is the learning rate and `t` the number of steps so far. `inputs` holds the weights, then their
gradients, then each kind of state. The results are the new weights and then the new state.
"""

import torch
from torch import Tensor

from onnx_fx.ops.registry import choices, op

DOMAIN = "ai.onnx.preview.training"


def _per_weight(inputs: list[Tensor], kinds: int) -> list[list[Tensor]]:
    if len(inputs) % kinds != 0:
        raise ValueError(
            f"expected {kinds} tensors for each weight, but found {len(inputs)} in all"
        )
    count = len(inputs) // kinds
    return [[inputs[kind * count + index] for kind in range(kinds)] for index in range(count)]


def _per_kind(results: list[list[Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    ordered: list[Tensor] = []
    for kind in range(len(results[0])):
        ordered += [result[kind].to(inputs[index].dtype) for index, result in enumerate(results)]
    return ordered


@op("Adagrad", DOMAIN)
def adagrad(
    r: Tensor,
    t: Tensor,
    inputs: list[Tensor],
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    rate = r / (1 + t.to(r.dtype) * decay_factor)
    results: list[list[Tensor]] = []
    for tensors in _per_weight(inputs, 3):
        x, gradient, squares = tensors
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        results.append([x - rate * gradient / (squares.sqrt() + epsilon), squares])
    return _per_kind(results, inputs)


@op("Adam", DOMAIN)
def adam(
    r: Tensor,
    t: Tensor,
    inputs: list[Tensor],
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    steps = t.clamp(min=1).to(r.dtype)
    correction = (1 - torch.pow(beta, steps)).sqrt() / (1 - torch.pow(alpha, steps))
    rate = torch.where(t > 0, r * correction, r)
    results: list[list[Tensor]] = []
    for tensors in _per_weight(inputs, 4):
        x, gradient, mean, squares = tensors
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = x - rate * mean / (squares.sqrt() + epsilon)
        results.append([(1 - norm_coefficient_post) * moved, mean, squares])
    return _per_kind(results, inputs)


@op("Momentum", DOMAIN)
@choices(mode=("standard", "nesterov"))
def momentum(
    r: Tensor,
    t: Tensor,
    inputs: list[Tensor],
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    results: list[list[Tensor]] = []
    for tensors in _per_weight(inputs, 3):
        x, gradient, velocity = tensors
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + torch.where(t > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        results.append([x - r * direction, velocity])
    return _per_kind(results, inputs)
