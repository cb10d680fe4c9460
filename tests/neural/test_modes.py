"""Each way through an operator scripts, compiles, exports, changes its type and has gradients."""

import numpy as np
import pytest
import torch

import onnx_fx
from tests.neural.support import floats, ints, normal
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.models import node_model, run_module, run_onnxruntime

BOXES = floats([0.3, 1.2, 4.1, 3.3], [1.1, 0.2, 2.6, 4.9])
SAME = {"auto_pad": "SAME_LOWER", "strides": [2, 2]}
POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}
HEADS = {"q_num_heads": 2, "kv_num_heads": 1}
LINEAR = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}


def _image(n):
    return normal(2, 3, n, n + 1)


def _tokens(n, *widths):
    return [normal(2, n, width, seed=seed, scale=0.5) for seed, width in enumerate(widths)]


def _sized(op_type, inputs, opset=22, constant=(), **attributes):
    """A function from a size to a model and its feeds."""
    return lambda n: node_model(op_type, inputs(n), opset, constant=constant, **attributes)


def _on_image(op_type, *constants, **options):
    positions = range(1, len(constants) + 1)
    return _sized(op_type, lambda n: [_image(n), *constants], constant=positions, **options)


MODELS = {
    "conv_same": _on_image("Conv", normal(2, 3, 3, 2), **SAME),
    "conv_transpose_same": _on_image("ConvTranspose", normal(3, 2, 3, 3), normal(2), **SAME),
    "deform_conv": _sized(
        "DeformConv", lambda n: [_image(n), normal(2, 3, 2, 1), normal(2, 4, n - 1, n + 1)]
    ),
    "max_pool": _on_image("MaxPool", pads=[2, 0, 1, 1], **POOL),
    "max_pool_indices": _on_image("MaxPool", outputs=2, kernel_shape=[3, 2], **SAME),
    "average_pool": _on_image("AveragePool", pads=[2, 0, 1, 1], **POOL),
    "lp_pool": _on_image("LpPool", p=3, **POOL),
    "resize_whole": _on_image("Resize", None, floats(1, 1, 2, 3)),
    "resize_linear": _on_image("Resize", None, floats(1, 1, 1.7, 0.5), **LINEAR),
    "resize_cubic": _on_image("Resize", None, None, ints(4, 9), mode="cubic", axes=[2, 3]),
    "local_response_norm": _on_image("LRN", size=2, alpha=0.5),
    "instance_norm": _on_image("InstanceNormalization", normal(3), normal(3, seed=1)),
    "grid_sample": _sized("GridSample", lambda n: [_image(n), normal(2, n, 3, 2)]),
    "grid_sample_1d": _sized(
        "GridSample", lambda n: [normal(2, 3, n), normal(2, n + 1, 1)], padding_mode="reflection"
    ),
    "roi_align": _on_image("RoiAlign", BOXES, ints(1, 0), output_width=2, sampling_ratio=2),
    "attention": _sized("Attention", lambda n: _tokens(n, 8, 4, 4), 23, is_causal=1, **HEADS),
    "attention_window": _sized(
        "Attention", lambda n: _tokens(n, 8, 4, 4), 25, left_window_size=2, softcap=2.0, **HEADS
    ),
    "rotary_embedding": _sized("RotaryEmbedding", lambda n: _tokens(n, 8, 2, 2), 23, num_heads=2),
    "linear_attention": _sized(
        "LinearAttention",
        lambda n: [*_tokens(n, 6, 3, 2), None, *_tokens(n, 3, 1)],
        29,
        outputs=3,
        **HEADS,
    ),
    "causal_conv": _sized(
        "CausalConvWithState", lambda n: [normal(2, 3, n), normal(3, 1, 2)], 29, outputs=2
    ),
    "cross_entropy": _sized("SoftmaxCrossEntropyLoss", lambda n: [normal(n, 3), np.arange(n) % 3]),
    "stft": _sized("STFT", lambda n: [normal(2, 4 * n, 1), np.array(3), normal(8)], 17, (1, 2)),
    "gru": _sized(
        "GRU",
        lambda n: [normal(n, 2, 3), normal(1, 6, 3), normal(1, 6, 2)],
        outputs=2,
        hidden_size=2,
    ),
}
# These read tensors to learn how much there is to do, which `torch.export` cannot follow.
READING = {
    "adaptive_roi_align": _on_image("RoiAlign", BOXES, ints(1, 0), output_width=2, mode="max"),
    "max_roi_pool": _on_image("MaxRoiPool", floats([1, 0, 1, 3, 4]), pooled_shape=[2, 2]),
}
# The size of the result depends on values.
UNSIZED = {
    "non_max_suppression": _sized(
        "NonMaxSuppression", lambda n: [normal(2, n, 4), normal(2, 3, n), ints(4), floats(0.1)]
    ),
}
EVERY = MODELS | READING | UNSIZED


def _load(name, size=5):
    model, feeds = EVERY[name](size)
    return onnx_fx.load(model), to_torch([*feeds.values()])


def _check(name, run, module, sizes=(5, 8)):
    for size in sizes:
        feeds = EVERY[name](size)[1]
        assert_same(run_module(run, feeds), run_module(module, feeds))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", EVERY)
def test_script(name):
    module, _ = _load(name)
    _check(name, torch.jit.script(module), module)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EVERY)
def test_compile(name, backend):
    torch.compiler.reset()
    module, _ = _load(name)
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    _check(name, compiled, module)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_export_with_dynamic_sizes(name):
    module, args = _load(name, 7)
    shapes = [[torch.export.Dim.AUTO] * x.dim() for x in args]
    program = torch.export.export(module, tuple(args), dynamic_shapes=shapes)
    _check(name, program.module(), module, (7, 9))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["roi_align", *READING, *UNSIZED])
def test_onnx_export_writes_the_node(name):
    module, args = _load(name)
    exported = torch.onnx.export(module, tuple(args), opset_version=21, verbose=False).model_proto
    model, feeds = EVERY[name](5)
    assert model.graph.node[0].op_type in [node.op_type for node in exported.graph.node]
    assert_same(run_onnxruntime(exported, [*feeds.values()]), run_module(module, feeds))


@pytest.mark.parametrize("name", ["linear_attention", "roi_align", *READING])
def test_compiled_gradients(name):
    torch.compiler.reset()
    module, args = _load(name)
    first = args[0].requires_grad_()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    losses = [as_outputs(run(*args))[0].square().sum() for run in (compiled, module)]
    assert_same(*(torch.autograd.grad(loss, first) for loss in losses))


@pytest.mark.parametrize("name", MODELS | READING)
def test_gradients_match_finite_differences(name):
    module, args = _load(name)
    args = [x.double().requires_grad_() if x.is_floating_point() else x for x in args]
    assert torch.autograd.gradcheck(module.double(), args, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS | READING)
def test_short_floats(name, dtype):
    module, args = _load(name)
    expected = as_outputs(module(*args))[0]
    args = [x.to(dtype) if x.is_floating_point() else x for x in args]
    actual = as_outputs(module.to(dtype)(*args))[0]
    assert actual.dtype == dtype
    assert (actual - expected).abs().max() < 8 * torch.finfo(dtype).eps * expected.abs().max()
