"""The module that `load` returns."""

import importlib
import itertools
import operator
from typing import Any, ClassVar, Self

import torch
from torch import fx, nn

from onnx_fx._torch.dynamo import eval_frame_callback
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import may_be_fx_tracing
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.compiler.entry import Entry
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime import torchscript
from onnx_fx.runtime.block import ROOT, may_bypass_forward
from onnx_fx.runtime.constants import Change, for_model
from onnx_fx.runtime.failures import raise_with_place
from onnx_fx.runtime.generated import Generated
from onnx_fx.runtime.jit_trace import nothing_frozen
from onnx_fx.runtime.migration import KeyChanges
from onnx_fx.runtime.separation import Separation
from onnx_fx.runtime.signature import Port, bind, has_strings, in_order, other_keywords
from onnx_fx.runtime.strings import revealed
from onnx_fx.runtime.variants import call_variant
from onnx_fx.tracing.dynamo.partitioning import forward_to_compile

_VERSIONS = itertools.count()


@pickled_as("OnnxModule")
class OnnxModule(Generated):
    """An ONNX model. It owns all weights and layers, those that its bodies use too."""

    __jit_unused_properties__ = [
        *Generated.__jit_unused_properties__,
        "input_names",
        "output_names",
    ]

    _key_changes: KeyChanges | Separation = KeyChanges({}, ())
    _entry: Entry
    _version_of_graph: ClassVar[int]

    def __init__(
        self,
        graph: fx.Graph,
        owned: nn.Module,
        inputs: tuple[Port, ...],
        outputs: tuple[Port, ...],
        fixed_buffers: tuple[str, ...] = (),
    ) -> None:
        """The buffers with the keys in `fixed_buffers` keep their dtype."""
        super().__init__(graph, owned, "OnnxModule")
        self._inputs = inputs
        self._outputs = outputs
        self._fixed_buffers = fixed_buffers

    @property
    def input_names(self) -> list[str]:
        """The ONNX names of the inputs, in order."""
        return [port.name for port in self._inputs]

    @property
    def output_names(self) -> list[str]:
        """The ONNX names of the outputs, in order."""
        return [port.name for port in self._outputs]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        self._key_changes.migrate(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        vars(self).pop("_variants", None)  # see overriding.py
        self._entry.release()
        return super()._apply(for_model(self, fn), recurse)

    def recompile(self) -> Any:
        code = super().recompile()
        self._entry = Entry(self)
        # Like `forward`, these belong to the class that fx makes for this one instance.
        kind: Any = type(self)
        kind._version_of_graph = next(_VERSIONS)
        kind._forward_to_compile = forward_to_compile(self.graph)
        return code

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = super().__deepcopy__(memo)
        for block in new.modules():  # some may have been copied before this module was
            if vars(block).get(ROOT) is self:
                vars(block)[ROOT] = new
        return new

    def __prepare_scriptable__(self) -> "OnnxModule":
        torchscript.prepare(self, self._inputs)
        return self

    def _slow_forward(self, *values: Any) -> Any:
        with nothing_frozen():
            return super()._slow_forward(*values)

    @not_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_untraced = not (kwargs or torch.compiler.is_dynamo_compiling())
        if is_untraced and (answer := self._entry.repeat(eval_frame_callback(), args)):
            return answer.results
        if kwargs and other_keywords(self._inputs, kwargs):
            return self._call_impl(*args, **kwargs)
        # Here, since nn.Module could not pass on an input that is named `self`.
        is_complete = not kwargs and len(args) == len(self._inputs)
        values = args if is_complete else in_order(self._inputs, args, kwargs)
        if not torch.compiler.is_dynamo_compiling() and may_be_fx_tracing():
            # Operators look at their operands, so to `symbolic_trace` the model is one call.
            leaves: list[Any] = []
            fx.node.map_aggregate(values, leaves.append)
            for proxy in [leaf for leaf in leaves if isinstance(leaf, fx.Proxy)]:
                tracer: Any = proxy.tracer
                return tracer.create_proxy("call_module", tracer.path_of_module(self), values, {})
        return nn.Module.__call__(self, *values)

    # Dynamo enters a GraphModule here and not at `__call__`, and so does `module.compile()`.
    @not_a_frame
    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and other_keywords(self._inputs, kwargs):
            return call_variant(self, self._inputs, args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            results = self._trace(bind(self, self._inputs, args, kwargs))
        else:
            callback = eval_frame_callback()
            if callback and not kwargs and (answer := self._entry.repeat(callback, args)):
                return answer.results
            values = bind(self, self._inputs, args, kwargs)
            is_as_given = len(args) == len(values) and all(map(operator.is_, args, values))
            results = self._run(values, callback, is_as_given)
        return revealed(results) if has_strings(self._outputs) else results

    # A method, since in torch 2.11 a function with a constant result cannot take a module.
    @constant_result
    @eager_frame
    def _prepare_variant(self, names: tuple[str, ...], training: bool) -> str:
        """Ready a variant, and return its key. Dynamo runs this once, when it traces."""
        # By name, since it builds on all stages of loading.
        return importlib.import_module("onnx_fx.frontend.overriding").prepare(self, names, training)

    @constant_result
    @eager_frame
    def _as_operator(self, _version: int) -> Any:
        """Dynamo runs this once, when it traces. It guards on the version of the graph."""
        from onnx_fx.tracing.dynamo.model import describe  # which imports dynamo

        return describe(self._entry)

    @not_a_frame
    def _trace(self, values: list[Any]) -> Any:
        from onnx_fx.tracing.dynamo.model import trace_model

        if not may_bypass_forward(self):
            return nn.Module._call_impl(self, *values)
        description = self._as_operator(type(self)._version_of_graph)
        results = None if description is None else trace_model(self, description, values)
        return self._forward_to_compile(*values) if results is None else results[0]  # type: ignore[operator]

    @not_a_frame
    def _run(self, values: list[Any], callback: Any, is_as_given: bool) -> Any:
        """The callback is None in eager mode. Otherwise this is between two of dynamo's graphs."""
        try:
            if callback is None or not may_bypass_forward(self):
                return nn.Module._call_impl(self, *values)
            answer = self._entry.run(callback, values, is_as_given)
            return self._forward_to_compile(*values) if answer is None else answer.results  # type: ignore[operator]
        except Exception as error:
            raise_with_place(error, self._inputs, values)
            raise
