"""Nodes of onnxruntime's own domain."""

import numpy as np

from tests.support.models import node_model


def microsoft_model(op_type, inputs, **options):
    return node_model(op_type, inputs, 1, domain="com.microsoft", **options)


def assert_same_but_for_ties(actual, expected):
    """onnxruntime reorders the arithmetic, so a value near a tie may round the other way."""
    ((levels,), (wanted,)) = actual, expected
    assert (levels.numpy().dtype, levels.shape) == (wanted.dtype, wanted.shape)
    difference = abs(levels.numpy().astype(int) - wanted)
    assert difference.max() <= 1
    assert difference.mean() < 0.02
    assert len(np.unique(wanted)) > 2
