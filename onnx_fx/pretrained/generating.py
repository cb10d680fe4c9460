"""What the models that generate have in common: the cache, and the checks of a step."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig, PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import OnnxPreTrainedModel, refuse_export
from onnx_fx.pretrained.decoder import Decoder, Step
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.settings import GENERATION_CONFIG, fixed_rotary_length, generation_config
from onnx_fx.pretrained.sharing import link_decoders

# Their original models count positions along the mask even outside `generate`.
_POSITIONS_FROM_MASK = ("biogpt", "bloom", "opt")
# They look positions up in a table, so a sequence cannot be shifted as it can with rotary ones.
_ABSOLUTE_POSITIONS = (
    *("biogpt", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo", "imagegpt", "openai-gpt", "opt"),
    *("whisper", "xglm"),
)


class GeneratingModel(OnnxPreTrainedModel):
    _fixed_rotary_length: int | None = None

    def __init__(self, config: PreTrainedConfig, folder: Folder, decoder: Decoder) -> None:
        first, *others = modules = [graph.module for graph in decoder.graphs]
        links, strays = link_decoders(others[0], first) if others else ([], [])
        # A merged decoder's first branch has all its weights.
        names = filter(None, [folder.decoder, folder.decoder_with_past])
        super().__init__(config, folder, dict(zip(names, modules)), modules, links)
        self.generation_config = generation_config(folder)
        if decoder.later is None:
            self.generation_config.use_cache = False
        self._loaded_generation_config = copy.deepcopy(self.generation_config)
        self._decoder, decoder.strays = decoder, tuple(strays)
        self._fixed_rotary_length = fixed_rotary_length(config)
        self._is_stateful = bool(decoder.first.roles.states)

    def _new_cache(self) -> Cache:
        if self.config.is_encoder_decoder:
            return EncoderDecoderCache(DynamicCache(), DynamicCache())
        return DynamicCache()

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> Any:
        """One kind of cache serves for all: it grows, but is neither copied nor recompiled for."""
        if (kind := generation_config.cache_implementation or "").startswith(("offload", "quant")):
            raise InputError(f"cache_implementation={kind!r} is not available for an ONNX graph")
        if self._decoder.later is None:
            generation_config.use_cache = False
        if model_kwargs.get("cache") is None and generation_config.use_cache is not False:
            model_kwargs["cache"] = self._new_cache()
        if isinstance(cache := model_kwargs.get("cache"), Cache) and self._decoder.later:
            # The layers must be there when a search announces that it may take tokens back.
            self._decoder.layers(getattr(cache, "self_attention_cache", cache))
            if generation_config.is_assistant:
                cache.activate_past_recording()

    def _cache_for(self, cache: Cache | None, use_cache: bool | None, labels: Any) -> Cache | None:
        if cache is not None and not isinstance(cache, Cache):
            raise InputError(f"the cache must be a transformers Cache, not {type(cache).__name__}")
        if self._decoder.later is None and cache is not None:
            raise InputError("the decoder was exported without a cache")
        if self._is_checkpointing() and cache is not None:
            raise InputError("a cache cannot be used while blocks are checkpointed; call eval()")
        if cache is not None or self._decoder.later is None or self._is_checkpointing():
            return cache
        is_wanted = not self.training and labels is None if use_cache is None else use_cache
        return self._new_cache() if is_wanted else None

    def _step(
        self,
        callback: Any,
        ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        cache: Cache | None,
        kept: int = 0,
        **encoded: Tensor,
    ) -> Step:
        refuse_export()
        if ids.dim() != 2 or not ids.size(1):
            raise InputError(f"token ids must have the shape [batch, tokens], not {[*ids.shape]}")
        (batch, length), past = ids.shape, 0 if cache is None else cache.get_seq_length()
        if mask is None:
            mask = ids.new_ones([batch, past + length])
        elif mask.shape != (batch, past + length):
            raise InputError(
                f"the attention mask must have the shape {[batch, past + length]}, for {past} "
                f"cached and {length} new tokens, not {[*mask.shape]}"
            )
        mask = mask.long()
        reach = self._reach(positions, past + length)
        positions = self._positions(positions, mask, past)
        positions = positions.expand(*positions.shape[:-2], batch, length)
        return Step(ids, mask, positions, min(kept or length, length), encoded, callback, reach)

    def _reach(self, positions: Tensor | None, total: int) -> int:
        """The length by which the original model would choose its rotary frequencies."""
        switch, limit = self._decoder.first.roles.switch, self._fixed_rotary_length
        reach = total if positions is None or not (switch or limit) else int(positions.max()) + 1
        if switch is None and limit is not None and reach > limit:
            raise InputError(
                f"the original model changes its rotary frequencies after {limit} tokens, but the "
                "graph holds only the first ones; onnxruntime-genai's builder writes both of "
                "LongRoPE's"
            )
        return reach

    def _positions(self, given: Tensor | None, mask: Tensor, past: int) -> Tensor:
        """The positions of the new tokens. Raises if the graph would count them otherwise."""
        if given is not None and self._decoder.takes("position_ids"):
            return given
        kind = self.config.model_type

        def counted(skips_padding: bool) -> Tensor:
            if skips_padding:
                return (mask.cumsum(1)[:, past:] - 1).clamp(min=0)
            return torch.arange(past, mask.size(1), device=mask.device)

        skips = self._decoder.first.roles.pads_right or kind in _POSITIONS_FROM_MASK
        own = counted(skips)
        if given is None or not ((given != own) * mask[:, past:]).any():
            return own
        # The two ways to count differ by the padding in front, which shifts a whole sequence.
        is_unbroken = (functional.pad(mask, [1, 0]).diff() == 1).sum(1).max() <= 1
        is_shifted = not ((given != counted(not skips)) * mask[:, past:]).any() and is_unbroken
        if kind in _ABSOLUTE_POSITIONS or not is_shifted:
            raise InputError(
                "the graph has no input for position_ids and counts consecutive ones itself, but "
                "these differ; run sequences without padding, or export with position_ids"
            )
        return own

    def _write(self, root: Path) -> None:
        super()._write(root)
        if self.generation_config != self._loaded_generation_config:
            for home in {root / Path(name).parent for name in self._files} | {root}:
                (home / GENERATION_CONFIG).unlink(missing_ok=True)  # it may be a link to a blob
                self.generation_config.to_json_file(home / GENERATION_CONFIG)
