"""Make layers of the products whose weights stay quantised.

Earlier releases kept their tensors loose, so these layers are made after all tensors have been
named, and each tensor's move is noted for the checkpoints of those releases.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import nn

from onnx_fx.common import dtypes, graphs
from onnx_fx.frontend.layers import naming, tree
from onnx_fx.frontend.layers.matching import Context, Match, only_reader, rank_of, step, unaliased
from onnx_fx.frontend.layers.stored import Stored, View
from onnx_fx.frontend.rewrite.editing import made_by, readers, replace
from onnx_fx.frontend.rewrite.fake_quantisation import is_built_in, is_quantiser
from onnx_fx.ops.registry import is_standard, is_supplied
from onnx_fx.runtime.quantised import BlockQuantisedLinear, DequantisedLinear, DynamicInt8Linear

# What quantisers make of the name of a weight.
_QUANTISED_NAME = re.compile(r"_(?:Q\d+\w*|quantized)(?=(?:_merged_\d+)?$)|(?<=\.)q(?=weight$)")
# What onnxruntime's dynamic quantiser adds before that, where it makes a MatMul of a Gemm.
_TRANSPOSED = re.compile(r"_Transposed$")


class Product(NamedTuple):
    """`output = x @ weight + bias`. Each of the layer's tensors is read by one of `nodes`."""

    nodes: tuple[ir.Node, ...]
    x: ir.Value | None
    output: ir.Value
    levels: ir.Value | None
    scales: ir.Value | None
    zero_points: ir.Value | None
    bias: ir.Value | None


def _inputs(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [graphs.input_at(node, index) for index in range(count)]


def _unquantised(*values: ir.Value | None) -> ir.Value | None:
    """What a DynamicQuantizeLinear made these levels, this scale and this zero point of."""
    levels, *grid = map(unaliased, values)
    twin, node = levels.producer() if levels else None, made_by(grid[0], "DynamicQuantizeLinear")
    if twin is None or node is None or not is_quantiser(twin) or grid != [*node.outputs[1:]]:
        return None
    return node.inputs[0] if [*twin.inputs] == [node.inputs[0], *grid] else None


def products(node: ir.Node) -> Iterator[Product]:
    """The ways to read a node as MatMulNBits or as a dynamic int8 product."""
    name = "" if is_supplied(node) else f"{node.domain}::{node.op_type}"
    output = node.outputs[0]
    if name == f"{graphs.MICROSOFT}::MatMulNBits":
        x, levels, scales, zeros, g_idx, bias = _inputs(node, 6)
        if g_idx is None:
            yield Product((node,), x, output, levels, scales, zeros, bias)
    elif name == f"{graphs.MICROSOFT}::DynamicQuantizeMatMul":
        x, levels, scales, zeros, bias = _inputs(node, 5)
        yield Product((node,), x, output, levels, scales, zeros, bias)
    elif name == f"{graphs.MICROSOFT}::MatMulIntegerToFloat":
        a, levels, a_scale, scales, a_zero, zeros, bias = _inputs(node, 7)
        yield Product(
            (node,), _unquantised(a, a_scale, a_zero), output, levels, scales, zeros, bias
        )
    elif name == f"{graphs.INTERNAL}::Rescale" and (
        sums := made_by(node.inputs[0], "MatMulInteger")
    ):
        (a, levels, a_zero, zeros), factors = _inputs(sums, 4), _inputs(node, 3)[1:]
        for a_scale, scales in factors, factors[::-1]:
            x = _unquantised(a, a_scale, a_zero)
            yield Product((sums, node), x, output, levels, scales, zeros, None)


def dequantised(node: ir.Node) -> Iterator[Product]:
    """A MatMul or a plain Gemm whose weight comes from a DequantizeLinear."""
    if not is_standard(node, "MatMul", "Gemm") or node.attributes.get_int("transA"):
        return
    x, weight, bias = _inputs(node, 3)
    maker = weight.producer() if (weight := unaliased(weight)) else None
    is_plain = all(node.attributes.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
    if maker is not None and is_plain and is_built_in(maker, "DequantizeLinear"):
        levels, scales, zeros = _inputs(maker, 3)
        is_made_a_row = node.op_type == "Gemm" and rank_of(x) == 1
        if readers(maker.outputs[0]) == [node] and not is_made_a_row:
            yield Product((node, maker), x, node.outputs[0], levels, scales, zeros, bias)


def _dequantising(product: Product, tensors: dict[str, Stored]) -> partial[Any] | None:
    (node, maker), levels, scales = product.nodes, tensors["levels"], tensors["scales"]
    axis = maker.attributes.get_int("axis", 1)
    block_size = maker.attributes.get_int("block_size", 0)
    dtype, transposed = levels.tensor.dtype, not node.attributes.get_int("transB")
    is_valid = len(levels.shape) == 2 and levels.tensor.size and -2 <= axis < 2 and block_size >= 0
    if not is_valid or dtype.bitwidth > 8 or maker.outputs[0].dtype != scales.tensor.dtype:
        return None
    depth, width = levels.shape if transposed else levels.shape[::-1]
    layer: partial[Any] = partial(
        DequantisedLinear,
        depth,
        width,
        level_type=int(dtype),
        transposed=transposed,
        axis=None if scales.tensor.size == 1 else axis % 2,
        block_size=block_size,
        scale_dtype=dtypes.torch_dtype(scales.tensor.dtype),
        zero_point_dtype=dtypes.torch_dtype(dtype) if "zero_points" in tensors else None,
    )
    fits = not block_size or partial(layer, device="meta")().scales.shape == scales.shape
    return layer if fits and scales.tensor.dtype in dtypes.FLOATS else None


def _builder(node: ir.Node, tensors: dict[str, Stored]) -> partial[Any] | None:
    types = {name: dtypes.torch_dtype(stored.tensor.dtype) for name, stored in tensors.items()}
    options: dict[str, Any] = {
        "scale_dtype": types["scales"],
        "zero_point_dtype": types.get("zero_points"),
    }
    if not types["scales"].is_floating_point:
        return None
    if node.op_type == "MatMulNBits":
        sizes = node.attributes.get_int("K", 0), node.attributes.get_int("N", 0)
        for name, default in ("bits", 4), ("block_size", 0), ("accuracy_level", 0):
            options[name] = node.attributes.get_int(name, default)
        is_valid = min(sizes) > 0 and options["block_size"] >= 8
        # Sizes beyond those of the tensor are wrong, and may be too large even for the meta device.
        is_valid &= max(*sizes, options["block_size"]) <= 4 * tensors["levels"].tensor.size
        return partial(BlockQuantisedLinear, *sizes, **options) if is_valid else None
    levels, scales = tensors["levels"], tensors["scales"]
    if len(levels.shape) != 2 or len(scales.shape) > 1 or levels.tensor.dtype.bitwidth != 8:
        return None
    options |= {"per_channel": scales.tensor.size > 1, "signed": types["levels"].is_signed}
    return partial(DynamicInt8Linear, *levels.shape, **options)


def _match(context: Context, product: Product, trained: Collection[Stored]) -> Match | None:
    """None where the tensors do not fit a layer. The operator then runs, or reports why not."""
    values = {name: getattr(product, name) for name in ("levels", "scales", "zero_points")}
    found = {name: context.stored.get(unaliased(v)) for name, v in values.items() if v is not None}  # type: ignore[arg-type]
    tensors = {name: s for name, s in found.items() if s and s.has_place and s not in trained}
    if product.x is None or tensors.keys() != found.keys() | {"levels", "scales"}:
        return None
    node = product.nodes[0]
    is_float = is_standard(node, "MatMul", "Gemm")
    if (build := _dequantising(product, tensors) if is_float else _builder(node, tensors)) is None:
        return None
    layer, views = build(device="meta"), {}
    for name, stored in tensors.items():
        own = getattr(layer, name)
        if (own.numel(), own.dtype) != (
            stored.tensor.size,
            dtypes.torch_dtype(stored.tensor.dtype),
        ):
            return None
        views[name] = View(stored, tuple(own.shape), name=stored.name)
    match = Match("linear", node, build, views, [product.x], [product.output])
    bias, outputs = product.bias, match.outputs
    if bias is None and (added := only_reader(product.output, "Add")):
        bias, outputs = added[1], added[0].outputs
    view = context.view(bias)
    if (
        view
        and view.stored in trained
        and view.shape == view.stored.shape == (layer.out_features,)
        and len(_readers(view.stored)) == len(_readers(tensors["levels"]))
    ):
        return match.with_bias(view, outputs=outputs)
    after = [] if product.bias is None else [step("Add", product.bias)]
    return Match("linear", node, build, views, [product.x], [product.output], after=after)


def _readers(stored: Stored) -> list[ir.Node | None]:
    """The nodes that read a tensor, behind any Identity. None is a graph's output."""
    found: list[ir.Node | None] = []
    pending = list(stored.values)
    for value in pending:
        found += [None] if value.is_graph_output() else []
        for node, _ in value.uses():
            if is_standard(node, "Identity"):
                pending.append(node.outputs[0])
            else:
                found.append(node)
    return found


def find(
    context: Context,
    graph: ir.Graph,
    trained: Collection[Stored],
    read: Callable[[ir.Node], Iterator[Product]],
) -> list[list[Match]]:
    """For each layer, its calls. `trained` are the loose tensors that are parameters."""
    layers: dict[Any, list[tuple[Match, Product]]] = {}
    for node in graphs.all_nodes(graph):
        for product in read(node):
            if match := _match(context, product, trained):
                key = *match.tensors.items(), match.build.args, *match.build.keywords.items()
                layers.setdefault(key, []).append((match, product))
                break
    # An adapter hides its layer's tensors, so those that others read too, such as a tied
    # embedding, stay loose. Equal zero points are often stored once, and never change.
    chosen = []
    for calls in layers.values():
        nodes = {node for match, product in calls for node in product.nodes}
        nodes |= {last for match, _ in calls if (last := match.outputs[0].producer())}
        views = [view for name, view in calls[0][0].tensors.items() if name != "zero_points"]
        if all(nodes.issuperset(_readers(view.stored)) for view in views):
            chosen.append([match for match, _ in calls])
    return chosen


def owned(calls: list[Match]) -> dict[str, View]:
    """The layer's tensors that nothing else reads. It has a copy of the others."""
    return {n: v for n, v in calls[0].tensors.items() if len(_readers(v.stored)) == len(calls)}


def _names(match: Match) -> list[str]:
    views = [view for key, view in match.tensors.items() if key in ("levels", "weight", "bias")]
    return [naming.unmerged(_QUANTISED_NAME.sub("", view.name)) for view in views]


def wanted_path(match: Match) -> naming.Path:
    """The path of the float layer that a quantiser made this one of."""
    names = [_TRANSPOSED.sub("", name) for name in _names(match)]
    return naming.layer_path(match.kind, match.node, names)


def former_paths(layers: list[list[Match]], taken: Iterable[str]) -> list[str]:
    """The layers' paths in release 0.2, which kept `Transposed` in them."""
    paths = naming.Paths.beside(taken)
    wanted = [naming.layer_path(match.kind, match.node, _names(match)) for match, *_ in layers]
    return [paths.for_layer(path, "linear") for path in wanted]


def place(layers: list[list[Match]], paths: naming.Paths) -> list[tuple[str, nn.Module]]:
    """Make and call the layers. Returns each with its path."""
    replacements, placed = [], []
    for calls in layers:
        match = calls[0]
        path = paths.for_layer(wanted_path(match), match.kind)
        replacements += [pair for call in calls for pair in tree.call_layer(call, path)]
        placed.append((path, tree.make_layer(match, [])))
    for old, new in replacements:
        replace(old, new)
    return placed
