"""LSTM, GRU and RNN.

`operators` brings ONNX's weights into torch's layout and calls `run.recurrent`, which takes torch's
fused kernels where they mean the same and `cells` elsewhere.
"""
