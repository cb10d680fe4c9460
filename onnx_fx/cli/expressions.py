"""One node as the Python expression that a person would write for it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from onnx_fx.cli.codegen import Code, CodeGenerator, is_name, path_to
from onnx_fx.pickles import name_of
from onnx_fx.runtime.torchscript.syntax import SYNTAX

# How tightly an expression binds. Operators below sums always get parentheses.
_OTHER, _SUM, _PRODUCT, ATOM = range(4)
_LEVELS: dict[Any, int] = {operator.add: _SUM, operator.sub: _SUM} | dict.fromkeys(
    (operator.mul, operator.truediv, operator.floordiv, operator.mod, torch.matmul), _PRODUCT
)
_METHODS = {torch.reshape: "reshape", torch.permute: "permute", torch.unsqueeze: "unsqueeze"}
_METHODS |= {torch.flip: "flip"}
# By stable name: operators that are one call of torch's, given that they have no other arguments.
_FUNCTIONS = {
    "onnx_fx::FusedGelu-1": ("nn.functional.gelu", {"approximate"}),
    "onnx_fx::FusedHardSwish-1": ("nn.functional.hardswish", set()),
    "onnx_fx::FusedSwish-1": ("nn.functional.silu", set()),
    "HardSwish-14": ("nn.functional.hardswish", set()),
}


@dataclass(frozen=True)
class Expression:
    """`callee(*items)`, or all of it in `callee` if `items` is None."""

    callee: str
    items: list[str] | None = None
    level: int = ATOM

    def __str__(self) -> str:
        return self.callee if self.items is None else f"{self.callee}({', '.join(self.items)})"


class Operand(Code):
    """Source that knows how tightly it binds."""

    level = ATOM

    @classmethod
    def of(cls, expression: Expression) -> "Operand":
        operand = cls(expression)
        operand.level = expression.level
        return operand


def _is_natural(value: Any, depth: int = 4) -> bool:
    """Whether the argument is a number that cannot be negative, by the way it is computed."""
    if not isinstance(value, fx.Node):
        return isinstance(value, int) and value >= 0
    if value.target in (operator.add, operator.mul) or name_of(value.target) == "divide":
        return depth > 0 and all(_is_natural(arg, depth - 1) for arg in value.args)
    return (value.op, value.target) == ("call_method", "size")


class Expressions:
    def __init__(self, codegen: CodeGenerator, owner: nn.Module, is_traced: bool) -> None:
        """`is_traced` says that the authors wrote torch code, in which a size of 0 means 0."""
        self._codegen, self._owner, self._is_traced = codegen, owner, is_traced

    def _bound(self, value: Any, level: int) -> str:
        """The value as an operand that must bind at least this tightly."""
        text = self._codegen.value(value)
        is_loose = getattr(value, "level", ATOM) < level or text[0] == "-"
        return f"({text})" if is_loose else text

    def _method(self, subject: Any, name: str, *args: Any, **kwargs: Any) -> Expression:
        callee = self._bound(subject, ATOM) + (f".{name}" if name != "__call__" else "")
        return Expression(callee, self._codegen.arguments(args, kwargs))

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if not isinstance(index, slice):
            return "..." if index is ... else self._codegen.value(index)
        bounds = index.start, index.stop, index.step
        parts = ["" if n is None else self._codegen.value(n) for n in bounds]
        return ":".join(parts if parts[2] else parts[:2])

    def _subscript(self, subject: Any, index: Any) -> Expression:
        return Expression(f"{self._bound(subject, ATOM)}[{self._index(index)}]")

    def _infix(self, function: Any, args: Any) -> Expression:
        level = _LEVELS.get(function, _OTHER)
        operands = [self._bound(x, level + i if level else ATOM) for i, x in enumerate(args)]
        return Expression(
            {torch.matmul: "{} @ {}"}.get(function, SYNTAX.get(function, "")).format(*operands),
            None,
            level,
        )

    def _permute(self, x: Any, order: list[int]) -> Expression:
        swapped = [axis for axis, source in enumerate(order) if axis != source]
        is_swap = len(swapped) == 2 and sorted(order) == list(range(len(order)))
        return (
            self._method(x, "transpose", *swapped)
            if is_swap
            else self._method(x, "permute", *order)
        )

    def _reshape(self, x: Any, shape: Any, allowzero: bool = False) -> Expression | None:
        if not isinstance(shape, list) or not (allowzero or (self._is_traced and 0 not in shape)):
            return None
        return self._method(x, "reshape", *shape or [[]])

    def _original(self, stable: str | None, args: Any, kwargs: Any) -> Expression | None:
        """The call of torch's that was exported as this operator, which also serves odder cases."""
        axis = kwargs.get("axis")
        if stable == "Softmax-13" and axis is not None:
            return self._method(args[0], "softmax", axis)
        if stable == "Concat-1" and axis is not None:
            return Expression("torch.cat", self._codegen.arguments([args[0], axis], {}))
        if stable == "Split-1" and axis is not None and isinstance(args[-1], list):
            return self._method(args[0], "split", args[-1], axis)
        if stable == "Squeeze-1" and isinstance(args[-1], list) and len(args[-1]) == 1:
            return self._method(args[0], "squeeze", *args[-1])
        return self._method(args[0], "isnan") if stable == "IsNaN-9" else None

    def _plain(self, node: fx.Node, args: Any, kwargs: Any) -> Expression | None:
        """The call of a method or the syntax that means the same as the function, if any does."""
        target, stable = node.target, name_of(node.target)
        if target is torch.permute and args[1]:
            return self._permute(*args)
        if target in _METHODS and args[1] != []:
            others = args[1] if isinstance(args[1], list) else args[1:]
            return self._method(args[0], _METHODS[target], *others)  # type: ignore[index]
        if target is torch.select and type(args[1]) is int and 0 <= args[1] < 4:
            return self._subscript(
                args[0], (*[slice(None)] * args[1], args[2]) if args[1] else args[2]
            )
        if target is torch.matmul:
            return self._infix(target, args)
        if stable == "divide" and all(map(_is_natural, node.args)):
            return self._infix(operator.floordiv, args)
        if stable == "Reshape-1":
            return self._reshape(*args, **kwargs)
        if target is torch.neg:
            return Expression(f"-{self._bound(args[0], ATOM)}", None, _OTHER)
        if self._is_traced and (original := self._original(stable, args, kwargs)):
            return original
        callee, options = _FUNCTIONS.get(stable or "", ("", set()))
        if callee and len(args) == 1 and options.issuperset(kwargs):
            return Expression(callee, self._codegen.arguments(args, kwargs))
        return None

    def of(self, node: fx.Node, refer: Callable[[fx.Node], Code]) -> Expression:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), refer)
        target = node.target
        if node.op == "call_module":
            return Expression(
                path_to(self._owner, str(target)), self._codegen.arguments(args, kwargs)
            )
        if node.op == "call_method":
            return self._method(args[0], str(target), *args[1:], **kwargs)
        if target is operator.getitem:
            return self._subscript(*args)
        if target is getattr and len(args) == 2 and is_name(str(args[1])):
            return Expression(f"{self._bound(args[0], ATOM)}.{args[1]}")
        if target in SYNTAX and getattr(target, "__module__", "") == "_operator":
            return self._infix(target, args)
        plain = self._plain(node, args, kwargs)
        return plain or Expression(
            self._codegen.function(target), self._codegen.arguments(args, kwargs)
        )
