"""Map types, which onnx_ir lacks, travel through it as opaque types that spell them out."""

from typing import Any

import onnx
import onnx_ir as ir

from onnx_fx.common.graphs import INTERNAL


def hide_map(proto: onnx.TypeProto) -> None:
    spelled = proto.map_type.SerializeToString().hex()
    proto.opaque_type.domain, proto.opaque_type.name = INTERNAL, spelled


def restore_map(proto: onnx.TypeProto) -> None:
    """Undo `hide_map`, also for the elements of a sequence or an optional."""
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    if proto.opaque_type.domain == INTERNAL:
        proto.map_type.ParseFromString(bytes.fromhex(proto.opaque_type.name))


def as_map(onnx_type: Any) -> onnx.TypeProto.Map | None:
    if isinstance(onnx_type, ir.OpaqueType) and onnx_type.domain == INTERNAL:
        return onnx.TypeProto.Map.FromString(bytes.fromhex(onnx_type.name or ""))
    return None
