"""What sentence-transformers asks of its first module, without importing it."""

import importlib
import json
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import OnnxPreTrainedModel
from onnx_fx.pretrained.folder import TOKENISER_FILE, Folder, is_of_a_module

_SETTINGS = "sentence_bert_config.json"


class SentenceModule(OnnxPreTrainedModel):
    """Lets an embedding model be `SentenceTransformer(modules=[model, Pooling(...)])`."""

    save_in_root = True

    @cached_property
    def _sentence_settings(self) -> dict[str, Any]:
        return Folder(str(self.name_or_path), Path, self._companions, "").json(_SETTINGS) or {}

    @cached_property
    def tokenizer(self) -> Any:
        """The folder's own, or None."""
        if not any(TOKENISER_FILE.fullmatch(Path(name).name) for name in self._companions):
            return None
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self._companions.items():
                if not is_of_a_module(name):
                    Path(folder, Path(name).name).write_bytes(data)
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @cached_property
    def max_seq_length(self) -> int | None:
        limits = [getattr(self.config, "max_position_embeddings", None)]
        limits.append(getattr(self.tokenizer, "model_max_length", None))
        least = min((limit for limit in limits if limit and limit > 0), default=None)
        return self._sentence_settings.get("max_seq_length") or least

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **_: Any) -> Any:
        """The tensors for texts, or for pairs of texts."""
        if self.tokenizer is None:
            raise InputError(f"{self.name_or_path} has no tokeniser; assign model.tokenizer")
        rows = [[row] if isinstance(row, str) else list(row) for row in inputs]
        rows = [[(prompt or "") + first, *rest] for first, *rest in rows]
        case = str.lower if self._sentence_settings.get("do_lower_case") else str
        columns = [[case(text) for text in column] for column in zip(*rows)]
        options = {"padding": True, "truncation": True, "max_length": self.max_seq_length}
        features = dict(self.tokenizer(*columns, **options, return_tensors="pt"))
        if prompt:  # pooling may leave these tokens out
            ids = self.tokenizer(case(prompt))["input_ids"]
            features["prompt_length"] = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        return features

    tokenize = preprocess

    def _forward_features(self, callback: Any, features: Any) -> Any:
        names = {*self._graphs[0].input_names, "attention_mask", "token_type_ids"}
        given = {name: x for name, x in features.items() if name in names}
        features["token_embeddings"] = self._forward(callback, (), given)["last_hidden_state"]  # type: ignore[operator]
        return features

    @torch.no_grad()
    def get_word_embedding_dimension(self) -> int:
        ids = torch.zeros([1, 2], dtype=torch.long, device=self.device)
        return int(self._forward(None, (ids,), {})["last_hidden_state"].size(-1))  # type: ignore[operator]

    def save(self, output_path: str, **_: Any) -> None:
        self.save_pretrained(output_path)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(output_path)
        settings = self._sentence_settings | {"max_seq_length": self.max_seq_length}
        Path(output_path, _SETTINGS).write_text(json.dumps(settings, indent=2))

    @staticmethod
    def load(path: str) -> Any:
        # By name, since `from_pretrained` needs this file.
        return importlib.import_module("onnx_fx").from_pretrained(path)
