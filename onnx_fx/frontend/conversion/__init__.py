"""Stage 4: from the ONNX graph and the module tree to fx graphs."""
