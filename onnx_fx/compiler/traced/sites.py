"""The calls of loops and branches that compiled graphs hold, by key."""

import copy
import hashlib
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnx_fx.compiler import identity
from onnx_fx.compiler.hoisting.schedule import Signature
from onnx_fx.compiler.loops import run_loop
from onnx_fx.compiler.mode import native_if
from onnx_fx.compiler.packing import Layout, unpack
from onnx_fx.compiler.plans import Plan, plan_for
from onnx_fx.compiler.purity import why_impure
from onnx_fx.compiler.steps import Values
from onnx_fx.compiler.traced.shapes import ShapeFinder


class Site:
    """A loop has one body and a branch two. They are copies, which later edits do not reach."""

    def __init__(self, bodies: list[Any], layout: Layout, native: bool) -> None:
        self._bodies, self._layout, self._native = copy.deepcopy(bodies), layout, native
        self._plan: Plan | None = None

    def shapes(self, env: ShapeEnv, tensors: list[Tensor], numbers: list[int]) -> Values:
        finder = ShapeFinder(env)
        find = finder.loop if len(self._bodies) == 1 else finder.branch
        with env.ignore_fresh_unbacked_symbols():
            return find(*self._bodies, *unpack(self._layout, tensors, numbers))  # type: ignore[operator]

    def run(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        args = unpack(self._layout, tensors, numbers)
        with native_if(self._native):
            if len(self._bodies) == 1:
                count, _, state, scanned, *_ = args
                if self._plan is None:
                    signature = Signature(len(state), len(scanned), count is not None)
                    self._plan = plan_for(self._bodies[0], signature)
                results = run_loop(self._bodies[0], args, stack_sequences=True, plan=self._plan)
            else:
                results = self._bodies[not args[0]](*args[1])
        return [
            value if isinstance(value, Tensor) else self._stack(value, position, tensors, numbers)
            for position, value in enumerate(results)
        ]

    def _stack(self, rows: list[Tensor], position: int, tensors: Any, numbers: Any) -> Tensor:
        if rows:
            return torch.stack(rows)
        # No row shows the shape that was promised for them.
        env = ShapeEnv()
        with FakeTensorMode(shape_env=env, static_shapes=True) as mode:
            fakes: list[Tensor] = [mode.from_tensor(tensor.detach()) for tensor in tensors]
            like = self.shapes(env, fakes, numbers)[position]
        return torch.empty([0, *like.shape[1:]], dtype=like.dtype, device=like.device)


SITES: dict[str, Site] = {}


def register(digests: tuple[tuple[str, ...], ...], layout: Layout, native: bool) -> str | None:
    """The key of a call, or None if its bodies must run just as they are written."""
    key = hashlib.sha256(repr((digests, layout, native)).encode()).hexdigest()[:32]
    if key not in SITES:
        bodies = list(map(identity.find, digests))
        if any(map(why_impure, bodies)):
            return None
        SITES[key] = Site(bodies, layout, native)
    return key
