import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import onnx_fx
from tests.neural.support import at_opset, draw, floats, ints, normal, pick, versions
from tests.support.cases import assert_same
from tests.support.models import (
    check_node,
    node_model,
    run_module,
    run_onnxruntime,
    run_reference,
)

PADDINGS = ("zeros", "border", "reflection")


def _run(op_type, inputs, opset, **options):
    model, feeds = node_model(op_type, inputs, opset, **options)
    return run_module(onnx_fx.load(model), feeds)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("opset", "rank"), [(16, 2), (20, 2), (20, 3), (22, 1), (22, 2), (22, 4)])
def test_grid_sample(opset, rank, mode, padding_mode, align_corners):
    inputs = [normal(2, 2, *[4, 3, 5, 3][:rank]), normal(2, *[5, 3, 1, 1][:rank], rank)]
    attributes = {"padding_mode": padding_mode, "align_corners": align_corners}
    spelled = f"bi{mode}" if opset == 16 and mode != "nearest" else mode
    in_onnxruntime = rank == 2 or (rank == 3 and mode != "cubic")
    if rank == 4:
        inputs[1] = inputs[1][:, :1]
    if mode == "cubic" and padding_mode == "border" and not in_onnxruntime:
        inputs[1] = inputs[1].clip(-1, 1)  # outside, the reference differs from onnxruntime's 2-D
    oracle = run_onnxruntime if in_onnxruntime else run_reference
    check_node("GridSample", inputs, opset, mode=spelled, oracle=oracle, **attributes)


@pytest.mark.parametrize("dtype", [np.int64, np.uint16, np.bool_])
def test_nearest_grid_sample_moves_any_type(dtype):
    x = np.array([[[[2**60 + 1, 0, 3]]]]).astype(dtype)
    grid = floats([[[1, 0], [-1, 0], [4, 0]]])
    actual = _run("GridSample", [x, grid], 22, mode="nearest", align_corners=1)
    assert_same(actual, [x[..., [2, 0, 1]]])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("sizes", [(3, 4), (2, 3, 4)])
def test_affine_grid(sizes, align_corners):
    inputs = [normal(2, len(sizes), len(sizes) + 1), ints(2, 3, *sizes)]
    check_node("AffineGrid", inputs, 20, align_corners=align_corners)


def _boxes(rng, count, extent):
    """Some reach outside, and some are turned inside out."""
    corners = rng.uniform(-2, extent, (count, 2))
    return np.hstack([corners, corners + rng.uniform(-1, extent, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("op_type", "opset"), versions("RoiAlign"))
def test_roi_align(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset])
    attributes = {
        "mode": pick(rng, "avg", "max"),
        "output_height": pick(rng, 1, 3),
        "output_width": 2,
        "sampling_ratio": pick(rng, 0, 0, 2),
        "spatial_scale": pick(rng, 1.0, 0.5),
    }
    if opset > 10:
        attributes["coordinate_transformation_mode"] = pick(rng, "half_pixel", "output_half_pixel")
    inputs = [normal(2, 2, 7, 9), _boxes(rng, 6, 8), ints(*draw(rng, 0, 1, 6))]
    # The reference gives the first version the later ones' shift by half a pixel.
    oracle = run_reference if opset > 10 else run_onnxruntime
    check_node(op_type, inputs, opset, oracle=oracle, **attributes)


def test_no_boxes():
    x, nothing = normal(1, 2, 4, 4), [np.zeros((0, 2, 1, 1), np.float32)]
    assert_same(_run("RoiAlign", [x, normal(0, 4), ints()], 22), nothing)
    assert_same(_run("MaxRoiPool", [x, normal(0, 5)], 22, pooled_shape=[1, 1]), nothing)
    assert_same(
        _run("NonMaxSuppression", [normal(1, 0, 4), normal(1, 2, 0), ints(5)], 11),
        [np.zeros((0, 3), np.int64)],
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("op_type", "opset"), versions("MaxRoiPool"))
def test_max_roi_pool(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset])
    rois = np.column_stack([floats(*draw(rng, 0, 1, 8)), _boxes(rng, 8, 16).round()])
    attributes = {"pooled_shape": draw(rng, 1, 3, 2), "spatial_scale": pick(rng, 1.0, 0.5)}
    oracle = at_opset(run_onnxruntime, 1)
    check_node(op_type, [normal(2, 2, 9, 11), rois], opset, oracle=oracle, **attributes)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("op_type", "opset"), versions("NonMaxSuppression"))
def test_non_max_suppression(op_type, opset, seed):
    rng = np.random.default_rng([seed, opset])
    inputs = [
        _boxes(rng, 80, 8).reshape(2, 40, 4),
        rng.random((2, 3, 40), np.float32).round(1),  # with ties
        ints(pick(rng, -1, 3, 100, 2**63 - 1)),
        pick(rng, None, floats(0.2), floats(0.5)),
        pick(rng, None, floats(0.3)),
    ]
    constant = pick(rng, (), (2, 3, 4))
    check_node(op_type, inputs, opset, center_point_box=seed % 2, constant=constant)


def _encoded(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_image_decoder_drops_alpha_and_low_bits():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert_same(
        _run("ImageDecoder", [_encoded(pixels)], 20, pixel_format="BGR"), [pixels[..., 2::-1]]
    )
    deep = _encoded(pixels[..., 0].astype(np.uint16) * 257)
    assert_same(_run("ImageDecoder", [deep], 20, pixel_format="Grayscale"), [pixels[..., :1]])


@pytest.mark.parametrize("length", [3, 60])
def test_damaged_image_is_empty(length):
    stream = _encoded(np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8))[:length]
    assert_same(_run("ImageDecoder", [stream], 20), [np.zeros((0, 0, 3), np.uint8)])


@pytest.mark.slow
def test_image_decoder_compiles_and_exports():
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    model, feeds = node_model("ImageDecoder", [_encoded(pixels)], 20)
    module = onnx_fx.load(model)
    assert_same(
        run_module(torch.compile(module, backend="aot_eager", fullgraph=True), feeds), [pixels]
    )
    exported = torch.onnx.export(module, (torch.tensor(feeds["in0"]),), verbose=False).model_proto
    assert_same(run_reference(exported, {exported.graph.input[0].name: feeds["in0"]}), [pixels])


def test_missing_pillow_is_named_at_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnx_fx.UnsupportedError, match=r"onnx-fx\[image\]"):
        onnx_fx.load(node_model("ImageDecoder", [np.zeros(3, np.uint8)], 20)[0])
