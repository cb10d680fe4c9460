"""The `forward` that `torch.compile` sees: faster forms of heavy operators, in short functions."""
