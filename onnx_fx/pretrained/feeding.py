"""Turn the keywords of a call into the inputs of a graph that does not generate."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig

from onnx_fx._torch.dynamo import call_under
from onnx_fx.common import graphs
from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import refuse_keywords
from onnx_fx.pretrained.decoder import dtype_of
from onnx_fx.pretrained.edits import empty_past, set_values, without_bounded_caches
from onnx_fx.pretrained.positions import takes_bias
from onnx_fx.pretrained.tasks import EMBEDDING, HIDDEN_STATES, Task, Values
from onnx_fx.runtime.module import OnnxModule

# Their original models count positions from after the padding token's id.
_AFTER_PADDING = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")


@dataclass
class Ports:
    """What a task's graph takes."""

    main: str
    # The sizes, without the batch, of the empty past of a decoder that is used for its embeddings.
    past: dict[str, list[int]] = field(default_factory=dict)
    # The graph counts the ones in the mask, and takes them to come first.
    pads_right: bool = False


def for_task(graph: ir.Graph, task: Task, head_size: int | None) -> Ports:
    """Drop the outputs that the task does not return."""
    names = [value.name or "" for value in graph.inputs]
    ports = Ports(next(name for name in task.inputs if name in names), empty_past(graph, head_size))
    ports.pads_right = not all(map(takes_bias, without_bounded_caches(graph)))
    if task is EMBEDDING:
        wanted = [x for x in graph.outputs if not (x.name or "").startswith("present")]
    else:
        wanted = [x for x in graph.outputs if x.name in task.outputs]
    set_values(graph.outputs, wanted)
    graphs.drop_dead_nodes(graph)
    return ports


def _default(name: str, shape: Any, main: Tensor, config: PreTrainedConfig) -> Tensor:
    """What the original model uses for an input that the call leaves out."""
    is_text = not main.is_floating_point()
    if name == "attention_mask":
        return main.new_ones(main.shape if is_text else main.shape[:2])
    if name == "pixel_mask":
        sizes = zip([*(shape or [None] * 3)][1:], main.shape[2:])
        return main.new_ones([len(main), *(n if isinstance(n, int) else m for n, m in sizes)])
    if name == "token_type_ids" and is_text:
        return torch.zeros_like(main)
    if name == "position_ids" and is_text and config.model_type in _AFTER_PADDING:
        is_token = main != config.pad_token_id
        return is_token.cumsum(-1) * is_token + config.pad_token_id  # type: ignore[no-any-return]
    if name == "position_ids" and is_text:
        return torch.arange(main.size(-1), device=main.device).expand_as(main)
    raise InputError(f"the ONNX graph needs the input {name!r}")


def _changes_nothing(name: str, value: Any, config: PreTrainedConfig) -> bool:
    """Whether the original model gives the same without this keyword."""
    if not isinstance(value, Tensor):
        return False
    if name == "token_type_ids":
        return (
            getattr(config, "type_vocab_size", 0) <= 1
            and config.model_type != "xlnet"
            or not value.any()
        )
    if name == "position_ids" and config.model_type not in _AFTER_PADDING:
        return bool((value == torch.arange(value.size(-1), device=value.device)).all())
    return name in ("attention_mask", "pixel_mask") and bool(value.all())


@dataclass
class Feeder:
    module: OnnxModule
    ports: Ports
    config: PreTrainedConfig
    callback: Any  # what compiles the graph, if anything does

    def run(self, call: Values) -> Values:
        """The graph's outputs by name, given the keywords that are no targets."""
        if self.ports.main not in call:
            raise InputError(f"the model needs {self.ports.main}")
        mask, names = call.get("attention_mask"), self.module.input_names
        is_exact_alone = getattr(self.config, "feat_extract_norm", None) == "layer"
        if mask is not None and self.ports.pads_right and (mask.diff() > 0).any():
            return self._padded_on_the_right(call, mask)
        if mask is not None and "attention_mask" not in names and is_exact_alone and not mask.all():
            return self._row_by_row(call, mask)
        return self._run(call)

    def _run(self, call: Values) -> Values:
        main, given, rest = call[self.ports.main], [], dict(call)
        for port in self.module._inputs:
            x = rest.get(port.name)
            # transformers.js fixes the size of DETR's mask, which the graph scales to its features.
            is_fixed = port.name == "pixel_mask" and all(
                isinstance(size, int) for size in (port.shape or [None] * 2)[1:]
            )
            if port.name in self.ports.past:
                x = main.new_zeros([len(main), *self.ports.past[port.name]])
            elif x is None or (is_fixed and x.shape[1:] != tuple(port.shape[1:])):  # type: ignore[index]
                x = _default(port.name, port.shape, main, self.config)
            else:
                del rest[port.name]
            dtype = dtype_of(self.module, port.name)
            is_rounded = x.is_floating_point() and not dtype.is_floating_point
            given.append(x if is_rounded and port.name == self.ports.main else x.to(dtype))
        rest = {k: v for k, v in rest.items() if not _changes_nothing(k, v, self.config)}
        for name in rest.keys() & {"attention_mask", "pixel_mask"}:
            raise InputError(
                f"the ONNX graph cannot take this {name}, so it would not skip the padding; pass "
                "inputs of one size, or one at a time"
            )
        refuse_keywords(rest)
        results = call_under(self.callback, self.module, *given)
        results = results if isinstance(results, tuple) else [results]
        outputs = dict(zip(self.module.output_names, results))
        hidden = next((name for name in HIDDEN_STATES if name in outputs), None)
        return outputs if hidden is None else {"last_hidden_state": outputs.pop(hidden)} | outputs

    def _padded_on_the_right(self, call: Values, mask: Tensor) -> Values:
        """Move each row's tokens to its front, and their results back."""

        def moved(x: Any, order: Tensor) -> Any:
            if not isinstance(x, Tensor) or x.shape[:2] != mask.shape:
                return x
            return x[torch.arange(len(x), device=x.device).unsqueeze(1), order]

        order = (mask == 0).int().argsort(dim=1, stable=True)
        outputs = self._run({name: moved(x, order) for name, x in call.items()})
        by_token = [k for k, x in outputs.items() if x.dim() == 3 or k.endswith("_logits")]
        return outputs | {name: moved(outputs[name], order.argsort(1)) for name in by_token}

    def _row_by_row(self, call: Values, mask: Tensor) -> Values:
        """Run each sound without its padding, for a graph that was exported without a mask."""
        call = {name: x for name, x in call.items() if name != "attention_mask"}
        sounds = zip(call[self.ports.main], mask.bool())
        rows = [self._run(call | {self.ports.main: x[keep].unsqueeze(0)}) for x, keep in sounds]
        outputs = {}
        for name in rows[0]:
            parts = [row[name][0] for row in rows]
            outputs[name] = joined = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
            if name == "logits" and joined.dim() == 3:  # frames of padding decode to nothing
                counts = torch.tensor([[len(part)] for part in parts], device=joined.device)
                is_padding = torch.arange(joined.size(1), device=joined.device) >= counts
                blank = functional.one_hot(
                    counts.new_tensor(self.config.pad_token_id), joined.size(2)
                )
                outputs[name] = joined + is_padding.unsqueeze(2) * blank
        return outputs
