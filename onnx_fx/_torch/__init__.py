"""Every use of torch's private names, which any release may move or remove.

A name is looked up when it is needed. If it is missing, the function here warns once and gives the
answer that leads to the slower route. Where there is no other route, it raises `UnsupportedError`.
"""
