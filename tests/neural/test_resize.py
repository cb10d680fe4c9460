import numpy as np
import pytest

import onnx_fx
from tests.neural.support import at_opset, draw, floats, ints, normal, pick
from tests.support.cases import assert_same
from tests.support.models import (
    check_node,
    node_model,
    run_module,
    run_onnxruntime,
    run_reference,
)

TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
NEAREST = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
SCALES = (0.3, 0.5, 0.6, 1 / 3, 1, 1.3, 1.5, 1.7, 2, 2, 3)


@pytest.mark.parametrize("seed", range(200))
def test_resize_images(seed):
    rng = np.random.default_rng(seed)
    opset, mode = pick(rng, 11, 13, 18, 19), pick(rng, "nearest", "nearest", "linear", "cubic")
    # With the symmetric rule, rounding errors decide onnxruntime's nearest neighbours.
    extra = {11: ["tf_half_pixel_for_nn"]} if mode == "nearest" else {19: ["half_pixel_symmetric"]}
    transformation = pick(rng, *TRANSFORMATIONS, "tf_crop_and_resize", *extra.get(opset, []))
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, *NEAREST)
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": pick(rng, -0.75, -0.5), "exclude_outside": pick(rng, 0, 1)}
    x, roi, scales, sizes = normal(2, 2, *draw(rng, 4, 10, 2)), floats(), floats(), None
    if transformation == "tf_crop_and_resize":
        roi = floats(0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2))
        attributes["extrapolation_value"] = 7.0
        sizes = ints(2, 2, *draw(rng, 11, 14, 2))
    elif rng.random() < 0.5:
        scales = floats(1, 1, pick(rng, *SCALES), pick(rng, *SCALES))
    else:
        sizes = ints(2, 2, *draw(rng, 1, 16, 2))
    if opset > 11 and sizes is not None:
        scales = None
    constant = pick(rng, (2,), (1, 2, 3)) if opset == 11 else pick(rng, (), (1, 2, 3))
    check_node("Resize", [x, roi, scales, sizes], opset, constant=constant, **attributes)


@pytest.mark.parametrize("seed", range(30))
def test_resize_chosen_axes(seed):
    rng = np.random.default_rng(seed)
    x = normal(*draw(rng, 3, 6, pick(rng, 1, 2, 3)))
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
    attributes = {
        "antialias": pick(rng, 0, 1),
        "axes": axes,
        "exclude_outside": pick(rng, 0, 1),
        "keep_aspect_ratio_policy": pick(rng, "stretch", "not_larger", "not_smaller"),
        "mode": pick(rng, "linear", "cubic"),
    }
    sizes = ints(*draw(rng, 2, 8, len(axes)))
    check_node("Resize", [x, None, None, sizes], 19, oracle=run_reference, **attributes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("sizes", [(3, 4), (5, 14)])
def test_antialias(mode, sizes):
    inputs = [normal(1, 2, 11, 9), None, None, ints(1, 2, *sizes)]
    check_node("Resize", inputs, 18, mode=mode, antialias=1)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_integer_images(mode, dtype):
    x = (normal(1, 2, 4, 5) * 40).astype(np.int32).astype(dtype)
    check_node("Resize", [x, None, floats(1, 1, 2, 2)], 19, mode=mode)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, np.uint64, np.int64])
def test_nearest_moves_any_type(dtype):
    x = np.array([[0, 2**60 + 1]]).astype(dtype)
    model, feeds = node_model("Resize", [x, None, floats(1, 2)], 19)
    assert_same(run_module(onnx_fx.load(model), feeds), [x.repeat(2, 1)])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(2, 3), (1.5, 2.6)])
def test_upsample(mode, scales):
    x, full = normal(1, 2, 4, 5), floats(1, 1, *scales)
    check_node("Resize", [x, full], 10, mode=mode)
    check_node("Upsample", [x, full], 9, mode=mode)
    check_node("Upsample", [x, full], 10, mode=mode, oracle=at_opset(run_onnxruntime, 9))
    model, feeds = node_model("Upsample", [x], 7, mode=mode, scales=full.tolist())
    expected = run_onnxruntime(model, feeds)
    assert_same(run_module(onnx_fx.load(model), feeds), expected)
    first = {"height_scale": float(full[2]), "width_scale": float(full[3])}
    first["mode"] = mode.replace("linear", "bilinear")
    check_node("Upsample", [x], 1, oracle=lambda *_: expected, **first)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_first_resize_shrinks(mode):
    check_node("Resize", [normal(1, 2, 7, 10), floats(1, 1, 0.6, 0.7)], 10, mode=mode)


def test_scale_counts_even_if_the_size_stays():
    """onnxruntime copies its input here."""
    inputs = [normal(1, 1, 3, 9), None, floats(1, 1, 1, 1.1)]
    check_node("Resize", inputs, 19, mode="linear", oracle=run_reference)


def test_unknown_mode_is_refused_at_load():
    model, _ = node_model("Resize", [normal(2, 2), None, floats(1, 2)], 19, mode="area")
    with pytest.raises(onnx_fx.UnsupportedError, match="mode='area'"):
        onnx_fx.load(model)
