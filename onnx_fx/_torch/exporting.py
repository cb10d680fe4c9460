"""What `torch.export` and torch's writer of ONNX offer only privately."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from onnx_fx._torch.lookup import constant_result, for_export

_ONNX = "torch.onnx._internal.exporter"

Body = Callable[..., Any]


def cond(condition: Tensor, then: Body, otherwise: Body, operands: Sequence[Any]) -> Any:
    """The bare operator, which traces its branches without dynamo. So do the next two."""
    return for_export("torch._higher_order_ops.cond:cond_op")(condition, then, otherwise, operands)


def while_loop(goes_on: Body, step: Body, state: Sequence[Any], operands: Sequence[Any]) -> Any:
    operator = for_export("torch._higher_order_ops.while_loop:while_loop_op")
    return operator(goes_on, step, state, operands)


def scan(step: Body, state: list[Tensor], sequences: list[Tensor], operands: Sequence[Any]) -> Any:
    return for_export("torch._higher_order_ops.scan:scan_op")(step, state, sequences, operands)


@constant_result
def _import_scan() -> None:
    for_export("torch._higher_order_ops:scan")


def scan_closure(step: Body, state: list[Tensor], sequences: list[Tensor]) -> Any:
    """`scan` for a step that captures tensors, which dynamo finds."""
    _import_scan()
    from torch._higher_order_ops import scan

    return scan(step, state, sequences)


def shape_env(tensors: Sequence[Tensor] = ()) -> Any:
    """The symbols and guards of the running trace, or of the one that made these fake tensors."""
    return for_export("torch._guards:detect_fake_mode")(tensors).shape_env


@contextmanager
def on_trial() -> Iterator[None]:
    """A context whose calls leave no nodes, symbols or guards in the trace, and log no failure."""
    env, log = shape_env(), logging.getLogger("torch._subclasses.fake_tensor")
    # A module that raises stays on the tracer's stack.
    stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
    depth, was_disabled, log.disabled = len(stack), log.disabled, True
    try:
        with (
            disable_proxy_modes_tracing(),
            env.ignore_fresh_unbacked_symbols(),
            env.suppress_guards(),
        ):
            yield
    finally:
        log.disabled = was_disabled
        while len(stack) > depth:
            stack.popitem()


def with_weights(layer: nn.Module, weights: dict[str, Tensor]) -> AbstractContextManager[None]:
    """A context in which the layer computes with other tensors."""
    replace = for_export("torch.nn.utils.stateless:_reparametrize_module")
    return replace(layer, weights, tie_weights=True)


def evaluate(expression: Any, sizes: Mapping[Any, Any]) -> Any:
    """A sympy expression as a symbolic size, given one for each of its symbols."""
    analysis = for_export("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return for_export("torch.utils._sympy.interp:sympy_interp")(analysis, sizes, expression)


def first_symbol(size: torch.SymInt) -> Any:
    """The expression that a size began as, whatever the trace has found it equal to since."""
    return size.node._expr


def for_onnx(module: nn.Module, tensors: tuple[Tensor, ...], dynamic_shapes: Any) -> Any:
    """The program that `torch.onnx.export` would trace, but with sizes of 0 and 1 left free."""
    export = for_export(f"{_ONNX}._flags:set_onnx_exporting_flag")(torch.export.export)
    with for_export("torch.fx.experimental._config:patch")(backed_size_oblivious=True):
        return export(module, tensors, dynamic_shapes=dynamic_shapes, strict=False)


@cache
def _translations(opset: int) -> Any:
    from onnxscript import INT8, INT32, opset18

    def int_mm(a: INT8, b: INT8) -> INT32:
        return opset18.MatMulInteger(a, b)

    registry = for_export(f"{_ONNX}._registration:ONNXRegistry").from_torchlib(opset)
    registry.register_op(torch.ops.aten._int_mm.default, int_mm)  # which torchao's layers call
    return registry


def to_onnx(program: Any, opset: int) -> Any:
    """The program as an `onnx_ir.Model`, with no optimiser and no change of opset."""
    export = for_export(f"{_ONNX}._core:export")
    return export(program, registry=_translations(opset), optimize=False, verbose=False).model
