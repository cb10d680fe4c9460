"""Which stored tensors look like weights, and so have keys.

Checkpoints rely on this rule, so it may not change. `fixed.py` has the last word on what trains.
"""

import enum
import re
from collections.abc import Collection

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.errors import InputError
from onnx_fx.frontend.layers import flow, naming
from onnx_fx.frontend.layers.stored import Stored
from onnx_fx.frontend.rewrite.editing import made_by
from onnx_fx.ops.registry import is_fixed, is_standard

# The inputs that configure an operator. By name alone, so that they hold in every domain.
_SETTINGS: dict[str, Collection[int]] = {
    "Attention": (3,),
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "Dropout": (1,),
    "MelWeightMatrix": (3, 4),
    "Mod": (1,),
    "NegativeLogLikelihoodLoss": (2,),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "SoftmaxCrossEntropyLoss": (2,),
    "Sqrt": (0,),  # a variance
    "STFT": (2,),
    "Upsample": (1,),
}
_SETTING_NAME = re.compile(
    r"(^|[._/])(mask|eps|epsilon|buffer|inv_freq|(cos|sin)_cached?"
    r"|(running|moving)_(mean|var|variance))$"
)
_WEIGHT_NAME = re.compile(r"(^|[._/])(w|weights?|kernel|gamma|w_\d)$", re.IGNORECASE)
_BIAS_NAME = re.compile(r"(^|[._/])(bias|b_\d)$")
_MASKED = -1e4


class Kind(enum.Enum):
    SETTING = "never trains"
    PATTERN = "a scalar, a fill or zeros and ones: trains only in some places of a layer"
    WEIGHT = "trains"


def _statistics(node: ir.Node, static: set[ir.Value]) -> list[ir.Value | None]:
    """The mean and deviation in `(x - mean) / deviation`."""
    if is_standard(node, "Div") and node.inputs[1] in static:
        centred = made_by(node.inputs[0], "Sub")
        if centred is not None and centred.inputs[1] in static:
            return [centred.inputs[1], node.inputs[1]]
    return []


def _setting_inputs(node: ir.Node, static: set[ir.Value]) -> list[ir.Value | None]:
    if node.domain not in ("", graphs.MICROSOFT, graphs.INTERNAL):
        return []
    if is_standard(node, "Cast") and node.outputs[0].dtype not in (None, *dtypes.FLOATS):
        return list(node.inputs)  # a size or a count
    listed = [graphs.input_at(node, index) for index in _SETTINGS.get(node.op_type, ())]
    listed += [value for index, value in enumerate(node.inputs) if is_fixed(node, index)]
    return listed + _statistics(node, static)


def _settings(graph: ir.Graph) -> set[ir.Value]:
    """What operators take as settings, and the constants that those are made from."""
    static = flow.static_values(graph)
    pending = [value for node in graphs.all_nodes(graph) for value in _setting_inputs(node, static)]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in found or value not in static:
            continue
        found.add(value)
        node = value.producer()
        # A norm or a size of a weight says nothing against the weight.
        if node and not node.op_type.startswith(("Reduce", "MatMul", "Gemm", *flow.SHAPE_READERS)):
            pending.extend(node.inputs[:1] if node.op_type == "CastLike" else node.inputs)
    return found


def levels(stored: Stored) -> set[float] | None:
    """The tensor's distinct values, if it has two at most."""
    found: set[float] = set()
    for block in stored.blocks():
        low, high = block.aminmax()
        found |= {low.item(), high.item()}
        if len(found) > 2 or not ((block == low) | (block == high)).all():
            return None
    return found


def _is_additive_mask(stored: Stored, values: set[float] | None) -> bool:
    if values is not None:
        return min(values) <= _MASKED or max(values) == float("inf")
    ranges = (block.aminmax() for block in stored.blocks())
    return not all(low.item() > -1e9 and high.isfinite() for low, high in ranges)


def _can_train(stored: Stored) -> bool:
    return stored.has_place and stored.tensor.dtype in dtypes.FLOATS and stored.tensor.size > 0


class Rule:
    def __init__(
        self, graph: ir.Graph, stored: dict[ir.Value, Stored], trainable: Collection[str]
    ) -> None:
        self._settings = _settings(graph)
        self._reached = flow.reached_by_gradients(graph)
        self._states = {v for node in graphs.all_nodes(graph) for v in flow.initial_states(node)}
        self._kinds: dict[Stored, Kind] = {}
        floats = {value: item for value, item in stored.items() if _can_train(item)}
        if isinstance(trainable, str):
            raise InputError(f"trainable takes a list of names: trainable=[{trainable!r}]")
        wanted = set(trainable)
        if missing := wanted - {value.name for value in floats}:
            raise InputError(
                f"trainable names {min(missing)!r}, but the model reads no stored float tensor "
                "of that name"
            )
        self._chosen = {item for value, item in floats.items() if value.name in wanted}

    def kind(self, stored: Stored) -> Kind:
        if stored not in self._kinds:
            self._kinds[stored] = self._judge(stored)
        return self._kinds[stored]

    def is_chosen(self, stored: Stored) -> bool:
        """Whether the user named the tensor in `trainable`."""
        return stored in self._chosen

    def could_train(self, stored: Stored) -> bool:
        """Whether a gradient reaches the tensor, and it is neither a mask nor a quantiser's."""
        if not _can_train(stored) or self._reached.isdisjoint(stored.values):
            return False
        if any(is_fixed(*use) for value in stored.values for use in value.uses()):
            return False
        return not (_SETTING_NAME.search(stored.name) or _is_additive_mask(stored, levels(stored)))

    def looks_like_weight(self, stored: Stored) -> bool:
        """Whether a tensor that no layer holds has a key as a weight."""
        gets_gradient = not self._reached.isdisjoint(stored.values)
        is_wanted = gets_gradient or stored in self._chosen or naming.is_dotted(stored.name)
        return is_wanted and self.kind(stored) is Kind.WEIGHT

    def _judge(self, stored: Stored) -> Kind:
        name = stored.name
        if stored in self._chosen:
            return Kind.WEIGHT
        if not _can_train(stored):
            return Kind.SETTING
        if not self._settings.isdisjoint(stored.values) or _SETTING_NAME.search(name):
            return Kind.SETTING
        values = levels(stored)
        if _is_additive_mask(stored, values):
            return Kind.SETTING
        if values == {0.0, 1.0}:
            is_weight = bool(_WEIGHT_NAME.search(name))
        elif values is None or len(values) == 2:
            is_weight = True
        elif stored.tensor.size == 1 or not self._states.isdisjoint(stored.values):
            is_weight = bool(_WEIGHT_NAME.search(name) or _BIAS_NAME.search(name))
            is_weight = is_weight or naming.is_dotted(name)
        else:
            is_weight = not naming.is_literal(name)
        return Kind.WEIGHT if is_weight else Kind.PATTERN
