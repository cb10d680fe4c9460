"""The tasks of models that do not generate: how to tell each, what it returns, and its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, modeling_outputs
from transformers.loss import loss_utils
from transformers.models.auto import modeling_auto
from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

from onnx_fx.common import graphs
from onnx_fx.errors import UnsupportedError

# The keywords of a call, and the graph's outputs, by name.
Values = dict[str, Any]
TEXT, IMAGE, SOUND = ("input_ids",), ("pixel_values",), ("input_values", "input_features")
# What other tools call `last_hidden_state`.
HIDDEN_STATES = ("last_hidden_state", "token_embeddings", "hidden_states")
_LIKE_DETR = ("detr", "table-transformer", "yolos")


class Task(NamedTuple):
    """`name` ends the names of transformers' classes for the task."""

    name: str
    # The graph has one of these inputs, and all these outputs. The first has this rank.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rank: int | None
    result: type[Any]
    # The table in `modeling_auto` in which pipelines look for the class.
    listed_in: str | None
    loss: Callable[[Values, Values, PreTrainedConfig], Tensor] | None
    targets: tuple[str, ...] = ("labels",)
    has_labels: bool = False  # there is a logit for each entry of `config.id2label`


def _row_loss(outputs: Values, call: Values, config: PreTrainedConfig) -> Tensor:
    return loss_utils.ForSequenceClassificationLoss(call["labels"], outputs["logits"], config)


def _entropy(outputs: Values, call: Values, config: PreTrainedConfig) -> Tensor:
    logits = outputs["logits"].flatten(0, -2).float()
    return functional.cross_entropy(logits, call["labels"].flatten().to(logits.device))


def _span_loss(outputs: Values, call: Values, config: PreTrainedConfig) -> Tensor:
    logits = outputs["start_logits"], outputs["end_logits"]
    return loss_utils.ForQuestionAnsweringLoss(  # type: ignore[no-any-return, no-untyped-call]
        *logits, call["start_positions"], call["end_positions"]
    )


def _frame_counts(mask: Tensor, config: PreTrainedConfig) -> Tensor:
    """How many of each row's frames come of sound, by the arithmetic of the original's class."""
    name = modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES.get(config.model_type, "")
    original = getattr(transformers, name, None)
    for method in "_get_feat_extract_output_lengths", "_get_subsampling_output_length":
        if hasattr(original, method):
            bare = torch.nn.Module.__new__(original)  # type: ignore[arg-type]
            vars(bare)["config"] = config
            return getattr(bare, method)(mask.sum(1)).long()  # type: ignore[no-any-return]
    raise UnsupportedError(
        f"the frames of a padded row are not known for {config.model_type!r}; use no padding"
    )


def _ctc_loss(outputs: Values, call: Values, config: PreTrainedConfig) -> Tensor:
    logits, mask = outputs["logits"], call.get("attention_mask")
    if mask is None or mask.all():
        counts = torch.full([len(logits)], logits.size(1))
    else:
        counts = _frame_counts(mask, config)
    reduction = getattr(config, "ctc_loss_reduction", "mean")
    zero_infinity = getattr(config, "ctc_zero_infinity", False)
    return loss_utils.LOSS_MAPPING["ForCTC"](  # type: ignore[no-any-return, operator]
        logits, call["labels"], counts, config.pad_token_id, reduction, zero_infinity
    )


def _detection_loss(outputs: Values, call: Values, config: PreTrainedConfig) -> Tensor:
    if config.model_type not in _LIKE_DETR or config.auxiliary_loss:
        raise UnsupportedError(
            f"the loss of this {config.model_type!r} needs inner results that the graph does not "
            "return; compute a loss of your own from logits and pred_boxes"
        )
    logits, boxes = outputs["logits"], outputs["pred_boxes"]
    loss = loss_utils.LOSS_MAPPING["ForObjectDetection"]
    return loss(logits, call["labels"], logits.device, boxes, config)[0]  # type: ignore[no-any-return, operator]


_LOGITS, _RESULTS = ("logits",), modeling_outputs
# fmt: off
TASKS = {task.name: task for task in [
    Task("ForObjectDetection", IMAGE, ("logits", "pred_boxes"), 3, DetrObjectDetectionOutput,
         "OBJECT_DETECTION", _detection_loss),
    Task("ForImageClassification", IMAGE, _LOGITS, 2, _RESULTS.ImageClassifierOutput,
         "IMAGE_CLASSIFICATION", _row_loss, has_labels=True),
    Task("ForCTC", SOUND, _LOGITS, 3, _RESULTS.CausalLMOutput, "CTC", _ctc_loss),
    Task("ForAudioClassification", SOUND, _LOGITS, 2, _RESULTS.SequenceClassifierOutput,
         "AUDIO_CLASSIFICATION", _row_loss, has_labels=True),
    Task("ForQuestionAnswering", TEXT, ("start_logits", "end_logits"), 2,
         _RESULTS.QuestionAnsweringModelOutput, "QUESTION_ANSWERING", _span_loss,
         targets=("start_positions", "end_positions")),
    Task("ForSequenceClassification", TEXT, _LOGITS, 2, _RESULTS.SequenceClassifierOutput,
         "SEQUENCE_CLASSIFICATION", _row_loss, has_labels=True),
    Task("ForMultipleChoice", TEXT, _LOGITS, 2, _RESULTS.MultipleChoiceModelOutput,
         "MULTIPLE_CHOICE", _entropy),
    Task("ForTokenClassification", TEXT, _LOGITS, 3, _RESULTS.TokenClassifierOutput,
         "TOKEN_CLASSIFICATION", _entropy, has_labels=True),
    Task("ForMaskedLM", TEXT, _LOGITS, 3, _RESULTS.MaskedLMOutput, "MASKED_LM", _entropy),
    Task("ForFeatureExtraction", TEXT + IMAGE + SOUND, (), None,
         _RESULTS.BaseModelOutputWithPooling, None, None, targets=()),
]}
# fmt: on
EMBEDDING = TASKS["ForFeatureExtraction"]


def _token_task(config: PreTrainedConfig, width: object, has_past: bool) -> Task | None:
    """The task of a graph with logits for each token, where the architecture does not name it."""
    if isinstance(width, int) and width == config.num_labels != getattr(config, "vocab_size", 0):
        return TASKS["ForTokenClassification"]
    names = config.architectures or []
    is_causal = has_past or getattr(config, "is_decoder", False)
    is_causal = is_causal or any(name.endswith("ForCausalLM") for name in names)
    can_mask = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return TASKS["ForMaskedLM"] if can_mask and not is_causal else None


def task_of(graph: ir.Graph, config: PreTrainedConfig) -> Task | None:
    """None for a decoder, and for what no task fits.

    The graph comes first, since a checkpoint of one architecture may be exported for another task.
    """
    inputs = {value.name or "": graphs.expected_shape(value) for value in graph.inputs}
    outputs = {value.name or "": graphs.expected_shape(value) for value in graph.outputs}
    if "encoder_hidden_states" in inputs:
        return None

    def fits(task: Task) -> bool:
        if not task.outputs or inputs.keys().isdisjoint(task.inputs):
            return False
        shape = outputs.get(task.outputs[0])
        return outputs.keys() >= set(task.outputs) and (not shape or len(shape) == task.rank)

    fitting = list(filter(fits, TASKS.values()))
    if not fitting:
        is_embedding = any(name in HIDDEN_STATES or "embed" in name for name in outputs)
        has_input = not inputs.keys().isdisjoint(EMBEDDING.inputs)
        return EMBEDDING if is_embedding and has_input and "logits" not in outputs else None
    for task in fitting:
        if any(name.endswith(task.name) for name in config.architectures or []):
            return task
    if TASKS["ForMaskedLM"] in fitting:
        has_past = any(name.startswith("past") for name in inputs)
        return _token_task(config, [None, *(outputs["logits"] or ())][-1], has_past)
    if fitting[0].inputs == TEXT and len(inputs["input_ids"] or ()) == 3:
        return TASKS["ForMultipleChoice"]
    is_by_frame = any("Frame" in name for name in config.architectures or [])
    return None if is_by_frame else fitting[0]
