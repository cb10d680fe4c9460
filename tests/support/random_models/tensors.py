"""Sizes, conditions and arithmetic. Each statement adds one value that later ones can choose.

Floats stay small, and are compared only with random thresholds, so rounding decides no branch.
"""

from tests.support.random_models.scope import FLOAT, INT32, INT64, INTEGER, WIDTH, tensor_of


def size(scope, dim):
    """A size as a 0-d integer."""
    if isinstance(dim, int):
        return scope.constant(dim)
    source = scope.pick("tensor", lambda value: dim in value.shape)
    axis = source.shape.index(dim)
    if scope.chance(0.7):
        return scope.op(
            "Gather", scope.op("Shape", source), axis - scope.one_of(0, len(source.shape))
        )
    if scope.opset >= 15:
        part = scope.op("Shape", source, start=axis, end=axis + 1)
    else:
        part = scope.op("Slice", scope.op("Shape", source), [axis], [axis + 1])
    return scope.op("Squeeze", part, axes=[0])


def vector(scope, scalar):
    return scope.op("Unsqueeze", scalar, axes=[0])


def sizes(scope, shape):
    if all(isinstance(dim, int) for dim in shape):
        return scope.constant(shape, INT64)
    if same := scope.pick("tensor", lambda value: value.shape == shape):
        return scope.op("Shape", same)
    return scope.op("Concat", *(vector(scope, size(scope, dim)) for dim in shape), axis=0)


def above(scope, tensor):
    return scope.op("Greater", tensor, scope.rng.uniform(-0.3, 0.5))


def integer(scope):
    draw = scope.rng.random()
    if draw < 0.65:
        return scope.pick("integer")
    tensor = scope.pick("tensor", lambda value: value.shape)
    if draw < 0.85:
        return size(scope, scope.rng.choice(tensor.shape))
    return scope.op("ReduceSum", scope.op("Cast", above(scope, tensor), to=INT64), keepdims=0)


def condition(scope):
    draw = scope.rng.random()
    if draw < 0.45:
        return above(scope, scope.op("ReduceMean", scope.pick("tensor"), keepdims=0))
    if draw < 0.6:
        return scope.op("Equal", scope.op("Mod", integer(scope), 2), scope.one_of(0, 1))
    if draw < 0.8:
        return scope.op(scope.one_of("Less", "Greater"), integer(scope), scope.one_of(1, 2, 3))
    if draw < 0.9:
        return scope.pick("truth").name
    if draw < 0.93:
        return scope.constant(scope.chance(0.5))
    return scope.op(scope.one_of("And", "Or"), condition(scope), scope.op("Not", condition(scope)))


def index(scope, dim, negative=True):
    """A position on an axis of this size: a loop's counter, if one fits."""
    counter = scope.pick("integer", lambda value: value.below == dim)
    if counter is None:
        if scope.chance(0.3):
            return scope.constant(scope.one_of(0, -1) if negative else 0)
        return scope.op("Mod", integer(scope), size(scope, dim))
    draw = scope.rng.random()
    if draw < 0.6:
        return counter.name
    if draw < 0.75 or not negative:
        return scope.op("Sub", scope.op("Sub", size(scope, dim), 1), counter)
    return scope.op("Sub", *scope.one_of((-1, counter), (counter, 1)))


def tensor_like(scope, shape):
    """A tensor of this shape. Its sizes must be known here."""
    found = scope.pick("tensor", lambda value: value.shape == shape)
    if found and scope.chance(0.85):
        return found
    if all(isinstance(dim, int) for dim in shape) and scope.chance(0.3):
        return tensor_of(shape).but(name=scope.weight(shape))
    mean = scope.op("ReduceMean", scope.pick("tensor"), keepdims=0)
    if found:
        return scope.offer(scope.op("Sub", found, mean), found)
    return scope.offer(scope.op("Expand", mean, sizes(scope, shape)), tensor_of(shape))


def tame(scope, tensor):
    return tensor.but(name=scope.op("Tanh", tensor))


def _with_axis(scope, fits=lambda dim: True):
    tensor = scope.pick("tensor", lambda value: any(map(fits, value.shape)))
    axis = scope.rng.choice([i for i, dim in enumerate(tensor.shape) if fits(dim)])
    return tensor, axis


def resized(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def unary(scope):
    tensor = scope.pick("tensor")
    if tensor.shape and scope.chance(0.2):
        return scope.offer(scope.op("Softmax", tensor, axis=-1), tensor)
    return scope.offer(scope.op(scope.one_of("Tanh", "Sigmoid", "Neg", "Sin"), tensor), tensor)


def binary(scope):
    first = scope.pick("tensor")
    second = tensor_like(scope, first.shape[scope.one_of(0, 0, 1) :])
    op_type = scope.one_of("Add", "Sub", "Mul", "Where")
    if op_type == "Where":
        return scope.offer(scope.op("Where", above(scope, second), first, second), first)
    second = tame(scope, second) if op_type == "Mul" else second
    return scope.offer(scope.op(op_type, first, second), first)


def layer(scope):
    tensor = scope.pick("tensor", lambda value: value.shape[-1:] == (WIDTH,))
    bias = scope.weight((WIDTH,))
    if scope.opset >= 17 and scope.chance(0.2):
        result = scope.op("LayerNormalization", tensor, scope.weight((WIDTH,)), bias, epsilon=0.5)
    elif len(tensor.shape) == 2 and scope.chance(0.5):
        matrix = scope.weight((WIDTH, WIDTH))
        result = scope.op("Gemm", tensor, matrix, bias, transB=scope.one_of(0, 1))
    else:
        result = scope.op("Add", scope.op("MatMul", tensor, scope.weight((WIDTH, WIDTH))), bias)
    return scope.offer(result, tensor)


def reduction(scope):
    tensor, axis = _with_axis(scope)
    keep = scope.one_of(0, 0, 1)
    result = scope.op(scope.one_of("ReduceMean", "ReduceMax"), tensor, axes=[axis], keepdims=keep)
    return scope.offer(result, tensor_of(resized(tensor.shape, axis, *[1] * keep)))


def rearrangement(scope):
    tensor = scope.pick("tensor", lambda value: len(value.shape) > 1)
    if scope.chance(0.4):
        return scope.offer(scope.op("Transpose", tensor), tensor_of(tensor.shape[::-1]))
    first, second, *rest = tensor.shape
    product = vector(scope, scope.op("Mul", size(scope, first), size(scope, second)))
    merged = scope.op("Reshape", tensor, scope.op("Concat", product, [-1], axis=0))
    shape = (second, first, *rest)
    return scope.offer(scope.op("Reshape", merged, sizes(scope, shape)), tensor_of(shape))


def read(scope):
    counted = {value.below for value in scope.visible("integer")}
    fits = counted & {dim for value in scope.visible("tensor") for dim in value.shape}
    tensor, axis = _with_axis(scope, lambda dim: dim in fits or not fits)
    dim, draw = tensor.shape[axis], scope.rng.random()
    if draw < 0.7:
        position = index(scope, dim)
        position = scope.op("Cast", position, to=INT32) if scope.chance(0.15) else position
        result = scope.op("Gather", tensor, position, axis=axis)
        return scope.offer(result, tensor_of(resized(tensor.shape, axis)))
    start = vector(scope, index(scope, dim, negative=False))
    end = scope.op("Add", start, [1])
    start, length = (start, 1) if draw < 0.85 else ([0], scope.symbol())
    result = scope.op("Slice", tensor, start, end, [axis])
    return scope.offer(result, tensor_of(resized(tensor.shape, axis, length)))


def lengthened(scope, tensor, axis):
    """The tensor, with one more row."""
    row = scope.op("ReduceMean", tensor, axes=[axis])
    row = scope.op("Tanh", scope.op("Add", row, tensor_like(scope, ())))
    result = scope.op("Concat", *scope.one_of((tensor, row), (row, tensor)), axis=axis)
    return tensor_of(resized(tensor.shape, axis, scope.symbol())).but(name=result)


def concatenation(scope):
    result = lengthened(scope, *_with_axis(scope))
    return scope.offer(result, result)


def shift_by_integer(scope):
    tensor = scope.pick("tensor")
    amount = scope.op("Sin", scope.op("Cast", integer(scope), to=FLOAT))
    return scope.offer(scope.op("Add", tensor, amount), tensor)


def integer_arithmetic(scope):
    op_type = scope.one_of("Add", "Mul", "Div", "Mod")
    second = integer(scope) if op_type == "Add" else scope.one_of(2, 3)
    return scope.offer(scope.op(op_type, integer(scope), second), INTEGER)


STATEMENTS = [unary, binary, binary, layer, layer, reduction, rearrangement, read, read]
STATEMENTS += [concatenation, shift_by_integer, integer_arithmetic]
