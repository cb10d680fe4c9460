"""Notice any change of a module but that of its weights' values, with no Python for each layer."""

import operator
from typing import Any

from torch import Tensor, nn

from onnx_fx._torch.modules import has_hooks, hook_tables

_FACTS = (Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype"))


class Snapshot:
    def __init__(self, root: nn.Module) -> None:
        self._modules = modules = list(root.modules())
        slots: list[tuple[dict[str, Any], str]] = []
        for module in modules:
            for members in module._modules, module._parameters, module._buffers:
                slots += [(members, name) for name in members]
            settings = ("forward", "training", "_digest", *getattr(module, "__constants__", ()))
            slots += [(vars(module), name) for name in settings]
        self._holders, self._names = zip(*slots)
        self._members = list(map(dict.get, self._holders, self._names))
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self.has_hooks = any(map(has_hooks, modules))
        self._facts = self._read()

    def _read(self) -> list[Any]:
        # The root's hooks include the global ones.
        of_modules = any(self._hooks), has_hooks(self._modules[0]), list(map(type, self._modules))
        return [*of_modules, *(list(map(fact, self._tensors)) for fact in _FACTS)]

    def holds(self, root: nn.Module) -> bool:
        if root is not self._modules[0]:
            return False
        members = map(dict.get, self._holders, self._names)
        return all(map(operator.is_, members, self._members)) and self._read() == self._facts
