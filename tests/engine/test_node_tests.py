"""ONNX's node tests as kernels. Each gives the expected result, or is refused with a reason."""

import copy

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.loops import NotTaken, in_one_kernel
from tests.support.node_suite import as_numpy, one_node_tests

_TESTS_OF_EACH = 3
_MUST_HAVE_KERNELS = """
    Abs Add And ArgMax ArgMin Attention BatchNormalization Clip Concat Conv CumSum DepthToSpace Div
    Einsum Elu Equal Erf Exp Expand Flatten GRU Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GroupNormalization HardSigmoid LSTM LayerNormalization LogSoftmax MatMul Max
    Mod NonZero OneHot Pad Pow RMSNormalization RNN ReduceL2 ReduceLogSumExp ReduceMax ReduceMean
    ReduceProd ReduceSum Reshape RotaryEmbedding ScatterElements ScatterND Slice Softmax Softplus
    Split Squeeze Tile TopK Transpose Trilu Where
"""


def pytest_generate_tests(metafunc):
    found = one_node_tests(metafunc.config)
    metafunc.parametrize("cases", [pytest.param(found[name], id=name) for name in sorted(found)])


def _with_stored_sizes(case):
    """In real files axes, shapes and the like are initializers. Returns the other inputs too."""
    model, inputs = copy.deepcopy(case.model), []
    for position, value in enumerate(as_numpy(case.data_sets[0][0])):
        value = np.asarray(value) if np.isscalar(value) else value
        if (
            position
            and isinstance(value, np.ndarray)
            and value.ndim < 2
            and value.dtype.kind == "i"
        ):
            name = model.graph.input[position].name
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        else:
            inputs.append(value)
    return model, to_torch(inputs)


@pytest.mark.slow
@torch.no_grad()
def test_an_operator_in_a_kernel(cases):
    taken = 0
    for case in cases[:: -(-len(cases) // _TESTS_OF_EACH)]:
        model, inputs = _with_stored_sizes(case)
        module = onnx_fx.load(model)
        try:
            actual = as_outputs(in_one_kernel(module)(*inputs))
        except NotTaken:
            continue
        taken += 1
        if "training_dropout" not in case.name:
            rtol = 2**-6 if "16" in case.name else case.rtol
            assert_same(actual, as_outputs(module(*inputs)), rtol, atol=1e-6)
    assert taken or cases[0].model.graph.node[0].op_type not in _MUST_HAVE_KERNELS.split()
