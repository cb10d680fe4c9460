"""`Session`, and the files that it opens."""

import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support.built import built, session_in
from tests.support.cases import assert_same
from tests.support.models import parse, with_weights

ROWS, SIZES = np.array([[2, 0], [1, -1]]), np.array([1, 2])
ENDLESS = {"steps": np.array(2**62), "x": np.zeros(3, np.float32)}


@pytest.fixture
def lookup(folders):
    return session_in(folders / "lookup")


def test_outputs_come_by_name_and_stay_the_callers(lookup):
    filled, y = lookup.run(["filled", "y"], {"rows": ROWS, "sizes": SIZES})
    for _ in range(3):
        lookup.run(None, {"rows": 0 * ROWS, "sizes": SIZES})
    assert_same([filled, y], [np.float32([[7, 7]]), np.float32([[30, 10], [20, 30]])])


@pytest.mark.parametrize(
    "rows", [ROWS.T.copy().T, ROWS.tolist(), np.frombuffer(ROWS.tobytes(), int).reshape(2, 2)]
)
def test_inputs_may_be_strided_lists_or_read_only(lookup, rows):
    assert lookup.run(["y"], {"rows": rows, "sizes": SIZES})[0].tolist() == [[30, 10], [20, 30]]


@pytest.mark.parametrize(
    ("feeds", "error", "text"),
    [
        ({"rows": None}, ValueError, "input 'rows' is missing"),
        ({"row": ROWS}, ValueError, "there is no input 'row'"),
        ({"rows": ROWS.astype("f8")}, ValueError, "must have the type int64, not float64"),
        ({"rows": ROWS.astype(">i8")}, ValueError, "must have the type int64"),
        ({"rows": ROWS[0]}, ValueError, "must have rank 2, not 1"),
        ({"rows": ROWS[:, :1]}, ValueError, "must have the size 2 on axis 1, not 1"),
        ({"rows": ROWS + 1}, ValueError, "Gather 'y'"),
        ({"sizes": SIZES << 27}, MemoryError, "memory"),
    ],
)
def test_a_wrong_call_raises_and_the_next_one_works(lookup, feeds, error, text):
    with pytest.raises(error, match=text):
        lookup.run(None, {"rows": ROWS, "sizes": SIZES} | feeds)
    with pytest.raises(ValueError, match="there is no output 'z'"):
        lookup.run(["z"], {"rows": ROWS, "sizes": SIZES})


def test_ports_are_described_as_by_onnxruntime(tmp_path):
    model = parse("""g (seq(float[2]) s, optional(int64[n, ?]) o) => (float[?] y, bool has) {
        y = ConcatFromSequence<axis = 0>(s)
        has = OptionalHasElement(o)
    }""")
    ours, theirs = built(model, tmp_path), onnxruntime.InferenceSession(model.SerializeToString())
    for side in "get_inputs", "get_outputs":
        pairs = zip(getattr(ours, side)(), getattr(theirs, side)(), strict=True)
        assert all((a.name, a.type) == (b.name, b.type) for a, b in pairs)
    assert ours.get_inputs()[1].shape == ["n", None]
    for feeds in {}, {"o": ROWS}:
        feeds["s"] = [np.float32([1, 2])] * 5
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))


def test_threads_share_a_session(folders):
    session = session_in(folders / "counter")

    def count(n):
        return session.run(None, {"steps": np.array(2000 * n), "x": np.zeros(n, np.float32)})[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(count, range(40)))
    assert [y.tolist() for y in results] == [[2000 * n] * n for n in range(40)]


def test_a_forked_process_goes_on_without_the_threads(tmp_path):
    text = "g (float[64, 256] x) => (float[64, 256] y) { y = MatMul(x, w) }"
    built(with_weights(text, w=np.eye(256, dtype=np.float32)), tmp_path / "model")
    program = """if True:
        import os, numpy, model
        session, x = model.Session(2), numpy.random.rand(64, 256).astype("f4")
        before = len(os.listdir("/proc/self/task"))
        session.run(None, {"x": x})
        assert len(os.listdir("/proc/self/task")) > before or os.cpu_count() == 1
        if os.fork():
            assert os.wait()[1] == 0
        assert (session.run(None, {"x": x})[0] == x).all()
    """
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=60).returncode == 0


def test_another_thread_ends_a_run(folders):
    session, options = session_in(folders / "counter"), onnxruntime.RunOptions()
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        session.run(None, ENDLESS, options)
    assert session.run(None, ENDLESS | {"steps": np.array(2)})[0].tolist() == [2] * 3


def test_a_signal_ends_a_run(folders):
    session, usual = session_in(folders / "counter"), signal.getsignal(signal.SIGALRM)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            session.run(None, ENDLESS)
    finally:
        signal.signal(signal.SIGALRM, usual)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-1],
        lambda x: x + b"\0",
        lambda x: b"",
        lambda x: x[:71] + bytes([x[71] ^ 0x80]) + x[72:],
        lambda x: x[:64] + x[128:192] + x[64:128] + x[192:],
    ],
)
def test_damaged_weights_are_refused(folders, tmp_path, damage):
    file = shutil.copytree(folders / "lookup", tmp_path / "moved") / "weights.bin"
    assert session_in(file.parent).get_inputs()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(OSError, match="is damaged"):
        session_in(file.parent)
