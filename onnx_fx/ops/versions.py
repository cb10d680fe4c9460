"""Keep a definition from running for a version of its operator that came after it.

A definition holds from its opset onward, and a later onnx package may know later opsets.
"""

import functools
from typing import Any

import onnx

# The newest opsets whose every change has been read. Raise one only after doing so.
REVIEWED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}


def _meaning(schema: onnx.defs.OpSchema) -> Any:
    """All that a schema says, except which element types it allows."""
    operands = [(p.name, p.option, p.description) for p in (*schema.inputs, *schema.outputs)]
    attributes = {
        name: (a.type, a.required, a.default_value, a.description)
        for name, a in schema.attributes.items()
    }
    return schema.doc, operands, attributes


@functools.cache
def _means_the_same(domain: str, name: str, older: int, newer: int) -> bool:
    if not onnx.defs.has(name, older, domain):
        return not onnx.defs.has(name, newer, domain)
    schemas = [onnx.defs.get_schema(name, version, domain) for version in (older, newer)]
    return _meaning(schemas[0]) == _meaning(schemas[1])


def is_reviewed(domain: str, name: str, version: int) -> bool:
    """Whether the operator is as it was in the reviewed opset, but for new element types."""
    newest = REVIEWED.get(domain, version)
    return version <= newest or _means_the_same(domain, name, newest, version)
