"""The module that `load` returns."""

import importlib
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import fx, nn

from onnx_fx._torch.dynamo import eval_frame_callback
from onnx_fx._torch.lookup import constant_result
from onnx_fx._torch.modes import may_be_fx_tracing
from onnx_fx.common.frames import eager_frame, not_a_frame
from onnx_fx.compiler.feed_forward.eager import EagerRoute
from onnx_fx.compiler.feed_forward.forward import forward_to_compile
from onnx_fx.compiler.replay import Replay
from onnx_fx.compiler.whole_model import NOT_TAKEN, WholeModel, may_skip_dynamo
from onnx_fx.pickles import pickled_as
from onnx_fx.runtime import torchscript
from onnx_fx.runtime.block import ROOT, may_bypass_forward
from onnx_fx.runtime.constants import Change, for_model
from onnx_fx.runtime.failures import raise_with_place
from onnx_fx.runtime.generated import Generated
from onnx_fx.runtime.inlining import Assumptions, inlined, still_hold
from onnx_fx.runtime.jit_trace import nothing_frozen
from onnx_fx.runtime.migration import KeyChanges
from onnx_fx.runtime.separation import Separation
from onnx_fx.runtime.signature import Port, bind, has_strings, in_order, other_keywords
from onnx_fx.runtime.strings import revealed
from onnx_fx.runtime.tokens import TokenRoute
from onnx_fx.runtime.variants import call_variant


@pickled_as("OnnxModule")
class OnnxModule(Generated):
    """An ONNX model. It owns all weights and layers, those that its bodies use too."""

    __jit_unused_properties__ = [
        *Generated.__jit_unused_properties__,
        "input_names",
        "output_names",
    ]

    _key_changes: KeyChanges | Separation = KeyChanges({}, ())
    _assumptions: ClassVar[Assumptions]
    _eager_route: ClassVar[EagerRoute]
    _replay: ClassVar[Replay]
    _token_route: ClassVar[TokenRoute]
    _whole_model: ClassVar[WholeModel]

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
        self._replay.forget()
        return super()._apply(for_model(self, fn), recurse)

    def recompile(self) -> Any:
        code = super().recompile()
        # Like `forward`, it belongs to the class that fx makes for this one instance.
        kind: Any = type(self)
        graph, kind._assumptions = inlined(self)
        kind._eager_route = EagerRoute(graph)
        kind._replay = Replay(graph, partial(still_hold, assumptions=kind._assumptions))
        kind._token_route = TokenRoute(graph, kind._assumptions)
        kind._forward_to_compile = forward_to_compile(self, graph)
        kind._whole_model = WholeModel(self, graph)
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
        if kwargs and other_keywords(self._inputs, kwargs):
            return self._call_impl(*args, **kwargs)
        # Here, since nn.Module could not pass on an input that is named `self`.
        values = in_order(self._inputs, args, kwargs)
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
        values = bind(self, self._inputs, args, kwargs)
        results = self._run(values)
        return revealed(results) if has_strings(self._outputs) else results

    # A method, since in torch 2.11 a function with a constant result cannot take a module.
    @constant_result
    @eager_frame
    def _prepare_variant(self, names: tuple[str, ...], training: bool) -> str:
        """Ready a variant, and return its key. Dynamo runs this once, when it traces."""
        # By name, since it builds on all stages of loading.
        return importlib.import_module("onnx_fx.frontend.overriding").prepare(self, names, training)

    @not_a_frame
    def _run(self, values: list[Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._call_forward(values, True)
        try:
            callback = eval_frame_callback()
            if callback and (token := self._token_route.run(self, values, callback)):
                return token[0]
            if inferred := self._infer(values, callback):
                return inferred[0]
            return self._call_forward(values, callback)
        except Exception as error:
            raise_with_place(error, self._inputs, values)
            raise

    @eager_frame
    def _infer(self, values: list[Any], callback: Any) -> tuple[Any] | None:
        """The results of a convolutional network in a tuple, or None for the usual route."""
        function = self._eager_route.function_for(self, values)
        if not function or not may_bypass_forward(self):
            return None
        if callback and not may_skip_dynamo(callback):
            return None
        try:
            results = self._replay.run(self, function, values, "compiled" if callback else "eager")
            if results or callback or not still_hold(self, self._assumptions):
                return results
            return (function(self, *values),)
        except Exception as error:
            failure = error
        # If the call is at fault, this raises the error of its node.
        results = (nn.Module._call_impl(self, *values),)
        self._eager_route.give_up(failure)
        return results

    @not_a_frame
    def _call_forward(self, values: list[Any], compiler: Any) -> Any:
        """`compiler` is True while dynamo traces, and its callback between two of its graphs."""
        if compiler and may_bypass_forward(self) and still_hold(self, self._assumptions):
            if compiler is not True:
                results = self._whole_model.run(compiler, values)
                if results is not NOT_TAKEN:
                    return results
            return self._forward_to_compile(*values)  # type: ignore[operator]
        return nn.Module._call_impl(self, *values)
