"""Loops and branches as torch's `scan`, `while_loop` and `cond`, which exports can hold."""
