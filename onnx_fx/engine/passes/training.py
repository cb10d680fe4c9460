"""Make two programs of one that holds a forward and a backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from onnx_fx.engine.language import builder, graph, scalars
from onnx_fx.engine.language.graph import Loop, Node, Program, Value
from onnx_fx.engine.passes.cutting import Name, Piece, cut, storage_of
from onnx_fx.engine.passes.fusion import fuse
from onnx_fx.engine.passes.invariants import hoist_invariants
from onnx_fx.engine.passes.pruning import prune
from onnx_fx.engine.passes.reaching import are_reached
from onnx_fx.engine.passes.reusing import reuse_sums
from onnx_fx.engine.passes.sinking import sink_products
from onnx_fx.engine.passes.tables import is_saved_in_vain
from onnx_fx.fallbacks import Refused


class Passes(NamedTuple):
    """The forward program gives its results, and then what it saves.

    The backward one takes the same inputs, the seeds and what was saved. It gives the gradients,
    and with `has_flags` a last result that says which of them were reached.
    """

    forward: Program
    saved: list[torch.dtype]
    backward: Program
    has_flags: bool


def _taking(piece: Piece, names: Sequence[Name], whole: Program) -> Program:
    return whole._replace(
        inputs=[piece.inputs.get(name) or (Value((), scalars.I32), scalars.I32) for name in names],
        numbers=[*whole.numbers],
        block=piece.block,
    )


def _add_flags(program: Program, seeds: Sequence[Value], gradients: Sequence[Value]) -> bool:
    flags = are_reached(program.block, seeds, gradients)
    if all(flag.is_true for flag in flags):
        return False
    with builder.writing(program.block):
        parts = [builder.map_([1], lambda _, x=x: scalars.cast(x, scalars.I32)) for x in flags]
        builder.add(graph.Output(formulas=[builder.concat(parts, 0).whole()], storage=scalars.I32))
    return True


def split_passes(
    program: Program,
    forward_nodes: set[Node],
    seeds: Sequence[Value],
    gradients: Sequence[Value],
    reversals: Sequence[tuple[Loop, Loop]],
    tables: Sequence[Value],
) -> Passes:
    """The seeds are the last inputs. `reversals` has each loop with the one that goes back.

    Raises `Refused` if one of the tables would have to be saved for a few rows of it.
    """
    has_flags = _add_flags(program, seeds, gradients)
    prune(block := program.block)
    present = set(graph.nodes_in(block))
    for pair in filter(present.issuperset, reversals):
        reuse_sums(*pair, tables)
    prune(block)
    if any(is_saved_in_vain(x, block) for x in tables):
        raise Refused("the backward pass would save a whole table for each row written")
    groups = [[x for x in block.nodes if (x in forward_nodes) == is_in] for is_in in (True, False)]
    first, second = cut(program, groups)
    inputs: list[Name] = [value for value, _ in program.inputs]
    saved = [name for name in first.results if not isinstance(name, graph.Output)]
    hoist_invariants(second.block)
    fuse(second.block)
    sink_products(second.block)
    return Passes(
        _taking(first, inputs[: len(inputs) - len(seeds)], program),
        list(map(storage_of, saved)),
        _taking(second, [*inputs, *saved], program),
        has_flags,
    )
