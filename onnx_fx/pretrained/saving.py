"""Write a model's folder again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from torch import nn

from onnx_fx.deploy.adapters import written_beside
from onnx_fx.deploy.save import save
from onnx_fx.pretrained.folder import TOKENISER_FILE, is_of_a_module
from onnx_fx.pretrained.heads import with_new_layers
from onnx_fx.runtime.module import OnnxModule

_CONFIG, _GENAI_CONFIG = "config.json", "genai_config.json"
_OF_THE_MODEL = (_CONFIG, _GENAI_CONFIG, "generation_config.json")


@contextmanager
def _with_trained_copies(module: nn.Module) -> Iterator[None]:
    """Meanwhile each of peft's `modules_to_save` is the copy that it runs."""
    slots: list[tuple[dict[str, Any], str, Any]] = [
        (parent._modules, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if type(child).__name__ == "ModulesToSaveWrapper"
    ]
    for children, name, wrapper in slots:
        active = [key for key in wrapper.active_adapters if key in wrapper.modules_to_save]
        is_original = wrapper.disable_adapters or not active
        children[name] = (
            wrapper.original_module if is_original else wrapper.modules_to_save[active[0]]
        )
    try:
        yield
    finally:
        for children, name, wrapper in slots:
            children[name] = wrapper


def write_graphs(root: Path, files: dict[str, OnnxModule]) -> None:
    for name, module in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with _with_trained_copies(module), with_new_layers(module), written_beside(module):
            save(module, root / name)


def _identity(data: bytes) -> object:
    """What tells the settings of two models apart, as far as their tokenisers go."""
    try:
        settings = json.loads(data)
        settings = settings["model"] if isinstance(settings.get("model"), dict) else settings
        return [settings.get(key) for key in ("model_type", "type", "vocab_size")]
    except (AttributeError, ValueError):
        return None


def write_companions(root: Path, companions: dict[str, bytes], changes: dict[str, Any]) -> None:
    """Write the settings, with `changes` in config.json.

    A tokeniser or a processor that is already there was saved by the user, and stays, unless the
    folder held another model.
    """
    ours = [name for name in companions if PurePosixPath(name).name in _OF_THE_MODEL]
    ours = [name for name in ours if not is_of_a_module(name)]
    held_another = any(
        (root / name).is_file()
        and _identity((root / name).read_bytes()) != _identity(companions[name])
        for name in ours
    )
    has_tokeniser = (root / "tokenizer_config.json").is_file()
    for name, data in companions.items():
        path = root / name
        is_there = path.exists() or (has_tokeniser and TOKENISER_FILE.fullmatch(name))
        if name not in ours and is_there and not held_another:
            continue
        if name in ours and path.name == _CONFIG and changes:
            settings = json.loads(data) | changes
            settings.pop("num_labels", None)  # id2label says it
            data = json.dumps(settings, indent=2).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_file() or path.read_bytes() != data:
            path.unlink(missing_ok=True)  # it may be a link to a blob of the hub's cache
            path.write_bytes(data)
