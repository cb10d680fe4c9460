"""What makes a module fast under `torch.compile`: choosing the route of a call, and recording it.

All of it is derived from the live bodies and layers, and holds no weights.
"""
