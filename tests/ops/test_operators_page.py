"""docs/operators.md lists what the registry holds."""

import onnx

from docs import generate_operators
from onnx_fx.frontend.conversion.audit import STRUCTURAL
from onnx_fx.ops import registry


def test_page_is_current():
    advice = "run python docs/generate_operators.py"
    assert generate_operators.PAGE.read_text() == generate_operators.page(), advice


def test_every_version_but_gradient_has_a_definition():
    missing = [
        (schema.domain, schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if registry.find(schema.domain, schema.name, schema.since_version) is None
        and schema.name not in STRUCTURAL | {"FlexAttention"}
    ]
    # Training goes through torch's autograd instead.
    assert missing == [("ai.onnx.preview.training", "Gradient", 1)]
