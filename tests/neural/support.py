"""Seeded operands, and the versions that an operator has."""

import numpy as np
import onnx


def normal(*shape, seed=0, scale=1.0):
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def draw(rng, low, high, count):
    """`count` integers from `low` to `high`, both included."""
    return rng.integers(low, high + 1, count).tolist()


def pick(rng, *options):
    return options[rng.integers(len(options))]


def versions(*op_types):
    """Pairs of an operator and an opset at which it changed."""
    return sorted(
        (schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.name in op_types and not schema.domain
    )


def at_opset(oracle, opset):
    """An oracle for an old version that it lacks, where the meaning has not changed since."""

    def run(model, feeds):
        newer = onnx.ModelProto()
        newer.CopyFrom(model)
        newer.opset_import[0].version = opset
        return oracle(newer, feeds)

    return run
