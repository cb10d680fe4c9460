"""Models as onnxruntime's optimisers and quantisers write them."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import GraphOptimizationLevel, quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

import onnx_fx
from tests.support import real_models, small_networks
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.microsoft import microsoft_model
from tests.support.models import run_module
from tests.support.modes import MODES, compile_whole
from tests.support.small_networks import Classifier, Encoder, Tagger


def session(source, level, target=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(target or "")
    if target is None:
        # Without VNNI, products of uint8 and int8 saturate. The cure is one of the optimisations.
        options.add_session_config_entry("session.x64quantprecision", "1")
        # Others would put integer kernels in the place of float ones.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimise(source, target, feeds):
    session(source, GraphOptimizationLevel.ORT_ENABLE_EXTENDED, target)


def fuse(source, target, feeds, separate=False):
    options = FusionOptions("bert")
    options.use_multi_head_attention = separate
    model = optimize_model(str(source), "bert", opt_level=0, optimization_options=options)
    model.save_model_to_file(str(target))


def dynamic(source, target, feeds, **options):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, extra_options=extra, **options)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.samples = map(feeds, (0, 1))

    def get_next(self):
        return next(self.samples, None)


def static(source, target, feeds, **options):
    quantization.quantize_static(source, target, Samples(feeds), **options)


def four_bits(source, target, feeds, **options):
    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    quantiser = MatMulNBitsQuantizer(model, block_size=16, **options)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


STEPS = {
    "optimise": optimise,
    "fuse": fuse,
    "fuse_separate": functools.partial(fuse, separate=True),
    "dynamic": dynamic,
    "dynamic_by_channel": functools.partial(dynamic, per_channel=True),
    "dynamic_unsigned": functools.partial(dynamic, weight_type=QuantType.QUInt8),
    "qdq": static,
    "qdq_by_channel": functools.partial(static, per_channel=True),
    "qdq_4_and_16_bits": functools.partial(
        static, weight_type=QuantType.QInt4, activation_type=QuantType.QUInt16
    ),
    "qdq_float_weights": functools.partial(static, extra_options={"AddQDQPairToWeight": True}),
    "operators": functools.partial(
        static,
        quant_format=QuantFormat.QOperator,
        activation_type=QuantType.QUInt8,
        per_channel=True,
    ),
    "weights_in_qdq": functools.partial(four_bits, quant_format=QuantFormat.QDQ),
    "four_bits": functools.partial(four_bits, op_types_to_quantize=("MatMul", "Gather")),
}


def write(source, steps, feeds, folder):
    for step in steps.split():
        target = folder / f"{step}.onnx"
        STEPS[step](source, target, feeds)
        source = target
    return source


def expected(path, feeds):
    return session(path, GraphOptimizationLevel.ORT_ENABLE_EXTENDED).run(None, feeds)


def assert_alike(actual, wanted):
    """One value that rounds the other way moves those after it, by about a level."""
    for ours, theirs in zip(actual, wanted, strict=True):
        assert (ours.numpy().dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert abs(ours.numpy() - theirs).mean() < np.ptp(theirs) / 255 / 4


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return functools.cache(
        lambda network: small_networks.export(network, tmp_path_factory.mktemp("export") / "m.onnx")
    )


def case(network, steps, operators):
    return pytest.param(network, steps, set(operators.split()), id=f"{network.__name__}: {steps}")


@pytest.mark.parametrize(
    ("network", "steps", "operators"),
    [
        case(Encoder, "optimise", "LayerNormalization BiasGelu FusedMatMul"),
        case(Encoder, "fuse", "Attention EmbedLayerNormalization SkipLayerNormalization BiasGelu"),
        case(Encoder, "fuse_separate", "MultiHeadAttention"),
        case(Encoder, "dynamic_by_channel", "MatMulInteger"),
        case(Encoder, "dynamic optimise", "DynamicQuantizeMatMul MatMulIntegerToFloat"),
        case(Encoder, "fuse dynamic", "QAttention QEmbedLayerNormalization"),
        case(Encoder, "four_bits", "MatMulNBits GatherBlockQuantized"),
        case(Encoder, "qdq", "QuantizeLinear"),
        case(Classifier, "optimise", "FusedConv FusedGemm QuickGelu"),
        case(Classifier, "dynamic_unsigned", "ConvInteger"),
        case(Classifier, "qdq_by_channel", "QuantizeLinear"),
        case(Classifier, "qdq_4_and_16_bits", "QuantizeLinear"),
        case(Classifier, "qdq optimise", "QLinearConv"),
        case(Classifier, "operators", "QGemm QLinearAdd QLinearConcat QLinearSoftmax QLinearMul"),
        case(Tagger, "dynamic_by_channel", "DynamicQuantizeLSTM"),
    ],
)
def test_small_networks(network, steps, operators, modes, exported, tmp_path):
    path = write(exported(network), steps, network.feeds, tmp_path)
    assert operators <= {node.op_type for node in onnx.load(path).graph.node}
    rounds = any(step.startswith(("dynamic", "qdq", "operators")) for step in steps.split())
    module = onnx_fx.load(path)
    compare = assert_alike if rounds else assert_same
    for run in (MODES[mode](module) for mode in modes):
        for feeds in map(network.feeds, (0, 1)):
            compare(run_module(run, feeds), expected(path, feeds))


@pytest.mark.parametrize("steps", ["fuse", "fuse dynamic"])
def test_one_compiled_graph_serves_every_size(steps, exported, tmp_path):
    path = write(exported(Encoder), steps, Encoder.feeds, tmp_path)
    run = compile_whole(onnx_fx.load(path))
    run_module(run, Encoder.feeds(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(run_module(run, Encoder.feeds(4)), expected(path, Encoder.feeds(4)))


def gradients(path, feeds, dtype=torch.float32):
    module = onnx_fx.load(path).to(dtype)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in to_torch([*feeds.values()])]
    output = as_outputs(module(*inputs))[0]
    assert output.dtype == dtype
    (output * torch.arange(output.numel()).sin().view_as(output)).sum().backward()
    return [parameter.grad.float() for parameter in module.parameters()]


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(
    ("network", "step", "tolerance"),
    [
        (Encoder, "fuse", 0.01),
        (Classifier, "optimise", 0.01),
        (Classifier, "qdq_by_channel", 0.1),
        (Classifier, "qdq_float_weights", 0.1),
    ],
)
def test_gradients_follow_those_of_the_original(
    network, step, tolerance, dtype, exported, tmp_path
):
    path, feeds = write(exported(network), step, network.feeds, tmp_path), network.feeds(0)
    original, written = gradients(exported(network), feeds), gradients(path, feeds, dtype)
    assert sum(map(torch.numel, written)) == sum(map(torch.numel, original))
    assert norm(written) == pytest.approx(norm(original), rel=tolerance)


def test_a_model_laid_out_for_one_processor_is_refused():
    model, _ = microsoft_model("ReorderInput", [np.zeros((1, 8, 2, 2), np.float32)])
    model.graph.node[0].domain = model.opset_import[-1].domain = "com.microsoft.nchwc"
    with pytest.raises(onnx_fx.UnsupportedError, match="one processor.*ORT_ENABLE_EXTENDED"):
        onnx_fx.load(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", ["optimise", "fuse", "four_bits", "dynamic optimise", "fuse dynamic", "operators"]
)
def test_minilm(steps, tmp_path):
    feeds = functools.partial(real_models.feeds, "minilm")
    path = write(real_models.path("minilm"), steps, feeds, tmp_path)
    module = onnx_fx.load(path)
    for size, run in enumerate([module, compile_whole(module)]):
        actual, wanted = run_module(run, feeds(size)), expected(path, feeds(size))
        if "dynamic" in steps or steps == "operators":
            assert np.corrcoef(actual[0].flatten(), wanted[0].flatten())[0, 1] > 0.99
        else:
            assert_same(actual, wanted, 1e-3, 1e-3)
