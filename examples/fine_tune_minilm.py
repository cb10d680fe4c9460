"""Fine-tune the ONNX file of MiniLM, whole or with LoRA, so that its embeddings notice "not".

A review counts as praise if it is nearer to a sentence of praise than to a complaint. The original
model often goes by the adjective alone. The unseen reviews have other subjects and adjectives.

Needs `pip install 'onnx-fx[transformers]' accelerate peft`, and downloads 90 MB.
"""

import argparse
import itertools

import torch
from torch.nn import functional
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

import onnx_fx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ANCHORS = ["it was bad", "it was good"]
VERBS = {"was": False, "was really": False, "was not": True, "was never": True}  # do they negate?


def reviews(subjects, bad, good):
    """Pairs of a sentence and whether it is praise."""
    adjectives = dict.fromkeys(bad.split(), False) | dict.fromkeys(good.split(), True)
    return [
        (f"the {subject} {verb} {adjective}", int(adjectives[adjective] != VERBS[verb]))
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
parser.add_argument("--output", default="minilm_tuned")
args = parser.parse_args()

set_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(REPOSITORY), onnx_fx.from_pretrained(REPOSITORY)
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16))


def collate(pairs):
    sentences, answers = zip(*pairs)
    batch = tokenizer([*ANCHORS, *sentences], padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor(answers)}


def similarities(model, batch):
    """Of each review to the two anchors."""
    tokens = model(**batch | {"labels": None}).last_hidden_state
    vectors = functional.normalize((tokens * batch["attention_mask"].unsqueeze(2)).sum(1))
    return vectors[2:] @ vectors[:2].T


class SimilarityTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        return functional.cross_entropy(10 * similarities(model, inputs), inputs["labels"])


@torch.no_grad()
def accuracy():
    batch = collate(UNSEEN)
    return (similarities(model.cpu().eval(), batch).argmax(1) == batch["labels"]).float().mean()


print(f"Training {sum(x.numel() for x in model.parameters() if x.requires_grad):,} numbers.")
print(f"Accuracy on unseen data before: {accuracy():.0%}")
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=2e-3 if args.lora else 1e-4,
    per_device_train_batch_size=16,
    logging_steps=5,
    save_strategy="no",
)
SimilarityTrainer(model, settings, collate, TRAINING).train()
model = model.merge_and_unload() if args.lora else model
print(f"Accuracy on unseen data after: {accuracy():.0%}")
model.save_pretrained(args.output)
print(f"Saved the tuned model in {args.output}.")
