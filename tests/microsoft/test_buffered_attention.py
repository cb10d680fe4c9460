"""DecoderMaskedMultiHeadAttention and SparseAttention."""

import copy

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import assert_same
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module, run_onnxruntime


def masked_model(inputs, outputs, **options):
    name = "DecoderMaskedMultiHeadAttention"
    model, feeds = microsoft_model(name, inputs, outputs=outputs, num_heads=2, **options)
    model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    return model, feeds


def int32(values):
    return np.array(values, np.int32)


def own_attention(given):
    """Two entries with two beams each, three tokens so far, and room for six."""
    draw = Draw()
    inputs = [draw.floats(4, 1, 8) for _ in range(3)]
    inputs.append(int32(draw.rng.random((4, 4)) > 0.3) if "mask" in given else None)
    inputs.append(draw.floats(1, 2, 1, 4) if "scores" in given else None)
    inputs += [draw.floats(4, 2, 6, 4), draw.floats(4, 2, 6, 4), int32([3])]
    inputs += (
        [int32([2]), int32(draw.rng.integers(0, 2, (2, 2, 6)))] if "beams" in given else [None] * 2
    )
    return [*inputs, draw.floats(24) if "bias" in given else None]


@pytest.mark.parametrize("given", ["", "mask bias", "scores", "beams", "beams mask scores bias"])
@pytest.mark.parametrize("outputs", [3, 4])
def test_decoding_with_a_buffer(check_model, given, outputs):
    options = {"past_present_share_buffer": 1, "output_qk": outputs - 3, "mask_filter_value": -30.0}
    check_model(*masked_model(own_attention(given), outputs, scale=0.3, **options))


def test_joined_projections():
    """onnxruntime has this form only on CUDA."""
    inputs = own_attention("beams bias")
    expected = run_onnxruntime(*masked_model(inputs, 3, past_present_share_buffer=1))
    inputs[:3] = np.concatenate(inputs[:3], 2), None, None
    model, feeds = masked_model(inputs, 3, past_present_share_buffer=1)
    assert_same(run_module(onnx_fx.load(model), feeds), expected)


@pytest.mark.parametrize("masked", [False, True])
def test_cross_attention_with_its_scores(check_model, masked):
    draw = Draw()
    mask = int32([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]]) if masked else None
    inputs = [draw.floats(2, 1, 8), draw.floats(2, 2, 5, 4), draw.floats(2, 2, 5, 4), mask]
    inputs += [None] * 6 + [draw.floats(24)]
    model, feeds = masked_model(inputs, 4, output_qk=1)
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    check_model(model, feeds)


def run_in_place(model, feeds):
    """onnxruntime insists that the past and the present are one buffer."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {n: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out0")
    binding.bind_ortvalue_output("out1", values["in3"])
    binding.bind_ortvalue_output("out2", values["in4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_each_in_place(model, feeds):
    """onnxruntime reads the wrong scores for an entry that is shorter than another."""
    results, shared = [], ("in5", "in6", "in9", "in10")
    for index in range(len(feeds["in8"])):
        entry = {n: x if n in shared else x[index : index + 1] for n, x in feeds.items()}
        alone = copy.deepcopy(model)
        alone.graph.initializer[0].raw_data = entry["in8"].tobytes()
        for value in alone.graph.input:
            value.type.tensor_type.ClearField("shape")
        results.append(run_in_place(alone, entry))
    return list(map(np.concatenate, zip(*results)))


@pytest.mark.parametrize(("length", "totals"), [(53, [53, 53]), (1, [60, 33]), (1, [1, 1])])
@pytest.mark.parametrize(("joined", "rotary"), [(False, None), (True, 0), (False, 1)])
def test_sparse_attention(check_model, length, totals, joined, rotary):
    draw = Draw()
    inputs = [draw.floats(2, length, heads * 16) for heads in (4, 2, 2)]
    if joined:
        inputs = [np.concatenate(inputs, 2), None, None]
    inputs += [draw.floats(2, 2, 64, 16), draw.floats(2, 2, 64, 16)]
    inputs.append(int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]]))
    inputs.append(int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]]))
    inputs += [int32([max(totals)]), int32(totals)]
    options = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16}
    if rotary is not None:
        inputs += [draw.floats(64, 8), draw.floats(64, 8)]
        options |= {"do_rotary": 1, "rotary_interleaved": rotary, "scale": 0.1}
    model, feeds = microsoft_model("SparseAttention", inputs, outputs=3, constant=[7], **options)
    check_model(model, feeds, oracle=run_each_in_place)
