"""Quantised values, and arithmetic on them.

A quantised tensor holds *levels*, each of which stands for `(level - zero point) * scale`.
"""
