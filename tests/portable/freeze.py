"""Record what a release promises of pickles.

`python -m tests.portable.freeze` adds new stable names. With `--release` it also writes this
version's pickle. The pickle of a release is written once, and never changes.
"""

import argparse
import inspect
import json
import re
import tomllib
from pathlib import Path

import torch
from torch import fx

import onnx_fx
from onnx_fx import pickles
from tests.portable import samples
from tests.support.models import run_module

RELEASED = Path(__file__).parent / "released"
NAMES = RELEASED / "names.json"


def parameters(thing):
    """How a graph may call a function or a module, as text for each parameter."""
    if isinstance(thing, type):
        is_called = hasattr(thing, "forward") and not issubclass(thing, fx.GraphModule)
        return parameters(thing.forward)[1:] if is_called else []
    # Without the paths of types, which depend on the versions of torch and NumPy.
    listed = inspect.signature(thing).parameters.values()
    return [re.sub(r"\b[a-z_]\w*\.(?=[A-Za-z_])", "", str(parameter)) for parameter in listed]


def _with_results(module, feeds):
    return module, [(given, run_module(module, given)) for given in feeds]


def record_names():
    names = {name: parameters(thing) for name, thing in pickles.BY_NAME.items()}
    names |= json.loads(NAMES.read_text()) if NAMES.exists() else {}
    lines = [f"{json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)]
    NAMES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_pickle():
    project = tomllib.loads((RELEASED.parents[2] / "pyproject.toml").read_text())["project"]
    path = RELEASED / f"{project['version']}.pt"
    if path.exists():
        raise SystemExit(f"{path.name} is frozen already; raise the version in pyproject.toml")
    converted = onnx_fx.convert(samples.quantiser(), attach_onnx_mapping=True)
    modules = {
        "tagger": _with_results(onnx_fx.load(samples.tagger()), samples.FEEDS),
        "words": _with_results(onnx_fx.load(samples.words()), [[samples.TEXT]]),
        "converted": _with_results(converted, [[samples.normal(n)] for n in (1, 3)]),
    }
    torch.save(modules, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", action="store_true", help="also write this version's pickle")
    is_release = parser.parse_args().release
    record_names()
    if is_release:
        record_pickle()


if __name__ == "__main__":
    main()
