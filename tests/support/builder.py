"""Tiny random language models, as onnxruntime-genai's builder writes them."""

import contextlib
import io
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 96
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,  # the builder takes any layer as wide as the vocabulary for the last
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LINEAR_ATTENTION = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 16}),
    "gemma2": ("Gemma2ForCausalLM", {"head_dim": 16, "sliding_window": 4}),
    "gpt_oss": ("GptOssForCausalLM", {"head_dim": 16, "sliding_window": 4, **_EXPERTS}),
    "lfm2": (
        "Lfm2ForCausalLM",
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _LINEAR_ATTENTION),
}
# The last length of the short rotary table. onnxruntime-genai knows only the published ones.
SWITCH = 16
_LONG_ROPE = {"rope_type": "longrope", "type": "longrope", "rope_theta": 1e4}
_LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [1.0 + 2 * i for i in range(8)]}
_PHI3 = (
    "Phi3ForCausalLM",
    {"original_max_position_embeddings": SWITCH, "rope_parameters": _LONG_ROPE},
)


def tokenizer():
    """One token for each of the words `w3` to `w95`."""
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def _whisper():
    sizes = {"d_model": 32, "init_std": 0.3, "max_target_positions": 64}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    tokens = {name: value for name, value in _COMMON.items() if name.endswith("token_id")}
    tokens |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
    return transformers.WhisperForConditionalGeneration, {"vocab_size": VOCABULARY} | sizes | tokens


def original(family):
    if family == "whisper":
        kind, options = _whisper()
    else:
        name, own = _PHI3 if family == "phi3" else FAMILIES[family]
        kind, options = getattr(transformers, name), _COMMON | own
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
        options = {"text_config": options, "vision_config": vision | {"out_hidden_size": 64}}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**options, attn_implementation="eager")).eval()
        for weight in model.parameters():
            if weight.dim() == 1:  # norms and biases start out all equal
                weight.data += 0.1 * torch.randn_like(weight)
    return model


def _add_float4_experts(path):
    """The builder quantises gpt-oss's experts from the MXFP4 blocks of its published checkpoint."""
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, columns = tensors[name].shape
        shape = experts, columns, depth // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.full(shape, 123, dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def build(family, precision, folder: Path, *options, provider="cpu"):
    """Write the model to `folder / "onnx"`, and return that."""
    from onnxruntime_genai.models import builder

    source, target = folder / "source", folder / "onnx"
    original(family).save_pretrained(source)
    if family == "gpt_oss" and precision == "int4":
        _add_float4_experts(source / "model.safetensors")
    if family == "whisper":
        transformers.WhisperFeatureExtractor().save_pretrained(source)
    tokenizer().save_pretrained(source)
    arguments = None, str(source), str(target), precision, provider, str(folder / "cache")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        extra = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        builder.create_model(*arguments, **extra)
    return target
