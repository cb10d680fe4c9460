"""Tiny generation models as optimum writes them, and prompts for them."""

from pathlib import Path

import pytest
import torch
import transformers

import onnx_fx

EXPORTED = Path(__file__).parents[1] / "pretrained" / "exported"
# The folder and the `file_name` of each layout.
LAYOUTS = {
    "llama": ("llama", None),
    "gpt2": ("gpt2", None),
    "t5 merged": ("t5", None),
    "t5 separate": ("t5", "decoder_model.onnx"),
    "whisper": ("whisper", None),
}
_ORIGINALS = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def load(layout):
    folder, file_name = LAYOUTS[layout]
    return onnx_fx.from_pretrained(EXPORTED / folder, file_name=file_name)


def original(layout):
    folder, _ = LAYOUTS[layout]
    kind = getattr(transformers, _ORIGINALS.get(folder, "AutoModelForCausalLM"))
    model = kind.from_pretrained(EXPORTED / folder).eval()
    if folder == "t5":  # transformers sizes the decoder's cache by the encoder's depth
        model.config.num_layers = model.config.num_decoder_layers
    if folder == "whisper":  # its authors froze the table, and loading forgets that
        model.get_encoder().embed_positions.requires_grad_(False)
    return model


def prompts(model, lengths=(7, 4)):
    """A batch, padded on the left for a decoder and on the right for an encoder."""
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 32, generator=generator)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1)).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, 96, mask.shape, generator=generator) * mask
    return {"input_ids": ids, "attention_mask": mask}


def batch_with_labels(model):
    """Padded on the right, as a collator does it."""
    batch = prompts(model)
    if model.config.is_encoder_decoder:
        return batch | {"labels": torch.tensor([[5, 9, 70, 2], [8, 2, -100, -100]])}
    batch = {name: value.flip(1) for name, value in batch.items()}
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def generate(model, inputs, tokens=8, **options):
    torch.manual_seed(3)
    return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **options)


def check_generation(model, expected, inputs, **options):
    """The same tokens, and the same logits on the way."""
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (generate(x, inputs, **options) for x in (model, expected))
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
