"""Group the nodes of one block into its own steps and the calls of its children.

A file says which module a node is from, but not from which call. So a child's nodes are one call,
unless other nodes must run between them, or they repeat themselves.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from torch import fx

from onnx_fx.frontend.blocks.scopes import Scopes
from onnx_fx.frontend.layers.naming import Path


class Step(NamedTuple):
    child: Path | None  # None for a node of the block's own
    nodes: list[fx.Node]


def _runnable(nodes: list[fx.Node], pending: set[fx.Node]) -> list[fx.Node]:
    """The first of a child's nodes, as far as they need nothing else that is pending."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        if any(source in pending and source not in found for source in node.all_input_nodes):
            break
        found[node] = None
    return list(found)


def _without_preparations(part: list[fx.Node], nodes: list[fx.Node]) -> list[fx.Node]:
    """Leave out what only the child's next call reads."""
    later = set(nodes).difference(part)
    for node in reversed(part):
        if node.users and later.issuperset(node.users):
            later.add(node)
    return [node for node in part if node not in later]


def _separate(groups: dict[Hashable, list[fx.Node]]) -> list[list[fx.Node]]:
    """The groups in an order that they can run in, cut where they wait for each other."""
    key_of = {node: key for key, nodes in groups.items() for node in nodes}
    pending = set(key_of)
    waiting = Counter(
        key
        for node, key in key_of.items()
        for source in node.all_input_nodes
        if key_of.get(source, key) != key
    )
    ready = [key for key in groups if not waiting[key]]
    found = []
    while groups:
        if ready:
            part = groups.pop(key := ready.pop())
        else:
            parts = [(key, _runnable(nodes, pending)) for key, nodes in groups.items()]
            parts = [(key, _without_preparations(part, groups[key])) for key, part in parts] + parts
            key, part = next(pair for pair in parts if pair[1])
            groups[key] = [node for node in groups[key] if node not in set(part)]
        found.append(part)
        pending.difference_update(part)
        for user in (user for node in part for user in node.users):
            if (other := key_of.get(user, key)) != key:
                waiting[other] -= 1
                ready += [] if waiting[other] else [other]
    return found


def _repeats(nodes: list[fx.Node], scopes: Scopes, depth: int) -> list[list[fx.Node]]:
    """Cut nodes that are the same steps several times over into those calls."""
    kinds = [(node.op, node.target, scopes[node]) for node in nodes]
    sizes = (size for size in range(1, len(nodes) // 2 + 1) if len(nodes) % size == 0)
    size = next((size for size in sizes if kinds[size:] == kinds[:-size]), len(nodes))
    parts = [nodes[start : start + size] for start in range(0, len(nodes), size)]
    inside = set(nodes)
    if all(any(not inside.issuperset(node.users) for node in part) for part in parts):
        return parts
    # Each feeds only the next. If that is all one child's work, the loop is around that child.
    workers = {scopes[node][depth + 1 : depth + 2] or node for node in parts[0]}
    has_layer = any(node.op == "call_module" for node in parts[0])
    return parts if has_layer and len(workers) > 1 else [nodes]


def _in_order(parts: list[list[fx.Node]], position: dict[fx.Node, int]) -> list[list[fx.Node]]:
    """The parts as nearly in the file's order as their dependencies allow."""
    index_of = {node: index for index, part in enumerate(parts) for node in part}
    later = [
        {index_of.get(user, index) for node in part for user in node.users} - {index}
        for index, part in enumerate(parts)
    ]
    waiting = Counter(index for indices in later for index in indices)
    ready = [(position[part[-1]], index) for index, part in enumerate(parts) if not waiting[index]]
    heapq.heapify(ready)
    found = []
    while ready:
        _, index = heapq.heappop(ready)
        found.append(parts[index])
        for other in later[index]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (position[parts[other][-1]], other))
    return found


def steps(nodes: list[fx.Node], scopes: Scopes, depth: int) -> list[Step]:
    """The steps of a block that lies `depth` blocks deep and has these nodes, in graph order."""
    groups: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in nodes:
        groups[scopes[node][depth : depth + 1] or node].append(node)
    parts = [call for part in _separate(groups) for call in _repeats(part, scopes, depth)]
    parts = _in_order(parts, {node: index for index, node in enumerate(nodes)})
    return [Step(next(iter(scopes[part[0]][depth:]), None), part) for part in parts]
