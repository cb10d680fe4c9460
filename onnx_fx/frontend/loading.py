"""The way through the stages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnx_fx.frontend import origin
from onnx_fx.frontend.blocks import record, split_into_blocks
from onnx_fx.frontend.conversion import onnx2torch_fallback
from onnx_fx.frontend.conversion.audit import audit
from onnx_fx.frontend.conversion.graph import to_module
from onnx_fx.frontend.layers import Tree, build_tree
from onnx_fx.frontend.layers.calls import calls_by_layer
from onnx_fx.frontend.layers.separating import separate_duplicates, separation
from onnx_fx.frontend.read import read
from onnx_fx.frontend.read.normalise import normalised
from onnx_fx.frontend.read.source import Source, describe
from onnx_fx.frontend.rewrite import fuse_compounds, rewrite
from onnx_fx.frontend.rewrite.float16 import widen_float16
from onnx_fx.runtime.module import OnnxModule


def load(
    source: Source,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    trainable: Sequence[str] = (),
    blocks: bool = False,
    dynamic_batch: bool = False,
) -> OnnxModule:
    """Turn an ONNX model into a `torch.fx.GraphModule`.

    It is in eval mode, unless the file was exported in training mode.

    Args:
        source: A path, bytes, a binary file, a `ModelProto` or an `onnx_ir.Model`. It is only read.
        inputs: Names of values to take as the inputs. What computed them is dropped. Any of the
            graph's own inputs that is still needed comes after them.
        outputs: Names of values to return instead of the graph's outputs. What they do not need is
            dropped, inputs included.
        trainable: Names of stored tensors to make parameters, beside those that look like weights.
        blocks: Whether the authors' blocks are modules that are called, and not one flat graph.
        dynamic_batch: Whether to rewrite a file for a batch of 1 so that it takes any batch on
            axis 0, and gives each row what it gives that row alone.

    Raises:
        ModelError: The source is not a valid model.
        UnsupportedError: The model needs something that onnx_fx lacks. All of it is listed.
    """
    return build(
        source, outputs, trainable, inputs=inputs, blocks=blocks, dynamic_batch=dynamic_batch
    )


def build(
    source: Source,
    outputs: Sequence[str] | None,
    trainable: Sequence[str],
    adapt: Callable[[OnnxModule, ir.Graph], None] | None = None,
    *,
    inputs: Sequence[str] | None = None,
    blocks: bool = False,
    edit: Callable[[ir.Graph], None] | None = None,
    dynamic_batch: bool = False,
) -> OnnxModule:
    """`adapt` may change the module, given the graph it came from, before its state is recorded."""
    original, model = read(source, outputs, inputs)
    if inputs is not None:
        outputs = [value.name or "" for value in model.graph.outputs]

    def prepare(model: ir.Model) -> ir.Model:
        if edit is not None:  # it changes what the module computes, but not what `save` writes
            edit(model.graph)
        onnx2torch_fallback.borrow(model.graph)
        return model

    def find_layers(model: ir.Model) -> tuple[Any, Tree]:
        recorded = record(model.graph) if blocks else None
        rewrite(model)
        return recorded, build_tree(model, original, trainable)

    prepare(model)
    audit(model.graph, describe(source))
    if dynamic_batch:
        from onnx_fx.frontend.batching import free_batch  # late, since it imports sympy

        model, required = free_batch(original, outputs)
    recorded, tree = find_layers(model)
    if merged := separate_duplicates(original, tree):
        del tree  # with its copy of the weights
        model = prepare(normalised(original, outputs))
        recorded, tree = find_layers(model)
    fuse_compounds(model.graph)
    widen_float16(model.graph, tree.root)
    unsavable = onnx2torch_fallback.install(model.graph, tree.root)
    module = to_module(model.graph, tree.root)
    if dynamic_batch:
        ports = zip(module._inputs, required, strict=True)
        module._inputs = tuple(replace(port, required=sizes) for port, sizes in ports)
    if recorded is not None:
        split_into_blocks(module, recorded)
    module._key_changes = separation(merged, tree) if merged else tree.key_changes
    if adapt is not None:
        adapt(module, model.graph)
    if tree.in_training:  # so that the module computes what the file says
        for child in module.modules():
            child.training = child in tree.in_training or bool(child._modules)
    cut_like = None if outputs is None else model.graph
    module._origin = origin.record(module, original, tree.held, cut_like, unsavable)  # type: ignore[assignment]
    vars(module)["_origin"]["guessed"] = tree.guessed
    vars(module)["_origin"]["calls"] = calls_by_layer(model.graph)
    vars(module)["_origin"]["in_training"] = bool(tree.in_training)
    return module
