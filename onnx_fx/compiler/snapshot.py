"""What a graph reads from its module, and a test that this is unchanged, with no Python for each
layer. The values of weights may change freely, since programs read them at each call.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from onnx_fx._torch.guards import attributes_of, tensor_guard, version_reader
from onnx_fx._torch.modules import global_hook_tables, hook_tables
from onnx_fx.compiler.modes import is_plain
from onnx_fx.loops.interpreting import is_branch, is_loop
from onnx_fx.loops.layers import NAMESPACES
from onnx_fx.loops.operands import Layout, Packed


def kinds_of(tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    return tuple((x.dtype, x.shape, x.stride(), x.device, x.requires_grad) for x in tensors)


class Snapshot:
    def __init__(self, root: nn.Module, paths: Iterable[str], blocks: Iterable[str]) -> None:
        """The graph reads or calls what is at the paths, and has the blocks inlined."""
        self._root = root
        shared: list[dict[Any, Any]] = [*NAMESPACES, *global_hook_tables()]
        self._dicts = {id(x): x for x in shared}
        self._lists: list[list[Any]] = []
        self._modules: dict[int, nn.Module] = {}
        self._watch(root)
        for path in blocks:
            self._watch(self._reach(path))
        self.tensors: list[Tensor] = []
        # A layout of None is for what only Python can run or hold.
        self.layouts: dict[str, Layout | None] = {}
        self.controls: dict[str, nn.Module] = {}
        self.foreign: list[Any] = []
        for path in paths:
            self._add(path, self._reach(path))
        self.kinds = kinds_of(self.tensors)
        self.trains = any(x.requires_grad for x in self.tensors)
        self._distinct = list({id(x): x for x in self.tensors}.values())  # as a guard wants them
        self._guard = tensor_guard(self._distinct)
        self._layers, self._version_of = [*self._modules.values()], version_reader()
        self._classes = list(map(type, self._layers))
        bases = {base for kind in self._classes for base in kind.__mro__[:-1]}
        tables = [*self._dicts.values(), *map(attributes_of, bases)]
        # It is quicker to see that a dict is still empty.
        self._empty, self._filled = [x for x in tables if not x], [x for x in tables if x]
        self._versions = list(map(self._version_of, self._filled))
        self._copies = list(map(list, self._lists))

    def _watch(self, module: nn.Module) -> None:
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        own = [x for name, x in vars(module).items() if name[0] != "_" or "adapter" in name]
        tables = vars(module), module._modules, module._parameters, module._buffers
        tables += (*hook_tables(module), *(x for x in own if isinstance(x, dict)))  # type: ignore[assignment]
        self._dicts.update({id(table): table for table in tables})
        self._lists += [x for x in own if isinstance(x, list)]

    def _reach(self, path: str) -> Any:
        found: Any = self._root
        for name in path.split("."):
            if isinstance(found, nn.Module):
                self._watch(found)
            found = getattr(found, name)
        return found

    def _add(self, path: str, held: Any) -> None:
        if is_loop(held) or is_branch(held):
            self.controls[path] = held
        elif (
            (packed := Packed(held)).obstacle
            or packed.numbers
            or not all(map(is_plain, packed.tensors))
        ):
            self.layouts[path] = None
            self.foreign.append(held)
            # Its attributes may change at each call. Without its hooks it may be plain again.
            self._dicts.update(
                {id(x): x for x in hook_tables(held) if x} if isinstance(held, nn.Module) else {}
            )
            return
        else:
            self.layouts[path] = packed.layout
            self.tensors += packed.tensors
        for module in held.modules() if isinstance(held, nn.Module) else ():
            self._watch(module)

    def holds(self) -> bool:
        if (
            any(self._empty)
            or list(map(self._version_of, self._filled)) != self._versions
            or list(map(type, self._layers)) != self._classes
            or (self._lists and not self._has_same_lists())
        ):
            return False
        if self._guard(*self._distinct):
            return True
        # Only the mode may differ, as under `inference_mode`.
        if not all(map(is_plain, self.tensors)) or kinds_of(self.tensors) != self.kinds:
            return False
        self._guard = tensor_guard(self._distinct)
        return True

    def _has_same_lists(self) -> bool:
        try:
            return self._lists == self._copies
        except (RuntimeError, ValueError):  # a tensor in one has been replaced
            return False
