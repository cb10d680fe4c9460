"""Decoder-only models."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from onnx_fx._torch.dynamo import eval_frame_callback, graph_break
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import refuse_keywords
from onnx_fx.pretrained.generating import GeneratingModel
from onnx_fx.pretrained.host import OUTSIDE_THE_GRAPH


class OnnxForCausalLM(GeneratingModel, GenerationMixin):
    @not_a_frame
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        graph_break(OUTSIDE_THE_GRAPH)
        tokens = input_ids, inputs_embeds, attention_mask, position_ids
        return self._forward(
            eval_frame_callback(), *tokens, cache, labels, use_cache, logits_to_keep, kwargs
        )

    @eager_frame
    def _forward(
        self,
        callback: Any,
        ids: Tensor | None,
        embeds: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        cache: Cache | None,
        labels: Tensor | None,
        use_cache: bool | None,
        kept: int | Tensor,
        keywords: dict[str, Any],
    ) -> Any:
        former = keywords.pop("past_key_values", None)
        cache = self._cache_for(former if cache is None else cache, use_cache, labels)
        refuse_keywords(keywords)
        if embeds is not None and ids is None:
            ids = torch.arange(embeds.shape[:2].numel(), device=embeds.device).view(
                embeds.shape[:2]
            )
        elif embeds is not None or ids is None:
            raise InputError("the model takes either input_ids or inputs_embeds")
        step = self._step(
            callback, ids, mask, positions, cache, kept if isinstance(kept, int) else 0
        )
        step = step if embeds is None else replace(step, is_embedded=True)
        with self._ready(), nullcontext() if embeds is None else self._looking_up(embeds):
            logits = self._decoder.logits(step, cache, None)
        logits, loss = logits if isinstance(kept, int) else logits[:, kept], None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.size(-1), **keywords)
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if keywords.get("return_dict") is False else output

    @contextmanager
    def _looking_up(self, embeds: Tensor) -> Iterator[None]:
        """Meanwhile the embedding takes numbers of rows of `embeds`."""
        layer, rows = self.get_input_embeddings(), embeds.flatten(0, 1)
        if layer is None or len(rows) > self.config.get_text_config(decoder=True).vocab_size:
            raise InputError(
                "inputs_embeds needs a float embedding with a row for each token of the batch"
            )
        with layer.register_forward_hook(lambda _, given, __: rows[given[0]]):
            yield
