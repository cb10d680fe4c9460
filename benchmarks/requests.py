"""Requests that each have a new size, as a server gets them. Stalls count."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import onnx_fx
from benchmarks.measures import Row
from onnx_fx.checking.reference import Reference
from tests.support import real_models
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.loop_models import floats, integers

_WARM_UP, _TIMED = 4, 100


class Stream(NamedTuple):
    name: str
    sizes: range
    inputs: Callable[[int], list[np.ndarray]]


def _sentence(length: int) -> list[np.ndarray]:
    tokens = integers(30000, 1, length, low=1000)
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def streams() -> Iterator[Stream]:
    yield Stream("minilm", range(8, 200), _sentence)
    yield Stream("ch_PP-OCRv4_rec_infer", range(64, 500), lambda width: [floats(1, 3, 48, width)])


@torch.no_grad()
def against_onnxruntime(stream: Stream) -> Row:
    path = real_models.path(stream.name)
    session, compiled = Reference(path).session, torch.compile(onnx_fx.load(path))
    seconds: list[list[float]] = [[], []]
    for size in random.Random(0).sample(stream.sizes, _WARM_UP + _TIMED):
        inputs, results = stream.inputs(size), []
        feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs)}
        runs = partial(compiled, *to_torch(inputs)), partial(session.run, None, feeds)
        for run, spent in zip(runs, seconds):
            start = time.perf_counter()
            results.append(as_outputs(run()) if run.func is compiled else run())
            spent.append(time.perf_counter() - start)
        assert_same(*results, rtol=1e-3, atol=1e-3)
    ours, theirs = (sum(spent[_WARM_UP:]) for spent in seconds)
    return {"onnxruntime s": theirs, "compiled ×": theirs / ours}
