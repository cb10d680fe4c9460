"""Write the tiny random models in `tasks`, each with its original's weights.

It needs an environment of its own, with optimum-onnx 0.1 and transformers 4.57.
"""

from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 24, "initializer_range": 0.3}
TEXT = LAYERS | {"vocab_size": 96, "max_position_embeddings": 40, "pad_token_id": 0}
DISTIL = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "initializer_range": 0.3}
DISTIL |= {"vocab_size": 96, "max_position_embeddings": 40}
PATCHES = LAYERS | {"image_size": 16, "patch_size": 8, "num_labels": 3}
YOLOS = PATCHES | {"image_size": [16, 16], "num_detection_tokens": 4}
WAVES = LAYERS | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [6, 3]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "vocab_size": 96}
WAVES |= {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "mask_time_prob": 0.0}
MODELS = {
    "embedding": ("BertModel", TEXT, "feature-extraction"),
    "sequence": (
        "RobertaForSequenceClassification",
        TEXT | {"num_labels": 3},
        "text-classification",
    ),
    "reranker": ("BertForSequenceClassification", TEXT | {"num_labels": 1}, "text-classification"),
    "token": ("DistilBertForTokenClassification", DISTIL, "token-classification"),
    "answer": ("DistilBertForQuestionAnswering", DISTIL, "question-answering"),
    "masked": ("DistilBertForMaskedLM", DISTIL, "fill-mask"),
    "image": ("ViTForImageClassification", PATCHES, "image-classification"),
    "detection": ("YolosForObjectDetection", YOLOS, "object-detection"),
    "ctc": ("Wav2Vec2ForCTC", WAVES, "automatic-speech-recognition"),
}


def export(class_name, options, task, folder):
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**options)).eval()
    for weight in model.parameters():
        if weight.dim() == 1 or not weight.any():  # these start out all equal
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    shapes = {"height": 16, "width": 16} if "image_size" in options else {}
    onnx_export_from_model(model, folder, task=task, do_validation=False, **shapes)


if __name__ == "__main__":
    for name, arguments in MODELS.items():
        export(*arguments, Path(__file__).with_name("tasks") / name)
