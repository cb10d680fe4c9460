"""Stage 2: small passes that turn exporters' idioms into forms that convert well."""

import onnx_ir as ir

from onnx_fx.common import graphs
from onnx_fx.frontend.rewrite import (
    activations,
    attention,
    carried,
    counted,
    fake_quantisation,
    qoperators,
    rescaling,
    rotary,
    scan8,
    searches,
    sequences,
    splits,
)

_PASSES = (
    searches.spell_out_searches,
    scan8.unbatch_scans,
    carried.capture_unchanged,
    counted.recognise_counted,
    sequences.collect_appends,
    carried.drop_unused,
    sequences.insert_in_place,
    splits.simplify_splits,
    rescaling.fuse_rescaling,
    qoperators.expand_qoperators,
    fake_quantisation.pass_gradients,
)


def rewrite(model: ir.Model) -> None:
    for run_pass in _PASSES:
        run_pass(model.graph)
        graphs.drop_dead_nodes(model.graph)


def fuse_compounds(graph: ir.Graph) -> None:
    """Runs after the layers are found, so that it changes no name and takes in no weight."""
    activations.fuse_activations(graph)
    rotary.fuse_rotary_embeddings(graph)
    attention.fuse_attention(graph)
    graphs.drop_dead_nodes(graph)
