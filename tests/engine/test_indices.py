"""What is simplified or proved of an index holds at every point. Memory safety rests on it."""

import itertools
import operator
import random

import pytest

from onnx_fx.engine.language import indices, scalars

_BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (indices.minimum, min),
    (indices.maximum, max),
]
_DIVISIONS = [(indices.floor_divide, operator.floordiv), (indices.modulo, operator.mod)]


def _expression(rng, symbols, depth):
    """An expression of the language, and the same as a function of a point."""
    if depth == 0:
        leaf = rng.choice([*symbols, *symbols, rng.randint(-4, 6)])
        return leaf, lambda point: point.get(leaf, leaf)
    a, first = _expression(rng, symbols, depth - 1)
    if rng.random() < 0.4:
        (ours, python), divisor = rng.choice(_DIVISIONS), rng.choice([2, 3, 6, -2, symbols[0]])
        return ours(a, divisor), lambda point: python(first(point), point.get(divisor, divisor))
    (b, second), (ours, python) = _expression(rng, symbols, depth - 1), rng.choice(_BINARY)
    return ours(a, b), lambda point: python(first(point), second(point))


@pytest.mark.parametrize("seed", range(10))
def test_simplified_expressions_their_bounds_and_proofs(seed):
    rng, proofs = random.Random(seed), 0
    with scalars.session():
        n = indices.size_symbol(low=1)
        symbols = [n, indices.counter(n), indices.counter(4), indices.symbol(indices.Range(-3, 3))]
        values = itertools.product(range(1, 5), range(4), range(4), (-3, 0, 2))
        points = [dict(zip(symbols, point)) for point in values if point[1] < point[0]]
        for _ in range(60):
            (a, first), (b, second) = (_expression(rng, symbols, rng.randint(1, 3)) for _ in "ab")
            joined, (low, high) = indices.linear([a, b], [3, 1]), indices.bounds(a)
            proofs += (is_proved := indices.is_at_most(a, b))
            for point in points:
                assert low <= indices.evaluate(a, point.get) == first(point) <= high
                assert indices.evaluate(joined, point.get) == 3 * first(point) + second(point)
                assert not is_proved or first(point) <= second(point)
    assert proofs


def test_an_index_that_is_taken_apart_and_put_together_is_itself():
    with scalars.session():
        shape = [indices.size_symbol(), 3, indices.size_symbol()]
        position = indices.counter(indices.product(shape))
        index = indices.unravel(position, shape)
        assert indices.linear(index, indices.contiguous_strides(shape)) is position
