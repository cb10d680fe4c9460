"""Libraries that are built for other processors, and run in emulators."""

import re
import shlex
import subprocess

import numpy as np
import pytest

import onnx_fx
from onnx_fx.library import kernels, toolchain
from onnx_fx.library.kernels import Kernel
from onnx_fx.library.toolchain import Dot
from tests.support.cases import assert_same, data_sets, model_path
from tests.support.emulation import MACHINES, Failed
from tests.support.kernel_problems import KINDS, Problem
from tests.support.models import run_module, with_weights

ARM = MACHINES["arm"]
# A loop, a branch, sequences, a decoder with its cache, and 16-bit floats.
CASES = [
    "exported/torchscript_lstm_cell_loop",
    "exported/dynamo_cond_early_exit",
    "exported/torchscript_split_unbind",
    "exported/torchscript_kv_cache_decoder",
    "float16/float16_sum_or_power_overflows",
]
each_machine = pytest.mark.parametrize(
    "machine",
    [
        pytest.param(x, id=name, marks=[] if x is ARM else pytest.mark.slow)
        for name, x in MACHINES.items()
    ],
)


def sources_in(folder):
    return [file.read_text() for file in folder.glob("src/program*.c")]


@each_machine
@pytest.mark.parametrize("kind", KINDS)
def test_each_kernel(kind, machine, tmp_path):
    with machine.compiling():
        problem = Problem(kind, 1, toolchain.processor(machine.cpu))
    module, calls = onnx_fx.load(problem.model()), list(problem.calls(2))
    folder = machine.build(module, tmp_path, calls[0])
    problem.assert_kernel_in(sources_in(folder))
    results = machine.run(folder, [feeds.values() for feeds in calls])
    for feeds, actual in zip(calls, results, strict=True):
        problem.check(module, feeds, actual)


@each_machine
@pytest.mark.parametrize("case", CASES)
def test_generated_code(case, machine, tmp_path):
    module, (calls, expected) = onnx_fx.load(model_path(case)), zip(*data_sets(case))
    assert_same(machine.run(machine.build(module, tmp_path, calls[0]), calls), expected)


@each_machine
def test_functions_of_unusual_numbers(machine, tmp_path):
    names = "Exp Log Tanh Sigmoid Erf Sin Sqrt Round Floor Abs Relu Softplus"
    nodes = [f"{name}(x)" for name in names.split()] + [
        "Max(x, y)",
        "Min(x, y)",
        "ReduceMax(x, last)",
    ]
    outputs = ", ".join(f"float[?, ?] z{i}" for i in range(len(nodes)))
    body = " ".join(f"z{i} = {node}" for i, node in enumerate(nodes))
    text = f"f (float[40, 21] x, float[40, 21] y) => ({outputs}) {{ {body} }}"
    module, rng = onnx_fx.load(with_weights(text, last=np.array([1]))), np.random.default_rng(0)
    unusual = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -1.5, 2.5, 1e-30, 80, -80, 1e10]
    feeds = list(rng.choice([*unusual, *rng.normal(0, 3, 200)], (2, 40, 21)).astype(np.float32))
    (actual,) = machine.run(machine.build(module, tmp_path, None), [feeds])
    assert_same(actual, list(run_module(module, feeds)), rtol=2e-6, atol=2e-7)


def _small_product():
    text = "f (float[6, 16] x) => (float[6, 32] y) { y = MatMul(x, w) }"
    return onnx_fx.load(with_weights(text, w=np.ones((16, 32), np.float32)))


def _instructions_of(folder):
    command = "aarch64-linux-gnu-objdump", "-d", folder / "libmodel.so"
    return subprocess.check_output(command, text=True)


def test_arm_multiplies_in_fused_vectors_and_in_dot_products(tmp_path):
    folder = ARM.build(_small_product(), tmp_path, None)
    assert not any(folder.glob("src/kernel*"))
    assert re.search(r"fmla\s+v\d+\.4s", _instructions_of(folder))
    folder = ARM.build(onnx_fx.load(Problem("bytes", 1).model()), tmp_path, None)
    assert "sdot" in _instructions_of(folder)


@pytest.mark.parametrize(
    ("machine", "missing"),
    [
        (ARM._replace(model="cortex-a53"), "DotProd"),
        (MACHINES["first x86"]._replace(cpu="x86-64-v3"), "SSSE3"),
        (MACHINES["first x86"]._replace(cpu="x86-64-v3", model="SandyBridge"), "AVX2"),
        (MACHINES["first x86"]._replace(cpu="x86-64-v4", model="max"), "AVX512F"),
    ],
)
def test_a_processor_that_lacks_the_instructions_is_told_so(machine, missing, tmp_path):
    folder = machine.build(_small_product(), tmp_path, None)
    with pytest.raises(Failed, match=f"(?s)status 1: .*lacks {missing};"):
        machine.run(folder, [[np.ones((6, 16), np.float32)]])


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("arm", (16, 32, Dot.SIGNED_BYTES)),
        ("first arm", (16, 32, Dot.SHORTS)),
        ("first x86", (16, 16, Dot.SHORTS)),
        ("avx512", (64, 32, Dot.SHORTS)),
        ("vnni", (64, 32, Dot.MIXED_BYTES)),
    ],
)
def test_what_a_baseline_has(machine, expected):
    with MACHINES[machine]._replace(emulator="true").compiling():
        found = toolchain.processor(MACHINES[machine].cpu)
    assert (found.vector_bytes, found.registers, found.dot) == expected


def test_eager_kernels_are_for_this_processor_while_a_library_is_built(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    kernels._function.cache_clear()
    problem = Problem("trees", 1)
    module, feeds = onnx_fx.load(problem.model()), next(problem.calls(1))
    ARM.build(module, tmp_path, feeds)
    kernels._function.cache_clear()
    problem.check(module, feeds, run_module(module, feeds))
    assert kernels._function.cache_info().currsize == 1


def test_an_unknown_processor_is_refused(tmp_path):
    with pytest.raises(onnx_fx.UnsupportedError, match=r"'abacus'.*cross-compiler in CC"):
        onnx_fx.build(_small_product(), tmp_path / "model", cpu="abacus")


@pytest.mark.parametrize("dot", [False, True], ids=["floats", "integers"])
@pytest.mark.parametrize(
    "machine",
    [
        pytest.param(MACHINES[name], id=name, marks=pytest.mark.slow)
        for name in ("arm", "arm by clang", "avx2 by clang", "avx512", "vnni", "vnni by clang")
    ],
)
def test_the_sums_of_a_tile_stay_in_registers(machine, dot):
    """The longest run of multiplications without a jump is four steps of a whole tile."""
    with machine._replace(emulator="true").compiling():
        processor = toolchain.processor(machine.cpu)
    flags = *toolchain.COMMON_FLAGS, *toolchain.KERNEL_FLAGS, *processor.flags
    command = (
        *shlex.split(machine.compiler),
        *flags,
        "-I",
        toolchain.FOLDER,
        "-S",
        "-o-",
        "-xc",
        "-",
    )
    (unit,) = Kernel.of("tiles", DOT=dot * processor.dot).units
    runs = re.split(
        r"\n\.L\w+:|\n\s(?:j\w+|b\.?\w\w)\s",
        subprocess.check_output(command, input=unit, text=True),
    )
    multiplications = re.compile(r"\t(?:vfmadd|fmla|sdot|vpdp|vpmadd)").findall
    longest = max(runs, key=lambda run: len(multiplications(run)))
    assert len(multiplications(longest)) == 4 * processor.registers * 3 // 4
    spills = re.findall(r"mm\d+.*\(%r[sb]p\)|\(%r[sb]p\), %.mm|q\d+, \[sp", longest)
    assert len(spills) <= 8
