"""Know bodies by their content, since compiled code outlives a module and even a process."""

import copy
import hashlib
from collections.abc import Callable
from weakref import WeakSet, finalize

from torch import fx, nn

from onnx_fx._torch.modules import has_hooks
from onnx_fx.loops.purity import graphs_in

_BODIES: WeakSet[fx.GraphModule] = WeakSet()
# Those that belong to no model, and may outlive all.
_COPIES: WeakSet[fx.GraphModule] = WeakSet()
# Changes whenever any body does, which is quicker to check than the digests of many.
EDITS = [0]


def enrol(body: fx.GraphModule) -> str:
    """The digest of a body's own code, which it must keep as `digest`."""
    _BODIES.add(body)
    EDITS[0] += 1
    places = [node.meta.get("onnx_node") for node in body.graph.nodes]
    return hashlib.sha256(ascii((body.code, places)).encode()).hexdigest()


def digests(body: nn.Module) -> tuple[str, ...]:
    """What identifies a body together with those inside it."""
    return tuple([inner.digest for inner in graphs_in(body)])  # noqa: C409 (dynamo traces this)


def _equal_bodies(wanted: tuple[str, ...]) -> list[fx.GraphModule]:
    return [b for b in list(_BODIES) if b.digest == wanted[0] and digests(b) == wanted]


def find(wanted: tuple[str, ...]) -> fx.GraphModule:
    """A body with this content, preferably without hooks: they may be another model's."""
    return min(_equal_bodies(wanted), key=lambda body: any(map(has_hooks, body.modules())))


def private_copy(body: fx.GraphModule) -> fx.GraphModule:
    """A copy that later edits do not reach, and that counts as no model's."""
    _COPIES.update(graphs_in(own := copy.deepcopy(body)))
    return own


def after_last_model(wanted: tuple[str, ...], release: Callable[[], None]) -> None:
    """Call a function once no model has a body with this content."""
    if owned := [body for body in _equal_bodies(wanted) if body not in _COPIES]:
        finalize(owned[0], after_last_model, wanted, release).atexit = False
    else:
        release()
