"""A node of GreedySearch, Sampling, BeamSearch or WhisperBeamSearch, read and checked."""

from typing import Any

import onnx_ir as ir
from onnx_ir import AttributeType

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError, UnsupportedError
from onnx_fx.ops.registry import is_supplied

DECODER_ONLY, ENCODER_DECODER, WHISPER = range(3)

_MASKS = "repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
_GREEDY = f"input_ids max_length min_length {_MASKS}"
_BEAMS = (
    f"input_ids max_length min_length num_beams num_return_sequences length_penalty {_MASKS} "
    "decoder_input_ids logits_processor"
)
_INPUTS = {
    "BeamSearch": _BEAMS,
    "GreedySearch": _GREEDY,
    "Sampling": f"{_GREEDY} presence_mask seed",
    "WhisperBeamSearch": f"{_BEAMS} cross_qk_layer_head extra_decoding_ids temperature",
}
_OUTPUTS = {
    "BeamSearch": "sequences sequences_scores scores",
    "GreedySearch": "sequences",
    "Sampling": "sequences filtered_logits",
    "WhisperBeamSearch": "sequences sequences_scores scores cross_qk non_speech_probs",
}
_SHARED_ATTRIBUTES = (
    "decoder encoder init_decoder decoder_start_token_id eos_token_id pad_token_id model_type "
    "no_repeat_ngram_size vocab_size"
)
_OWN_ATTRIBUTES = {
    "BeamSearch": "early_stopping",
    "GreedySearch": "",
    "Sampling": "custom filter_value min_tokens_to_keep presence_penalty temperature top_p",
    "WhisperBeamSearch": (
        "early_stopping decoder_output_cross_qk beginning_timestamp_token_id no_speech_token_id "
        "no_timestamps_token_id start_of_lm_token_id transcribe_token_id translate_token_id"
    ),
}
# All other attributes are integers.
_TYPES = {
    **dict.fromkeys(("decoder", "encoder", "init_decoder"), AttributeType.GRAPH),
    **dict.fromkeys(
        ("filter_value", "presence_penalty", "temperature", "top_p"), AttributeType.FLOAT
    ),
}
# onnxruntime's CPU kernels do not write these.
_REFUSED_OUTPUTS = ("cross_qk", "filtered_logits")

SEARCHES = frozenset(_INPUTS)


def is_search(node: ir.Node) -> bool:
    return node.domain == graphs.MICROSOFT and node.op_type in SEARCHES and not is_supplied(node)


class Search:
    """`inputs` has those that are given, and `outputs` those that are read, by their names."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        inputs, outputs = _INPUTS[node.op_type].split(), _OUTPUTS[node.op_type].split()
        if any(node.inputs[len(inputs) :]) or len(node.outputs) > len(outputs):
            raise ModelError("it has too many inputs or outputs")
        self.inputs = {name: v for name, v in zip(inputs, node.inputs) if v is not None}
        self.outputs = {name: v for name, v in zip(outputs, node.outputs) if graphs.is_used(v)}
        self._check_attributes()
        self.graphs = dict(graphs.bodies(node))
        self.has_beams = "num_beams" in inputs
        self.model_type = self.number("model_type", WHISPER if "cross_qk" in outputs else 0)
        self._check_parts()

    def number(self, name: str, default: int = -1) -> int:
        return self.node.attributes.get_int(name, default)

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that the node has."""
        return {name: a.value for name, a in self.node.attributes.items() if name in names}

    def _check_attributes(self) -> None:
        known = f"{_SHARED_ATTRIBUTES} {_OWN_ATTRIBUTES[self.node.op_type]}".split()
        for name, attribute in self.node.attributes.items():
            if name not in known:
                raise UnsupportedError(f"the attribute {name!r} is not known")
            if attribute.type != (expected := _TYPES.get(name, AttributeType.INT)):
                raise ModelError(
                    f"the attribute {name!r} must be {expected.name}, not {attribute.type.name}"
                )

    def _check_parts(self) -> None:
        if self.model_type not in (DECODER_ONLY, ENCODER_DECODER, WHISPER):
            raise UnsupportedError(f"model_type={self.model_type} is not one of 0, 1, 2")
        needed = ["input_ids", "max_length", "decoder", "eos_token_id", "pad_token_id"]
        needed += ["num_beams", "num_return_sequences"] * self.has_beams
        needed += ["no_speech_token_id"] * ("non_speech_probs" in self.outputs)
        if self.model_type != DECODER_ONLY:
            has_prompt = self.model_type == WHISPER and "decoder_input_ids" in self.inputs
            needed += ["encoder"] if has_prompt else ["encoder", "decoder_start_token_id"]
        for name in needed:
            if name not in self.inputs and name not in self.node.attributes:
                raise ModelError(f"it needs {name!r}, which the node does not give")
            if name.endswith("token_id") and self.number(name) < 0:
                raise ModelError(f"{name}={self.number(name)} is not a token")
        for name, graph in self.graphs.items():
            if not graph.inputs or not graph.outputs:
                raise ModelError(f"the graph {name!r} has no inputs or no outputs")
        spare = "encoder" if self.model_type == DECODER_ONLY else "init_decoder"
        if spare in self.graphs:
            raise ModelError(f"model_type={self.model_type} has no use for the graph {spare!r}")
        for name in filter(self.outputs.__contains__, _REFUSED_OUTPUTS):
            raise UnsupportedError(
                f"the output {name!r} is not computed; leave it out with load(..., outputs=[...])"
            )
