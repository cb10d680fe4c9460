"""Load a folder's graphs, and choose the class for them."""

import warnings
from typing import Any

import onnx_ir as ir
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from onnx_fx.errors import InputError
from onnx_fx.frontend.loading import build
from onnx_fx.pretrained import settings
from onnx_fx.pretrained.base import OnnxPreTrainedModel
from onnx_fx.pretrained.causal import OnnxForCausalLM
from onnx_fx.pretrained.decoder import Decoder, Graph
from onnx_fx.pretrained.edits import Roles, for_decoding
from onnx_fx.pretrained.encoder import Encoder
from onnx_fx.pretrained.feeding import Ports, for_task
from onnx_fx.pretrained.folder import Folder
from onnx_fx.pretrained.seq2seq import OnnxForSeq2SeqLM, OnnxForWhisper
from onnx_fx.pretrained.sharing import tie_tables
from onnx_fx.pretrained.task_model import CLASSES
from onnx_fx.pretrained.tasks import Task, task_of
from onnx_fx.runtime.module import OnnxModule

# Pipelines warn of classes that these tables lack, and Trainer's label smoothing would not shift.
modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["onnx_fx"] = OnnxForCausalLM.__name__
modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES["onnx_fx"] = OnnxForSeq2SeqLM.__name__
modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES["onnx_fx"] = OnnxForWhisper.__name__


def _load(folder: Folder, file: str, edit: Any = None) -> OnnxModule:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "blocks=True has no effect")
        return build(folder.fetch(file), None, (), blocks=True, edit=edit)


def _graph(
    folder: Folder, file: str, with_past: bool, config: PreTrainedConfig
) -> tuple[OnnxModule, Roles | tuple[Task, Ports]]:
    """The module, and either its roles as a decoder or its task."""
    found: list[Roles | tuple[Task, Ports]] = []
    text = config.get_text_config(decoder=True)
    head_size = folder.genai.get("model", {}).get("decoder", {}).get("head_size")
    head_size = head_size or getattr(text, "head_dim", None)

    def edit(graph: ir.Graph) -> None:
        is_alone = folder.encoder is None and folder.decoder_with_past is None
        if is_alone and (task := task_of(graph, config)):
            found.append((task, for_task(graph, task, head_size)))
        else:
            second_table = settings.second_rotary_table(folder)
            found.append(for_decoding(graph, file, with_past, head_size, second_table))

    return _load(folder, file, edit), found[0]


def assemble(folder: Folder) -> OnnxPreTrainedModel:
    config = settings.model_config(folder)
    module, found = _graph(folder, folder.decoder, False, config)
    if any(name.endswith(".qkv_proj") for name, _ in module.named_modules()):
        settings.name_joined_projections(config)
    if isinstance(found, Roles):
        return _generating(folder, config, Graph(module, found))
    task, ports = found
    tie_tables([module], bool(getattr(config, "tie_word_embeddings", False)))
    return CLASSES[task.name](config, folder, module, ports).eval()


def _generating(folder: Folder, config: PreTrainedConfig, first: Graph) -> OnnxPreTrainedModel:
    encoder = (
        None if folder.encoder is None else Encoder(_load(folder, folder.encoder), folder.encoder)
    )
    if encoder is None and "encoder_hidden_states" in first.module.input_names:
        raise InputError(f"{folder.decoder} needs encoder_model.onnx beside it")
    if 2 * len(first.roles.cross_past) > len(encoder.cross_names if encoder else ()):
        raise InputError(
            f"{folder.decoder} needs decoder_model.onnx beside it, for its first token"
        )
    later = first if first.roles.sizes else None
    if first.roles.is_merged or folder.decoder_with_past:
        module, roles = _graph(folder, folder.decoder_with_past or folder.decoder, True, config)
        assert isinstance(roles, Roles)
        later = Graph(module, roles)
    decoder, roots = Decoder(first, later), [first.module]
    ties_output = bool(getattr(config, "tie_word_embeddings", False))
    if encoder is None:
        tie_tables(roots, ties_output)
        return OnnxForCausalLM(config, folder, decoder).eval()
    tie_tables([*roots, encoder], ties_output)
    kind = OnnxForWhisper if config.model_type == "whisper" else OnnxForSeq2SeqLM
    return kind(config, folder, decoder, encoder).eval()
