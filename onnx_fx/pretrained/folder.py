"""Find a model's files in a folder or a hub repository."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from onnx_fx.errors import InputError, ModelError

TOKENISER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|emoji|byte_maps)\.json"
    r"|[\w-]*vocab[\w-]*\.(json|txt)|(merges|dict)\.txt|bpe\.codes|chat_template\.(json|jinja)"
    r"|[^/]+\.(model|spm|tiktoken)"
)
# What `save_pretrained` writes again. Other files may be private, such as notes, logs and data.
_COMPANION = re.compile(
    rf"{TOKENISER_FILE.pattern}|(\w*processor_|generation_|genai_|sentence_bert_|ort_)?config\.json"
    r"|(config_sentence_transformers|modules|normalizer|quantize_config)\.json"
    r"|(LICENSE|NOTICE)(\.\w+)?"
)
# The pooling and dense layers that sentence-transformers puts after the model.
_OF_A_MODULE = re.compile(r"\d+_[A-Za-z]+/(config\.json|model\.safetensors|pytorch_model\.bin)")
# optimum's names for a decoder, the most useful first. What follows one names a variant.
_DECODERS = ("decoder_model_merged", "model", "decoder_model", "decoder_with_past_model")
_ROLE_AND_VARIANT = re.compile(rf"({'|'.join(_DECODERS)})(.*)\.onnx")


def is_of_a_module(name: str) -> bool:
    return bool(_OF_A_MODULE.fullmatch(name))


@dataclass
class Folder:
    name: str
    # Returns the local path of a file, with its external data beside it.
    fetch: Callable[[str], Path]
    companions: dict[str, bytes]
    # The one file of a model that has no encoder of its own, whether it generates or not.
    decoder: str
    # A second file for all tokens but the first.
    decoder_with_past: str | None = None
    encoder: str | None = None

    def json(self, name: str) -> dict[str, Any] | None:
        own = {path: data for path, data in self.companions.items() if not is_of_a_module(path)}
        found = [data for path, data in own.items() if PurePosixPath(path).name == name]
        try:
            return dict(json.loads(found[-1])) if found else None
        except (TypeError, ValueError) as error:
            raise ModelError(f"{self.name}: {name} is not a JSON object: {error}") from error

    @property
    def genai(self) -> dict[str, Any]:
        return self.json("genai_config.json") or {}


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
        found = near[0] or near[1] or models
        found = [path for path in found if "encoder" not in path.name] or found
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
    companions += filter(is_of_a_module, names if "modules.json" in names else ())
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
