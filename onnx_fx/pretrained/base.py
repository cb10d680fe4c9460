"""What all our `transformers` models have in common: embeddings, checkpointing and saving."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import WEIGHTS_NAME

from onnx_fx._torch.modes import is_exporting
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.host import Host
from onnx_fx.pretrained.saving import write_companions, write_graphs
from onnx_fx.pretrained.sharing import Link
from onnx_fx.runtime.module import OnnxModule

# Keywords that transformers passes to every model, and that ask for nothing of the graph.
_HARMLESS = ("return_dict", "num_items_in_batch", "shift_labels", "cache_position", "num_frames")
# Settings of the run, or of the module in memory, which say nothing of the saved files.
_NOT_SAVED = ("_name_or_path", "dtype", "transformers_version", "use_cache")


def refuse_keywords(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _HARMLESS and value is not None and value is not False:
            raise InputError(f"the ONNX graph has no input or output for {name!r}")


def refuse_export() -> None:
    if is_exporting():
        raise UnsupportedError("a model from from_pretrained is written by its save_pretrained")


class OnnxPreTrainedModel(Host, PreTrainedModel):
    supports_gradient_checkpointing = True
    _loaded_settings: dict[str, Any] | None = None

    def __init__(
        self,
        config: PreTrainedConfig,
        folder: Folder,
        files: dict[str, OnnxModule],
        graphs: list[OnnxModule],
        links: list[Link],
    ) -> None:
        config._attn_implementation = "eager"
        PreTrainedModel.__init__(self, config)
        self._adopt(graphs, links)
        self._files, self._companions = files, folder.companions
        self._loaded_settings = config.to_dict()
        self.all_tied_weights_keys: dict[str, str] = {}

    def _hosts(self) -> list[Host]:
        return [module for module in (self, *self.children()) if isinstance(module, Host)]

    def _vocabulary_layers(self, kind: type[nn.Module], size: str) -> list[nn.Module]:
        self._follow()
        wanted, found = getattr(self.config.get_text_config(decoder=True), "vocab_size", None), []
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
        model, root = self, Path(save_directory)
        if (state := trainer.get("state_dict")) is not None:
            (model := copy.deepcopy(self)).load_state_dict(state)
        model._write(root)
        if "state_dict" in trainer:
            (root / WEIGHTS_NAME).unlink(missing_ok=True)  # it may be a link to a blob
            torch.save(model.state_dict(), root / WEIGHTS_NAME)

    def _write(self, root: Path) -> None:
        for host in self._hosts():
            host._follow()
        write_graphs(root, self._files)
        now = self.config.to_dict()
        loaded = self._loaded_settings or now
        changes = {k: v for k, v in now.items() if k not in _NOT_SAVED and loaded.get(k) != v}
        write_companions(root, self._companions, changes)
