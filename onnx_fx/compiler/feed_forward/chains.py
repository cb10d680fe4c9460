"""Replace each product or convolution, with its epilogue, by one call."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import not_a_frame
from onnx_fx.common.subgraphs import Copier, Function, inputs_of
from onnx_fx.compiler.feed_forward.epilogues import BATCH_NORMS, Epilogue, epilogue_of
from onnx_fx.compiler.feed_forward.functions import attribute, form_of, may_mutate
from onnx_fx.compiler.feed_forward.heads import Head
from onnx_fx.library.epilogue import BYTES, Step

Finder = Callable[[nn.Module, fx.Node], Head | None]
# Whether a kernel may take these tensors. Without any, whether the call may use kernels at all.
Condition = Callable[..., bool]


def _tensors_of(step: Step, given: list[Any]) -> list[Any]:
    """Return the step's operands as the kernel takes them. None marks those that it cannot take."""
    if step.kind == "requantise":
        return [x if x.numel() == 1 and given[1].dtype == given[3].dtype else None for x in given]
    if step.kind != "batch_norm":
        return given
    (layer,) = given
    if type(layer) not in BATCH_NORMS or layer.training or has_hooks(layer) or layer.eps != step.a:
        return [None]
    return [layer.running_mean, layer.running_var, layer.weight, layer.bias]


def _stand_in(
    head: Head, after: Epilogue, chain: list[fx.Node], inputs: list[fx.Node], may_take: Condition
) -> Function:
    """Return a function of the inputs that calls a kernel if it may, and else runs the nodes."""
    original = not_a_frame(Copier(inputs).finish(chain, chain[-1]))
    steps, tensors_of, run = head.steps + after.steps, head.tensors, head.run
    options = json.dumps(steps if head.geometry is None else (head.geometry, steps))
    sources, remaining = tuple(map(inputs.index, head.sources)), map(inputs.index, after.operands)
    counts = [
        (step, 4 if step.kind == "requantise" else 1) for step in after.steps if step.has_operands
    ]
    operands = tuple((step, tuple(itertools.islice(remaining, n))) for step, n in counts)

    @not_a_frame
    def fused(*args: Any) -> Any:
        tensors = tensors_of(*[args[i] for i in sources]) if may_take() else None
        if tensors is not None:
            for step, positions in operands:
                tensors += _tensors_of(step, [args[i] for i in positions])
            floats = [x for x in tensors[1:] if getattr(x, "dtype", None) not in BYTES]
            y = run(options, steps, tensors) if may_take(tensors[0], *floats) else None
            if y is not None:
                return y
        return original(None, *args)

    return fused


def _fuse(
    root: nn.Module,
    nodes: list[fx.Node],
    known: dict[Any, Function],
    find: Finder,
    may_take: Condition,
) -> None:
    free = set(nodes)
    # Of two heads that a sum joins, the later one takes it, and nothing has to wait.
    heads = {node: find(root, node) for node in reversed(nodes)}
    for node, head in heads.items():
        if head is None or not free.issuperset([node, *head.before]):
            continue
        after = epilogue_of(root, node, free)
        chain = [*head.before, node, *after.nodes]
        inputs, last = inputs_of(chain), chain[-1]
        inputs += dict.fromkeys(x for x in head.sources if x not in inputs)
        if not all(isinstance(x, fx.Node) for x in inputs):
            continue
        layers = [type(attribute(root, x)) for x in inputs]
        places = [inputs.index(x) for x in head.sources]
        key = form_of(chain, inputs), repr((head.geometry, head.steps, after.steps, layers, places))
        if key not in known:
            known[key] = _stand_in(head, after, chain, inputs, may_take)
        last.op, last.target, last.meta["chain"] = "call_function", known[key], True
        last.args, last.kwargs = tuple(inputs), {}
        free -= set(chain)
        for inner in reversed(chain[:-1]):
            node.graph.erase_node(inner)


def fuse_chains(root: nn.Module, graph: fx.Graph, find: Finder, may_take: Condition) -> None:
    known: dict[Any, Function] = {}
    # A head runs where its epilogue ends, so it must not pass a change of what it reads.
    for mutates, run in itertools.groupby(list(graph.nodes), may_mutate):
        if not mutates:
            _fuse(root, list(run), known, find, may_take)
