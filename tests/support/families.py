"""Tiny models of many families, as their authors wrote them and as torch exports them."""

import functools
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
_TEXT = _ENCODER | {"vocab_size": 40, "max_position_embeddings": 32, "pad_token_id": 0}
_DECODER = _TEXT | {"num_key_value_heads": 1, "use_cache": False}
_PATCHES = _ENCODER | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [2, 2]}
_WINDOWS = {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "window_size": 4}
_SEQ2SEQ = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 24}
_SEQ2SEQ |= {"decoder_ffn_dim": 24, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_TOKENS = {"vocab_size": 40, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1}
_TOKENS |= {"eos_token_id": 2, "decoder_start_token_id": 1}
_RESNET = _STAGES | {"embedding_size": 8, "layer_type": "basic"}
_WAVES = _ENCODER | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [6, 3]}
_WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}

# The class in transformers, its configuration, and its inputs.
FAMILIES = {
    "bart": ("BartModel", _SEQ2SEQ | _TOKENS | {"max_position_embeddings": 32}, "ids targets"),
    "beit": ("BeitModel", _PATCHES | {"use_relative_position_bias": True}, "image"),
    "bert": ("BertModel", _TEXT, "ids mask"),
    "bloom": ("BloomModel", {"hidden_size": 16, "n_layer": 2, "n_head": 4} | _TOKENS, "ids mask"),
    "clip": ("CLIPVisionModel", _PATCHES, "image"),
    "convnext": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}, "image"),
    "deberta": ("DebertaV2Model", _TEXT | {"relative_attention": True}, "ids mask"),
    "detr": (
        "DetrForObjectDetection",
        _SEQ2SEQ | {"num_queries": 5, "backbone_config": transformers.ResNetConfig(**_RESNET)},
        "image",
    ),
    "dinov2": ("Dinov2Model", _PATCHES, "image"),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8}, "ids mask"),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2} | _TOKENS, "ids mask"),
    "gptj": (
        "GPTJModel",
        {"n_embd": 16, "n_layer": 2, "n_head": 2, "rotary_dim": 4, "n_positions": 32} | _TOKENS,
        "ids mask",
    ),
    "llama": ("LlamaForCausalLM", _DECODER, "ids mask"),
    "mobilenet": ("MobileNetV2Model", {"image_size": 32, "depth_multiplier": 0.1}, "image"),
    "resnet": ("ResNetForImageClassification", _RESNET, "image"),
    "segformer": (
        "SegformerForSemanticSegmentation",
        _STAGES
        | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2]}
        | {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 8},
        "image",
    ),
    "swin": ("SwinForImageClassification", _WINDOWS | {"num_heads": [2, 2]}, "image"),
    "swinv2": ("Swinv2Model", _WINDOWS | {"num_heads": [2, 2]}, "image"),
    "t5": (
        "T5Model",
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2} | _TOKENS,
        "ids targets",
    ),
    "vit": ("ViTForImageClassification", _PATCHES, "image"),
    "wav2vec2": ("Wav2Vec2Model", _WAVES, "wave"),
    "whisper": (
        "WhisperForConditionalGeneration",
        _SEQ2SEQ
        | _TOKENS
        | {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 12},
        "mel targets target_mask",
    ),
    "yolos": (
        "YolosForObjectDetection",
        _PATCHES | {"image_size": [32, 32], "num_detection_tokens": 5},
        "image",
    ),
}
_INPUTS = {
    "ids": ("input_ids", lambda rows: torch.randint(3, 40, [rows, 7])),
    "image": ("pixel_values", lambda rows: torch.randn(rows, 3, 32, 32)),
    "mask": ("attention_mask", lambda rows: torch.ones(rows, 7, dtype=torch.int64)),
    "mel": ("input_features", lambda rows: torch.randn(rows, 6, 20)),
    "targets": ("decoder_input_ids", lambda rows: torch.randint(3, 40, [rows, 5])),
    "target_mask": ("decoder_attention_mask", lambda rows: torch.ones(rows, 5, dtype=torch.int64)),
    "wave": ("input_values", lambda rows: torch.randn(rows, 100)),
}


def inputs(family, rows=1):
    return {name: draw(rows) for name, draw in map(_INPUTS.get, FAMILIES[family][2].split())}


def as_if_trained(model):
    """Exporters store equal tensors once, and drop some that are all zeros or ones."""
    with torch.no_grad():
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.requires_grad or "running_" in key:
                tensor.add_(0.1 * torch.rand_like(tensor) - 0.05 * tensor.requires_grad)
    return model.eval()


class _FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values):
        return self.model(**dict(zip(self.names, values)))[0]


def authored(family):
    name, options, _ = FAMILIES[family]
    torch.manual_seed(0)
    # The dynamo exporter fails on the fused attention of these.
    attention = "eager" if family in ("beit", "swin", "t5") else None
    kind = getattr(transformers, name)
    return _FirstOutput(
        as_if_trained(kind(kind.config_class(**options, attn_implementation=attention))),
        list(inputs(family)),
    )


def export(model, given, path, dynamo=False, dynamic=False):
    """`dynamic` frees the batch."""
    options = {"opset_version": 18, "input_names": list(given), "output_names": ["output"]}
    if dynamic and dynamo:
        shapes = tuple({0: "batch"} for _ in given)
        options["dynamic_shapes"] = (shapes,) if isinstance(model, _FirstOutput) else shapes
    elif dynamic:
        options["dynamic_axes"] = {name: {0: "batch"} for name in given}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(), tuple(given.values()), path, dynamo=dynamo, verbose=False, **options
        )
    return path


_FOLDER = tempfile.TemporaryDirectory()


def folder():
    """Where files stay for all tests of a run."""
    return Path(_FOLDER.name)


@functools.cache
def exported(family, dynamo=False, dynamic=False):
    """The path of the family's file, for a batch of 1 unless `dynamic`."""
    path = folder() / f"{family}_{dynamo}_{dynamic}.onnx"
    return export(authored(family), inputs(family, 1 + dynamic), path, dynamo, dynamic)


def with_both_exporters(*quick):
    """Parameters `family, dynamo`. All but the `quick` families, through TorchScript, are slow."""
    return [
        pytest.param(name, dynamo, marks=[pytest.mark.slow] * (dynamo or name not in quick))
        for name in FAMILIES
        for dynamo in (False, True)
    ]
