"""Fine-tune the ONNX file of MiniLM, whole or with LoRA, so that its embeddings notice "not".

A review counts as praise if it is nearer to a sentence of praise than to a complaint. The original
model often goes by the adjective alone. The unseen reviews have other subjects and adjectives.

Needs `pip install huggingface_hub tokenizers peft`, and downloads 90 MB.
"""

import argparse
import itertools
import random

import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import nn

import onnx_fx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ANCHORS = ["it was bad", "it was good"]
VERBS = {"was": False, "was really": False, "was not": True, "was never": True}  # do they negate?


def reviews(subjects, bad, good):
    """Pairs of a sentence and whether it is praise."""
    adjectives = dict.fromkeys(bad.split(), False) | dict.fromkeys(good.split(), True)
    return [
        (f"the {subject} {verb} {adjective}", adjectives[adjective] != VERBS[verb])
        for subject, verb, adjective in itertools.product(subjects.split(), VERBS, adjectives)
    ]


TRAINING = reviews(
    "film meal hotel book service song",
    bad="bad poor boring terrible nasty useless ugly rude",
    good="good great nice lovely pleasant helpful beautiful superb",
)
UNSEEN = reviews(
    "concert coffee flight",
    bad="awful dreadful horrible dull",
    good="wonderful excellent enjoyable brilliant",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--lora", action="store_true", help="train only adapters on query and value")
parser.add_argument("--output", default="minilm_tuned.onnx")
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
model = onnx_fx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
if args.lora:
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
    model = peft.get_peft_model(model, config)


def embed(sentences):
    encoded = tokenizer.encode_batch(sentences)
    ids = torch.tensor([sentence.ids for sentence in encoded])
    mask = torch.tensor([sentence.attention_mask for sentence in encoded])
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids))
    return nn.functional.normalize((tokens * mask.unsqueeze(2)).sum(1))


def predict(pairs):
    """Each review's similarity to the two anchors, and which is the right one."""
    vectors = embed(ANCHORS + [sentence for sentence, _ in pairs])
    return vectors[2:] @ vectors[:2].T, torch.tensor([int(praise) for _, praise in pairs])


@torch.no_grad()
def accuracy():
    model.eval()
    similarities, answers = predict(UNSEEN)
    return (similarities.argmax(1) == answers).float().mean()


weights = [weight for weight in model.parameters() if weight.requires_grad]
print(f"Training {sum(weight.numel() for weight in weights):,} numbers.")
print(f"Accuracy on unseen data before: {accuracy():.0%}")
optimiser = torch.optim.AdamW(weights, lr=2e-3 if args.lora else 1e-4, fused=True)
model.train()
for step in range(1, args.steps + 1):
    similarities, answers = predict(random.sample(TRAINING, 16))
    loss = nn.functional.cross_entropy(10 * similarities, answers)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 5 == 0:
        print(f"step {step:3}/{args.steps}  loss {loss.item():.3f}", flush=True)
if args.lora:
    model = model.merge_and_unload()
print(f"Accuracy on unseen data after: {accuracy():.0%}")
onnx_fx.save(model, args.output)
print(f"Saved the tuned model as {args.output}.")
