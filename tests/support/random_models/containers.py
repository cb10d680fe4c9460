"""Statements on sequences and optionals, and values that fit a given type."""

from tests.support.random_models import tensors
from tests.support.random_models.scope import FLOAT, INT32, INTEGER, TRUTH, Value, tensor_of


def sequence_of(shape, least=0, length=None):
    return Value("", "sequence", tuple(shape), least=least, length=length)


def is_usable(scope, sequence):
    return scope.knows(dim for dim in sequence.shape if dim is not None)


def element_for(scope, sequence):
    def fits(value):
        pairs = zip(sequence.shape, value.shape)
        return len(value.shape) == len(sequence.shape) and all(m in (None, n) for m, n in pairs)

    found = scope.pick("tensor", fits) if None in sequence.shape else None
    return found or tensors.tensor_like(scope, tuple(dim or 2 for dim in sequence.shape))


def element_of(scope, sequence):
    return tensor_of(dim or scope.symbol() for dim in sequence.shape)


def _position(scope, sequence, past_the_end=0):
    if sequence.length and scope.knows([sequence.length]):
        position = tensors.index(scope, sequence.length)
    elif scope.chance(0.5):
        position = scope.constant(scope.rng.randrange(-sequence.least, sequence.least or 1))
    else:
        count = scope.op("Add", scope.op("SequenceLength", sequence), past_the_end)
        position = scope.op("Mod", tensors.integer(scope), count)
    return scope.op("Cast", position, to=INT32) if scope.chance(0.15) else position


def inserted(scope, sequence, anywhere=True):
    # onnxruntime would put an element at a negative position of an empty sequence.
    position = [_position(scope, sequence, 1)] if anywhere and scope.chance(0.4) else []
    element = tensors.tame(scope, element_for(scope, sequence))
    name = scope.op("SequenceInsert", sequence, element, *position)
    return sequence.but(name=name, least=sequence.least + 1, length=None)


def erased(scope, sequence):
    position = [_position(scope, sequence)] if scope.chance(0.6) else []
    name = scope.op("SequenceErase", sequence, *position)
    return sequence.but(name=name, least=sequence.least - 1, length=None)


def new_sequence(scope):
    tensor, draw = scope.pick("tensor", lambda value: value.shape), scope.rng.random()
    axis = scope.rng.randrange(len(tensor.shape))
    if draw < 0.25:
        shape = scope.one_of(tensor.shape[1:], tensors.resized(tensor.shape, axis, None))
        return scope.offer(scope.op("SequenceEmpty", dtype=FLOAT), sequence_of(shape))
    if draw < 0.5:
        others = [tensors.tensor_like(scope, tensor.shape) for _ in range(scope.one_of(0, 1, 2))]
        count = len(others) + 1
        name = scope.op("SequenceConstruct", tensor, *others)
        return scope.offer(name, sequence_of(tensor.shape, count, count))
    if draw < 0.6:
        name = scope.op("SplitToSequence", tensor, 2, axis=axis)
        return scope.offer(name, sequence_of(tensors.resized(tensor.shape, axis, None), 1))
    keep, dim = scope.one_of(0, 0, 1), tensor.shape[axis]
    written = axis - scope.one_of(0, len(tensor.shape))
    name = scope.op("SplitToSequence", tensor, axis=written, keepdims=keep)
    shape = tensors.resized(tensor.shape, axis, *[1] * keep)
    return scope.offer(name, sequence_of(shape, dim if isinstance(dim, int) else 1, dim))


def some_sequence(scope, least=0):
    found = scope.pick("sequence", lambda value: is_usable(scope, value))
    sequence = found if found and scope.chance(0.85) else new_sequence(scope)
    return sequence if sequence.least >= least else inserted(scope, sequence)


def edit_sequence(scope):
    if scope.chance(0.6):
        result = inserted(scope, some_sequence(scope))
    else:
        result = erased(scope, some_sequence(scope, 1))
    return scope.offer(result, result)


def read_sequence(scope, sequence=None):
    sequence, draw = sequence or some_sequence(scope, 1), scope.rng.random()
    shape = sequence.shape
    if draw < 0.15 or not sequence.least:
        return scope.offer(scope.op("SequenceLength", sequence), INTEGER)
    if draw < 0.6 or shape.count(None) > 1 or (None not in shape and len(shape) > 3):
        name = scope.op("SequenceAt", sequence, _position(scope, sequence))
        return scope.offer(name, element_of(scope, sequence))
    stack = None not in shape and (not shape or scope.chance(0.5))
    axis = shape.index(None) if None in shape else scope.rng.randrange(len(shape) + stack)
    length = (stack and sequence.length) or scope.symbol()
    shape = (*shape[:axis], length, *shape[axis + (not stack) :])
    axis -= scope.one_of(0, len(shape))
    name = scope.op("ConcatFromSequence", sequence, axis=axis, new_axis=int(stack))
    return scope.offer(name, tensor_of(shape))


def optional_of(held):
    return Value("", "optional", holds=held)


def conforming(scope, like):
    """A value for which all holds that `like` says. Its sizes must be known here."""
    if like.kind == "tensor":
        return tensors.tensor_like(scope, like.shape)
    if like.kind == "integer":
        return INTEGER.but(name=scope.op("Mod", tensors.integer(scope), 5))
    if like.kind == "truth":
        return TRUTH.but(name=tensors.condition(scope))
    if like.kind == "optional":
        if scope.chance(0.3):
            return like.but(name=scope.op("Optional", type=like.holds.type()))
        return like.but(name=scope.op("Optional", conforming(scope, like.holds)))
    found = scope.pick("sequence", lambda value: value.shape == like.shape)
    found = found or sequence_of(like.shape).but(name=scope.op("SequenceEmpty"))
    while found.least < like.least or scope.chance(0.25):
        found = inserted(scope, found)
    return found


def some_type(scope):
    """What a branch may return, or a loop carry."""
    draw = scope.rng.random()
    if draw < 0.2:
        return scope.one_of(INTEGER, INTEGER, TRUTH)
    like = scope.pick("tensor")
    if scope.opset >= 14 and scope.chance(0.3):
        like = some_sequence(scope)
        like = like.but(length=None, least=min(like.least, 1))
    return optional_of(like) if scope.opset >= 16 and draw > 0.8 else like


STATEMENTS = [new_sequence, edit_sequence, read_sequence, read_sequence]
