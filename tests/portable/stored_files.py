"""What a release stores of some small models: checkpoints, pickles, packages and ONNX files.

This uses only the public interface, so that any release can run it:

    PYTHONPATH=RELEASE python tests/portable/stored_files.py tests/portable/released/VERSION.zip
"""

import copy
import inspect
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

import onnx_fx
from onnx_fx.cli import main

CASES = Path(__file__).parents[1] / "cases"
X = torch.linspace(-40, 40, 3 * 4 * 8).reshape(3, 4, 8).sin()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.fc(self.norm(x)).tanh() * torch.linspace(1, 2, 8)


class Network(nn.Module):
    """Untrained, so it has equal tensors. Its scalar was a constant in the first release."""

    def __init__(self):
        super().__init__()
        self.conv, self.statistics, self.drop = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0)
        self.blocks = nn.Sequential(block := Block(), copy.deepcopy(block))
        self.head, self.logit_scale = nn.Linear(32, 40), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        x = self.blocks(self.drop(self.statistics(self.conv(x).tanh())))
        return self.head(x.reshape(len(x), 32)) * self.logit_scale.exp()


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([{"x": X.numpy()}])

    def get_next(self):
        return next(self._feeds, None)


def _export(path, rows=3, **options):
    torch.manual_seed(0)
    torch.onnx.export(Network(), (X[:rows],), path, input_names=["x"], dynamo=False, **options)
    return path


def _from_text(path, body, **weights):
    imports = '<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{imports} g (float[3, 4, 8] x) => (float[3, 4, m] y) {body}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)


def _sources(root):
    """Write the models, and yield each one's folder, its options for `load`, and its inputs."""

    def source(name):
        (root / name).mkdir()
        return root / name / "source.onnx"

    random = np.random.default_rng(0)
    floats = _export(source("floats"))
    onnx.save(
        onnx.load(floats), source("external"), save_as_external_data=True, location="source.data"
    )
    _export(source("training"), training=torch.onnx.TrainingMode.TRAINING)
    quantization.quantize_dynamic(floats, source("dynamic_int8"), op_types_to_quantize=["MatMul"])
    quantization.quantize_static(floats, source("static_int8"), _Calibration(), per_channel=True)
    _from_text(
        source("four_bits"),
        """{ y = com.microsoft.MatMulNBits<K = 8, N = 72, block_size = 32>(
            x, "fc.MatMul.weight_Q4", "fc.MatMul.weight_scales") }""",
        **{
            "fc.MatMul.weight_Q4": random.integers(0, 256, (72, 1, 16), np.uint8),
            "fc.MatMul.weight_scales": random.random(72, np.float32),
        },
    )
    _from_text(
        source("merged_names"),
        '{ p = MatMul(x, "onnx::MatMul_9_merged_0") y = Add(p, "attn.q_proj.bias_merged_0") }',
        **{
            "onnx::MatMul_9_merged_0": random.random((8, 8), np.float32),
            "attn.q_proj.bias_merged_0": random.random(8, np.float32),
        },
    )
    yield from ((folder, {}, [X]) for folder in sorted(root.iterdir()))
    if "blocks" in inspect.signature(onnx_fx.load).parameters:
        yield _export(source("blocks"), 1).parent, {"blocks": True, "dynamic_batch": True}, [X]
    for case in "torchscript_kv_cache_decoder", "tf2onnx_masked_bigru":
        folder = CASES / "exported" / case
        files = sorted(folder.glob("test_data_set_0/input_*.pb"))
        inputs = [torch.tensor(numpy_helper.to_array(onnx.load_tensor(file))) for file in files]
        yield shutil.copy(folder / "model.onnx", source(case)).parent, {}, inputs


def _store(folder, options, inputs):
    module = onnx_fx.load(folder / "source.onnx", **options)
    assert main(["code", str(folder / "source.onnx"), "--out", str(folder / "package")]) == 0
    # A package is for the file as it is, which may take one row only.
    as_loaded = [x[:1] for x in inputs] if options else inputs
    record = {"options": options, "package": (as_loaded, module(*as_loaded))}
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    record["tuned"] = inputs, module(*inputs)
    torch.save(record, folder / "calls.pt")
    torch.save(module.state_dict(), folder / "checkpoint.pt")
    torch.save(module, folder / "pickle.pt")
    onnx_fx.save(module, folder / "saved.onnx")
    torch.save(onnx_fx.load(folder / "saved.onnx")(*inputs), folder / "saved_results.pt")


def record_files(path):
    if path.exists():
        raise SystemExit(f"{path.name} is frozen already; raise the version in pyproject.toml")
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for source in list(_sources(Path(root))):
            with torch.no_grad():
                _store(*source)
        shutil.make_archive(str(path.with_suffix("")), "zip", root)


if __name__ == "__main__":
    record_files(Path(sys.argv[1]))
