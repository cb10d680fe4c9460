"""Models that do not generate. Each task's class is made from its row in `tasks`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from onnx_fx._torch.dynamo import eval_frame_callback, graph_break
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.errors import InputError
from onnx_fx.pretrained.base import OnnxPreTrainedModel, refuse_export
from onnx_fx.pretrained.feeding import Feeder, Ports
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.sentences import SentenceModule
from onnx_fx.pretrained.tasks import EMBEDDING, TASKS, Task, Values
from onnx_fx.runtime.module import OnnxModule

_OUTSIDE_THE_GRAPH = "inputs are checked in Python, and only the ONNX graph is compiled"
# What may follow the main input by position.
_FURTHER = {
    "input_ids": ("attention_mask", "token_type_ids", "position_ids"),
    "pixel_values": ("pixel_mask",),
    "input_values": ("attention_mask",),
    "input_features": ("attention_mask",),
}
# Trainer drops the columns that a signature lacks.
_RARE = ("inputs_embeds", "bbox", "global_attention_mask", "decoder_input_ids")


def _last_linear(module: nn.Module) -> nn.Module | None:
    if hasattr(module, "modules_to_save"):  # peft's wrapper, whose copies are all alike
        module = module.original_module  # type: ignore[assignment]
    if not isinstance(module, fx.GraphModule):
        layers = [layer for layer in module.modules() if hasattr(layer, "out_features")]
        return layers[0] if hasattr(module, "out_features") else next(reversed(layers), None)
    calls = [node.target for node in reversed(module.graph.nodes) if node.op == "call_module"]
    return next(filter(None, (_last_linear(module.get_submodule(path)) for path in calls)), None)


class TaskModel(OnnxPreTrainedModel):
    task: ClassVar[Task]
    # Its loss is a mean over the batch, which Trainer must scale when it accumulates gradients.
    accepts_loss_kwargs = False

    def __init__(
        self, config: PreTrainedConfig, folder: Folder, graph: OnnxModule, ports: Ports
    ) -> None:
        super().__init__(config, folder, {folder.decoder: graph}, [graph], [])
        self.main_input_name, self._ports = ports.main, ports
        self._label_count = config.num_labels or 0  # as it was when the logits last fitted
        self._ends_in_layer = self.task.has_labels and self._head_width() == config.num_labels

    def get_output_embeddings(self) -> nn.Module | None:
        is_of_words = self.task.name in ("ForMaskedLM", "ForCTC")
        return super().get_output_embeddings() if is_of_words else None

    @eager_frame
    def _forward(self, callback: Any, arguments: tuple[Any, ...], keywords: Values) -> Any:
        refuse_export()
        order = self.main_input_name, *_FURTHER[self.main_input_name]
        if len(arguments) > len(order) or not keywords.keys().isdisjoint(order[: len(arguments)]):
            raise InputError(f"by position the model takes {', '.join(order)}, each at most once")
        call = {k: v for k, v in (dict(zip(order, arguments)) | keywords).items() if v is not None}
        if isinstance(features := call.get(self.main_input_name), Mapping):
            return self._forward_features(callback, features)
        call.pop("use_cache", None)
        targets = {name: call.pop(name) for name in self.task.targets if name in call}
        with self._ready(), self._embedded(call):
            outputs = Feeder(self._graphs[0], self._ports, self.config, callback).run(call)
        if self.task.has_labels:
            self._count_labels(outputs["logits"].size(-1))
        if targets and len(targets) < len(self.task.targets):
            raise InputError(f"the loss needs {' and '.join(self.task.targets)}")
        if targets and self.task.loss:
            outputs["loss"] = self.task.loss(outputs, call | targets, self.config)
        fields = self.task.result.__dataclass_fields__
        result = self.task.result(**{k: v for k, v in outputs.items() if k in fields})
        for name in [name for name in outputs if name not in fields]:
            result[name] = outputs[name]
        return result.to_tuple() if call.get("return_dict") is False else result

    def _forward_features(self, callback: Any, features: Any) -> Any:
        raise InputError("the model takes tensors by keyword, as in model(**inputs)")

    def _count_labels(self, count: int) -> None:
        """Give a new last layer its labels. Raise if the labels changed and the layer did not."""
        if self.config.num_labels not in (count, self._label_count):
            raise InputError(
                f"the configuration has {self.config.num_labels} labels, but the model gives "
                f"{count} logits; assign a new nn.Linear in the place of its last layer"
            )
        if self.config.num_labels != count:
            self.config.num_labels, self.config.problem_type = count, None
        self._label_count = count

    @contextmanager
    def _embedded(self, call: Values) -> Iterator[None]:
        """Meanwhile the embedding returns the call's `inputs_embeds`, if it has any."""
        if (embeds := call.pop("inputs_embeds", None)) is None:
            yield
            return
        layer, padding = self.get_input_embeddings(), getattr(self.config, "pad_token_id", None)
        if layer is None or "input_ids" in call:
            raise InputError("inputs_embeds needs a float embedding layer, and no input_ids")
        # A graph may tell padding by its id, so all ids are of another token.
        call["input_ids"] = embeds.new_full(embeds.shape[:-1], int(not padding), dtype=torch.long)
        if self._ports.pads_right and not call.get("attention_mask", call["input_ids"] + 1).all():
            raise InputError("this graph takes inputs_embeds only without padding")
        with layer.register_forward_hook(lambda _, __, y: embeds.to(y.dtype).view_as(y)):
            yield

    def _write(self, root: Path) -> None:
        if self.task.has_labels:
            self._count_labels(self._head_width() if self._ends_in_layer else self._label_count)
            names = self.config.id2label or {}
            if names != (self._loaded_settings or {})["id2label"]:
                self.config.label2id = {name: int(index) for index, name in names.items()}
        super()._write(root)

    def _head_width(self) -> int:
        """The number of outputs of the last linear layer that the graph calls."""
        self._follow()
        return getattr(_last_linear(self._graphs[0]), "out_features", 0)


def _class_for(task: Task) -> type[TaskModel]:
    """Trainer and pipelines go by the name of a class and by the signature of its `forward`."""

    @not_a_frame
    def forward(self: TaskModel, *arguments: Any, **keywords: Any) -> Any:
        graph_break(_OUTSIDE_THE_GRAPH)
        return self._forward(eval_frame_callback(), arguments, keywords)

    inputs = [name for main in task.inputs for name in (main, *_FURTHER[main])]
    kind = inspect.Parameter
    named = [
        kind(name, kind.POSITIONAL_OR_KEYWORD, default=None, annotation=Tensor | None)
        for name in dict.fromkeys([*inputs, *_RARE, *task.targets])
    ]
    forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [kind("self", kind.POSITIONAL_OR_KEYWORD), *named, kind("kwargs", kind.VAR_KEYWORD)]
    )
    name, bases = f"Onnx{task.name}", (SentenceModule,) * (task is EMBEDDING) + (TaskModel,)
    if task.listed_in:  # pipelines complain of classes that these tables lack
        getattr(modeling_auto, f"MODEL_FOR_{task.listed_in}_MAPPING_NAMES")[name] = name
    return type(name, bases, {"task": task, "forward": forward, "__module__": __name__})


CLASSES = {name: _class_for(task) for name, task in TASKS.items()}
# Pickles, and the folders of sentence-transformers, find a class by its name.
globals().update({kind.__name__: kind for kind in CLASSES.values()})
