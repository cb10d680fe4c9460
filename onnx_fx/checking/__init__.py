"""Compare a module with onnxruntime, in its results and its speed."""
