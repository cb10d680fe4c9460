"""How the windows of a convolution lie along one axis."""

from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    size: int = 1
    input_stride: int = 0
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def result(self) -> int:
        reach = (self.kernel - 1) * self.dilation + 1
        return (self.size + self.before + self.after - reach) // self.stride + 1

    @property
    def halo(self) -> int:
        """How many more positions than results a plane of one phase needs."""
        return (self.kernel - 1) * self.dilation // self.stride

    def overlaps(self) -> list[tuple[int, range, slice]]:
        """Return each tap that meets the image, the results for which it does, and its pixels."""
        found = []
        for tap in range(self.kernel):
            start, step = tap * self.dilation - self.before, self.stride
            first, end = max(-(start // step), 0), min(-((start - self.size) // step), self.result)
            if first < end:
                pixels = slice(start + first * step, start + (end - 1) * step + 1, step)
                found.append((tap, range(first, end), pixels))
        return found

    def taps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the phases of the stride that are read, and each tap's phase and shift."""
        shifts, remainders = np.divmod(np.arange(self.kernel) * self.dilation, self.stride)
        return *np.unique(remainders, return_inverse=True), shifts
