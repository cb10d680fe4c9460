"""How control flow runs fast.

`hoisting` takes work out of a loop's steps, `native` runs the steps that remain without Python, and
`traced` presents both to `torch.compile` as one operator. All of it is derived from the live bodies
and layers, and holds no weights.
"""
