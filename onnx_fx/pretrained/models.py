"""The `transformers` classes for decoder-only, encoder-decoder and Whisper models."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput
from transformers.models.auto import modeling_auto
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from onnx_fx._torch.dynamo import call_under, eval_frame_callback, graph_break
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.frames import eager_frame, not_a_frame
from onnx_fx.loading import build
from onnx_fx.pretrained.base import OnnxPreTrainedModel, refuse_keywords
from onnx_fx.pretrained.decoder import Decoder, Graph
from onnx_fx.pretrained.edits import Roles, for_decoding
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.host import Host
from onnx_fx.pretrained.sharing import tie_tables
from onnx_fx.runtime.module import OnnxModule

_OUTSIDE_THE_GRAPH = "the cache is kept in Python, and only the ONNX graph is compiled"
_ENCODER_INPUTS = ("input_ids", "input_features", "input_values", "pixel_values")


class OnnxForCausalLM(OnnxPreTrainedModel, GenerationMixin):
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
        graph_break(_OUTSIDE_THE_GRAPH)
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


class Encoder(Host):
    def __init__(self, graph: OnnxModule, file: str) -> None:
        super().__init__()
        main = [name for name in graph.input_names if name in _ENCODER_INPUTS][:1]
        if not main or (unplaced := set(graph.input_names) - {*main, "attention_mask"}):
            names = ", ".join(sorted(unplaced) if main else graph.input_names)
            raise UnsupportedError(f"{file}: its inputs {names} have no known role in an encoder")
        self.main_input_name = main[0]
        self._adopt([graph], [])

    @not_a_frame
    def forward(
        self, inputs: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        graph_break(_OUTSIDE_THE_GRAPH)
        return self._forward(eval_frame_callback(), inputs, attention_mask, kwargs)

    @eager_frame
    def _forward(self, callback: Any, x: Any, mask: Tensor | None, keywords: dict[str, Any]) -> Any:
        x, (graph,) = keywords.pop(self.main_input_name, x), self._graphs
        refuse_keywords(keywords)
        if x is None:
            raise InputError(f"the encoder needs {self.main_input_name}")
        mask = x.new_ones(x.shape[:2], dtype=torch.long) if mask is None else mask.long()
        with self._ready():
            given = [mask if name == "attention_mask" else x for name in graph.input_names]
            results = call_under(callback, graph, *given)
        return BaseModelOutput(results[0] if isinstance(results, tuple) else results)


class OnnxForSeq2SeqLM(OnnxPreTrainedModel, GenerationMixin):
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
        graph_break(_OUTSIDE_THE_GRAPH)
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


# Pipelines warn of classes that these tables lack, and Trainer's label smoothing would not shift.
modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["onnx_fx"] = OnnxForCausalLM.__name__
modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES["onnx_fx"] = OnnxForSeq2SeqLM.__name__
modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES["onnx_fx"] = OnnxForWhisper.__name__


def _load(folder: Folder, file: str, edit: Any = None) -> OnnxModule:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "blocks=True has no effect")
        return build(folder.fetch(file), None, (), blocks=True, edit=edit)


def _graph(folder: Folder, file: str, with_past: bool, config: PreTrainedConfig) -> Graph:
    found: list[Roles] = []
    head_size = folder.genai.get("model", {}).get("decoder", {}).get("head_size")
    head_size = head_size or getattr(config.get_text_config(decoder=True), "head_dim", None)

    def edit(graph: ir.Graph) -> None:
        found.append(for_decoding(graph, file, with_past, head_size))

    return Graph(_load(folder, file, edit), found[0])


def assemble(folder: Folder) -> OnnxPreTrainedModel:
    config = folder.config()
    first = _graph(folder, folder.decoder, False, config)
    if (
        folder.encoder is None
        and "encoder_hidden_states" in first.module.input_names
        or first.roles.cross_past
    ):
        raise InputError(
            f"{folder.decoder} needs encoder_model.onnx and decoder_model.onnx beside it"
        )
    later = first if first.roles.sizes else None
    if first.roles.is_merged or folder.decoder_with_past:
        later = _graph(folder, folder.decoder_with_past or folder.decoder, True, config)
    decoder, roots = Decoder(first, later), [first.module]
    ties_output = bool(getattr(config, "tie_word_embeddings", False))
    if folder.encoder is None:
        tie_tables(roots, ties_output)
        return OnnxForCausalLM(config, folder, decoder).eval()
    encoder = Encoder(_load(folder, folder.encoder), folder.encoder)
    tie_tables([*roots, encoder], ties_output)
    kind = OnnxForWhisper if config.model_type == "whisper" else OnnxForSeq2SeqLM
    return kind(config, folder, decoder, encoder).eval()
