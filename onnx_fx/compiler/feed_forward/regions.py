"""Have equal blocks compile once, as calls of one `nested_compile_region`.

Inside a region a graph break is an error, and so are tensors that share memory. Dynamo also guards
only on the layers of the call that it traces. So each call is checked first, and may run inline.
"""

import inspect
import itertools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx._torch.dynamo import traces_for_inductor
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modules import has_hooks
from onnx_fx.common.frames import not_a_frame
from onnx_fx.common.subgraphs import Copier, Function, inputs_of
from onnx_fx.compiler.feed_forward import calls
from onnx_fx.compiler.feed_forward.conditions import is_plain_mode
from onnx_fx.compiler.feed_forward.functions import (
    BREAKS,
    LAYERS,
    WITH_MODES,
    attribute,
    may_mutate,
)
from onnx_fx.compiler.feed_forward.repeats import Block, equal_blocks, returned_by
from onnx_fx.fallbacks import LOG

# The families of operators that read no tensor's values.
_FAMILIES = """
    activations arithmetic around_layers attention caching cast compounds convolution creation
    indexing linear_algebra logic normalisation padding pooling precision rearranging reductions
    shape sizes sliding unary quantisation.blockwise quantisation.integer quantisation.linear
    microsoft.attention microsoft.blocks microsoft.fused microsoft.grouped_attention
    microsoft.normalisation microsoft.rotary
""".split()  # noqa: SIM905
_MODULES = {"_operator", "builtins", "math", "torch", calls.__name__}
_MODULES |= {f"onnx_fx.ops.{family}" for family in _FAMILIES}
_NUMBERS = itertools.count()
_METHODS = ("__call__", "size", "to")


def _is_known(layer: Any) -> bool:
    return type(layer) in LAYERS or type(layer).__module__ == "onnx_fx.runtime.quantised"


def _description(value: Any) -> tuple[Any, ...] | None:
    """Return what the trace of a block depends on in something that it reads from the module."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if not _is_known(value):
        return None
    held = [*value.parameters(), *value.buffers()]
    return type(value), value.extra_repr(), *map(_description, held)


def _kind(root: nn.Module, node: fx.Node) -> Hashable:
    """Return what is equal for nodes at one place of equal blocks, or None if it may break."""
    if node.op == "call_method":
        may_break = node.target not in _METHODS
    else:
        is_known = getattr(node.target, "__module__", None) in _MODULES or "chain" in node.meta
        may_break = not is_known or node.target in BREAKS
    read = [_description(attribute(root, x)) for x in node.all_input_nodes if x.op == "get_attr"]
    # torch 2.13 cannot functionalise a custom operator that mutates its input inside a region.
    if may_break or None in read or node.kwargs.get("in_place"):
        return None
    return node.target, repr(fx.map_arg((node.args, node.kwargs), lambda _: 0)), *read


def _shared_count(tensors: list[Tensor], others: list[Tensor]) -> Tensor:
    """Return an empty tensor whose sizes count the repeated storages without and with `others`."""
    storages = [x.untyped_storage() for x in tensors + others]
    counts = [len(part) - len(set(map(id, part))) for part in (storages[: len(tensors)], storages)]
    return torch.empty([0, *counts], device="cpu")


# As an operator, it sees a trace's fake tensors, and dynamo sees its sizes. Inductor never sees it.
_LIBRARY = torch.library.Library("onnx_fx", "FRAGMENT")
_LIBRARY.define("shared_count(Tensor[] tensors, Tensor[] others) -> Tensor")
_LIBRARY.impl("shared_count", _shared_count, "CompositeImplicitAutograd")


@constant_result
def _takes_regions() -> bool:
    return traces_for_inductor() and is_plain_mode()


@constant_result
def _note(reason: str) -> bool:
    LOG.info("an equal block compiles on its own: %s", reason)
    return True


def _settings(layer: Any) -> list[Any]:
    names = () if isinstance(layer, nn.Linear) else getattr(type(layer), "__constants__", ())
    return [getattr(layer, name) for name in names]


def _held(layer: Any, kind: Any, settings: list[Any]) -> list[Tensor] | None:
    """Return the layer's tensors, or None if it has changed or does more than compute."""
    if type(layer) is not kind or has_hooks(layer) or _settings(layer) != settings:
        return None
    if kind in WITH_MODES and layer.training:
        return None
    return [x for x in (*layer._parameters.values(), *layer._buffers.values()) if x is not None]


def _as_region(function: Function) -> Function:
    def with_new_results(*args: Any) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in function(None, *args)])  # noqa: C409 (dynamo traces this)

    # Dynamo knows a region by its code, and by default raises at a ninth set of shapes.
    with_new_results.__code__ = with_new_results.__code__.replace(co_name=f"block_{next(_NUMBERS)}")
    mark: Any = torch.compiler.nested_compile_region
    return mark(with_new_results, max_reuse_entries=10**6)


def _stand_in(function: Function, values: list[Any], mutates: bool) -> Function:
    """`values` are what the first block reads from the module, and None for its other inputs."""
    region = _as_region(function)
    layers = [(i, type(x), _settings(x)) for i, x in enumerate(values) if isinstance(x, nn.Module)]

    @not_a_frame
    def block(*args: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and _takes_regions()):
            return function(None, *args)
        held: list[Tensor] = []
        for position, kind, settings in layers:
            tensors = _held(args[position], kind, settings)
            if tensors is None and _note("a layer was changed, has hooks, or is in training mode"):
                return function(None, *args)
            held += tensors or []
        given = [x for x in args if isinstance(x, Tensor)]
        if torch.is_grad_enabled() and any([x.requires_grad for x in held + given]):  # noqa: C419
            _note("it needs gradients")
            return function(None, *args)
        _, among_layers, among_all = torch.ops.onnx_fx.shared_count(held, given).shape
        if among_layers or (among_all and mutates):
            _note("its tensors share memory")
            return function(None, *args)
        return region(*[x.clone() if among_all and isinstance(x, Tensor) else x for x in args])

    return block


def _replace(block: Block, stand_in: Function, returned: list[int]) -> None:
    graph = block[0].graph
    with graph.inserting_before(block[-1].next):
        call = graph.call_function(stand_in, tuple(inputs_of(block)))
        call.meta["chain"] = True
        for index, position in enumerate(returned):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta = block[position].meta.copy()
            block[position].replace_all_uses_with(result, lambda user: user not in block)
    for node in reversed(block):
        graph.erase_node(node)


def are_reused() -> bool:
    """Whether dynamo traces a region once. torch 2.11 makes a graph for each call."""
    return "max_reuse_entries" in inspect.signature(torch.compiler.nested_compile_region).parameters


def share_equal_blocks(root: nn.Module, graph: fx.Graph) -> None:
    if not are_reused():
        LOG.info("equal blocks compile one by one: torch %s cannot reuse them", torch.__version__)
        return
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    for blocks in list(equal_blocks(nodes, [_kind(root, node) for node in nodes])):
        first, returned = blocks[0], returned_by(blocks)
        inputs = inputs_of(first)
        function = Copier(inputs).finish(first, tuple(first[i] for i in returned))
        values = [attribute(root, x) for x in inputs]
        stand_in = _stand_in(function, values, any(map(may_mutate, first)))
        for block in blocks:
            _replace(block, stand_in, returned)
