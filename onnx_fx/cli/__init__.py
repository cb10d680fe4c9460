"""The `onnx-fx` command."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from onnx_fx.cli.arguments import parser
from onnx_fx.cli.terminal import Exit, escaped_streams, progress_shown
from onnx_fx.errors import Error, InputError, UnsupportedError


def _import(name: str) -> None:
    # As `python -m` does, but last, so that a model's folder cannot shadow a package.
    sys.path.append(os.getcwd())
    try:
        importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"--import {name}: {error}") from error


def _run(arguments: Sequence[str] | None) -> int:
    try:
        options = parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    for name in options.imports:
        _import(name)
    with progress_shown(not options.quiet):
        report = importlib.import_module(f"{__name__}.{options.command}").run(options)
    report.show(getattr(options, "json", False))
    return report.exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    with escaped_streams():
        try:
            return _run(arguments)
        except KeyboardInterrupt:
            print("onnx-fx: interrupted", file=sys.stderr)
            return Exit.INTERRUPTED
        except BrokenPipeError:
            # Or Python would complain when it flushes the stream at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return Exit.BROKEN_PIPE
        except (Error, OSError) as error:
            print(f"onnx-fx: {error}", file=sys.stderr)
            return Exit.UNSUPPORTED if isinstance(error, UnsupportedError) else Exit.MISTAKE
        except Exception:
            # Python's own exit code would read as a mismatch.
            traceback.print_exc()
            return Exit.CRASH
