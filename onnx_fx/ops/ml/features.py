"""Operators that prepare features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops.indexing import gather
from onnx_fx.ops.ml import ml_op
from onnx_fx.ops.registry import choices, prepared_by
from onnx_fx.ops.widening import precise


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, y: Tensor) -> Tensor:
    return gather(x.unsqueeze(0) if x.dim() == 1 else x, y.reshape(-1), -1)


@ml_op("Binarizer")
def binarizer(x: Tensor, threshold: Tensor | None = None) -> Tensor:
    return (x > 0 if threshold is None else x > threshold).to(x.dtype)


@ml_op("FeatureVectorizer")
def feature_vectorizer(
    x: list[Tensor], inputdimensions: list[int], output_dtype: torch.dtype
) -> Tensor:
    if len(x) != len(inputdimensions):
        raise ValueError(f"there are {len(x)} inputs, but {len(inputdimensions)} inputdimensions")
    blocks: list[Tensor] = []
    for features, width in zip(x, inputdimensions):
        rows = features.unsqueeze(0) if features.dim() == 1 else features.flatten(1)
        blocks.append(torch.constant_pad_nd(rows.to(output_dtype), [0, width - rows.size(1)]))
    return torch.cat(blocks, 1)


def _replacements(
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> dict[str, Any]:
    if bool(imputed_value_floats) == bool(imputed_value_int64s):
        raise ValueError("the imputed values must be given either as floats or as integers")
    if imputed_value_int64s:
        return {"imputed": imputed_value_int64s, "replaced": replaced_value_int64}
    return {"imputed": imputed_value_floats, "replaced": np.array(replaced_value_float, np.float32)}


@ml_op("Imputer")
@prepared_by(_replacements)
def imputer(x: Tensor, imputed: Tensor, replaced: Tensor) -> Tensor:
    is_missing = (x == replaced) | (x.isnan() & replaced.isnan())
    return torch.where(is_missing, imputed.to(x.dtype), x)


@ml_op("Normalizer")
@choices(norm=("MAX", "L1", "L2"))
def normalizer(x: Tensor, output_dtype: torch.dtype, norm: str = "MAX") -> Tensor:
    x = precise(x)
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)
    else:
        size = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, [-1], keepdim=True)
    return (x / size.masked_fill(size == 0, 1.0)).to(output_dtype)


@ml_op("Scaler")
def scaler(
    x: Tensor, output_dtype: torch.dtype, offset: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    shifted = x if offset is None else x - offset
    return (shifted if scale is None else shifted * scale).to(output_dtype)
