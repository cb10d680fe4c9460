"""The routes of a loop in eager mode."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn

from onnx_fx._torch.modes import is_autocast_enabled
from onnx_fx._torch.modules import has_hooks
from onnx_fx.compiler.routes import Recorder, Route, place_of, suspecting
from onnx_fx.fallbacks import Refused
from onnx_fx.loops import identity
from onnx_fx.loops.hoisting.plan import Plan, plan_for
from onnx_fx.loops.layers import is_pure_layer
from onnx_fx.loops.operands import FlatLayer
from onnx_fx.loops.purity import why_impure
from onnx_fx.loops.reference import results_of, run_as_written, steps_of
from onnx_fx.loops.spec import LoopCall, Values

# Fewer steps do not repay the hoisting.
MIN_HOISTED_STEPS = 16

HOOKS = "the body has hooks"

_RECORDERS: WeakKeyDictionary[nn.Module, Recorder] = WeakKeyDictionary()
_IMPURITIES: WeakKeyDictionary[nn.Module, tuple[tuple[str, ...], str | None]] = WeakKeyDictionary()


def recorder_of(body: fx.GraphModule) -> Recorder:
    return _RECORDERS.get(body) or _RECORDERS.setdefault(body, Recorder(place_of(body)))


def _impurity(body: fx.GraphModule) -> str | None:
    digests = identity.digests(body)
    if _IMPURITIES.get(body, [None])[0] != digests:
        _IMPURITIES[body] = digests, why_impure(body)
    return _IMPURITIES[body][1]


def plan_that_applies(body: fx.GraphModule, call: LoopCall) -> Plan:
    """Raises `Refused` if somebody could notice that work is moved or done early."""
    layers = [x.module if isinstance(x, FlatLayer) else x for x in call.captured]
    if any(map(has_hooks, body.modules())):
        raise Refused(HOOKS)
    if not all(is_pure_layer(layer) for layer in layers if isinstance(layer, nn.Module)):
        raise Refused("a layer has hooks, was replaced, or is training Dropout or BatchNorm")
    if not all(isinstance(value, Tensor) for value in call.state):
        raise Refused("it carries a sequence, an optional or strings")
    if is_autocast_enabled():
        raise Refused("autocast is on")
    if reason := _impurity(body):
        raise Refused(reason)
    return plan_for(body, call)


def rearranged(
    body: fx.GraphModule, call: LoopCall, stacks_sequences: bool
) -> Callable[[], Values]:
    def run() -> Values:
        count = steps_of(call).stop
        if count < MIN_HOISTED_STEPS:
            raise Refused(f"it makes fewer than {MIN_HOISTED_STEPS} steps")
        plan = plan_that_applies(body, call)
        with suspecting():
            return results_of(call, plan.run(call, count), stacks_sequences)

    return run


def run_eagerly(body: fx.GraphModule, call: LoopCall, stacks_sequences: bool = False) -> Values:
    faster = [(Route.REARRANGED, rearranged(body, call, stacks_sequences))]
    return recorder_of(body).first_of(faster, lambda: run_as_written(body, call, stacks_sequences))
