"""Products, convolutions and attention in C, for inference on CPUs with AVX2 or AVX-512.

The kernels keep no copy of a weight. Each is an operator whose result is contiguous, and which
leaves to torch the calls that it cannot take, so that torch reports what is wrong with them.
"""
