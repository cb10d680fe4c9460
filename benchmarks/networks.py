"""Common networks and a forest, of real sizes and with random weights. Each is exported once."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.language import FOLDERS
from benchmarks.workloads import Workload, feed_forward
from tests.support import real_models
from tests.support.loop_models import floats


def _resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetModel

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return ResNetModel(ResNetConfig(layer_type="basic", **sizes))


def _mobilenet_v2() -> nn.Module:
    from transformers import MobileNetV2Config, MobileNetV2Model

    model = MobileNetV2Model(MobileNetV2Config(tf_padding=False)).train()
    # Without real statistics in the norms, the activations vanish.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    model(torch.randn(4, 3, 224, 224))
    return model


def _vit_small() -> nn.Module:
    from transformers import ViTConfig, ViTModel

    return ViTModel(ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536))


def _whisper_tiny_encoder() -> nn.Module:
    from transformers import WhisperConfig, WhisperModel

    return WhisperModel(WhisperConfig()).encoder


def _yolo11n() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", verbose=False).eval().fuse(verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model


def exported(name: str, make: Callable[[], nn.Module], *shape: int) -> Workload:
    path, x = FOLDERS / f"{name}.onnx", floats(*shape)
    if not path.exists():
        FOLDERS.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        torch.onnx.export(make().eval(), (torch.from_numpy(x),), path, dynamo=False)
    return Workload(name, path, [x])


def networks() -> Iterator[Workload]:
    yield exported("resnet18", _resnet18, 1, 3, 224, 224)
    yield exported("mobilenet_v2", _mobilenet_v2, 1, 3, 224, 224)
    yield exported("vit_small", _vit_small, 1, 3, 224, 224)
    yield exported("whisper_tiny_encoder", _whisper_tiny_encoder, 1, 80, 3000)
    if (FOLDERS / "yolo11n.onnx").exists() or importlib.util.find_spec("ultralytics"):
        yield exported("yolo11n", _yolo11n, 1, 3, 640, 640)
    else:
        print("yolo11n is left out: it needs the package ultralytics", file=sys.stderr)


def _forest(path: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestRegressor

    x = floats(600, 20)
    forest = RandomForestRegressor(500, max_features=4, random_state=0)
    forest.fit(x, x[:, 0] * x[:, 1] + np.sin(x[:, 2]))
    path.write_bytes(to_onnx(forest, x[:1]).SerializeToString())


def integers_and_trees() -> Iterator[Workload]:
    path = real_models.path("minilm_int8")
    # Rounding differences flip levels, so that onnxruntime differs from itself by a quarter.
    yield next(feed_forward())._replace(name="minilm_int8", model=path, tolerance=0.5)
    if not (forest := FOLDERS / "forest.onnx").exists():
        _forest(forest)
    yield Workload("forest", forest, [floats(1000, 20)])
