"""The current stream of a GPU, without the Python object that takes microseconds to make."""

import torch

from onnx_fx._torch.lookup import has


def raw_stream(index: int) -> int:
    """The driver's handle of the stream that is current for this GPU."""
    if has("torch._C:_cuda_getCurrentRawStream"):
        return torch._C._cuda_getCurrentRawStream(index)
    return torch.cuda.current_stream(index).cuda_stream
