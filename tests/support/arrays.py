"""Seeded operands."""

import numpy as np


class Draw:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def floats(self, *shape, size=1.0):
        return np.asarray(size * self.rng.standard_normal(shape), np.float32)

    def levels(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max + 1, shape), dtype)

    def scales(self, *shape, size=0.02):
        return np.asarray(size * self.rng.uniform(0.5, 1.5, shape), np.float32)
