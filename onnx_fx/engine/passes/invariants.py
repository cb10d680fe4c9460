"""Move out of a loop whatever is the same at every step."""

from dataclasses import dataclass, field
from typing import Any

from onnx_fx.engine.language import graph
from onnx_fx.engine.language.graph import Block, Node


@dataclass
class _Level:
    is_loop: bool
    nodes: list[Node] = field(default_factory=list)
    has_check: bool = False  # one that stays here, and that later nodes may rely on


def _destination(node: Node, needed: int, levels: list[_Level]) -> int:
    """The depth just outside the outermost loop that the node can leave."""
    found, is_safe = len(levels) - 1, graph.is_safe(node)
    if isinstance(node, graph.Until | graph.Collect):
        return found
    for depth in range(found, needed, -1):
        # A loop makes at least one step, so a node with no check before it was sure to run.
        if not (is_safe or (levels[depth].is_loop and not levels[depth].has_check)):
            break
        found = depth - 1 if levels[depth].is_loop else found
    return found


def _hoist(block: Block, levels: list[_Level], depths: dict[Any, int]) -> None:
    for node in block.nodes:
        for inner in node.blocks:
            depths.update(dict.fromkeys(graph.given_to_block(node), len(levels)))
            _hoist(inner, [*levels, _Level(isinstance(node, graph.Loop))], depths)
        needed = max((depths.get(name, 0) for name in graph.used_by(node)), default=0)
        depth = _destination(node, needed, levels)
        levels[depth].nodes.append(node)
        levels[depth].has_check |= isinstance(node, graph.Check)
        depths.update(dict.fromkeys(graph.defined_by(node), depth))
    block.nodes = levels[-1].nodes


def hoist_invariants(block: Block) -> None:
    _hoist(block, [_Level(is_loop=False)], {})
