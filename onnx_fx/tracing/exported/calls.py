"""What `torch.export` sees of a loop or a branch.

In strict mode dynamo notes one call, which the exporter then traces as in non-strict mode.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from onnx_fx._torch.exporting import shape_env
from onnx_fx._torch.modules import has_hooks
from onnx_fx.errors import UnsupportedError
from onnx_fx.loops import identity
from onnx_fx.loops.operands import Layout, Packed, unpack
from onnx_fx.loops.spec import Values
from onnx_fx.tracing.exported.branches import branch
from onnx_fx.tracing.exported.loops import loop

_SITES: list[tuple[tuple[tuple[str, ...], ...], Layout]] = []


@torch.compiler.assume_constant_result
def _site(bodies: tuple[tuple[str, ...], ...], layout: Layout) -> int:
    if (bodies, layout) not in _SITES:
        _SITES.append((bodies, layout))
    return _SITES.index((bodies, layout))


def _run(bodies: list[fx.GraphModule], condition: Any, args: Values) -> Values:
    if len(bodies) == 2:
        return branch(bodies, condition, *args)
    return loop(bodies[0], args[0], condition, *args[1:])


@torch.compiler.allow_in_graph
def _run_packed(site: int, condition: Any, tensors: list[Tensor], numbers: list[int]) -> Values:
    digests, layout = _SITES[site]
    results = _run(list(map(identity.find, digests)), condition, unpack(layout, tensors, numbers))
    if get_proxy_mode() is None:
        # Dynamo asks for shapes, and wants no new symbols but those that the results show.
        pending = shape_env(tensors).pending_fresh_unbacked_symbols
        shown = free_unbacked_symbols(results)
        pending[:] = [symbol for symbol in pending if symbol in shown]
    return results


def export_control(bodies: list[fx.GraphModule], condition: Any, args: Values) -> Values:
    """`condition` chooses one of two branches, or says whether a loop starts."""
    if not torch.compiler.is_dynamo_compiling():
        return _run(bodies, condition, args)
    packed = Packed(args)
    watched = any([has_hooks(module) for body in bodies for module in body.modules()])  # noqa: C419
    if watched or packed.obstacle:
        raise UnsupportedError("a body with hooks or replaced layers needs strict=False to export")
    site = _site(tuple([identity.digests(body) for body in bodies]), packed.layout)  # noqa: C409
    return _run_packed(site, condition, packed.tensors, packed.numbers)
