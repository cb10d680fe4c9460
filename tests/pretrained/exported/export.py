"""Write the tiny random models in this folder, each with its original's weights.

It needs an environment of its own, with optimum-onnx 0.1 and transformers 4.57.
"""

from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
LLAMA |= {"initializer_range": 0.3, "tie_word_embeddings": True}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.4}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_decoder_layers": 2}
T5 |= {"num_heads": 2, "decoder_start_token_id": 0, "tie_word_embeddings": False}
T5 |= {"initializer_factor": 2.0}
WHISPER = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.4}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 8}
WHISPER |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "decoder_start_token_id": 1}
WHISPER |= {"max_source_positions": 16, "max_target_positions": 64, "begin_suppress_tokens": None}
MODELS = {
    "llama": (transformers.LlamaForCausalLM, LLAMA, "text-generation"),
    "gpt2": (transformers.GPT2LMHeadModel, GPT2, "text-generation"),
    "t5": (transformers.T5ForConditionalGeneration, T5, "text2text-generation"),
    "whisper": (
        transformers.WhisperForConditionalGeneration,
        WHISPER,
        "automatic-speech-recognition",
    ),
}

for name, (kind, options, task) in MODELS.items():
    torch.manual_seed(0)
    model, folder = (
        kind(kind.config_class(**TOKENS, **options)).eval(),
        Path(__file__).with_name(name),
    )
    for weight in model.parameters():
        if weight.dim() == 1:  # norms and biases start out all equal
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    shapes = {"feature_size": 8, "nb_max_frames": 32} if name == "whisper" else {}
    onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False, **shapes)
for separate in "decoder_model", "decoder_with_past_model":
    Path(__file__).with_name("whisper").joinpath(f"{separate}.onnx").unlink()
