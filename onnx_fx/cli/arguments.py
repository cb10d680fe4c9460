"""The command line's grammar."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError
from importlib import metadata
from pathlib import Path
from typing import Any

_EXIT_CODES = (
    "Exit codes: 0 success, 1 the results differ, 2 a wrong option or file, "
    "3 something is unsupported or not installed, 4 no comparison was possible."
)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]+([x,][0-9]+)*)?", sizes):
        raise ArgumentTypeError(f"{text!r} is not like image=1x3x224x224 or batch=4")
    return name, tuple(map(int, re.findall("[0-9]+", sizes)))


def _value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not like steps=100 or scales=[0,1,0]") from None


def _positive(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,3}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 9999")
    return int(text)


def _device(text: str) -> str:
    if not re.fullmatch("cpu|cuda(:[0-9]+)?", text):
        raise ArgumentTypeError(f"{text!r} is not cpu, cuda or like cuda:1")
    return text


def _command(commands: Any, name: str, purpose: str) -> ArgumentParser:
    command = commands.add_parser(name, help=purpose, description=purpose, epilog=_EXIT_CODES)
    command.set_defaults(command=name)
    command.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
    command.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="a Python module that supplies operators with @onnx_fx.op",
    )
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return command


def _add_report_options(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_input_options(command)


def _add_input_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--inputs",
        metavar="PATH",
        type=Path,
        help="an .npz file or a test data folder; without it, inputs are generated",
    )
    for flag, metavar, parse, text in (
        ("--shape", "NAME=SIZES", _shape, "an input's shape or an axis's size: x=1x3x8x8, batch=4"),
        ("--value", "NAME=JSON", _value, "an input's value: steps=100, scales=[0,1,0]"),
    ):
        command.add_argument(
            flag, metavar=metavar, type=parse, action="append", default=[], help=text
        )


def _add_comparison_options(command: ArgumentParser) -> None:
    command.add_argument(
        "--device", type=_device, default="cpu", help="for the module: cpu, cuda or cuda:N"
    )
    command.add_argument("--rtol", type=float, help="the relative tolerance (default: 1e-3)")
    command.add_argument("--atol", type=float, help="the absolute tolerance (default: up to 1e-3)")


def _version() -> str:
    try:
        return metadata.version("onnx-fx")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="onnx-fx",
        description="Look at an ONNX model as PyTorch, check the conversion and time it.",
        epilog=_EXIT_CODES,
    )
    root.add_argument("--version", action="version", version=f"onnx-fx {_version()}")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    _add_report_options(
        _command(
            commands,
            "inspect",
            "Show the inputs, outputs, parameters and control flow, and what is unsupported.",
        )
    )

    command = _command(
        commands, "code", "Print the model as PyTorch source, or write it as a package."
    )
    command.add_argument(
        "--out", metavar="DIR", type=Path, help="write an editable package, with the weights"
    )

    command = _command(commands, "verify", "Compare the module's outputs with onnxruntime's.")
    _add_report_options(command)
    _add_comparison_options(command)
    command.add_argument("--compile", action="store_true", help="check under torch.compile as well")

    command = _command(
        commands, "bench", "Time onnxruntime, the eager module and the compiled one, side by side."
    )
    _add_report_options(command)
    _add_comparison_options(command)
    command.add_argument("--threads", type=_positive, help="for both sides (default: torch's)")
    command.add_argument("--rounds", type=_positive, default=9, help="turns for each (default: 9)")
    command.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    command.add_argument("--profile", action="store_true", help="add the compiled time by node")

    command = _command(commands, "build", "Write the model as a library that needs no torch.")
    command.add_argument("--out", metavar="DIR", type=Path, required=True, help="for its files")
    command.add_argument("--cpu", default="native", help="the oldest processor, as x86-64-v3")
    _add_input_options(command)
    return root
