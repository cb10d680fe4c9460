"""`onnx-fx verify`."""

from argparse import Namespace
from dataclasses import asdict

from onnx_fx.checking.comparing import Tolerance
from onnx_fx.checking.generating import Wishes
from onnx_fx.checking.verification import Verification, run_check
from onnx_fx.cli.terminal import Exit, Report, table

_EXITS = {"match": Exit.SUCCESS, "mismatch": Exit.MISMATCH, "inconclusive": Exit.INCONCLUSIVE}


def wishes(options: Namespace) -> Wishes:
    return Wishes(dict(options.shape), dict(options.value))


def report(result: Verification) -> Report:
    lines = ["Inputs", *table(result.inputs.items())] if result.inputs else []
    if gaps := [(name, f"{gap:.2g}") for name, gap in result.differences.items()]:
        lines += ["Largest difference in each output", *table(gaps)]
    return Report(_EXITS[result.status], "\n".join([*lines, str(result)]), asdict(result))


def run(options: Namespace) -> Report:
    """Compare the module's outputs with onnxruntime's."""
    tolerance = Tolerance(options.rtol, options.atol)
    return report(
        run_check(
            options.model,
            options.inputs,
            wishes(options),
            options.compile,
            tolerance,
            options.device,
        )
    )
