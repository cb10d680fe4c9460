"""Layer normalisations, fused with what comes before them."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_fx.common.graphs import MICROSOFT
from onnx_fx.ops.precision import at_least_float32
from onnx_fx.ops.quantisation.linear import dequantise
from onnx_fx.ops.registry import fixed, ignores, op


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    axes = list(range(axis % x.dim(), x.dim()))
    return torch.rsqrt(at_least_float32(x).square().mean(axes, keepdim=True) + epsilon)


# onnxruntime registers this one in ONNX's own domain.
@op("SimplifiedLayerNormalization")
@ignores("stash_type")  # its kernel always uses at least float32
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor]:
    inverse = _inverse_rms(x, axis, epsilon)
    return (x * inverse * scale).to(scale.dtype), inverse


def _total(input: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """In float32, since the sum may overflow float16, or lose the digits that are normalised."""
    total = at_least_float32(input) + skip
    return total if bias is None else total + bias


def _layer_norm(
    total: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    beta = None if beta is None else beta.to(total.dtype)
    return torch.native_layer_norm(total, [total.size(-1)], gamma.to(total.dtype), beta, epsilon)


@op("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_simplified_layer_normalization(
    input: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _total(input, skip, bias)
    output, inverse = simplified_layer_normalization(total, gamma, -1, epsilon)
    return output, torch.zeros_like(inverse), inverse, total.to(input.dtype)


@op("SkipLayerNormalization", MICROSOFT)
def skip_layer_normalization(
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _total(input, skip, bias)
    output, mean, inverse = _layer_norm(total, gamma, beta, epsilon)
    return output.to(input.dtype), mean, inverse, total.to(input.dtype)


def _positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.size(1), device=ids.device)


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    return (ids.new_zeros([ids.size(0)]) if mask is None else (mask == 1).sum(1)).int()


@op("EmbedLayerNormalization", MICROSOFT)
@ignores("mask_index_type")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor, Tensor]:
    positions = _positions(input_ids) if position_ids is None else position_ids
    total = at_least_float32(functional.embedding(input_ids, word_embedding))
    total = total + functional.embedding(positions, position_embedding)
    if segment_ids is not None and segment_embedding is not None:
        total = total + functional.embedding(segment_ids, segment_embedding)
    output, dtype = _layer_norm(total, gamma, beta, epsilon)[0], word_embedding.dtype
    return output.to(dtype), _lengths(input_ids, mask), total.to(dtype)


def _look_up(ids: Tensor, table: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    if scale is None:
        raise ValueError("a quantised embedding needs a scale")
    return dequantise(functional.embedding(ids, table), scale, zero_point)


@op("QEmbedLayerNormalization", MICROSOFT)
@ignores("mask_index_type")
@fixed("word_scale", "position_scale", "segment_scale", "gamma_scale", "beta_scale")
def q_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero_point: Tensor,
    position_zero_point: Tensor,
    segment_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    output_dtype: torch.dtype,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    total = _look_up(input_ids, words, word_scale, word_zero_point)
    total = total + _look_up(_positions(input_ids), positions, position_scale, position_zero_point)
    if segment_ids is not None and segments is not None:
        total = total + _look_up(segment_ids, segments, segment_scale, segment_zero_point)
    gamma = dequantise(gamma, gamma_scale, gamma_zero_point)
    beta = dequantise(beta, beta_scale, beta_zero_point)
    output = functional.layer_norm(total, [total.size(2)], gamma, beta, epsilon)
    return output.to(output_dtype), _lengths(input_ids, mask)
