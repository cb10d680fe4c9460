"""What the passes over a loop may assume of the functions that its body calls."""

from functools import cache
from typing import Any

import torch

from onnx_fx.ops import registry, sequence, sizes

# The tags of an operator that may wait for the device, so that `mode="reduce-overhead"` keeps it
# out of its CUDA graphs.
MAY_WAIT = (torch.Tag.cudagraph_unsafe,)

# `torch.vmap` turns each of these operators into one call for all rows.
_FOR_MANY_STEPS = """
    Abs Add And ArgMax ArgMin BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Celu Clip Concat CumSum DepthToSpace Div Einsum Elu Equal Erf Expand Flatten
    Gather GeGLU Gelu Gemm Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish
    InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual LogSoftmax
    LpNormalization MatMul Max Mean Min Mish Mod Mul Or PRelu Pow RMSNormalization ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Reshape Selu SequenceAt Shape Shrink Sign Size Slice Softmax Softplus Softsign SpaceToDepth
    Split Squeeze Sub Sum SwiGLU Swish ThresholdedRelu Tile Transpose Trilu Unsqueeze Where Xor
"""
# So it does with these, or they only look at sizes.
_HELPERS_FOR_MANY_STEPS = (sequence.split_by, sequence.split_evenly, sequence.chunk, sizes.shape)


@cache
def _for_many_steps() -> set[Any]:
    found = {f for name in _FOR_MANY_STEPS.split() for f in registry.BUILT_IN["", name].values()}
    firsts = {registry.TRAITS[f].first_output for f in found if f in registry.TRAITS}
    return {*found, *firsts, *_HELPERS_FOR_MANY_STEPS}


def is_ours(target: Any) -> bool:
    return (getattr(target, "__module__", None) or "").startswith("onnx_fx.")


def works_on_many_steps(target: Any) -> bool:
    """Whether one call can serve the rows of many steps. Any function or method of torch's can."""
    return not is_ours(target) or target in _for_many_steps() or target in sizes.ARITHMETIC
