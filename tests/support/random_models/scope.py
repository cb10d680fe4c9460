"""One graph under construction, and what is known about the values that it can read."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
BOOL = TensorProto.BOOL
WIDTH = 3
_AXES_ARE_AN_INPUT_SINCE = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


@dataclass(frozen=True)
class Value:
    """A size is a number or a symbol, and never 0. Equal symbols are equal at run time."""

    name: str
    kind: str  # "tensor", "integer" (never negative), "truth", "sequence", "optional" or "result"
    shape: tuple = ()  # of a sequence's elements, with None where they differ
    dtype: int = FLOAT
    below: int | str | None = None  # a size that an integer is less than
    length: int | str | None = None  # of a sequence, if it is a known size
    least: int = 0  # a sequence has at least this many elements
    holds: "Value | None" = None  # what an optional may hold

    def but(self, **changes):
        return replace(self, **changes)

    def type(self, shaped=True):
        if self.kind == "optional":
            return helper.make_optional_type_proto(self.holds.type(shaped))
        sizes = [n if isinstance(n, int) or n in ("T", "N") else None for n in self.shape]
        tensor = helper.make_tensor_type_proto(self.dtype, sizes if shaped else None)
        return helper.make_sequence_type_proto(tensor) if self.kind == "sequence" else tensor

    def info(self, shaped=True):
        return helper.make_value_info(self.name, self.type(shaped))


INTEGER = Value("", "integer", dtype=INT64)
TRUTH = Value("", "truth", dtype=BOOL)


def tensor_of(shape):
    return Value("", "tensor", tuple(shape))


class Scope:
    def __init__(self, rng, opset, parent=None):
        self.rng, self.opset, self.parent = rng, opset, parent
        self.root = parent.root if parent else self
        self.depth = parent.depth + 1 if parent else 0
        self.repeats = bool(parent and parent.repeats)  # it is in a loop
        self.inputs, self.nodes, self.initializers, self.values = [], [], [], []
        self.read = parent.read if parent else set()
        self.weights = {}
        self._numbers = itertools.count()
        self._symbols = parent._symbols if parent else itertools.count()

    def child(self, repeats=False):
        inner = Scope(self.rng, self.opset, self)
        inner.repeats |= repeats
        return inner

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def symbol(self):
        return f"size{next(self._symbols)}"

    def name(self):
        """Sibling bodies use the same names."""
        name = f"v{self.depth}_{next(self._numbers)}"
        self.read.discard(name)
        return name

    def offer(self, name, like):
        """Let later nodes choose this value."""
        self.values.append(like.but(name=getattr(name, "name", name)))
        return self.values[-1]

    def parameter(self, like, offered=True):
        self.inputs.append(like.but(name=self.name()))
        return self.offer(self.inputs[-1], like) if offered else self.inputs[-1]

    def visible(self, kind):
        outer = self.parent.visible(kind) if self.parent else []
        return outer + [value for value in self.values if value.kind == kind]

    def pick(self, kind, fits=lambda value: True):
        """A visible value or None. Recent and unread ones are likelier, so little code is dead."""
        found = [value for value in self.visible(kind) if fits(value)]
        weights = [(i + 1) * (1 if v.name in self.read else 4) for i, v in enumerate(found)]
        return self.rng.choices(found, weights)[0] if found else None

    def knows(self, shape):
        """Whether these sizes can be read here, and so no inner loop changes them."""
        sizes = {size for value in self.visible("tensor") for size in value.shape}
        return all(isinstance(size, int) or size in sizes for size in shape)

    def node(self, op_type, inputs, outputs, **attributes):
        """Inputs are values, names, None, or the data of constants."""
        names = [self._operand(operand) for operand in inputs]
        self.read.update(names)
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results

    def op(self, op_type, *inputs, **attributes):
        if "axes" in attributes and self.opset >= _AXES_ARE_AN_INPUT_SINCE.get(op_type, 18):
            inputs = (*inputs, attributes.pop("axes"))
        return self.node(op_type, inputs, 1, **attributes)[0]

    def _operand(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        return operand.name if isinstance(operand, Value) else self.constant(operand)

    def constant(self, data, dtype=None):
        array = np.asarray(data, dtype and helper.tensor_dtype_to_np_dtype(dtype))
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        if self.chance(0.3):
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.initializers.append(numpy_helper.from_array(array, self.name()))
        return self.initializers[-1].name

    def weight(self, shape):
        """Stored here or in the main graph, where other bodies may share it."""
        owner = self.one_of(self, self.root)
        if shape not in owner.weights or self.chance(0.6):
            data = [self.rng.uniform(-0.6, 0.6) for _ in range(int(np.prod(shape)))]
            owner.weights[shape] = owner.constant(np.reshape(data, shape))
        return owner.weights[shape]

    def graph(self, outputs, shaped=True):
        """An output must be the graph's own, and onnxruntime wants each only once."""
        made, infos = {name for node in self.nodes for name in node.output}, []
        for value in outputs:
            name = value.name if value.name in made else self.op("Identity", value)
            made.discard(name)
            infos.append(value.but(name=name).info(shaped))
        inputs = [value.info() for value in self.inputs]
        return helper.make_graph(self.nodes, "graph", inputs, infos, self.initializers)
