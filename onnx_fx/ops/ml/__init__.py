"""The domain ai.onnx.ml: what exporters of scikit-learn, XGBoost and LightGBM models write.

The specification leaves much open. There these operators do what onnxruntime does, because that is
what exporters test against.
"""

import functools

from onnx_fx.ops.registry import op

ml_op = functools.partial(op, domain="ai.onnx.ml")
