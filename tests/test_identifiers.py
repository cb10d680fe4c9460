import keyword

from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnx_fx.identifiers import Identifiers


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text() | st.text("aA_1./", max_size=4)))
@example(["class", "self", "torch", "len", "a_1", "a", "A", "\ufb01", "fi", "taken"])
def test_any_names_become_distinct_plain_identifiers(names):
    identifiers = Identifiers(["taken"])
    given = [identifiers.new(name) for name in names]
    assert len(set(given)) == len(names)
    assert not {"self", "torch", "len", "taken", *keyword.kwlist} & set(given)
    assert all(n.isascii() and n.isidentifier() and n == n.lower().lstrip("_") for n in given)
