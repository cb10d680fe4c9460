"""A folder's settings as transformers' configurations."""

import importlib.util
import re
import sys
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig
from transformers.models.whisper import configuration_whisper

from onnx_fx.errors import InputError
from onnx_fx.pretrained.folder import Folder

GENERATION_CONFIG = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p")
_SEARCH = (
    *("do_sample", "length_penalty", "no_repeat_ngram_size", "num_beams", "num_return_sequences"),
    *("repetition_penalty", *_SAMPLING),
)
_WHISPER_FRAMES = 1500
_MULTILINGUAL_VOCABULARY = 51865
# By the id of the end of text, which tells the English vocabulary from the multilingual one.
_NOT_SPEECH = {
    50256: configuration_whisper.NON_SPEECH_TOKENS,
    50257: configuration_whisper.NON_SPEECH_TOKENS_MULTI,
}
_SPACE = 220
_NEVER_SAID = (
    *("startoftranscript", "translate", "transcribe", "startoflm", "startofprev"),
    *("nocaptions", "nospeech"),
)


class GenericConfig(PreTrainedConfig):
    """The settings of a model for which transformers has no class, or the folder no config.json."""

    # An instance has its own, but `to_dict` gives this one, by which peft picks LoRA's targets.
    model_type = "onnx_fx"

    def to_dict(self) -> dict[str, Any]:
        # peft calls this just before it looks, and importing it any earlier would take seconds.
        if "peft" in sys.modules:
            _add_lora_targets(GenericConfig.model_type, "q_proj", "v_proj", "qkv_proj")
        return super().to_dict()


def _add_lora_targets(model_type: str, *names: str) -> None:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    if not isinstance(known := DEFAULTS.get(model_type, []), str):
        DEFAULTS[model_type] = list(dict.fromkeys([*known, *names]))


def name_joined_projections(config: PreTrainedConfig) -> None:
    """Add `qkv_proj`, as the builder joins the three, to peft's targets for this kind of model."""
    if not isinstance(config, GenericConfig) and importlib.util.find_spec("peft"):
        _add_lora_targets(config.model_type, "qkv_proj")


def _described(model: dict[str, Any]) -> dict[str, Any]:
    """What the section `model` of genai_config.json says, under transformers' names."""
    entries = (model | model.get("decoder", {})).items()
    found = {key: value for key, value in entries if isinstance(value, int) or "token_id" in key}
    found |= {
        "model_type": model.get("type"),
        "max_position_embeddings": model.get("context_length"),
    }
    if model.get("type") == "whisper":
        found |= {"decoder_layers": found.get("num_hidden_layers"), "tie_word_embeddings": True}
        found["max_source_positions"] = _WHISPER_FRAMES
        found["max_target_positions"] = model.get("context_length")
    return found


def model_config(folder: Folder) -> PreTrainedConfig:
    settings = folder.json("config.json")
    kind: type[PreTrainedConfig] = GenericConfig
    if settings is None and "model" in folder.genai:
        settings = _described(folder.genai["model"])
    elif settings is None:
        raise InputError(f"{folder.name} has neither config.json nor genai_config.json")
    elif settings.get("model_type") in CONFIG_MAPPING:
        kind = CONFIG_MAPPING[settings["model_type"]]
    # The graph says how the weights are stored.
    config = kind.from_dict({k: v for k, v in settings.items() if k != "quantization_config"})
    config.model_type, config.name_or_path = settings.get("model_type") or "", folder.name  # type: ignore[misc]
    config.is_encoder_decoder = folder.encoder is not None
    return config


def second_rotary_table(folder: Folder) -> int | None:
    """The row at which LongRoPE's long table starts, if an execution provider is told so."""
    options = folder.genai.get("model", {}).get("decoder", {}).get("session_options", {})
    for provider in options.get("provider_options", []):
        for key, row in (item for settings in provider.values() for item in settings.items()):
            if key.replace("_", "").lower() == "multirotarycacheconcatoffset" and int(row):
                return int(row)
    return None


def fixed_rotary_length(config: PreTrainedConfig) -> int | None:
    """The length past which the original model changes its rotary frequencies, if it does."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    kind, name = rope.get("rope_type", rope.get("type")), "original_max_position_embeddings"
    if kind in ("longrope", "su"):
        return rope.get(name) or getattr(text, name, None)
    return getattr(text, "max_position_embeddings", None) if kind == "dynamic" else None


def _whisper_tokens(folder: Folder, model: dict[str, Any]) -> dict[str, Any]:
    """The tokens that steer Whisper, which the builder leaves to the tokeniser's file."""
    added = (folder.json("tokenizer.json") or {}).get("added_tokens", [])
    ids = {token["content"]: token["id"] for token in added}
    found = {"max_length": model.get("context_length")}
    found["decoder_start_token_id"] = ids.get("<|startoftranscript|>", model.get("bos_token_id"))
    if "<|notimestamps|>" in ids:
        found["no_timestamps_token_id"] = ids["<|notimestamps|>"]
        found["max_initial_timestamp_index"] = 50  # one second, as Whisper's authors have it
        found["prev_sot_token_id"] = ids.get("<|startofprev|>")
        found["is_multilingual"] = model.get("vocab_size", 0) >= _MULTILINGUAL_VOCABULARY
    if (end := ids.get("<|endoftext|>")) in _NOT_SPEECH:
        special = [ids[f"<|{name}|>"] for name in _NEVER_SAID if f"<|{name}|>" in ids]
        found["suppress_tokens"] = [i for i in _NOT_SPEECH[end] if i < end] + sorted(special)
        found["begin_suppress_tokens"] = [_SPACE, end]
    if found.get("is_multilingual"):
        found["lang_to_id"] = {k: v for k, v in ids.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", k)}
        found["task"] = "transcribe"
        found["task_to_id"] = {task: ids.get(f"<|{task}|>") for task in ("transcribe", "translate")}
    return found


def generation_config(folder: Folder) -> GenerationConfig:
    if (settings := folder.json(GENERATION_CONFIG)) is not None:
        return GenerationConfig.from_dict(settings | {"_from_model_config": False})
    if not folder.genai:
        return GenerationConfig.from_model_config(folder.json("config.json") or {})
    model, search = folder.genai.get("model", {}), folder.genai.get("search", {})
    settings = {f"{name}_token_id": model.get(f"{name}_token_id") for name in ("bos", "eos", "pad")}
    unused = () if search.get("do_sample") else _SAMPLING
    settings |= {name: search[name] for name in _SEARCH if name in search and name not in unused}
    settings["min_length"] = search.get("min_length") or None
    if model.get("type") == "whisper":
        settings |= _whisper_tokens(folder, model)
    return GenerationConfig(**settings)
