"""Leave an input's rank open where the model that takes it does, and the traced code allows it."""

from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_fx.common import graphs
from onnx_fx.deploy.exporting.comparing import Comparison
from onnx_fx.deploy.exporting.piece import Piece
from onnx_fx.frontend.rewrite.editing import upstream
from onnx_fx.runtime.module import OnnxModule

_RANKS = range(6)


def _takes_any_rank(model: OnnxModule) -> bool:
    return any(port.kind == "tensor" and port.shape is None for port in model._inputs)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    while x.dim() > rank:
        x = x[0]
    while x.dim() < rank:
        x = torch.stack([x, x.flip(list(range(x.dim())))])
    return x


def _spell_out_linear_layers(graph: ir.Graph) -> None:
    """Torch writes Gemm for a layer whose example is a matrix, and Gemm takes nothing else."""
    for node in graphs.all_nodes(graph):
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
        if node.op_type != "Gemm" or not node.graph or plain | {"transB": 0} | given != plain:
            continue
        x, weight, bias = (graphs.input_at(node, index) for index in range(3))
        nodes = [ir.node("Transpose", [weight], {"perm": [1, 0]})]
        nodes.append(ir.node("MatMul", [x, *nodes[-1].outputs]))
        nodes += [ir.node("Add", [*nodes[-1].outputs, bias])] if bias else []
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs
        )


def _probes(piece: Piece, candidates: list[int]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """The inputs with other ranks: each candidate alone, and all together."""
    for group in [candidates] * (len(candidates) > 1) + [[index] for index in candidates]:
        for rank in _RANKS:
            changed = [i for i in group if piece.samples[i].dim() != rank]
            if changed and all(piece.samples[i].numel() for i in changed):
                tensors = enumerate(piece.samples)
                yield changed, [_with_rank(x, rank) if i in changed else x for i, x in tensors]


def free_ranks(piece: Piece, translation: ir.Model) -> None:
    """Drop the shapes of the translation's inputs and outputs whose rank may vary.

    Nothing is dropped if the translation is wrong for any rank at which the piece runs.
    """
    if not any(map(_takes_any_rank, piece.example.models)):
        return
    graph = translation.graph
    ports = [item.port for item in piece.entering if item.stand_in is None]
    candidates = [i for i, port in enumerate(ports) if port is None or port.shape is None]
    _spell_out_linear_layers(graph)
    shapes = [value.shape for value in graph.inputs]
    for index in candidates:
        graph.inputs[index].shape = None
    compare = Comparison(piece, translation, piece.samples)
    outcomes = [(changed, compare(tensors)) for changed, tensors in _probes(piece, candidates)]
    free = {graph.inputs[i] for changed, agrees in outcomes if agrees for i in changed}
    if any(agrees is False for _, agrees in outcomes):
        free.clear()
    for value, shape in zip(graph.inputs, shapes):
        value.shape = None if value in free else shape
    for value in graph.outputs:
        if not free.isdisjoint(upstream([value], lambda _: True)):
            value.shape = None
