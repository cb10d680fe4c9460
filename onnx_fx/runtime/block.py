"""The authors' blocks, as modules that are called."""

import hashlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import fx, nn

from onnx_fx._torch.dynamo import can_skip_frames, eval_frame_callback
from onnx_fx._torch.modes import is_exporting
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.compiler.inlining import runs_its_graph
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime.constants import Change, for_model
from onnx_fx.runtime.generated import Body, Generated
from onnx_fx.tracing.dynamo.partitioning import forward_to_compile

# The attribute through which a block reaches what it uses but does not own, such as a tied weight.
ROOT = "_root"


@eager_frame
def may_bypass_forward(module: nn.Module) -> bool:
    return not is_exporting() and runs_its_graph(module) and can_skip_frames()


@not_a_frame
def _forward_in_form(self: "Block", *args: Any, form: int = 0) -> Any:
    return self._forwards[form](self, *args)


@pickled_as("Block")
class Block(Generated):
    """One of the authors' modules. It takes its main input first, and returns one result bare.

    The exporter may have traced several calls of it, and got another graph each time. `graph` is
    the first of these forms, and the keyword `form` chooses among them.
    """

    _other_forms: tuple[Body, ...] = ()
    _fixed_buffers: tuple[str, ...] = ()
    _forwards: tuple[Any, ...]

    def __init__(self, graphs: list[fx.Graph], owned: nn.Module) -> None:
        super().__init__(graphs[0], owned, type(self).__mro__[1].__name__)
        if graphs[1:]:
            self._other_forms = tuple(Body(graph, nn.Module(), "Body") for graph in graphs[1:])
            self.recompile()

    def _forms(self) -> list[Generated]:
        """The holders of the graphs. All targets are relative to this block."""
        return [self, *self._other_forms]

    def _generated_forwards(self) -> list[tuple[Generated, Any]]:
        return list(zip(self._forms(), self._forwards))

    def recompile(self) -> Any:
        code = super().recompile()
        if not self.graph.nodes:  # as it is twice while fx makes the module
            return code
        # Like `forward`, these belong to the class that fx makes for this one instance.
        kind: Any = type(self)
        kind._forwards = tuple(type(form).forward for form in self._forms())
        kind._forward_to_compile = forward_to_compile(self.graph)
        if self._other_forms:
            kind.forward = kind._generated_forward = _forward_in_form
        self._digest = hashlib.sha256(
            "".join(form.code for form in self._forms()).encode()
        ).hexdigest()
        return code

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A block that is copied without its model goes on using that model's tied weights."""
        root = vars(self).get(ROOT)
        if root is None or id(root) in memo:
            return super().__deepcopy__(memo)
        memo[id(root)] = root
        try:
            return super().__deepcopy__(memo)
        finally:
            del memo[id(root)]

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        return super()._apply(for_model(self, fn), recurse)

    @not_a_frame
    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiled = torch.compiler.is_dynamo_compiling() or bool(eval_frame_callback())
        if is_compiled and not kwargs and may_bypass_forward(self):
            return self._forward_to_compile(*args)  # type: ignore[operator]
        return nn.Module._call_impl(self, *args, **kwargs)


@pickled_as("BlockList")
class BlockList(Block):
    """A block whose children are numbered, as those of an `nn.Sequential` are.

    A number is missing where the file has no trace of the child, as of a Dropout.
    """

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._modules if name.isdigit())

    def _key(self, index: int) -> str:
        numbers = self._numbers()
        number = index + numbers[-1] + 1 if index < 0 else index
        if number not in numbers:
            raise IndexError(f"there is no child {index}; the children are {numbers}")
        return str(number)

    def __len__(self) -> int:
        return len(self._numbers())

    def __iter__(self) -> Iterator[nn.Module]:
        return (self[number] for number in self._numbers())

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index] if isinstance(index, slice) else self._modules[self._key(index)]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, self._key(index), module)
