"""With `dynamic_batch=True`: rewrite a model for one row into a model for any number.

Each value that follows from the inputs' data gets the batch along one of its axes, and all else,
sizes included, stays as it is for a single row. `running` finds every value's shape on an example,
`rules` says for each operator where the batch goes, and `checking` compares the result with single
rows. The file's own graph is edited, so that `save` writes the free batch too.
"""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.batching import checking, running
from onnx_fx.frontend.batching.rewriting import Rewriter
from onnx_fx.frontend.read.normalise import normalised


def free_batch(original: ir.Model, outputs: Sequence[str] | None) -> ir.Model:
    """Edit the file's model, as far as `outputs` need it, and return its normalised copy."""
    if original.functions:
        common.InlinePass()(original)
    single = normalised(original, outputs).graph
    try:
        example, other = running.examples(single)
        layouts = Rewriter(original, single, example).run()
        model = normalised(original, outputs)
        checking.compare_with_rows(model.graph, single, other, layouts)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"dynamic_batch=True cannot free the batch: {error}. Load the model without the "
            "option, or cut it before that point with outputs=[...]"
        ) from error
    return model
