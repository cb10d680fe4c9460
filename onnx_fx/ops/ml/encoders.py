"""Operators that look categories up. `text_codes` says how they get and return strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx._torch.operators import assert_async
from onnx_fx.common import dtypes
from onnx_fx.ops.ml import ml_op
from onnx_fx.ops.registry import Exact, prepared_by
from onnx_fx.ops.text_codes import coded_by, codes_of, find

_NO_STRING = "_Unused"
Names = Sequence[str]


def _table(keys: np.ndarray, values: np.ndarray, default: Any, last_wins: bool) -> dict[str, Any]:
    """Sorted keys and their values, which are followed by the value of NaN and the default."""
    if len(keys) != len(values):
        raise ValueError(f"there are {len(keys)} keys, but {len(values)} values")
    if last_wins:
        keys, values = keys[::-1], values[::-1]
    missing = np.isnan(keys)
    default = np.array(default, values.dtype).reshape(1)
    for_nan = np.concatenate([values[missing], default])[:1]
    keys, first = np.unique(keys[~missing], return_index=True)
    values = values[~missing][first]
    if not len(keys):
        keys, values = np.zeros(1, keys.dtype), default
    return {"keys": keys.view(Exact), "values": np.concatenate([values, for_nan, default])}


def look_up(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    positions = find(keys, x)
    if x.is_floating_point():
        positions = torch.where(x.isnan(), -2, positions)
    return values[positions.reshape(-1)].reshape(x.shape)


def _category_tables(
    cats_strings: Names = (),
    cats_int64s: Sequence[int] = (),
    default_int64: int = -1,
    default_string: str = _NO_STRING,
) -> dict[str, Any]:
    numbers = np.array(cats_int64s, np.int64)
    to_strings = _table(numbers, np.arange(len(cats_strings)), -1, last_wins=True)
    return {"numbers": np.append(numbers, default_int64), **to_strings}


def _class_tables(
    classes_strings: Names = (), default_int64: int = -1, default_string: str = _NO_STRING
) -> dict[str, Any]:
    return _category_tables(classes_strings, range(len(classes_strings)), default_int64)


def _either_way(attributes: dict[str, Any], from_strings: bool) -> tuple[Names, Names]:
    names = attributes.get("cats_strings") or attributes.get("classes_strings", [])
    default = attributes.get("default_string", _NO_STRING)
    return names, [] if from_strings else [*names, default]


@ml_op("CategoryMapper")
@coded_by(_either_way)
@prepared_by(_category_tables)
def category_mapper(
    x: Tensor, numbers: Tensor, keys: Tensor, values: Tensor, x_type: int = 0
) -> Tensor:
    if x_type == dtypes.STRING:
        return numbers[x.reshape(-1)].reshape(x.shape)
    return look_up(x, keys, values)


@ml_op("LabelEncoder")
@coded_by(_either_way)
@prepared_by(_class_tables)
def class_encoder(
    x: Tensor, numbers: Tensor, keys: Tensor, values: Tensor, x_type: int = 0
) -> Tensor:
    return category_mapper(x, numbers, keys, values, x_type)


def _one_of(what: str, strings: Any, integers: Any, floats: Any, tensor: Any) -> np.ndarray:
    forms = ((strings, object), (integers, np.int64), (floats, np.float32), (tensor, None))
    given = [np.array(items, dtype).ravel() for items, dtype in forms if items is not None]
    if len(given) != 1:
        raise ValueError(f"exactly one attribute must give the {what}, but {len(given)} do")
    return given[0]


def _label_table(last_wins: bool) -> Any:
    def prepare(
        keys_strings: Names | None = None,
        keys_int64s: Sequence[int] | None = None,
        keys_floats: Sequence[float] | None = None,
        keys_tensor: np.ndarray | None = None,
        values_strings: Names | None = None,
        values_int64s: Sequence[int] | None = None,
        values_floats: Sequence[float] | None = None,
        values_tensor: np.ndarray | None = None,
        default_string: str = _NO_STRING,
        default_int64: int = -1,
        default_float: float = -0.0,
        default_tensor: np.ndarray | None = None,
    ) -> dict[str, Any]:
        keys = _one_of("keys", keys_strings, keys_int64s, keys_floats, keys_tensor)
        values = _one_of("values", values_strings, values_int64s, values_floats, values_tensor)
        default: Any = default_float if values.dtype.kind == "f" else default_int64
        if values.dtype == object:
            values, default = np.arange(len(values)), -1
        elif default_tensor is not None:
            default = default_tensor
        if keys.dtype == object:
            keys = codes_of(keys.tolist())
        return _table(keys, values, default, last_wins)

    return prepare


def _label_strings(attributes: dict[str, Any], from_strings: bool) -> tuple[Names, Names]:
    def strings(what: str, absent: Any) -> Any:
        tensor = attributes.get(f"{what}_tensor")
        return tensor.ravel().tolist() if tensor is not None and tensor.dtype == object else absent

    values = strings("values", attributes.get("values_strings"))
    default = strings("default", [attributes.get("default_string", _NO_STRING)])
    keys = strings("keys", attributes.get("keys_strings", []))
    return keys, [] if values is None else [*values, *default]


@ml_op("LabelEncoder", since=2)
@coded_by(_label_strings)
@prepared_by(_label_table(last_wins=False))
def label_encoder_first_key(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return look_up(x, keys, values)


@ml_op("LabelEncoder", since=4)
@coded_by(_label_strings)
@prepared_by(_label_table(last_wins=True))
def label_encoder(x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return look_up(x, keys, values)


def _columns(
    cats_strings: Names = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> dict[str, Any]:
    if bool(cats_strings) == bool(cats_int64s):
        raise ValueError("exactly one of cats_strings and cats_int64s must be given")
    keys = codes_of(cats_strings) if cats_strings else np.array(cats_int64s, np.int64)
    table = _table(keys, np.arange(len(keys)), -1, last_wins=True)
    return {**table, "count": len(keys), "zeros": zeros}


@ml_op("OneHotEncoder")
@coded_by(lambda attributes, _: (attributes.get("cats_strings", []), []))
@prepared_by(_columns)
def one_hot_encoder(
    x: Tensor, keys: Tensor, values: Tensor, count: int, zeros: bool, output_dtype: torch.dtype
) -> Tensor:
    columns = look_up(x, keys, values)
    if not zeros:
        assert_async((columns >= 0).all(), "OneHotEncoder met an unknown category")
    return (columns.unsqueeze(-1) == torch.arange(count, device=x.device)).to(output_dtype)
