"""Kernels as CUDA: launches with a block of threads for each share of the rows."""

from functools import partial

import torch

from onnx_fx import fallbacks
from onnx_fx.engine.language import graph, indices
from onnx_fx.engine.language.graph import Program
from onnx_fx.engine.language.scalars import Size
from onnx_fx.engine.passes.batching import hoist_products
from onnx_fx.engine.passes.fusion import fuse
from onnx_fx.engine.passes.invariants import hoist_invariants
from onnx_fx.engine.passes.memory import assign_memory
from onnx_fx.engine.passes.phases import MIN_PRODUCT_WORK
from onnx_fx.engine.passes.rows import find_rows, keep_share
from onnx_fx.engine.targets import interface
from onnx_fx.engine.targets.cuda.launching import Executable
from onnx_fx.engine.targets.phased import in_phases
from onnx_fx.fallbacks import Refused
from onnx_fx.library import cuda

# Estimates, from the 64 bytes that a multiprocessor reads in a cycle. A block visits this many
# points in the two microseconds that a graph's node takes,
POINTS_FOR_A_LAUNCH = 2**16
# and this many in the time that a call through dynamo takes.
POINTS_FOR_A_CALL = 2**22


def _share_length(rows: Size, multiprocessors: int) -> int:
    """The most rows that still leave a share for each multiprocessor. All shares are equal."""
    if not isinstance(rows, int):
        return 1
    return next(n for n in range(max(rows // multiprocessors, 1), 0, -1) if rows % n == 0)


def _check_is_light(block: graph.Block, turns: int) -> None:
    """`turns` is the number of shares that each multiprocessor runs."""
    inside = outside = launches = 0
    for node, runs in graph.runs_in(block):
        points = turns * runs * sum(graph.typical_count(x.shape) for x in node.formulas)
        if runs > 1:
            inside, launches = inside + points, launches + runs * bool(node.outputs)
        else:
            outside += points
    if inside > max(POINTS_FOR_A_CALL, launches * POINTS_FOR_A_LAUNCH):
        raise Refused("its steps do not fit one block of threads for each row")
    if outside > max(POINTS_FOR_A_CALL, 2 * inside):
        raise Refused("the work around its loops does not fit one block of threads for each row")


def _compile(program: Program, dtypes: list[torch.dtype], device: torch.device) -> Executable:
    multiprocessors = cuda.device_at(device).gpu.multiprocessors
    shares: Size = 1
    share = None
    if rows := find_rows(program):
        length = _share_length(rows.size, multiprocessors)
        shares = indices.floor_divide(rows.size, length)
        program.numbers.append(share := indices.counter(shares))
        keep_share(program, rows, share * length, length)
        hoist_invariants(program.block)
        fuse(program.block, views_only=True)
    _check_is_light(program.block, -(-indices.typical(shares) // multiprocessors))
    return Executable(assign_memory(program), dtypes, device, share, shares)


def compile(
    program: Program, dtypes: list[torch.dtype], device: torch.device
) -> interface.Executable:
    """Nothing that fails here is the model's fault, so the next route gets its turn."""
    try:
        interface.optimise(program)
        hoist_products(program.block, MIN_PRODUCT_WORK)
        fuse(program.block)
        return in_phases(program, dtypes, partial(_compile, device=device))
    except Refused:
        raise
    except Exception as error:
        raise Refused(fallbacks.failed("building a kernel for the GPU", error)) from error
