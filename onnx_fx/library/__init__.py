"""Hand-written kernels in C, the compilers that build them, and the disk cache."""
