"""An encoder's file as the module that `generate` calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from onnx_fx._torch.dynamo import call_under, eval_frame_callback, graph_break
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.pretrained.base import refuse_keywords
from onnx_fx.pretrained.edits import cache_pairs
from onnx_fx.pretrained.host import OUTSIDE_THE_GRAPH, Host
from onnx_fx.runtime.module import OnnxModule

# The keyword under which transformers passes each input that an encoder may have.
_INPUTS = {name: name for name in ("input_ids", "input_features", "input_values", "pixel_values")}
_INPUTS["audio_features"] = "input_features"


@dataclass
class EncoderOutput(BaseModelOutput):
    # The decoder's keys and values in turn along axis 1, if the encoder's file computes them.
    keys_and_values: Tensor | None = None


class Encoder(Host):
    def __init__(self, graph: OnnxModule, file: str) -> None:
        super().__init__()
        main = [name for name in graph.input_names if name in _INPUTS][:1]
        if not main or (unplaced := set(graph.input_names) - {*main, "attention_mask"}):
            names = ", ".join(sorted(unplaced) if main else graph.input_names)
            raise UnsupportedError(f"{file}: its inputs {names} have no known role in an encoder")
        self.main_input_name = _INPUTS[main[0]]
        self.cross_names = [name for pair in cache_pairs(graph.output_names, True) for name in pair]
        self._adopt([graph], [])

    @not_a_frame
    def forward(
        self, inputs: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        graph_break(OUTSIDE_THE_GRAPH)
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
        results = results if isinstance(results, tuple) else (results,)
        crossed = [results[graph.output_names.index(name)] for name in self.cross_names]
        return EncoderOutput(
            results[0], keys_and_values=torch.stack(crossed, 1) if crossed else None
        )
