"""The rules of the operators that read sizes, are given them, or pick elements."""

import math
from dataclasses import replace
from typing import Any

from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching.rows import (
    FIRST,
    Builder,
    Layout,
    Rows,
    Size,
    are_numbers,
    is_size,
    reshaped_layout,
)
from onnx_fx.frontend.batching.rules import Call, along, broadcast, first_axis, rule
from onnx_fx.frontend.rewrite.editing import made_by
from onnx_fx.ops.registry import is_standard


@rule("Shape")
def shape(b: Builder, call: Call) -> list[Rows]:
    """Sizes stay those of one row, and so does all that is computed from them."""
    (x,), attributes = call.inputs, call.node.attributes
    axes = range(x.rank)[attributes.get_int("start", 0) : attributes.get_int("end", x.rank)]
    if call.shapes[0] == (0,):
        return [Rows(b.op("Identity", b.constant([])), (0,))]
    sizes = Rows(b.again([x])[0], call.shapes[0], None, [x.shape[axis] for axis in axes])
    if x.at.axis not in axes:
        return [sizes]
    changed = b.with_sizes(sizes, {axes.index(x.at.axis): b.size(x, x.at.axis)})
    return [replace(sizes, value=b.op("Identity", changed))]


@rule("Size")
def size(b: Builder, call: Call) -> list[Rows]:
    count = b.vector([b.product(b.sizes(call.inputs[0]))])
    return [Rows(b.op("Gather", count, b.constant(0)), ())]


def _ungrouped(b: Builder, call: Call) -> list[Rows] | None:
    """The end of torch's GroupNorm, in a form from which `layers` still makes the layer."""
    norm = made_by(call.inputs[0].value, "InstanceNormalization")
    grouping = made_by(norm.inputs[0], "Reshape") if norm else None
    source = grouping and b.rows.get(grouping.inputs[0])
    if not source or (source.shape, source.layout) != (call.shapes[0], FIRST):
        return None
    return call.results(b.again([call.inputs[0], b.op("Shape", source.value)]), FIRST)


def _like_one_row(b: Builder, call: Call) -> list[Rows]:
    """Where it is not known what the target means, Reshape itself works that out for one row."""
    x, shape = b.moved(call.inputs[0], FIRST), call.shapes[0]
    count = b.count(x)
    row = b.op("Gather", b.op("Reshape", x.value, b.vector([count, *b.sizes(x)])), b.constant(0))
    sizes = b.op("Shape", b.again([row, call.inputs[1]])[0])
    first, *others = [b.item(sizes, axis) for axis in range(len(shape))]
    target = b.vector([b.product([first, count]), *others])
    return [Rows(b.op("Reshape", x.value, target), shape, FIRST)]


@rule("Reshape")
def reshape(b: Builder, call: Call) -> list[Rows]:
    x, target, shape = call.inputs[0], call.inputs[-1], call.shapes[0]
    if not shape or "shape" in call.node.attributes:
        if math.prod(shape) != math.prod(x.shape) or not are_numbers(shape):
            raise UnsupportedError("has a fixed target for a size that varies")
        return [b.reshaped(x, shape or (1,), list(shape or (1,)))]
    if ungrouped := _ungrouped(b, call):
        return ungrouped
    if (layout := reshaped_layout(x, shape)) is None:
        x, layout = b.moved(x, FIRST), FIRST
    given, axis = target.elements, layout.axis
    # Rows that cannot be reshaped alone could be together, as two of 3 elements to [-1, 2].
    may_not_divide = given[axis] == -1 and not getattr(shape[axis], "is_integer", True)
    if may_not_divide or not all(size == -1 or is_size(size) for size in given):
        return _like_one_row(b, call)
    can_copy = not call.node.attributes.get_int("allowzero")
    changes: dict[int, Size] = {}
    if can_copy and given[x.at.axis : x.at.axis + 1] == [0]:
        changes[x.at.axis] = b.size(x, x.at.axis)
    can_infer = -1 not in given and math.prod(shape) == math.prod(x.shape)
    if given[axis] == -1 or (can_infer and (given[axis] != 0 or not can_copy)):
        changes[axis] = -1
    elif can_copy and axis == x.at.axis and (given[axis] == 0 or shape[axis] == x.shape[axis] == 1):
        changes[axis] = 0
    else:
        wanted = b.size(x, axis) if given[axis] == 0 else b.item(target.value, axis)
        changes[axis] = b.product([1 if shape[axis] == 1 else wanted, b.count(x)])
    return call.results(b.again([x, b.with_sizes(target, changes)]), layout)


@rule("Flatten")
def flatten(b: Builder, call: Call) -> list[Rows]:
    x, shape = call.inputs[0], call.shapes[0]
    axis = call.node.attributes.get_int("axis", 1)
    if x.at == FIRST and range(x.rank)[:axis]:
        return first_axis(b, call)
    sizes = b.sizes(x)
    return [b.reshaped(x, shape, [b.product(sizes[:axis]), b.product(sizes[axis:])])]


@rule("Squeeze")
def squeeze(b: Builder, call: Call) -> list[Rows]:
    x = call.inputs[0]
    axes = [axis % x.rank for axis in call.integers("axes", 1) or []]
    if not axes or (x.at.axis in axes and all(x.shape[axis] == 1 for axis in axes)):
        return [x]
    return along(b, call, axes, axes_at=1, dropped=True)


@rule("Unsqueeze")
def unsqueeze(b: Builder, call: Call) -> list[Rows]:
    x, rank = call.inputs[0], len(call.shapes[0])
    new = {axis % rank for axis in call.integers("axes", 1) or []}
    kept = [axis for axis in range(rank) if axis not in new]
    if len(kept) < x.rank:
        return [x]
    return call.results(b.again(call.inputs), x.at._replace(axis=kept[x.at.axis]))


@rule("Transpose")
def transpose(b: Builder, call: Call) -> list[Rows]:
    (x,) = call.inputs
    order = list(call.node.attributes.get_ints("perm") or reversed(range(x.rank)))
    return call.results(b.again([x]), x.at._replace(axis=order.index(x.at.axis)))


@rule("Expand")
def expand(b: Builder, call: Call) -> list[Rows]:
    shape, target = call.shapes[0] or (1,), call.inputs[1]
    (x,), layout, extra = broadcast(b, call.inputs[:1], shape)
    index = layout.axis - extra - len(shape) + len(call.elements("shape", 1) or [])
    is_merged = index >= 0 and shape[layout.axis] != 1
    sizes = b.with_sizes(target, {index: 1}) if is_merged else target
    return call.results(b.again([x, sizes]), layout, extra)


def _per_axis(call: Call, given: list[Any], unchanged: Any, axes_at: int) -> list[int]:
    """The axes for which an operator is given something that may not be `unchanged`."""
    rank = call.inputs[0].rank
    axes = call.integers("axes", axes_at) or range(len(given))
    return [axis % rank for axis, item in zip(axes, given) if item != unchanged]


def _resized_axes(call: Call) -> list[int]:
    x, is_old = call.inputs[0], len(call.inputs) <= 2
    if not is_old and (sizes := call.elements("sizes", 3)):
        axes = _per_axis(call, sizes, None, 4)
        policy = call.node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
        changed = [a for a, n in zip(axes, sizes) if n != x.shape[a] or policy != "stretch"]
    elif scales := call.elements("scales", 1 if is_old else 2):
        changed = _per_axis(call, scales, 1, 4)
    else:
        return [2, 3]  # Upsample's first version
    if call.node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        roi = call.elements("roi", 1) or []
        changed += _per_axis(call, list(zip(roi, roi[len(roi) // 2 :])), (0, 1), 4)
    return changed


def changed_axes(call: Call) -> list[int] | None:
    """For an operator that leaves the other axes as they are, those that it may not."""
    node = call.node
    if is_standard(node, "Resize", "Upsample"):
        return _resized_axes(call)
    if is_standard(node, "Pad"):
        pads = call.elements("paddings" if "paddings" in node.attributes else "pads", 1) or []
        return _per_axis(call, list(zip(pads, pads[len(pads) // 2 :])), (0, 0), 3)
    if is_standard(node, "Tile") and len(call.inputs) == 2:
        return _per_axis(call, call.elements("repeats", 1) or [], 1, 2)
    if is_standard(node, "Slice"):
        starts, ends = call.elements("starts", 1) or [], call.elements("ends", 2) or []
        whole = [
            start == 0 and isinstance(end, int) and end >= 2**31 - 1 and step == 1
            for start, end, step in zip(starts, ends, call.elements("steps", 4) or [1] * len(ends))
        ]
        return _per_axis(call, whole, True, 3)
    if is_standard(node, "Split", "TopK"):
        return [call.axis(0 if node.op_type == "Split" else -1)]
    return None


@rule("Pad Tile Upsample")
def resize_axes(b: Builder, call: Call) -> list[Rows]:
    changed = changed_axes(call)
    if changed is None or (found := b.aligned(call.inputs[:1], changed)) is None:
        raise UnsupportedError("may change every axis")
    return call.results(b.again([*found, *call.inputs[1:]]), found[0].at)


@rule("Resize")
def resize(b: Builder, call: Call) -> list[Rows]:
    x, *others = call.inputs
    if 0 in _resized_axes(call):
        raise UnsupportedError("may resize its first axis")
    x, target = b.moved(x, FIRST), others[2] if others[2:] else None
    axes = [axis % x.rank for axis in call.node.attributes.get_ints("axes") or range(x.rank)]
    if target is not None and target.elements and 0 in axes:
        others[2] = b.with_sizes(target, {axes.index(0): b.item(b.op("Shape", x.value), 0)})
    return call.results(b.again([x, *others]), FIRST)


@rule("Slice")
def slice_(b: Builder, call: Call) -> list[Rows]:
    x = call.inputs[0]
    if x.at.axis not in (changed_axes(call) or ()):
        return call.results(b.again(call.inputs), x.at)
    axes = call.integers("axes", 3) or range(len(call.elements("starts", 1) or ()))
    return along(b, call, [axis % x.rank for axis in axes], axes_at=3)


@rule("Concat", None)
def concat(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, [call.axis(1)], len(call.inputs))


@rule("GatherElements Scatter ScatterElements", None)
def by_element(b: Builder, call: Call) -> list[Rows]:
    return along(b, call, [call.axis(0)], len(call.inputs))


def _into_own_row(b: Builder, data: Rows, indices: Rows, axis: int) -> Rows:
    """Indices into one row's data, as indices into all rows' data along that axis."""
    if b.opset < 11:
        raise UnsupportedError("picks from each row by its own indices, which needs opset 11")
    indices = b.reshaped(indices, indices.shape or (1,))
    length = b.op("Gather", b.vector([b.size(data, axis)]), b.constant(0))
    total = b.op("Gather", b.op("Shape", data.value), b.constant(axis))
    starts = Rows(b.op("Range", b.constant(0), total, length), (1,), FIRST)
    # This counts negative indices from the row's end, and fails on those outside the row.
    wrapped = b.op("Gather", b.op("Range", b.constant(0), length, b.constant(1)), indices.value)
    operands, layout, extra = broadcast(b, [replace(indices, value=wrapped), starts], indices.shape)
    return Rows(b.op("Add", *(x.value for x in operands)), (1,) * extra + indices.shape, layout)


@rule("Gather", None)
def gather(b: Builder, call: Call) -> list[Rows]:
    (data, indices), axis = call.inputs, call.axis(0)
    if indices.layout is None and (free := b.aligned([data], [axis])):
        data, layout = free[0], free[0].at
        shift = indices.rank - 1 if layout.axis > axis else 0
        return call.results(b.again([data, indices]), layout._replace(axis=layout.axis + shift))
    if data.layout:
        data = b.moved(data, Layout(axis))
        indices = _into_own_row(b, data, indices, axis)
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    layout = indices.at._replace(axis=axis + indices.at.axis)
    return [Rows(b.again([data, indices])[0], shape, layout)]


@rule("GatherND", None)
def gather_nd(b: Builder, call: Call) -> list[Rows]:
    if b.opset < 12:
        raise UnsupportedError("takes a batch only from opset 12")
    near = next(x for x in call.inputs if x.layout)
    inputs = [b.placed(b.raised(x, x.rank + 1), FIRST, near) for x in call.inputs]
    leading = call.node.attributes.get_int("batch_dims", 0) + 1
    return call.results(b.again(inputs, batch_dims=leading), FIRST, 1)


@rule("ScatterND", (0, 2))
def scatter_nd(b: Builder, call: Call) -> list[Rows]:
    """The indices do not reach a new last axis, so that takes the batch."""
    data, indices, updates = call.inputs
    near = data if data.layout else updates
    if updates.layout and updates.rank != indices.rank - 1 + data.rank - indices.shape[-1]:
        lifted = [b.reshaped(data, (*data.shape, 1)), updates]  # a scalar has that axis already
    else:
        lifted = [b.reshaped(x, (*x.shape, 1)) for x in (data, updates)]
    data, updates = (b.placed(x, Layout(x.rank - 1), near) for x in lifted)
    (value,) = b.again([data, indices, updates])
    return [b.moved(replace(data, value=value), FIRST)]
