"""Published models, at two sizes each, against onnxruntime. The first run downloads them."""

import functools

import numpy as np
import onnx
import pytest
import torch

import onnx_fx
from onnx_fx.compiler import routes
from onnx_fx.compiler.routes import Route
from tests.support import real_models
from tests.support.cases import assert_same
from tests.support.models import run_module, run_onnxruntime

# A transformer, a quantised one, a convolutional network, and a recurrent one with branches.
QUICK = ("minilm", "minilm_int8", "ch_ppocr_mobile_v2.0_cls_infer", "silero_vad")
# The sizes of their results depend on values, which ends a compiled graph.
IN_SEVERAL_GRAPHS = ("piper", "kokoro")
KOKORO_SPECTRUM = "/decoder/decoder/generator/STFT_output_0"
# Its pitch, its noise level, and what its decoder hands to the waveform generator.
KOKORO_FEATURES = [
    "/encoder/F0_proj/Conv_output_0",
    "/encoder/N_proj/Conv_output_0",
    "/decoder/decoder/generator/ups.0/ConvTranspose_output_0",
]


@functools.cache
def _expected(name, size):
    return run_onnxruntime(real_models.path(name), real_models.feeds(name, size))


def _correlation(actual, expected):
    return np.corrcoef(actual.numpy().ravel(), expected.ravel())[0, 1]


def _check(run, name):
    for size in (0, 1):
        actual, expected = run_module(run, real_models.feeds(name, size)), _expected(name, size)
        assert [tuple(y.shape) for y in actual] == [y.shape for y in expected]
        if name == "minilm_int8":
            # A change of 1e-6 upstream flips roundings, in onnxruntime too.
            assert _correlation(*actual, *expected) > 0.99
        elif name == "kokoro":
            # It takes the phase of rounding noise, so onnxruntime's own optimiser changes the
            # samples. The values are compared on both sides of that step, in a test of their own.
            assert actual[0].isfinite().all()
        else:
            assert_same(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", real_models.MODELS)
def test_eager(name):
    _check(onnx_fx.load(real_models.path(name)), name)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "eager"])
def test_kokoro_given_the_spectrum_whose_phase_it_takes(backend):
    model = onnx.load(real_models.path("kokoro"))
    graph = model.graph
    names = [*KOKORO_FEATURES, KOKORO_SPECTRUM]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    feeds = [real_models.feeds("kokoro", size) for size in (0, 1)]
    results = [run_onnxruntime(model, given) for given in feeds]

    graph.node.remove(next(node for node in graph.node if node.op_type == "STFT"))
    graph.output.pop()
    graph.input.append(onnx.helper.make_tensor_value_info(KOKORO_SPECTRUM, 1, [None] * 4))
    module = onnx_fx.load(model)
    if backend:
        torch.compiler.reset()
        module = torch.compile(module, backend=backend)
    for given, (*expected, spectrum) in zip(feeds, results):
        actual = run_module(module, [*given.values(), spectrum])
        assert_same(actual[1:], expected[1:], rtol=1e-3, atol=1e-3)
        assert _correlation(actual[0], expected[0]) > 0.999


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in real_models.MODELS],
)
def test_programs(name):
    with routes.recording() as records:
        _check(torch.compile(onnx_fx.load(real_models.path(name))), name)
    taken = [record.route for record in records if record.place == routes.MODEL]
    assert taken == [Route.PARTS if name in IN_SEVERAL_GRAPHS else Route.KERNEL] * 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("name", real_models.MODELS)
def test_compiled(name, backend):
    torch.compiler.reset()
    module = onnx_fx.load(real_models.path(name))
    _check(torch.compile(module, backend=backend, fullgraph=name not in IN_SEVERAL_GRAPHS), name)
