"""The tensors that a file stores, and how a layer sees one through the nodes in between."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.rewrite.editing import source
from onnx_fx.ops.registry import is_standard

_BLOCK_BYTES = 1 << 22


@dataclass(eq=False)
class Stored:
    """One tensor of the file. A function that is called twice gives it two values."""

    tensor: ir.TensorProtocol
    # False for numbers that the file lists in an attribute, where `save` cannot write a tensor.
    has_place: bool
    values: list[ir.Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.values[0].name or ""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    def blocks(self) -> Iterator[Tensor]:
        """Copies of runs of rows."""
        tensor, shape = self.tensor, self.shape
        if tensor.nbytes <= _BLOCK_BYTES or tensor.dtype.bitwidth < 8:
            yield _copy(tensor.numpy())
            return
        step = max(1, _BLOCK_BYTES * shape[0] // tensor.nbytes)
        # External data is mapped anew for each block, because mapped pages count as memory.
        whole = None if isinstance(tensor, ir.LazyTensor) else tensor.numpy()
        for start in range(0, shape[0], step):
            yield _copy((tensor.numpy() if whole is None else whole)[start : start + step])

    def read(self, transposed: bool = False, shape: tuple[int, ...] | None = None) -> Tensor:
        """A contiguous tensor with its own memory: the data, transposed and then reshaped."""
        turned = self.shape[::-1] if transposed else self.shape
        dtype = dtypes.torch_dtype(self.tensor.dtype)
        result = torch.empty(turned if shape is None else shape, dtype=dtype, device="cpu")
        rows = result.view(turned).t() if transposed else result.view(turned or (1,))
        start = 0
        for block in map(torch.atleast_1d, self.blocks()):
            rows[start : start + len(block)] = block
            start += len(block)
        return result


def _copy(array: np.ndarray) -> Tensor:
    tensor = dtypes.from_numpy(array)
    assert isinstance(tensor, Tensor)
    return tensor


def collect(graph: ir.Graph, in_file: Iterable[ir.TensorProtocol]) -> dict[ir.Value, Stored]:
    """The numeric tensors of a graph and its bodies, for each value that holds one."""
    by_tensor = {id(tensor): Stored(tensor, True) for tensor in in_file}
    found = {}
    for current in graphs.all_graphs(graph):
        for value in current.initializers.values():
            tensor = value.const_value
            if tensor is not None and tensor.dtype != ir.DataType.STRING:
                found[value] = by_tensor.setdefault(id(tensor), Stored(tensor, False))
                found[value].values.append(value)
    return found


@dataclass(frozen=True)
class View:
    """A stored tensor, perhaps transposed, and then reshaped."""

    stored: Stored
    shape: tuple[int, ...]
    transposed: bool = False
    # The name nearest to the reader. Exporters store equal tensors once, and rename by Identity.
    name: str = field(default="", compare=False)

    def t(self) -> "View | None":
        turned = self.stored.shape[::-1] if self.transposed else self.stored.shape
        if len(turned) != 2 or turned != self.shape:
            return None
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def reshaped(self, *shape: int) -> "View":
        return replace(self, shape=shape)


def integers(
    node: ir.Node, name: str, position: int, default: list[int] | None = None
) -> list[int] | None:
    """An attribute, or the input that replaced it. None if that is computed."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    value = graphs.input_at(node, position)
    if value is None:
        return default
    array = graphs.constant(source(value))
    return None if array is None else array.ravel().tolist()


def keeps_value(node: ir.Node | None) -> bool:
    """Whether the node is an Identity, or a Cast to the type that its input has."""
    if node is None or not is_standard(node, "Identity", "Cast") or node.inputs[0] is None:
        return False
    return node.op_type == "Identity" or node.inputs[0].dtype == node.attributes["to"].value


def _through(node: ir.Node, view: View) -> View | None:
    if keeps_value(node):
        return view
    if node.op_type == "Transpose":
        return view.t() if list(node.attributes.get_ints("perm", [1, 0])) == [1, 0] else None
    numbers = integers(node, "shape" if node.op_type == "Reshape" else "axes", 1)
    if not numbers or node.op_type == "Cast" or (node.op_type == "Reshape" and 0 in numbers):
        return None
    array = np.broadcast_to(False, view.shape)
    change = {"Reshape": np.reshape, "Unsqueeze": np.expand_dims, "Squeeze": np.squeeze}
    try:
        return view.reshaped(*change[node.op_type](array, tuple(numbers)).shape)  # type: ignore[operator]
    except ValueError:  # the operator reports it, if the node ever runs
        return None


def views(graph: ir.Graph, stored: dict[ir.Value, Stored]) -> dict[ir.Value, View]:
    """Every value that is a stored float tensor in some arrangement."""
    found = {
        value: View(item, item.shape, name=value.name or "")
        for value, item in stored.items()
        if item.tensor.dtype in dtypes.FLOATS and item.tensor.size
    }
    return follow_views(graph, found)


def follow_views(graph: ir.Graph, found: dict[ir.Value, View]) -> dict[ir.Value, View]:
    """Add the values that only rearrange these."""
    for node in graphs.all_nodes(graph):
        moves = is_standard(
            node, "Identity", "Cast", "Transpose", "Reshape", "Unsqueeze", "Squeeze"
        )
        if moves and node.inputs[0] in found and (view := _through(node, found[node.inputs[0]])):
            alias = node.outputs[0].name or ""
            renamed = node.op_type == "Identity" and alias.endswith((".weight", ".bias"))
            found[node.outputs[0]] = replace(view, name=alias) if renamed else view
    return found
