"""Plan the light work between two products. Each plan is None for layouts that it does not take."""

from collections.abc import Sequence

from torch import Tensor

from onnx_fx.library import epilogue, library
from onnx_fx.library.epilogue import Step, merged_stride
from onnx_fx.library.library import Launch, evened, named, parts

# So many elements stay in the first-level cache from one step to the next.
_BLOCK_SIZE = 2048
# Fewer than this do not repay waking the other threads.
_MIN_SHARED = 2**15


def _launch(name: str, x: Tensor, y_strides: Sequence[int], steps: bytes = b"") -> Launch:
    batch, rows, columns = x.shape
    block_columns = columns if name == "means" else evened(columns, _BLOCK_SIZE, 64)
    block_rows = evened(rows, _BLOCK_SIZE // min(block_columns, columns))
    plan = {
        **named("batch_stride row_stride column_stride", *x.stride()),
        **named("result_batch_stride result_row_stride", *y_strides),
        **named("rows columns block_rows block_columns", rows, columns, block_rows, block_columns),
        "scratch": 2 * _BLOCK_SIZE,
        "tasks": batch * parts(rows, block_rows) * parts(columns, block_columns),
    }
    # There is no weight, so the operands of the steps start in its place.
    kernel = getattr(library.build("elementwise.c", tuple(plan), False, own_operands=-1), name)
    return Launch(kernel, plan, x.shape, steps, is_serial=x.numel() < _MIN_SHARED)


def _as_three(x: Tensor, cuts: tuple[int, int]) -> Tensor | None:
    """Return a view whose three axes are those of `x`, cut in two places."""
    axes = slice(cuts[0]), slice(*cuts), slice(cuts[1], None)
    sizes = [x.shape[axis].numel() for axis in axes]
    strides = [merged_stride(x.shape[axis], x.stride()[axis]) for axis in axes]
    known = [stride for stride in strides if stride is not None]
    if len(known) < 3:
        return None
    return x.as_strided(sizes, [*known[:2], known[2] if sizes[2] > 1 else 1])


def mapping(steps: Sequence[Step], x: Tensor, operands: Sequence[Tensor]) -> Launch | None:
    """For the tensors `[x, *operands]`, and a contiguous result of the shape of `x`."""
    for cuts in (0, 0), (0, 1), (1, 2), (0, max(x.dim() - 1, 0)):
        packed, rest, _ = epilogue.split(steps, operands, x.shape, cuts)
        if not rest and (view := _as_three(x, cuts)) is not None and view.stride(2) == 1:
            return _launch("elementwise", view, (view[0].numel(), view.size(2)), packed)
    return None


def copying(x: Tensor, y: Tensor) -> Launch | None:
    """For the tensors `[x]`, and a result with the strides of `y`."""
    for cuts in [(a, b) for b in range(x.dim()) for a in range(b + 1)]:
        source, target = _as_three(x, cuts), _as_three(y, cuts)
        if source is not None and target is not None and target.stride(2) == 1:
            return _launch("elementwise", source, target.stride()[:2])
    return None


def averaging(x: Tensor, first_axis: int) -> Launch | None:
    """For the tensors `[x]`, and the means over its axes from this one on."""
    view = _as_three(x, (0, first_axis))
    return None if view is None or view.stride(2) != 1 else _launch("means", view, (0, 0))
