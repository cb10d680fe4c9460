"""What all our `transformers` models have in common: the cache, checkpointing and saving."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.utils import WEIGHTS_NAME

from onnx_fx._torch.modes import is_exporting
from onnx_fx.deploy.adapters import written_beside
from onnx_fx.deploy.save import save
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.pretrained.decoder import Decoder, Step
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.host import Host
from onnx_fx.pretrained.settings import GENERATION_CONFIG, fixed_rotary_length, generation_config
from onnx_fx.pretrained.sharing import link_decoders
from onnx_fx.runtime.module import OnnxModule

# Keywords that transformers passes to every model, and that ask for nothing of the graph.
_HARMLESS = ("return_dict", "num_items_in_batch", "shift_labels", "cache_position", "num_frames")
# Their original models count positions along the mask even outside `generate`.
_POSITIONS_FROM_MASK = ("biogpt", "bloom", "opt")
# They look positions up in a table, so a sequence cannot be shifted as it can with rotary ones.
_ABSOLUTE_POSITIONS = (
    *("biogpt", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo", "imagegpt", "openai-gpt", "opt"),
    *("whisper", "xglm"),
)


def refuse_keywords(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise InputError(f"the ONNX graph has no input or output for {name!r}")


class OnnxPreTrainedModel(Host, PreTrainedModel):
    supports_gradient_checkpointing = True
    _fixed_rotary_length: int | None = None

    def __init__(self, config: PreTrainedConfig, folder: Folder, decoder: Decoder) -> None:
        config._attn_implementation = "eager"
        PreTrainedModel.__init__(self, config)
        self.generation_config = generation_config(folder)
        self._loaded_generation_config = copy.deepcopy(self.generation_config)
        self._decoder, self._companions = decoder, folder.companions
        first, *others = modules = [graph.module for graph in decoder.graphs]
        links, strays = link_decoders(others[0], first) if others else ([], [])
        decoder.strays = tuple(strays)
        self._adopt(modules, links)
        # A merged decoder's first branch has all its weights.
        names = filter(None, [folder.decoder, folder.decoder_with_past])
        self._files: dict[str, OnnxModule] = dict(zip(names, modules))
        self._fixed_rotary_length = fixed_rotary_length(config)
        self._is_stateful = bool(decoder.first.roles.states)
        self.all_tied_weights_keys: dict[str, str] = {}
        if decoder.later is None:
            self.generation_config.use_cache = self._loaded_generation_config.use_cache = False

    def _hosts(self) -> list[Host]:
        return [module for module in (self, *self.children()) if isinstance(module, Host)]

    def _vocabulary_layers(self, kind: type[nn.Module], size: str) -> list[nn.Module]:
        self._follow()
        wanted, found = self.config.get_text_config(decoder=True).vocab_size, []
        for path, layer in self._graphs[0].named_modules():
            if isinstance(layer, kind) and getattr(layer, size) == wanted:
                found.append(self._graphs[0].get_submodule(path.removesuffix(".base_layer")))
        return found

    def get_input_embeddings(self) -> nn.Module | None:  # type: ignore[override]
        """None where the table is quantised, or belongs to the output layer."""
        return next(iter(self._vocabulary_layers(nn.Embedding, "num_embeddings")), None)

    def get_output_embeddings(self) -> nn.Module | None:
        """None where the last product reads the embedding's table."""
        return next(reversed(self._vocabulary_layers(nn.Linear, "out_features")), None)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise UnsupportedError("the vocabulary of an ONNX graph is fixed; resize before exporting")

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Weights are tied when they are loaded."""

    def enable_input_require_grads(self) -> None:
        """Only reentrant checkpoints would need it, and blocks never use those."""

    def disable_input_require_grads(self) -> None:
        """There is nothing to undo."""

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable[..., Any] | None = None,
        every_n_layers: int = 1,
    ) -> None:
        if enable and not self._layer_blocks():
            raise UnsupportedError("the file does not name its layers, so none can be checkpointed")
        self.gradient_checkpointing = enable
        for host in self._hosts():
            host._checkpoint = gradient_checkpointing_func if enable else None
            host._every_n_layers = every_n_layers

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
        if is_exporting():
            raise UnsupportedError("a model from from_pretrained is written by its save_pretrained")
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
        own = torch.arange(past, mask.size(1), device=mask.device)
        other = (mask.cumsum(1)[:, past:] - 1).clamp(min=0)
        if self._decoder.first.roles.pads_right or kind in _POSITIONS_FROM_MASK:
            own, other = other, own
        if given is None or not ((given != own) * mask[:, past:]).any():
            return own
        # The two ways to count differ by the padding in front, which shifts a whole sequence.
        is_unbroken = (functional.pad(mask, [1, 0]).diff() == 1).sum(1).max() <= 1
        is_shifted = not ((given != other) * mask[:, past:]).any() and is_unbroken
        if kind in _ABSOLUTE_POSITIONS or not is_shifted:
            raise InputError(
                "the graph has no input for position_ids and counts consecutive ones itself, but "
                "these differ; run sequences without padding, or export with position_ids"
            )
        return own

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **trainer: Any
    ) -> None:
        """Write the folder again, with the current weights and any LoRA adapters beside them.

        `Trainer` passes `state_dict`, and then also gets the file that it resumes from.
        """
        refuse_keywords(
            {k: v for k, v in trainer.items() if k not in ("state_dict", "safe_serialization")}
        )
        if not is_main_process:
            return
        root = Path(save_directory)
        if (state := trainer.get("state_dict")) is not None:
            (twin := copy.deepcopy(self)).load_state_dict(state)
            twin.save_pretrained(root, state_dict=None)
            return
        for host in self._hosts():
            host._follow()
        for name in [*self._files, *self._companions]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name, module in self._files.items():
            with written_beside(module):
                save(module, root / name)
        for name, data in self._companions.items():
            (root / name).write_bytes(data)
        if self.generation_config != self._loaded_generation_config:
            for home in {root / Path(name).parent for name in self._files} | {root}:
                self.generation_config.to_json_file(home / GENERATION_CONFIG)
        if "state_dict" in trainer:
            torch.save(self.state_dict(), root / WEIGHTS_NAME)
