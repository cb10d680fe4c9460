"""Operators that take or return maps, which are dicts of Python numbers and strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops import text_codes
from onnx_fx.ops.ml import ml_op
from onnx_fx.ops.ml.scores import as_rows
from onnx_fx.ops.registry import choices, prepared_by


@ml_op("ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    keys, rows = classlabels_strings or classlabels_int64s, as_rows(x)
    if rows.size(1) != len(keys):
        raise ValueError(f"there are {len(keys)} class labels, but {rows.size(1)} columns")
    return [dict(zip(keys, row)) for row in rows.tolist()]


def _vocabulary(
    int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> dict[str, Any]:
    if bool(int64_vocabulary) == bool(string_vocabulary):
        raise ValueError("the vocabulary must be given either as integers or as strings")
    return {"vocabulary": int64_vocabulary or string_vocabulary}


@ml_op("DictVectorizer")
@prepared_by(_vocabulary)
def dict_vectorizer(
    x: dict[Any, Any],
    output_dtype: torch.dtype | None,
    device: torch.device,
    *,
    vocabulary: Sequence[Any],
) -> Any:
    if output_dtype is None:
        return np.array([[x.get(key, "") for key in vocabulary]], dtype=object)
    return torch.tensor([[x.get(key, 0) for key in vocabulary]], dtype=output_dtype, device=device)


@ml_op("CastMap")
@choices(cast_to=("TO_FLOAT", "TO_STRING", "TO_INT64"), map_form=("DENSE", "SPARSE"))
def cast_map(
    x: dict[int, Any],
    output_dtype: torch.dtype | None,
    device: torch.device,
    cast_to: str = "TO_FLOAT",
    map_form: str = "DENSE",
    max_map: int = 1,
) -> Any:
    keys: Sequence[int] = sorted(x)
    if map_form == "SPARSE":
        if keys and keys[0] < 0:
            raise ValueError(f"the key {keys[0]} is no position in a vector")
        keys = range(max_map)
    if cast_to == "TO_STRING":
        # Numbers and gaps are spelled as onnxruntime spells them.
        values = [x.get(key, "0.f") for key in keys]
        text = [item if isinstance(item, str) else f"{np.float32(item):f}" for item in values]
        return np.array([text], dtype=object)
    row = np.array([[str(x.get(key, 0)) for key in keys]], dtype=object)
    return text_codes.parse_numbers(row, device, whole=cast_to == "TO_INT64").to(output_dtype)
