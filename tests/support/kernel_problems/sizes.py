"""Sizes around the edges of tiles and blocks."""

SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 49, 64, 65)


def windows(p):
    """Lengths, strides and dilations. The last length is even, which few kernels take."""
    kernel = [*p.choose([], [1], [2], [3], [5]), p.choose(2, 4)]
    return kernel, *([p.choose(1, 1, 1, 2, 2, 3) for _ in kernel] for _ in range(2))
