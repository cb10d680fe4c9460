"""Find a model's files in a folder or a hub repository, and read its configuration."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from onnx_fx.errors import InputError, ModelError

_GENAI_CONFIG, GENERATION_CONFIG = "genai_config.json", "generation_config.json"
# Configurations and tokenisers, which `save_pretrained` writes again.
_COMPANION = re.compile(r"(?!.*\.index\.json$)[^/]+\.(json|txt|jinja|model|spm|tiktoken)")
# optimum's names for a decoder, the most useful first. What follows one names a variant.
_DECODERS = ("decoder_model_merged", "model", "decoder_model", "decoder_with_past_model")
_ROLE_AND_VARIANT = re.compile(rf"({'|'.join(_DECODERS)})(.*)\.onnx")
_GENAI_SEARCH = (
    *("do_sample", "length_penalty", "no_repeat_ngram_size", "num_beams", "num_return_sequences"),
    *("repetition_penalty", "temperature", "top_k", "top_p"),
)
_SAMPLING = ("temperature", "top_k", "top_p")


class GenericConfig(PreTrainedConfig):
    """The settings of a model for which transformers has no class, or the folder no config.json."""


@dataclass
class Folder:
    name: str
    # Returns the local path of a file, with its external data beside it.
    fetch: Callable[[str], Path]
    companions: dict[str, bytes]
    decoder: str
    # A second file for all tokens but the first.
    decoder_with_past: str | None = None
    encoder: str | None = None

    def _json(self, name: str) -> dict[str, Any] | None:
        found = [data for path, data in self.companions.items() if PurePosixPath(path).name == name]
        try:
            return dict(json.loads(found[-1])) if found else None
        except (TypeError, ValueError) as error:
            raise ModelError(f"{self.name}: {name} is not a JSON object: {error}") from error

    @property
    def genai(self) -> dict[str, Any]:
        return self._json(_GENAI_CONFIG) or {}

    def config(self) -> PreTrainedConfig:
        settings = self._json("config.json")
        kind: type[PreTrainedConfig]
        if settings is None and (model := self.genai.get("model")):
            described = model | model.get("decoder", {})
            settings = {k: v for k, v in described.items() if isinstance(v, int) or "token_id" in k}
            settings |= {"max_position_embeddings": model.get("context_length")}
            kind, model_type = GenericConfig, model.get("type", "")
        elif settings is not None:
            model_type = settings.get("model_type", "")
            kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else GenericConfig  # noqa: SIM401
        else:
            raise InputError(f"{self.name} has neither config.json nor {_GENAI_CONFIG}")
        # The graph says how the weights are stored.
        config = kind.from_dict({k: v for k, v in settings.items() if k != "quantization_config"})
        config.model_type, config.name_or_path = model_type, self.name  # type: ignore[misc]
        config.is_encoder_decoder = self.encoder is not None
        return config

    def generation_config(self) -> GenerationConfig:
        if (settings := self._json(GENERATION_CONFIG)) is not None:
            return GenerationConfig.from_dict(settings | {"_from_model_config": False})
        if not self.genai:
            return GenerationConfig.from_model_config(self._json("config.json"))  # type: ignore[arg-type]
        model, search = self.genai.get("model", {}), self.genai.get("search", {})
        tokens = {
            f"{name}_token_id": model.get(f"{name}_token_id") for name in ("bos", "eos", "pad")
        }
        unused = () if search.get("do_sample") else _SAMPLING
        names = [name for name in _GENAI_SEARCH if name in search and name not in unused]
        return GenerationConfig(**tokens, **{name: search[name] for name in names})


def _listing(name: str) -> tuple[list[str], Callable[[str], Path]]:
    """All files, and the way to one of them."""
    if (root := Path(name)).is_dir():
        files = [path for path in root.rglob("*") if path.is_file()]
        return [path.relative_to(root).as_posix() for path in files], root.joinpath
    if root.exists():
        raise InputError(f"{name!r} is a file; pass its folder, and file_name={root.name!r}")
    try:
        # Whatever is cached serves when the hub is out of reach.
        root = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*config.json"]))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name!r} is no folder, nor a hub repository in reach: {error}"
        ) from error
    try:
        names = huggingface_hub.list_repo_files(name, revision=root.name)
    except Exception:  # each of the hub's HTTP clients has errors of its own
        return _listing(str(root))
    download = partial(huggingface_hub.hf_hub_download, name, revision=root.name)

    def fetch(file: str) -> Path:
        for other in names:
            if other.startswith((f"{file}_", f"{file}.")):  # its external data
                download(other)
        return Path(download(file))

    return names, fetch


def _decoder(name: str, models: list[PurePosixPath], file_name: str | None) -> PurePosixPath:
    if file_name is not None:
        found = [path for path in models if str(path) == file_name]
        found = found or [path for path in models if str(path).endswith(f"/{file_name}")]
    else:
        # The files at the top, or else in `onnx`, hide those in other folders.
        near = [[path for path in models if str(path.parent) == home] for home in (".", "onnx")]
        found = [path for path in near[0] or near[1] or models if "encoder" not in path.name]
        for role in _DECODERS:
            if plain := [path for path in found if path.stem == role]:
                found = plain
                break
        else:
            parts = {path: _ROLE_AND_VARIANT.fullmatch(path.name) for path in found}
            if len({(path.parent, part[2] if part else path) for path, part in parts.items()}) == 1:
                found = sorted(found, key=lambda path: ("merged" not in path.name, path.name))[:1]
    if len(found) != 1:
        problem = (
            f"has {len(found) or 'no'} files named {file_name!r}"
            if file_name
            else "needs file_name"
        )
        listed = ", ".join(map(str, models))
        raise InputError(
            f"{name} {problem}; it has {listed}" if models else f"{name} has no .onnx file"
        )
    return found[0]


def find(name_or_folder: str | os.PathLike[str], file_name: str | None) -> Folder:
    name = os.fspath(name_or_folder)
    names, fetch = _listing(name)
    models = [PurePosixPath(file) for file in sorted(names) if file.endswith(".onnx")]
    decoder = _decoder(name, models, file_name)
    homes = dict.fromkeys(["", f"{decoder.parent}/"])  # the nearer one counts
    companions = [
        file
        for home in homes
        for file in names
        if file.startswith(home) and _COMPANION.fullmatch(file.removeprefix(home))
    ]
    folder = Folder(
        name, fetch, {file: fetch(file).read_bytes() for file in companions}, str(decoder)
    )

    def sibling(*stems: str) -> str | None:
        paths = [decoder.with_name(f"{stem}.onnx") for stem in stems]
        return next((str(path) for path in paths if path in models), None)

    if parts := _ROLE_AND_VARIANT.fullmatch(decoder.name):
        role, variant = parts.groups()
        if role != "model":
            folder.encoder = sibling(f"encoder_model{variant}", "encoder_model")
        if role in ("decoder_model", "decoder_with_past_model"):
            pair = sibling(f"decoder_model{variant}"), sibling(f"decoder_with_past_model{variant}")
            if pair[0] is not None:
                folder.decoder, folder.decoder_with_past = pair[0], pair[1]
    if encoder := folder.genai.get("model", {}).get("encoder", {}).get("filename"):
        folder.encoder = sibling(encoder.removesuffix(".onnx"))
    return folder
