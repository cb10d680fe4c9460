"""A slice of the damaged files. tests/support/damage.py says how to run more."""

from tests.support.damage import damaged, outcome


def test_a_damaged_file_loads_or_is_refused():
    assert {outcome(seed) for seed in range(400)} == {"loaded", "ModelError", "UnsupportedError"}


def test_a_seed_always_gives_the_same_file():
    assert [damaged(seed) for seed in range(20)] == [damaged(seed) for seed in range(20)]
