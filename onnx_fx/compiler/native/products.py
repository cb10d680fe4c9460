from typing import Any


def decompositions() -> dict[Any, Any]:
    return {}
