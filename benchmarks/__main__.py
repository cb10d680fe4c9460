"""Run benchmark suites, and print each as a Markdown table. A × is a speed: larger is faster."""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import onnxruntime
import torch

from benchmarks import (
    built,
    cuda,
    feed_forward,
    language,
    loops,
    measures,
    networks,
    quantised,
    recurrent,
    requests,
    training,
    workloads,
)

_LINEAR = ("torchscript_lstm_cell_loop", "torchscript_selective_scan", "torchscript_crf_viterbi")
_LINEAR += ("tf2onnx_scan_returns", "dynamo_scan_linear_attention")
SUITES = {
    "libraries": (workloads.libraries, measures.against_onnxruntime),
    "loops": (workloads.loops, measures.against_onnxruntime),
    "other-loops": (workloads.other_loops, measures.against_onnxruntime),
    "feed-forward": (workloads.feed_forward, feed_forward.with_share_of_peak),
    "networks": (networks.networks, feed_forward.with_share_of_peak),
    "integers-and-trees": (networks.integers_and_trees, measures.against_onnxruntime),
    "static-int8": (quantised.static_networks, quantised.against_onnxruntime),
    "dynamic-int8": (quantised.dynamic_lstms, quantised.against_onnxruntime),
    "built-loops": (workloads.loops, partial(built.against_onnxruntime, with_compiled=True)),
    "built": (built.models, built.against_onnxruntime),
    "fine-tuning": (
        lambda: [next(workloads.feed_forward())],
        feed_forward.training_against_transformers,
    ),
    "compile-decoder": (
        lambda: (step._replace(name=step.folder.name) for step in language.steps() if step.past),
        feed_forward.compile_time_of_a_decoder,
    ),
    "recurrent": (recurrent.layers, measures.against_onnxruntime),
    "new-sizes": (requests.streams, requests.against_onnxruntime),
    "small-calls": (workloads.small_calls, measures.against_onnxruntime),
    "gradients-enabled": (workloads.loops, measures.with_gradients_enabled),
    "training": (loops.trainings, loops.training_step),
    "training-libraries": (workloads.libraries, training.against_eager),
    "training-loops": (training.loops, training.against_eager),
    "training-layers": (training.layers, training.against_the_original),
    "training-memory": (training.long_loops, training.memory_of_a_step),
    "call": (loops.short_loops, loops.cost_of_a_call),
    "scaling": (
        lambda: (workloads.of_any_length(name, 1000) for name in _LINEAR),
        measures.ten_times_the_steps,
    ),
    "language": (language.steps, language.against_onnxruntime),
    "small-decoder": (language.small_steps, language.against_onnxruntime),
    "qlora": (language.tuning, language.memory_of_a_step),
    "compile-time": (lambda: [*workloads.loops(), *workloads.feed_forward()], loops.first_call),
    "cuda": (cuda.loops, cuda.against_yardsticks),
    "cuda-training": (cuda.training_loops, cuda.training_step),
    "cuda-layers": (cuda.layers, cuda.against_cudnn),
    "cuda-packed": (cuda.weights, cuda.packed_product),
}


def _print_row(cells: list[str]) -> None:
    print(f"| {cells[0]:<30} |", " | ".join(f"{cell:>14}" for cell in cells[1:]), "|", flush=True)


def _run_suite(suite: str, only: str) -> dict[str, measures.Row]:
    works, measure = SUITES[suite]
    rows: dict[str, measures.Row] = {}
    for work in (work for work in works() if only in work.name):
        row = rows[work.name] = measure(work)
        if len(rows) == 1:
            _print_row([suite, *row])
            _print_row(["---", *("---:" for _ in row)])
        _print_row([work.name, *(f"{figure:.2f}" for figure in row.values())])
    columns = next(iter(rows.values()), {})
    for label, summary in (("geometric mean", geometric_mean), ("median", median), ("least", min)):
        if any("×" in name for name in columns):
            figures = {name: summary([row[name] for row in rows.values()]) for name in columns}
            _print_row([label, *(f"{x:.2f}" if "×" in n else "" for n, x in figures.items())])
    print()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--threads", type=int, default=1, help="for torch and onnxruntime alike")
    parser.add_argument("--only", default="", help="measure the models whose name holds this")
    parser.add_argument("--chart", type=Path, help="draw the ratios to onnxruntime into this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {unknown.pop()}")
    torch.set_num_threads(options.threads)
    versions = f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}"
    title = f"{versions}, threads: {options.threads}"
    print(title, end="\n\n")
    charted = {}
    for suite in options.suites or ["loops"]:
        rows = _run_suite(suite, options.only)
        charted |= {name: row for name, row in rows.items() if "eager ×" in row}
    if options.chart:
        from benchmarks.chart import draw

        draw(charted, title, options.chart)


if __name__ == "__main__":
    main()
