"""The kernel language: scalar expressions, a graph of tensors, and statements on memory."""
