"""TfIdfVectorizer. All windows of all rows walk down a trie of the pool together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_fx.ops.guards import statically_known_true
from onnx_fx.ops.ml.scores import checked_width
from onnx_fx.ops.registry import Exact, choices, op, prepared_by
from onnx_fx.ops.text_codes import coded_by, codes_of, find


def _trie(
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> dict[str, Any]:
    """A step from a node by a token is the edge `node * (len(tokens) + 1) + token`.

    A node's number is 1 more than the place of the edge to it, and the root's is 0.
    """
    pool = codes_of(pool_strings) if pool_strings else np.array(pool_int64s, np.int64)
    if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0 or not len(pool):
        raise ValueError("the lengths must be positive and in order, and the pool not empty")
    tokens, pool = np.unique(pool, return_inverse=True)
    parts = np.split(pool, ngram_counts)[1:]
    grams = [part.reshape(-1, length) for length, part in enumerate(parts, 1)]
    counts = [len(rows) for rows in grams]
    if sum(counts) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ValueError(f"ngram_indexes must give a column for each of {sum(counts)} n-grams")
    width = checked_width(max(ngram_indexes) + 1)
    indexes = np.split(np.array(ngram_indexes), np.cumsum(counts))
    nodes = np.zeros(sum(counts), np.int64)  # of the n-grams that go on, shortest first
    factors = weights if weights and mode != "TF" else [1.0] * sum(counts)
    by_length = np.split(np.array(factors, np.float32).reshape(sum(counts)), np.cumsum(counts))
    edges, columns, gains, known = [], [], [], 0
    for level in range(min(max_gram_length, len(grams))):
        steps = nodes * (len(tokens) + 1) + np.concatenate([g[:, level] for g in grams[level:]])
        new, places = np.unique(steps, return_inverse=True)
        columns.append(np.full(len(new), width))
        gains.append(np.zeros(len(new), np.float32))
        if level + 1 >= min_gram_length:
            gains[-1][places[: counts[level]]] = by_length[level]
            columns[-1][places[: counts[level]]] = indexes[level]
        edges.append(new)
        nodes, known = 1 + known + places[counts[level] :], known + len(new)
    return {
        "tokens": tokens,
        "edges": np.concatenate(edges),
        "columns": np.concatenate([*columns, [width]]),
        "weights": np.concatenate([*gains, np.zeros(1, np.float32)]).view(Exact),
        "width": width,
        "longest": len(edges),
        "max_skip_count": max_skip_count if len(edges) > 1 else 0,
        "counts_once": mode == "IDF",
    }


@op("TfIdfVectorizer", since=9)
@coded_by(lambda attributes, _: (attributes.get("pool_strings", []), []))
@choices(mode=("TF", "IDF", "TFIDF"))
@prepared_by(_trie)
def tf_idf_vectorizer(
    x: Tensor,
    tokens: Tensor,
    edges: Tensor,
    columns: Tensor,
    weights: Tensor,
    width: int,
    longest: int,
    max_skip_count: int,
    counts_once: bool,
    output_dtype: torch.dtype,
) -> Tensor:
    rows = find(tokens, x if x.dim() == 2 else x.reshape(1, x.numel()))
    totals = weights.new_zeros([rows.size(0), width + 1])  # the last takes what is no n-gram
    for distance in range(1, max_skip_count + 2):
        if distance > 1 and statically_known_true(distance >= rows.size(1)):
            break
        nodes = torch.zeros_like(rows)
        for level in range(longest):
            shift = level * distance
            # An unknown token is -1, which makes the number of no edge. So does a lost node.
            ahead = torch.constant_pad_nd(rows, [0, shift], -1)[:, shift:]
            places = find(edges, nodes * (tokens.size(0) + 1) + ahead)
            nodes = torch.where(places < 0, -1, places + 1)
            if level > 0 or distance == 1:
                found, gains = columns[places], weights[places]
                totals = (
                    totals.scatter(1, found, gains)
                    if counts_once
                    else totals.scatter_add(1, found, gains)
                )
    result = totals[:, :width].to(output_dtype)
    return result if x.dim() == 2 else result.squeeze(0)
