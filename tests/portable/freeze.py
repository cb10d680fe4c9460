"""Record what a release promises of pickles.

`python -m tests.portable.freeze` records the stable names that this version adds. With `--release`
it also writes this version's pickle and other stored files. The files of a release never
change afterwards.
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
import onnx_fx.compatibility  # classes name themselves when they are imported
import onnx_fx.frontend.loading
from onnx_fx import pickles
from tests.portable import samples
from tests.support.models import run_module

RELEASED = Path(__file__).parent / "released"
VERSION = tomllib.loads((RELEASED.parents[2] / "pyproject.toml").read_text())["project"]["version"]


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


def recorded_names():
    files = sorted(RELEASED.glob("*names.json"))
    return {name: given for file in files for name, given in json.loads(file.read_text()).items()}


def record_names():
    path, new = RELEASED / f"{VERSION}.names.json", pickles.BY_NAME.keys() - recorded_names().keys()
    if new and (RELEASED / f"{VERSION}.pt").exists():
        raise SystemExit(f"{VERSION} is frozen already; raise the version in pyproject.toml")
    names = json.loads(path.read_text()) if path.exists() else {}
    names |= {name: parameters(pickles.BY_NAME[name]) for name in new}
    lines = [f"{json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_pickle():
    path = RELEASED / f"{VERSION}.pt"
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
    parser.add_argument("--release", action="store_true", help="also write this version's files")
    is_release = parser.parse_args().release
    record_names()
    if is_release:
        from tests.portable import stored_files  # which imports onnxruntime's quantiser

        record_pickle()
        stored_files.record_files(RELEASED / f"{VERSION}.zip")


if __name__ == "__main__":
    main()
