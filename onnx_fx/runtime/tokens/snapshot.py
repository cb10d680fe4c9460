"""Notice any change of a module but that of its weights' values, with no Python for each layer."""

import operator
from typing import Any

from torch import Tensor, nn

from onnx_fx._torch.modules import has_hooks, hook_tables

_FACTS = (Tensor.data_ptr, Tensor.is_contiguous, operator.attrgetter("dtype"), Tensor.numel)


class Snapshot:
    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        slots: list[tuple[dict[str, Any], str]] = []
        for module in modules:
            for members in module._modules, module._parameters, module._buffers:
                slots += [(members, name) for name in members]
            settings = ("forward", "_digest", *getattr(module, "__constants__", ()))
            slots += [(vars(module), name) for name in settings]
        self._holders, self._names = zip(*slots)
        self._members = list(map(dict.get, self._holders, self._names))
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self.has_hooks = any(map(has_hooks, modules))
        self._facts = self._read()

    def _read(self) -> list[Any]:
        return [any(self._hooks), *(list(map(fact, self._tensors)) for fact in _FACTS)]

    def holds(self, root: nn.Module) -> bool:
        if has_hooks(root) and not self.has_hooks:  # a global one
            return False
        members = map(dict.get, self._holders, self._names)
        return all(map(operator.is_, members, self._members)) and self._read() == self._facts
