"""`onnx-fx build`."""

from argparse import Namespace

from onnx_fx.building import build_for
from onnx_fx.cli.terminal import Exit, Report, progress
from onnx_fx.cli.verify import wishes
from onnx_fx.frontend.loading import load


def run(options: Namespace) -> Report:
    """Write the model as a native library."""
    progress("Loading %s", options.model.name)
    build_for(load(options.model), options.out, options.inputs, wishes(options), options.cpu)
    return Report(Exit.SUCCESS, f"Wrote {options.out}. Its outputs match the module's.")
