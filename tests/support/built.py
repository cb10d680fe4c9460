"""Build libraries, and call them from Python and from C."""

import pickle
import runpy
import subprocess
import sys
import warnings

import onnx_fx
from tests.support import cases

# The process can import neither of these, and has no program to start.
_ALONE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_fx", "onnxruntime"]))
sys.path.insert(0, sys.argv[1])
from model import Session
session = Session()
names = [port.name for port in session.get_inputs()]
calls = pickle.load(sys.stdin.buffer)
pickle.dump([session.run(None, dict(zip(names, x))) for x in calls], sys.stdout.buffer)
"""


def session_in(folder, threads=1):
    return runpy.run_path(str(folder / "__init__.py"))["Session"](threads)


def built(model, folder, **options):
    """The session of a model that gives no warning."""
    module = model if hasattr(model, "forward") else onnx_fx.load(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the library gives an error")
        onnx_fx.build(module, folder, **options)
    return session_in(folder)


def build_case(case, parent, **options):
    onnx_fx.build(onnx_fx.load(cases.model_path(case)), parent / "model", **options)
    return parent / "model"


def run_alone(folder, calls):
    """The results for each list of inputs, from a process without torch, onnx or a compiler."""
    command = [sys.executable, "-I", "-c", _ALONE, str(folder.parent)]
    done = subprocess.run(command, input=pickle.dumps(calls), capture_output=True, env={"PATH": ""})
    assert not done.returncode, done.stderr.decode()
    return pickle.loads(done.stdout)


def run_c(source, folders, work, *flags):
    """What a C program that is linked with the folders' libraries writes."""
    links = [x for f in folders for x in (f"-I{f}", f"-L{f}", f"-l{f.name}", f"-Wl,-rpath,{f}")]
    strict = "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{work}"
    subprocess.run(["cc", *strict, *flags, source, *links, "-o", work / "program"], check=True)
    done = subprocess.run([work / "program"], cwd=work, capture_output=True, timeout=120)
    assert not done.returncode and not done.stderr, done.stderr.decode()
    return done.stdout
