"""A small typed language of loop nests, the lowering to it from aten, its passes and printers."""
