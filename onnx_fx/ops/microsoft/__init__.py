"""onnxruntime's own operators, which its optimisers and quantisers write into models.

ONNX has no schemas for them, so inputs are bound by position: each function lists all of the
operator's inputs in order, and then its attributes. Where the documentation leaves something open,
they do what onnxruntime's CPU kernels do.
"""
