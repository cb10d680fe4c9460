"""Make layers of the operators whose weights pass through a quantising pair.

The float matchers find them, in a context that takes the pair's result for the weight. Earlier
releases kept these tensors loose, so the layers are made after all tensors have been named.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from torch import nn

from onnx_fx.common import graphs
from onnx_fx.frontend.layers import naming, quantised_linear
from onnx_fx.frontend.layers.layout import Grid
from onnx_fx.frontend.layers.matching import Context, Match, Matcher
from onnx_fx.frontend.layers.quantised import grid_at
from onnx_fx.frontend.layers.stored import Stored, View, follow_views, views
from onnx_fx.frontend.rewrite.editing import readers, source, upstream
from onnx_fx.frontend.rewrite.fake_quantisation import is_built_in, is_quantiser
from onnx_fx.ops.cast import integer_limits
from onnx_fx.ops.registry import is_standard
from onnx_fx.runtime import qdq

_WITH_OUTPUTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _pair(node: ir.Node) -> tuple[ir.Value, Grid] | None:
    """For a DequantizeLinear that undoes a quantiser, what that rounds and to which integers."""
    levels = node.inputs[0] if is_built_in(node, "DequantizeLinear") else None
    quantiser = None if levels is None else source(levels).producer()
    if quantiser is None or not is_quantiser(quantiser) or (x := quantiser.inputs[0]) is None:
        return None
    given, attributes = graphs.input_at(quantiser, 2), quantiser.attributes
    dtype = given.dtype if given else ir.DataType(attributes.get_int("output_dtype") or 2)
    scale = quantiser.inputs[1]
    divides_narrowly = (quantiser.version or 1) >= 23 and scale and scale.dtype != ir.DataType.FLOAT
    if (
        dtype is None
        or not dtype.is_integer()
        or attributes.get_int("precision")
        or divides_narrowly
    ):
        return None
    grids = {_simplest(grid_at(end, dtype), x) for end in (quantiser, node)}
    return (x, grid) if len(grids) == 1 and (grid := grids.pop()) else None


def _simplest(grid: Grid | None, x: ir.Value) -> Grid | None:
    """The grid with as many scales as zero points, and with an axis that fits `x`."""
    if grid is None or (count := max(len(grid.scales), len(grid.zero_points))) == 1:
        return grid and grid._replace(axis=0)
    shape = list(x.shape or ())
    axis = 0 if len(shape) == 1 else grid.axis
    if not -len(shape) <= axis < len(shape) or shape[axis] != count:
        return None
    scales, zeros = (items * count if len(items) == 1 else items for items in grid[:2])
    is_whole = len(scales) == len(zeros)
    return Grid(scales, zeros, axis % len(shape), grid.level_type) if is_whole else None  # type: ignore[arg-type]


def _moved(grid: Grid, old: View, new: View) -> Grid | None:
    """The grid of a tensor that is seen in another way. None if no axis has its scales then."""
    if len(grid.scales) == 1 or (old.shape, old.transposed) == (new.shape, new.transposed):
        return grid
    if old.t() == new:
        return grid._replace(axis=1 - grid.axis)
    sizes = [size for size in new.shape if size != 1]
    return grid._replace(axis=new.shape.index(sizes[0])) if sizes == [len(grid.scales)] else None


def _rounding_after(value: ir.Value) -> tuple[ir.Value, Grid] | None:
    """The result and the grid of the pair that is all that reads a value.

    A pair whose lowest level is zero does not count, as quantisers fold a Relu into one.
    """
    last = value
    for _ in range(2):
        node, *others = readers(last) or [None]
        if node is None or others or node.graph is not value.graph:
            return None
        last = node.outputs[0]
    assert node is not None
    x, grid = _pair(node) or (None, None)
    if x is None or grid is None or source(x) is not value or last.dtype != value.dtype:
        return None
    lowest, _ = integer_limits(grid.parameters()[1].dtype, grid.level_type)
    return (last, grid) if len(grid.scales) == 1 and grid.zero_points[0] > lowest else None


class RoundedContext(Context):
    """Sees the tensors in `free` that pairs round, and those that nothing rounds."""

    def __init__(self, context: Context, graph: ir.Graph, free: Collection[Stored]) -> None:
        vars(self).update(vars(context))
        plain = {v: view for v, view in views(graph, self.stored).items() if view.stored in free}
        nodes = graphs.all_nodes(graph)
        found: dict[Stored, set[tuple[View, Grid]]] = {}
        rounded = {}
        for node in nodes:
            if (pair := _pair(node)) and (view := plain.get(pair[0])):
                found.setdefault(view.stored, set()).add((view, pair[1]))
                rounded[node.outputs[0]] = view
        self.grids = {stored: each.pop() for stored, each in [*found.items()] if len(each) == 1}
        rounded = {v: view for v, view in rounded.items() if view.stored in self.grids}
        self._views = follow_views(graph, rounded)
        self._views |= {v: view for v, view in plain.items() if view.stored not in found}
        products = [node for node in nodes if is_standard(node, *_WITH_OUTPUTS)]
        weights = {node: view.stored for node in products if (view := self.view(node.inputs[1]))}
        counts = Counter(weights.values())
        # Each call of a shared layer has scales of its own, so those stay outside it.
        self._single = {node for node, stored in weights.items() if counts[stored] == 1}
        layers = [
            node for node in nodes if (node.domain, node.op_type) == (graphs.INTERNAL, "Layer")
        ]
        self._inner = upstream([node.inputs[0] for node in (*weights, *layers)], lambda _: True)

    def added_bias(self, value: ir.Value) -> tuple[View, ir.Node] | None:
        rounding = _rounding_after(value) if value.producer() in self._single else None
        return super().added_bias(rounding[0] if rounding else value)

    def matcher(self, float_matcher: Matcher) -> Matcher:
        """Offers those of a matcher's layers that have a rounded weight."""

        def matches(_: Context, node: ir.Node) -> Iterator[Match]:
            if any(view and view.stored in self.grids for view in map(self.view, node.inputs)):
                yield from filter(None, map(self._rounded, float_matcher(self, node)))

        return matches

    def _rounded(self, match: Match) -> Match | None:
        found = {
            name: _moved(self.grids[view.stored][1], self.grids[view.stored][0], view)
            for name, view in match.tensors.items()
            if view.stored in self.grids
        }
        grids = {name: grid for name, grid in found.items() if grid}
        if "weight" not in grids or len(grids) < len(found):
            return None
        if type(match.build(device="meta")) not in qdq.CLASSES:
            return None
        if match.kind == "embedding" and match.outputs[0].dtype != ir.DataType.FLOAT:
            return None
        own, (output,) = match.node.outputs[0], match.outputs
        if match.node in self._single:
            if output is not own and (rounding := _rounding_after(own)):
                grids["product"] = rounding[1]
            is_last = not match.after and output not in self._inner
            if is_last and (rounding := _rounding_after(output)):
                output, grids["output"] = rounding
        options = tuple(match.build.keywords.items())
        build = partial(_build, match.build.func, match.build.args, options, tuple(grids.items()))
        return replace(match, build=build, outputs=[output])


def wanted_path(match: Match, keys: dict[Stored, str]) -> naming.Path:
    """The float layer's path, given the keys that the tensors had while they were loose."""
    path, weight = quantised_linear.wanted_path(match), match.tensors["weight"]
    # Nothing would tell whether a checkpoint has this square matrix transposed.
    is_unclear = weight.transposed and weight.shape == weight.stored.shape
    had_key = keys.get(weight.stored) == ".".join([*path, "weight"])
    return (*path, match.kind) if is_unclear and had_key else path


def _build(
    make: Callable[..., nn.Module],
    args: tuple[object, ...],
    options: tuple[tuple[str, object], ...],
    grids: tuple[tuple[str, Grid], ...],
    device: str,
) -> nn.Module:
    """The arguments are tuples, since equal ones tell that matches are calls of one layer."""
    return qdq.with_grids(make(*args, **dict(options), device=device), dict(grids))
