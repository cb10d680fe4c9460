import pytest

from tests.support.built import built
from tests.support.models import parse

_MODELS = {
    "lookup": """lookup (int64[n, 2] rows, int64[2] sizes) => (float[n, 2] y, float[?, ?] filled)
        <float[3] table = {10, 20, 30}> {
        y = Gather(table, rows)
        filled = ConstantOfShape<value = float[1] {7}>(sizes)
    }""",
    "counter": """counter (int64 steps, float[n] x) => (float[n] y) <float one = {1}> {
        y = Loop(steps, , x) <body = body (int64 i, bool go, float[n] a) => (bool on, float[n] b) {
            on = Identity(go)
            b = Add(a, one)
        }>
    }""",
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The folder that holds the libraries `lookup` and `counter`."""
    parent = tmp_path_factory.mktemp("built")
    for name, text in _MODELS.items():
        built(parse(text), parent / name)
    return parent
