"""Run a model's graphs on staged tensors, with their loops, branches, sequences and gradients."""
