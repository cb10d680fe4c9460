"""Write operators.md from the registry: `python docs/generate_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnx_fx.common import graphs
from onnx_fx.frontend.conversion.audit import STRUCTURAL
from onnx_fx.frontend.rewrite.searches.node import SEARCHES
from onnx_fx.ops import registry, versions

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """\
# Operators

These are the operators that onnx_fx runs. The numbers are an operator's versions: the opsets in
which it appeared or changed. A model at any opset from the first number on can use it.

- An operator that is not listed runs by its ONNX function body, if it has one.
- Above opset {newest}, a listed operator runs if it has only gained element types. If anything else
  has changed, it runs by its function body, or the model is refused.
- `load` names every operator that it cannot convert. `@onnx_fx.op` supplies one, or replaces ours.

`python docs/generate_operators.py` writes this page.
"""
LEFT_OUT_INTRODUCTION = """\
## com.microsoft operators that stay out

These are all that onnxruntime {release} defines and onnx_fx does not run.
[Quantised models](quantised-models.md#onnxruntimes-operators) lists the options that it refuses in
the others.

| Why | Operators |
|---|---|"""
ONNXRUNTIME = "1.32"
NO_CPU_KERNEL = "onnxruntime has no CPU kernel to compare with"
LEFT_OUT = {
    "Its operand is a sparse tensor, which a module does not take": "SparseToDenseMatMul",
    "A packed format that no tool in onnxruntime or onnxruntime-genai writes": (
        "GatherPacked MatMulFpQ4"
    ),
    "For onnxruntime's internal use and its tests": "MaxpoolWithMask SampleOp",
    NO_CPU_KERNEL: """
        BiasDropout BiasSoftmax BitmaskBiasDropout BitmaskDropout ComplexMul ComplexMulConj
        ConvStateReplay DecoderAttention DecoderMaskedSelfAttention DequantizeBFP
        DequantizeWithOrder DynamicSparseAttention EPContext FusedMatMulActivation
        GatedDeltaNetStateReplay GatedRelativePositionBias GemmFastGelu GemmFloat8
        GemmaRotaryEmbedding HyperConnectionLowRankMix Irfft IsAllFinite LongformerAttention
        Mamba2Verify MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulNBitsMlp
        MatMulNBitsQLoRA MatMulNBitsQkv MatMulPacked MoEPacked MulInteger NhwcFusedConv
        PackedAttention PackedMultiHeadAttention PackedSparseAttentionIndexer
        PackedSparseAttentionIndexerMerge PagedAttention QLinearReduceMean QOrderedAttention
        QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention QOrderedMatMul
        QuantizeBFP QuantizeWithOrder RMSNormRotary ReduceSumInteger
        RemovePadding RestorePadding Rfft RouterGateUpProj Snpe SparseAttentionIndexer
        SparsePagedAttention SpeculativePrefixCommit SwiGLU TorchEmbedding
    """,
}


def _operators() -> dict[str, dict[str, list[int]]]:
    """The versions that run, by domain and name."""
    changes = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.since_version <= versions.REVIEWED.get(schema.domain, 1):
            changes[schema.domain, schema.name].add(schema.since_version)
    defined = {key: set(table) for key, table in registry.BUILT_IN.items()}
    defined |= {("", name): {1} for name in STRUCTURAL}
    defined["ai.onnx.preview", "FlexAttention"] = {1}  # holds graphs, so it is not in the registry
    defined |= {(graphs.MICROSOFT, name): {1} for name in SEARCHES}
    found: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for (domain, name), since in sorted(defined.items()):
        if domain != graphs.INTERNAL:
            known = changes.get((domain, name), since)
            found[domain][name] = sorted(version for version in known if version >= min(since))
    return found


def page() -> str:
    lines = [INTRODUCTION.format(newest=versions.REVIEWED[""])]
    for domain, operators in _operators().items():
        lines += [f"## {domain or 'ai.onnx'}", "", "| Operator | Versions |", "|---|---|"]
        lines += [f"| {name} | {', '.join(map(str, found))} |" for name, found in operators.items()]
        lines.append("")
    lines.append(LEFT_OUT_INTRODUCTION.format(release=ONNXRUNTIME))
    lines += [f"| {reason} | {', '.join(names.split())} |" for reason, names in LEFT_OUT.items()]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
