import numpy as np
import pytest

import onnx_fx
from tests.neural.support import normal, versions
from tests.support.models import check_node, node_model, run_module, run_reference


@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)]
)
def test_dft(parts, inverse, onesided, length):
    inputs = [normal(2, 6, 5, parts), None if length is None else np.array(length)]
    options = {"inverse": inverse, "onesided": onesided, "oracle": run_reference}
    check_node("DFT", inputs, 17, **options)
    check_node("DFT", inputs, 17, axis=2, **options)
    check_node("DFT", inputs, 20, **options)
    check_node("DFT", [*inputs, np.array(-3)], 20, **options)


@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0)])
@pytest.mark.parametrize(("window", "length"), [(True, False), (False, True), (True, True)])
def test_stft(parts, onesided, window, length):
    inputs = [normal(2, 30, parts), np.array(4), normal(10) if window else None]
    check_node("STFT", [*inputs, np.array(10) if length else None], 17, onesided=onesided)


def test_faint_bins_of_a_steady_signal_have_a_phase():
    """Exporters spell the phase as atan(imaginary / real), which must not be 0 / 0."""
    window = np.hanning(21)[:-1].astype(np.float32)
    signal = np.float32(0.03) + normal(1, 4000, 1, scale=1e-8)
    model, feeds = node_model("STFT", [signal, np.array(5), window], 17)
    (spectrum,) = run_module(onnx_fx.load(model), feeds)
    assert not (spectrum[..., 1] / spectrum[..., 0]).isnan().any()


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("output_datatype", [1, 11])
@pytest.mark.parametrize(
    ("op_type", "opset"), versions("HannWindow", "HammingWindow", "BlackmanWindow")
)
def test_windows(op_type, opset, output_datatype, periodic):
    attributes = {"periodic": periodic, "output_datatype": output_datatype}
    check_node(op_type, [np.array(11)], opset, oracle=run_reference, **attributes)


@pytest.mark.parametrize(("bins", "length", "rate"), [(8, 64, 8000), (40, 400, 16000)])
def test_mel_weight_matrix(bins, length, rate):
    edges = [np.array(hertz, np.float32) for hertz in (50, rate / 2 - 100)]
    check_node("MelWeightMatrix", [*map(np.array, (bins, length, rate)), *edges], 17)
