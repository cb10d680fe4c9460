"""Tell what the authors trained from what only looks like a weight.

`training.py` decides which tensors have keys, and may never change. This rule then decides which of
them are parameters and which are buffers, so it can improve without harm to checkpoints.
"""

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.layers import flow, formulas, naming
from onnx_fx.frontend.layers.provenance import Origin, Provenance
from onnx_fx.frontend.layers.stored import Stored
from onnx_fx.frontend.layers.training import Kind, Rule, levels
from onnx_fx.frontend.rewrite.editing import made_by, source, upstream
from onnx_fx.ops.registry import is_standard

_BUFFER_NAME = re.compile(
    r"(^|[._])(anchors?|anchor_grid|strides?|coords_table|mean|std|embed_scale|mel_filters)$"
)
_WEIGHT_NAME = re.compile(r"(^|[._])(weight|bias)$")
# No formula gives larger tensors that we know of, and reading them all would slow every load.
_LARGEST_TABLE = 1 << 23


def _frequencies(graph: ir.Graph) -> set[ir.Value]:
    """What goes into angles that follow from integers alone, such as positions."""
    static = flow.static_values(graph)

    def is_float(value: ir.Value) -> bool:
        return value.dtype in dtypes.FLOATS

    found: set[ir.Value] = set()
    for node in graphs.all_nodes(graph):
        if is_standard(node, "Sin", "Cos"):
            sources = upstream(node.inputs, is_float)
            floats = [value for value in sources if is_float(value)]
            # A table that integers pick rows from is an embedding, and so are features made of it.
            is_learned = any(made_by(v, "Gather") and v not in static for v in floats)
            has_data = any(v.producer() is None and v.const_value is None for v in floats)
            counts = any(made_by(value, "Cast", "Range") for value in floats)
            if counts and not has_data and not is_learned:
                found.update(floats)
    return found


def _operands(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The computed operand and the stored one of a binary node, if it has such."""
    for computed, stored in (node.inputs, node.inputs[::-1]):
        if computed and stored and source(stored).const_value is not None:
            yield computed, source(stored)


def _frozen_batch_norms(graph: ir.Graph) -> set[ir.Value]:
    """The scales and shifts to which the TorchScript exporter folds detectors' frozen norms.

    A norm that trains is exported as BatchNormalization, or merged into the convolution.
    """
    found: set[ir.Value] = set()
    for add in (node for node in graphs.all_nodes(graph) if is_standard(node, "Add")):
        for scaled, shift in _operands(add):
            mul = made_by(scaled, "Mul")
            for features, scale in _operands(mul) if mul else ():
                shape = list(scale.shape or ())
                by_channel = len(shape) == 4 and shape[:1] + shape[2:] == [1, 1, 1]
                is_folded = all(naming.is_literal(v.name or "") for v in (scale, shift))
                is_pair = by_channel and is_folded and scale.shape == shift.shape
                if is_pair and made_by(features, "Conv"):
                    found |= {scale, shift}
    return found


class Judge:
    """`guessed` collects the parameters for which the file gives no evidence either way."""

    def __init__(
        self, graph: ir.Graph, original: ir.Model, rule: Rule, stored: dict[ir.Value, Stored]
    ) -> None:
        self.guessed: set[Stored] = set()
        self._rule, self._provenance = rule, Provenance(original)
        self._by_use = _frequencies(graph)
        if self._provenance.is_from_torch:
            self._by_use |= _frozen_batch_norms(graph)
        names = [naming.unmerged(value.name or "") for value in stored]
        self._norms = {name.removesuffix("running_var") for name in names if "running_var" in name}

    def trains_in_layer(self, stored: Stored, kind: str) -> bool:
        origin = self._provenance.origin(stored.name)
        if self._rule.is_chosen(stored):
            return True
        if origin is Origin.FIXED or (origin is Origin.UNNAMED and levels(stored)):
            return False
        if not self._provenance.is_from_torch:
            return True
        if kind == "embedding":
            return not self._is_table(stored) or not formulas.is_sinusoidal(stored.read().float())
        is_one_row = stored.shape[:1] == (1,) and kind.startswith("conv")
        return not (is_one_row and formulas.is_count(stored.read().float()))

    def trains(self, stored: Stored) -> bool:
        """Whether a tensor that looks like a weight, and that no layer holds, is one."""
        origin, name = self._provenance.origin(stored.name), naming.unmerged(stored.name)
        if self._rule.is_chosen(stored):
            return True
        if origin in (Origin.FIXED, Origin.UNNAMED) or self._follows_formula(stored, origin):
            return False
        if origin is not Origin.UNKNOWN:
            return True
        is_in_frozen_norm = _WEIGHT_NAME.search(name) and (
            name.removesuffix("weight").removesuffix("bias") in self._norms
        )
        is_named_buffer = is_in_frozen_norm or _BUFFER_NAME.search(name)
        if not self._by_use.isdisjoint(stored.values):
            return False
        if self._provenance.is_from_torch and is_named_buffer:
            return False
        if not _WEIGHT_NAME.search(name):
            self.guessed.add(stored)
        return True

    def trains_after_all(self, stored: Stored) -> bool:
        """Whether a tensor that looks like a setting or a literal is a parameter."""
        if not self._rule.could_train(stored):
            return False
        origin, name = self._provenance.origin(stored.name), naming.unmerged(stored.name)
        if origin is Origin.PARAMETER:
            return levels(stored) != {0.0, 1.0}
        # A scalar of the top module, such as CLIP's `logit_scale`, has no dot in its name.
        is_named = name.isidentifier() and not naming.is_literal(name)
        is_scalar = stored.tensor.size == 1 and self._rule.kind(stored) is Kind.PATTERN
        is_stored = origin is Origin.UNKNOWN and self._provenance.is_traced_state(stored.name)
        return is_named and is_scalar and is_stored and self.trains(stored)

    def _is_table(self, stored: Stored) -> bool:
        return stored.tensor.size <= _LARGEST_TABLE

    def _follows_formula(self, stored: Stored, origin: Origin) -> bool:
        if not self._is_table(stored):
            return False
        values = stored.read().float()
        if formulas.is_soft_mask(values):
            return True
        if not self._provenance.is_from_torch:
            return False
        # Authors keep position tables as parameters that need no gradient, which no file records.
        if formulas.is_sinusoidal(values):
            return True
        is_open = origin is Origin.UNKNOWN and not _WEIGHT_NAME.search(naming.unmerged(stored.name))
        return is_open and (formulas.is_grid(values) or formulas.is_geometric(values))
