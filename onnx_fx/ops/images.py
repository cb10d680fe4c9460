"""Decoding images, with Pillow."""

import importlib.util
import io
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from onnx_fx.errors import UnsupportedError
from onnx_fx.ops import opaque
from onnx_fx.ops.registry import choices, op, prepared_by
from onnx_fx.ops.traits import MAY_WAIT

# Pillow knows more formats, and starts other programs for some of them.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _needs_pillow(**attributes: Any) -> dict[str, Any]:
    if importlib.util.find_spec("PIL") is None:
        raise UnsupportedError("it needs Pillow: pip install 'onnx-fx[image]'")
    return attributes


@torch.library.custom_op("onnx_fx::decode_image", mutates_args=(), tags=MAY_WAIT)
def _decode(stream: Tensor, channels: int) -> Tensor:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(stream.cpu().numpy().tobytes()), formats=_FORMATS) as image:
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                pixels = np.repeat(np.array(image)[..., None] >> 8, channels, 2).astype(np.uint8)
            else:
                pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except (OSError, SyntaxError, ValueError):
        return stream.new_empty([0, 0, channels])  # the specified answer to a damaged image
    return torch.from_numpy(pixels).to(stream.device)


@_decode.register_fake
def _decoded_shape(stream: Tensor, channels: int) -> Tensor:
    context = torch.library.get_ctx()
    return stream.new_empty([context.new_dynamic_size(), context.new_dynamic_size(), channels])


@op("ImageDecoder", since=20)
@choices(pixel_format=("RGB", "BGR", "Grayscale"))
@prepared_by(_needs_pillow)
def decode_image(encoded_stream: Tensor, pixel_format: str = "RGB") -> Tensor:
    channels = 1 if pixel_format == "Grayscale" else 3
    if not torch.jit.is_scripting():  # noqa: SIM102
        if opaque.is_writing_onnx():
            height, width = opaque.unknown_size(encoded_stream), opaque.unknown_size(encoded_stream)
            attributes: dict[str, Any] = {"pixel_format": pixel_format}
            inputs, shape = [encoded_stream], [height, width, channels]
            return symbolic("ImageDecoder", inputs, attributes, dtype=torch.uint8, shape=shape)
    image = torch.ops.onnx_fx.decode_image(encoded_stream, channels)
    return image.flip(2) if pixel_format == "BGR" else image
