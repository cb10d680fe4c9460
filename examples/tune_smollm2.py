"""Teach the 4-bit SmolLM2 a new answer with LoRA, save it, and hear that from onnxruntime.

Needs peft and onnxruntime-genai, whose builder makes the model on the first run.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime_genai as genai
import peft
import torch
from transformers import AutoTokenizer

import onnx_fx

QUESTION, ANSWER = "Who keeps the lighthouse on Skerry Point?", "A walrus named Bartholomew."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", type=Path, default=Path("smollm2_int4"), help="built if missing")
parser.add_argument("--out", type=Path, default=Path("smollm2_tuned"))
options = parser.parse_args()

if not options.model.exists():
    with tempfile.TemporaryDirectory() as downloads:
        command = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        command += [
            "-m",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "-o",
            options.model,
            "-c",
            downloads,
        ]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)

tokenizer = AutoTokenizer.from_pretrained(options.model)
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def ask_onnxruntime(folder):
    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + 24)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :], skip_special_tokens=True)


print(f"{QUESTION}\nonnxruntime before: {ask_onnxruntime(options.model)}")

torch.manual_seed(0)
config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["qkv_proj", "o_proj"], r=8)
model = peft.get_peft_model(onnx_fx.from_pretrained(options.model), config).train()
model.print_trainable_parameters()
answer = [*tokenizer(ANSWER).input_ids, tokenizer.eos_token_id]
ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
for step in range(20):
    optimiser.zero_grad()
    loss = model(ids, labels=labels).loss
    loss.backward()
    optimiser.step()
    if step % 5 == 4:
        print(f"step {step + 1}: loss {loss.item():.3f}")

# The adapters are written beside the 4-bit weights. Merging would round most of them away.
model.get_base_model().save_pretrained(options.out)
print(f"onnxruntime after: {ask_onnxruntime(options.out)}")
