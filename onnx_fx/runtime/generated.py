"""The base of every module whose `forward` fx generates."""

import copy
from typing import Any, Self

from torch import fx, nn

from onnx_fx.loops import identity
from onnx_fx.pickles import name_of, pickled_as, reduced
from onnx_fx.runtime.containers import check_replacement
from onnx_fx.runtime.graph_records import from_records, to_records
from onnx_fx.runtime.printing import folded

# The graph, and what `recompile` derives from it.
_DERIVED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_entry")
_MAX_PRINTED_LINES = 40


class Generated(fx.GraphModule):
    __jit_ignored_attributes__ = [
        *_DERIVED,
        *("meta", "_inputs", "_outputs", "_origin", "_key_changes", "_root", "_other_forms"),
    ]

    def __init__(self, graph: fx.Graph, owned: nn.Module, class_name: str) -> None:
        """Adopts the children, parameters and buffers of `owned` as they are, in their order."""
        super().__init__(nn.Module(), fx.Graph(), class_name)
        self._modules.update(owned._modules)
        self._parameters.update(owned._parameters)
        self._buffers.update(owned._buffers)
        self._non_persistent_buffers_set.update(owned._non_persistent_buffers_set)
        self._set_first_graph(graph)

    def _set_first_graph(self, graph: fx.Graph) -> None:
        """fx would compile all children again, also those that are not yet unpickled."""
        vars(self)["_recompile_submodules"] = list
        self.graph = graph
        del vars(self)["_recompile_submodules"]

    def recompile(self) -> Any:
        code = super().recompile()
        # fx's wrapper prints to stderr on errors, drops their traceback and slows every call.
        del type(self).__call__
        type(self)._generated_forward = type(self).forward  # type: ignore[attr-defined]
        return code

    def _generated_forwards(self) -> list[tuple["Generated", Any]]:
        """The functions that fx wrote for this module, each with the holder of its graph."""
        return [(self, type(self).forward)]

    def __setattr__(self, name: str, value: Any) -> None:
        check_replacement(self, name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        check_replacement(self, name, module)
        super().add_module(name, module)

    def __repr__(self) -> str:
        return folded(self)

    def __str__(self) -> str:
        code = self.code.strip()
        is_short = code.count("\n") < _MAX_PRINTED_LINES
        return f"{self!r}\n\n{code if is_short else '# Its forward is in `.code`.'}"

    # fx's own copies and pickles drop the subclass, hooks, attributes and unused children.

    def _state(self) -> dict[str, Any]:
        # `module.compile()` binds its result to this instance.
        dropped = (*_DERIVED, "_compiled_call_impl", "_variants")
        return {key: value for key, value in vars(self).items() if key not in dropped}

    def _restore(self, state: dict[str, Any], graph: fx.Graph, class_name: str) -> None:
        Generated.__init__(self, fx.Graph(), nn.Module(), class_name)
        nn.Module.__setstate__(self, state)
        self._set_first_graph(graph)

    def __copy__(self) -> Self:
        """It shares layers and weights, but replacing one of them leaves the other module alone."""
        new, state = self.__new__(type(self)), self._state()
        state |= {
            key: value.copy() for key, value in state.items() if isinstance(value, dict | set)
        }
        new._restore(state, copy.deepcopy(self.graph), type(self).__name__)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = self.__new__(type(self))
        state = copy.deepcopy(self._state(), memo)
        new._restore(state, copy.deepcopy(self.graph), type(self).__name__)
        for parameter in self.parameters():
            if type(parameter) is nn.Parameter:  # whose own deepcopy drops attributes
                vars(memo[id(parameter)]).update(copy.deepcopy(vars(parameter), memo))
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        self.__getstate__()  # raises if torch has parametrized the module, as for any other
        kind = next(kind for kind in type(self).__mro__ if name_of(kind))
        return reduced(kind, self._state() | {"graph": to_records(self.graph)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state, from_records(state.pop("graph")), type(self).__mro__[1].__name__)


@pickled_as("Body")
class Body(Generated):
    """A branch or a loop body. It has no weights: its caller passes them, and layers too."""

    def recompile(self) -> Any:
        code = super().recompile()
        self.digest = identity.enrol(self)
        return code
