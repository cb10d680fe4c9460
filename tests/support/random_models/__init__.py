"""Valid random models, full of control flow. A seed always gives the same model and inputs."""

import random

import numpy as np
from onnx import helper

from tests.support.random_models import containers, control
from tests.support.random_models.scope import INTEGER, TRUTH, WIDTH, Scope, tensor_of

_OPSETS = (11, 12, 13, 14, 16, 17, 17, 18, 18, 21, 23)


def _feed(rng, value, sizes):
    if value.kind == "optional":
        return _feed(rng, value.holds, sizes) if rng.random() < 0.5 else None
    if value.kind == "sequence":
        return [_feed(rng, tensor_of(value.shape), sizes) for _ in range(rng.integers(1, 4))]
    if value.kind == "tensor":
        return rng.uniform(-1, 1, [sizes.get(dim, dim) for dim in value.shape]).astype(np.float32)
    return np.array(rng.integers(5) if value.kind == "integer" else rng.random() < 0.5)


def random_model(seed):
    """A model, and two lists of inputs that differ in their sizes."""
    rng = random.Random(seed)
    scope = Scope(rng, rng.choice(_OPSETS))
    row = tensor_of(("N", WIDTH))
    inputs = [INTEGER, TRUTH, row, tensor_of(("T", "N", WIDTH))]
    inputs += [containers.sequence_of(row.shape, least=1)] * scope.chance(0.15)
    inputs += [containers.optional_of(row)] * (scope.opset >= 16 and scope.chance(0.15))
    for like in inputs:
        scope.parameter(like)
    control.fill(scope, scope.one_of(0, 0, 1))
    control.control_flow(scope)
    control.fill(scope, scope.one_of(0, 1, 2))
    made = scope.values[len(inputs) :]
    # Some results stay unread, and some that were read are returned too.
    outputs = [x for x in made[:-1] if scope.chance(0.1 if x.name in scope.read else 0.9)]
    graph = scope.graph([*outputs, made[-1]])
    opsets = [helper.make_opsetid("", scope.opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    short = {"T": rng.choice([1, 2, 4, 5]), "N": rng.choice([1, 2, 2])}
    long = {"T": rng.choice([6, 7, 9, 17]), "N": rng.choice([3, 4])}
    numbers = np.random.default_rng(seed)
    return model, [[_feed(numbers, x, sizes) for x in inputs] for sizes in (short, long)]
