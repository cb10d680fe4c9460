"""Check one node of onnxruntime's own domain against onnxruntime."""

import numpy as np

from tests.support.cases import assert_same
from tests.support.models import node_model, run_onnxruntime
from tests.support.modes import check_in_every_mode


def microsoft_model(op_type, inputs, **options):
    return node_model(op_type, inputs, 1, domain="com.microsoft", **options)


def check_operator(op_type, inputs, compare=assert_same, **options):
    check_in_every_mode(*microsoft_model(op_type, inputs, **options), run_onnxruntime, compare)


def assert_same_but_for_ties(actual, expected):
    """onnxruntime's kernels reorder the arithmetic, so a value near a tie may round the other way."""
    ((levels,), (wanted,)) = actual, expected
    assert (levels.numpy().dtype, levels.shape) == (wanted.dtype, wanted.shape)
    difference = abs(levels.numpy().astype(int) - wanted)
    assert difference.max() <= 1
    assert difference.mean() < 0.02
    assert len(np.unique(wanted)) > 2
