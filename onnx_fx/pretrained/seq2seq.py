"""Encoder-decoder models, and Whisper among them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from onnx_fx._torch.dynamo import call_under, eval_frame_callback, graph_break
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import refuse_keywords
from onnx_fx.pretrained.decoder import Decoder
from onnx_fx.pretrained.encoder import Encoder
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.generating import GeneratingModel
from onnx_fx.pretrained.host import OUTSIDE_THE_GRAPH


class OnnxForSeq2SeqLM(GeneratingModel, GenerationMixin):
    def __init__(
        self, config: PreTrainedConfig, folder: Folder, decoder: Decoder, encoder: Encoder
    ) -> None:
        super().__init__(config, folder, decoder)
        self.encoder, self.main_input_name = encoder, encoder.main_input_name
        self._files[str(folder.encoder)] = encoder._graphs[0]
        self.loss_type = "ForMaskedLM"  # cross-entropy with no shift

    def get_encoder(self, modality: str | None = None) -> Encoder:
        return self.encoder

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        config = self.config
        ids = labels.masked_fill(labels == -100, config.pad_token_id)
        if config.model_type in ("mbart", "plbart"):  # they start with the language, which is last
            first = ids.gather(1, (ids != config.pad_token_id).sum(1, True) - 1)
        else:
            start = getattr(config, "decoder_start_token_id", None)
            first = torch.full_like(
                ids[:, :1],
                self.generation_config.decoder_start_token_id if start is None else start,
            )
        return torch.cat([first, ids[:, :-1]], 1)

    @not_a_frame
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        input_features: Tensor | None = None,
        input_values: Tensor | None = None,
        pixel_values: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        graph_break(OUTSIDE_THE_GRAPH)
        sources = input_ids, input_features, input_values, pixel_values
        encoder = eval_frame_callback(), sources, attention_mask, encoder_outputs
        decoder = decoder_input_ids, decoder_attention_mask, cache, labels, use_cache
        return self._forward(*encoder, *decoder, kwargs)  # type: ignore[arg-type]

    @eager_frame
    def _forward(
        self,
        callback: Any,
        sources: tuple[Tensor | None, ...],
        source_mask: Tensor | None,
        encoded: Any,
        ids: Tensor | None,
        mask: Tensor | None,
        cache: Cache | None,
        labels: Tensor | None,
        use_cache: bool | None,
        keywords: dict[str, Any],
    ) -> Any:
        former, positions = (
            keywords.pop(k, None) for k in ("past_key_values", "decoder_position_ids")
        )
        cache = self._cache_for(former if cache is None else cache, use_cache, labels)
        refuse_keywords(keywords)
        if cache is not None and not isinstance(cache, EncoderDecoderCache):
            raise InputError("the cache of an encoder-decoder model is an EncoderDecoderCache")
        if encoded is None:
            source = next((x for x in sources if x is not None), None)
            encoded = call_under(callback, self.encoder, source, source_mask)
        if ids is None and labels is None:
            raise InputError("the decoder needs decoder_input_ids or labels")
        ids = self.prepare_decoder_input_ids_from_labels(labels) if ids is None else ids  # type: ignore[arg-type]
        hidden = encoded[0]
        if source_mask is None or source_mask.shape != hidden.shape[:2]:
            if (
                source_mask is not None
                and self._decoder.takes("encoder_attention_mask")
                and not source_mask.all()
            ):
                raise InputError(
                    "attention_mask must have one entry for each of the encoder's outputs"
                )
            source_mask = ids.new_ones(hidden.shape[:2])
        given: dict[str, Any] = {
            "encoder_hidden_states": hidden,
            "encoder_attention_mask": source_mask.long(),
        }
        if (crossed := getattr(encoded, "keys_and_values", None)) is not None:
            names = [name for pair in self._decoder.first.roles.cross_past for name in pair]
            given.update(zip(names, crossed.unbind(1)))
        step = self._step(callback, ids, mask, positions, cache, **given)
        caches = (
            (None, None)
            if cache is None
            else (cache.self_attention_cache, cache.cross_attention_cache)
        )
        with self._ready():
            logits, loss = self._decoder.logits(step, *caches), None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.size(-1), **keywords)
        output = Seq2SeqLMOutput(
            loss=loss, logits=logits, cache=cache, encoder_last_hidden_state=hidden
        )  # type: ignore[arg-type]
        return output.to_tuple() if keywords.get("return_dict") is False else output


class OnnxForWhisper(WhisperGenerationMixin, OnnxForSeq2SeqLM):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Whisper's `generate` reads the strides of the encoder's convolutions at this path.
        strides = {"conv1": SimpleNamespace(stride=(1,)), "conv2": SimpleNamespace(stride=(2,))}
        inner = self._modules.get("model") or vars(self).setdefault("model", SimpleNamespace())
        vars(inner).update(encoder=SimpleNamespace(**strides), config=self.config)
