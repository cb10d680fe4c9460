"""Write the instructions of program.c for a graph's steps, which run once to show their sizes."""

import ctypes
import enum
import functools
import inspect
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_fx.fallbacks import Refused
from onnx_fx.ops import caching
from onnx_fx.ops.c_kernels import is_worth_threads
from onnx_fx.ops.microsoft import blocks, decoding, normalisation
from onnx_fx.ops.microsoft.grouped_attention import group_query_attention
from onnx_fx.ops.quantisation.blockwise import PackedWeight
from onnx_fx.runtime.quantised import BlockQuantisedLinear
from onnx_fx.runtime.tokens.cutting import ELEMENTWISE, VIEWS, Cut

_ADD, (_NORMALISE, _COPY, _PRODUCT, _ATTEND) = 0, range(4, 8)
# GroupQueryAttention's parameters: those that `decoding.extend` takes, and those that it does not.
_TENSORS = "query key value past_key past_value seqlens_k cos_cache sin_cache head_sink"
_OPTIONS = "num_heads kv_num_heads rotary_interleaved local_window_size scale softcap"
_RARE = "position_ids attention_bias k_scale v_scale q_norm_weight k_norm_weight query_seqlens"


class InvalidCall(Exception):
    """A step failed on the operands."""


class Slot(enum.IntEnum):
    """What each call supplies. The addresses of its tensors follow."""

    ZERO = 0
    SCRATCH = enum.auto()
    THREADS = enum.auto()
    ATTENTION_THREADS = enum.auto()
    CAPACITY = enum.auto()
    SEQLENS = enum.auto()
    PAST_BYTES = enum.auto()  # of one head
    PRESENT_BYTES = enum.auto()


class Argument(NamedTuple):
    slot: int
    offset: int = 0

    def plus(self, count: int) -> "Argument":
        return Argument(self.slot, self.offset + count)


def _double(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _function(kernel: Any) -> int:
    if not kernel:
        raise Refused("a kernel does not take its operands, or could not be built")
    return ctypes.cast(kernel, ctypes.c_void_p).value or 0


class Writer:
    """`tensors` are the nodes whose addresses a call supplies, in the order of their slots."""

    def __init__(self, root: nn.Module, parts: Cut, operands: list[Any]) -> None:
        self._root, self._steps = root, set(parts.steps)
        self.values: dict[fx.Node, Any] = dict(zip(parts.inputs, operands))
        self._places: dict[fx.Node, Any] = {}
        self.rows: list[list[Argument]] = []
        self.scratch_bytes = 0
        self.tensors: list[Any] = []
        self.pasts: list[fx.Node] = []
        # The nodes for the lengths, and whether caches are written in place: one set for all.
        self.attention: set[tuple[Any, Any, bool]] = set()
        self.table_rows = 1 << 62
        for node in parts.steps:
            self._step(node)
        for node in parts.outputs:
            if not isinstance(place := self._places[node], Argument):
                raise Refused(f"{node.name} is read outside the program")
            if place.slot < len(Slot) or self.tensors[place.slot - len(Slot)] in self.values:
                size = self.values[node].nbytes
                self._emit(_COPY, self._supplied(("result", node)), place, 1, size, size)

    def present_of(self, node: fx.Node) -> int | None:
        """Which cache the node is the extension of."""
        place = self._places[node]
        key = self.tensors[place.slot - len(Slot)] if place.slot >= len(Slot) else None
        return key[1] if isinstance(key, tuple) and key[0] == "present" else None

    def _emit(self, *arguments: int | Argument) -> None:
        self.rows.append([x if isinstance(x, Argument) else Argument(0, int(x)) for x in arguments])

    def _supplied(self, key: Any) -> Argument:
        self.tensors += [] if key in self.tensors else [key]
        return Argument(len(Slot) + self.tensors.index(key))

    def _new(self, like: Tensor) -> Argument:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + (like.nbytes | 63) + 1
        return Argument(Slot.SCRATCH, start)

    def _value(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return functools.reduce(getattr, str(node.target).split("."), self._root)
        return self.values[node]

    def _place(self, node: Any) -> Argument:
        """Where a dense float32 operand is."""
        if node is None:
            return Argument(0)
        x = self._value(node) if isinstance(node, fx.Node) else node
        is_dense = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.is_contiguous()
        if not is_dense or x.dtype != torch.float32:
            raise Refused("an operand is not a dense float32 tensor on the CPU")
        if node in self._steps:
            if not isinstance(self._places[node], Argument) or self.present_of(node) is not None:
                raise Refused(f"a program does not compute with {node.name}")
            return self._places[node]  # type: ignore[no-any-return]
        is_held = not isinstance(node, fx.Node) or node.op == "get_attr"
        return Argument(0, x.data_ptr()) if is_held else self._supplied(node)

    def _size(self, node: Any) -> int:
        self._place(node)
        return int((self._value(node) if isinstance(node, fx.Node) else node).numel())

    def _elementwise(self, kind: int, y: Tensor, a: Any, b: Any) -> Argument:
        """An operand may be the place of a result."""
        if any(not isinstance(x, Argument) and self._size(x) != y.numel() for x in (a, b)):
            raise Refused("a program does not broadcast")
        places = [x if isinstance(x, Argument) else self._place(x) for x in (a, b)]
        self._emit(kind, result := self._new(y), *places, y.numel())
        return result

    def _view(self, node: fx.Node, y: Any) -> Any:
        source: Any = node.args[0]
        others = [x for x in node.all_input_nodes if x is not source]
        if others and node.target is not caching.last_tokens:
            raise Refused(f"the shape of {node.name} is computed")
        for marker in others:
            self._supplied(marker)  # so that each call checks its shape
        if isinstance(x := self._value(source), tuple | list):
            return self._places[source][node.args[1]]
        place, pieces = self._place(source), [y] if isinstance(y, Tensor) else y
        offsets = [piece.data_ptr() - x.data_ptr() for piece in pieces]
        if not all(
            p.is_contiguous() and 0 <= o <= x.nbytes - p.nbytes for p, o in zip(pieces, offsets)
        ):
            raise Refused(f"{node.name} is not a run of its operand")
        return place.plus(offsets[0]) if isinstance(y, Tensor) else [*map(place.plus, offsets)]

    def _norm(self, y: Tensor, x: Argument, scale: Any, epsilon: float) -> Argument:
        if self._size(scale) != y.size(-1):
            raise Refused("a norm's scale is not as wide as the last axis")
        sizes = y.numel() // y.size(-1), y.size(-1), _double(epsilon)
        self._emit(_NORMALISE, result := self._new(y), x, self._place(scale), *sizes)
        return result

    def _product(
        self, y: Tensor, x: fx.Node, packed: Sequence[Any], level: int, bias: Any
    ) -> Argument:
        weight = PackedWeight(*packed)
        kernel = _function(weight.kernel("product", 11, y))
        if self._size(x) != weight.depth or any(a is not b for a, b in zip(weight.tensors, packed)):
            raise Refused("a product has several rows, or a weight that must be converted")
        threads = Argument(Slot.THREADS) if is_worth_threads(weight.depth * weight.columns) else 1
        sizes = 1, weight.depth, weight.columns, level == 4, threads
        self._emit(
            _PRODUCT, kernel, *weight.arguments, self._place(x), result := self._new(y), *sizes
        )
        return result if bias is None else self._elementwise(_ADD, y, result, bias)

    def _attention(self, y: Tensor, given: dict[str, Any]) -> list[Argument | None]:
        nodes, options = ([given[name] for name in names.split()] for names in (_TENSORS, _OPTIONS))
        query, key, value, *pasts, seqlens, cos, sin, sinks = nodes
        heads, shared, interleaved, window, scale, softcap = options
        is_usual = all(given[name] is None for name in _RARE.split()) and given["causal"]
        is_usual = is_usual and given["smooth_softmax"] != 1 and not given["sliding_window_cache"]
        is_usual = is_usual and given["do_rotary"] == (cos is not None) and y.shape[:2] == (1, 1)
        tensors = [node and self._value(node) for node in nodes]
        is_usual = is_usual and all(getattr(x, "op", "") == "placeholder" for x in pasts)
        if not is_usual or not decoding.serves(*tensors):
            raise Refused("attention is not of the usual form")
        # The kernel's own checks, on an empty cache.
        tensors[3:5] = [x.new_zeros([*x.shape[:2], 1, x.size(3)]) for x in tensors[3:5]]
        tensors[5] = torch.zeros_like(tensors[5])
        width = tensors[3].size(3)
        kernel = _function(
            decoding.extend(*tensors, *options) is not None and decoding.kernel(width)
        )
        self.attention.add((seqlens, given["total_sequence_length"], bool(given["in_place"])))
        caches = []
        for past in pasts:
            caches.append(self._place(past))
            if not given["in_place"]:
                caches[-1] = self._supplied(("present", len(self.pasts)))
                runs = shared, Argument(Slot.PAST_BYTES), Argument(Slot.PRESENT_BYTES)
                self._emit(_COPY, caches[-1], self._place(past), *runs)
            self.pasts.append(past)
        q, k, v = map(self._place, (query, key, value))
        if key is None:
            k, v = q.plus(4 * heads * width), q.plus(4 * (heads + shared) * width)
        angles = 0
        if cos is not None:
            count, angles = self._value(cos).shape
            self.table_rows = min(self.table_rows, count)
        # The `Call` of decoding.c, with strides that one token does not need.
        call: list[Any] = [q, k, v, *caches, result := self._new(y), Argument(Slot.SEQLENS)]
        call += [*map(self._place, (cos, sin, sinks)), 0, 0, 1, 1, Argument(Slot.CAPACITY), heads]
        call += [shared, angles, interleaved, window, Argument(Slot.ATTENTION_THREADS)]
        self._emit(_ATTEND, kernel, *call, _double(scale or width**-0.5), _double(softcap))
        return [result, *([None, None] if given["in_place"] else caches)]

    def _step(self, node: fx.Node) -> None:
        target: Any = node.target
        if node.op == "call_module":
            target = self._root.get_submodule(target)
            if type(target) is not BlockQuantisedLinear or target.residual is not None:
                raise Refused(f"{node.target} is no longer a quantised layer")
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)
        try:
            y = self.values[node] = target(*args, **kwargs)
        except (IndexError, RuntimeError, ValueError) as error:
            raise InvalidCall from error
        self._places[node] = self._write(node, target, y)

    def _write(self, node: fx.Node, target: Any, y: Any) -> Any:
        if node.op == "call_module":
            sizes = target.out_features, target.in_features, target.block_size, target.bits
            packed = target.levels, target.scales, target.zero_points, None, *sizes
            return self._product(
                y, node.all_input_nodes[0], packed, target.accuracy_level, target.bias
            )
        if target in VIEWS:
            return self._view(node, y)
        if target in ELEMENTWISE:
            if node.kwargs or len(node.args) != (2 if target in ELEMENTWISE[:2] else 1):
                raise Refused(f"{node.name} has options")
            return self._elementwise(ELEMENTWISE.index(target), y, node.args[0], node.args[-1])
        bound = inspect.signature(target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if target is group_query_attention:
            return self._attention(y[0], given)
        if target is blocks.matmul_n_bits:
            held = [given[name] for name in ("b", "scales", "zero_points", "g_idx")]
            if (
                any(x is not None and x.op != "get_attr" for x in held)
                or not self._value(held[0]).numel()
            ):
                raise Refused(f"the weight of {node.name} is computed, or empty")
            sizes = given["n"], given["k"], given["block_size"], given["bits"]
            packed = (*(x and self._value(x) for x in held), *sizes)
            return self._product(y, given["a"], packed, given["accuracy_level"], given["bias"])
        if target is normalisation.simplified_layer_normalization:
            if given["axis"] not in (-1, y[0].dim() - 1):
                raise Refused("a norm spans several axes")
            return [
                self._norm(y[0], self._place(given["x"]), given["scale"], given["epsilon"]),
                None,
            ]
        total = self._elementwise(_ADD, y[0], given["input"], given["skip"])
        if given["bias"] is not None:
            total = self._elementwise(_ADD, y[0], total, given["bias"])
        return [self._norm(y[0], total, given["gamma"], given["epsilon"]), None, None, total]
