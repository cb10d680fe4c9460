"""ONNX's backend API: `prepare(model, "CPU").run([...])`, with NumPy in and out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend import base
from onnx_ir import DataType

from onnx_fx.common import dtypes
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.loading import load
from onnx_fx.runtime.module import OnnxModule

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


def to_torch(value: Any, device: str = "cpu") -> Any:
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return [to_torch(item, device) for item in value]
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    tensor = dtypes.from_numpy(value)
    return tensor.to(device) if isinstance(tensor, torch.Tensor) else tensor


def to_numpy(value: Any, dtype: str | None) -> Any:
    if isinstance(value, list):
        return [to_numpy(item, dtype) for item in value]
    if isinstance(value, torch.Tensor):
        # A copy, since the result may be a view of a weight.
        return dtypes.to_numpy(value, DataType[dtype] if dtype else None).copy()
    return value


@contextmanager
def without_tf32(device: str) -> Iterator[None]:
    """A context in which a GPU's float32 products and convolutions keep all their bits."""
    if not device.startswith("cuda"):
        yield
        return
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    before = {part: part.fp32_precision for part in (matmul, cudnn.conv, cudnn.rnn)}
    # The older switches set the newer ones too. torch refuses to read them if the two disagree.
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (before[x] == "tf32" for x in (matmul, cudnn.conv))
        for part, precision in before.items():
            part.fp32_precision = precision


class _Prepared(base.BackendRep):
    def __init__(self, module: OnnxModule, device: str) -> None:
        self._module = module.to(device)
        self._device = device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        module, device = self._module, self._device
        with torch.no_grad(), without_tf32(device):
            if isinstance(inputs, Mapping):
                results = module(
                    **{name: to_torch(value, device) for name, value in inputs.items()}
                )
            else:
                results = module(
                    *to_torch([inputs] if isinstance(inputs, np.ndarray) else inputs, device)
                )
        results = [results] if len(module._outputs) == 1 else results
        arrays = [to_numpy(result, port.dtype) for result, port in zip(results, module._outputs)]
        return base.namedtupledict("Outputs", module.output_names)(*arrays)


def supports_device(device: str) -> bool:
    kind, _, index = device.upper().partition(":")
    has_gpu = kind == "CUDA" and (index or "0") in map(str, range(torch.cuda.device_count()))
    return kind == "CPU" or (has_gpu and torch.cuda.is_available())


def require_device(device: str) -> None:
    if not supports_device(device):
        raise UnsupportedError(
            f"the device {device!r} is not available; use CPU, or CUDA with a GPU"
        )


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    require_device(device)
    return _Prepared(load(model), device.lower())


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = (
            onnx.helper.np_dtype_to_tensor_dtype(value[0].dtype)
            if value
            else onnx.TensorProto.FLOAT
        )
        return onnx.helper.make_tensor_sequence_value_info(name, dtype, None)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, np.shape(value))


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, at the opset `opset_version` or else the newest."""
    feeds = dict(zip(filter(None, node.input), inputs))
    declared = [_declare(name, value) for name, value in feeds.items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
    opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
    graph = onnx.helper.make_graph([node], "node", declared, outputs)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device)
