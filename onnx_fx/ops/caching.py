"""What `from_pretrained` puts into a decoder's graph, so that a token costs no copy of the cache.

A count comes as the first size of an empty tensor, a *marker*, so that it is symbolic in a trace.
"""

import torch
from torch import Tensor

from onnx_fx.common.graphs import INTERNAL
from onnx_fx.ops.registry import op


@op("FilledRows", INTERNAL)
def filled_rows(buffer: Tensor, marker: Tensor) -> Tensor:
    return buffer.narrow(2, 0, marker.size(0))


@op("AppendRows", INTERNAL)
def append_rows(buffer: Tensor, marker: Tensor, new: Tensor) -> Tensor:
    """The filled rows and then the new ones. A buffer that has room for them keeps them."""
    start, end = marker.size(0), marker.size(0) + new.size(2)
    if buffer.size(2) < end:
        return torch.cat([filled_rows(buffer, marker), new], 2)
    rows = torch.arange(start, end, device=buffer.device)
    return buffer.index_copy_(2, rows, new.to(buffer.dtype)).narrow(2, 0, end)


@op("LastTokens", INTERNAL)
def last_tokens(x: Tensor, marker: Tensor) -> Tensor:
    return x.narrow(1, x.size(1) - marker.size(0), marker.size(0))
