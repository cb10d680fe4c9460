"""What is measured: a model, and its inputs in the graph's order."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from benchmarks.sized_loops import sized_loops
from tests.support import cases, loop_models, real_models
from tests.support.loop_models import floats, integers
from tests.support.models import with_weights


class Workload(NamedTuple):
    name: str
    model: Path | onnx.ModelProto
    inputs: list[np.ndarray]
    tolerance: float = 1e-3


def bundled(name: str) -> Workload:
    case = name if "/" in name else f"bench/{name}"
    return Workload(Path(name).name, cases.model_path(case), cases.data_sets(case)[0][0])


def loops() -> Iterator[Workload]:
    return (bundled(case) for case in cases.CASES if case.startswith("bench/"))


def libraries() -> Iterator[Workload]:
    """Layers of Keras, Flax, snntorch and pytorch-crf, through their usual exporters."""
    for folder in sorted(Path(__file__).with_name("libraries").iterdir()):
        yield Workload(folder.name, folder / "model.onnx", cases.data_sets(folder)[0][0])


def other_loops() -> Iterator[Workload]:
    yield bundled("timed/transducer")
    for name, (model, inputs, steps) in sized_loops().items():
        yield Workload(name, model, inputs(steps))


def of_any_length(name: str, steps: int) -> Workload:
    model, inputs = loop_models.LOOPS[name]
    return Workload(name, model, inputs(steps))


def feed_forward() -> Iterator[Workload]:
    tokens = integers(30000, 1, 128, low=1000)
    for name, inputs in {
        "minilm": [tokens, np.ones_like(tokens), np.zeros_like(tokens)],
        "ch_PP-OCRv4_det_infer": [floats(1, 3, 320, 320)],
        "ch_PP-OCRv4_rec_infer": [floats(1, 3, 48, 320)],
        "magika": [integers(256, 8, 2048, dtype=np.int32)],
        "basic_pitch": [*real_models.feeds("basic_pitch", 0).values()],
    }.items():
        yield Workload(name, real_models.path(name), inputs)


def small_calls() -> Iterator[Workload]:
    inputs = [*real_models.feeds("silero_vad", 0).values()]
    yield Workload("silero_vad", real_models.path("silero_vad"), inputs)
    text = "g (float[1, 64] x) => (float[1, 10] y) {a = MatMul(x, u) b = Relu(a) y = MatMul(b, v)}"
    perceptron = with_weights(text, u=floats(64, 128) / 8, v=floats(128, 10) / 8)
    yield Workload("perceptron", perceptron, [floats(1, 64)])
    yield bundled("exported/dynamo_lstm_fused")
    yield bundled("exported/dynamo_lstm_decomposed")
