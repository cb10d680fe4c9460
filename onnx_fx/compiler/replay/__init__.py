"""Inference of a convolutional network as a replay of its first call with the same sizes.

Dynamo's guards and the Python between the kernels cost as much as a light layer does. So a
`recorder` runs the model once, `lowering` finds kernels for the work between the convolutions, a
`program` calls them all from C, and a snapshot stands in for the guards.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnx_fx import fallbacks
from onnx_fx._torch.tracing import can_intercept
from onnx_fx.compiler.feed_forward.functions import LAYERS, WITH_MODES, attribute
from onnx_fx.compiler.replay.program import Program
from onnx_fx.compiler.replay.recorder import Recorder
from onnx_fx.compiler.snapshot import Snapshot
from onnx_fx.fallbacks import Refused
from onnx_fx.loops.purity import is_pure

# A recording costs a few calls. So sizes or weights that keep changing must come to an end of them.
MAX_RECORDINGS = 64
# What makes one recording useless mostly does so at all sizes.
MAX_IN_VAIN = 4
# So many light calls for each layer may be left to torch. Inductor would take more of them faster.
MAX_TORCH_CALLS = {"eager": 1.0, "compiled": 0.25}

# The mode, the number of threads, and the shape and type of each input.
Key = tuple[Any, ...]


def _check_node(root: nn.Module, node: fx.Node) -> None:
    name, value = node.meta.get("onnx_node", node.name), attribute(root, node)
    if isinstance(value, Tensor) or (node.op == "get_attr" and node.target == "training"):
        return
    if node.op in ("get_attr", "call_module"):
        if type(value) not in LAYERS or (type(value) in WITH_MODES and value.training):
            raise Refused(f"{name} is not one of torch's plain layers, or is in training mode")
    elif not is_pure(node):
        raise Refused(f"{name} is random, or a supplied operator")


def _weights_and_constants(root: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The constants are what no `state_dict` holds."""
    weights, constants = list[Tensor](root.parameters()), list[Tensor]()
    for module in root.modules():
        for name, x in module.named_buffers(recurse=False):
            (constants if name in module._non_persistent_buffers_set else weights).append(x)
    for x in weights + constants:
        if type(x) not in (Tensor, nn.Parameter) or not x.is_cpu or x.layout != torch.strided:
            raise Refused("a weight is not a plain tensor on the CPU")
    return weights, constants


class Replay:
    """`refusal` says why the latest call that could have had a program has none."""

    def __init__(self, graph: fx.Graph, still_holds: Callable[[nn.Module], bool]) -> None:
        self._graph, self._still_holds = graph, still_holds
        self._recordings = 0
        self._in_vain: set[Key] = set()
        self.refusal: str | None = None
        self.forget()

    def forget(self) -> None:
        """Let go of the weights."""
        self._snapshot: Snapshot | None = None
        self.programs: dict[Key, Program | None] = {}

    def _refuse(self, reason: str) -> None:
        if reason != self.refusal:
            fallbacks.LOG.info("inference is not replayed as one program: %s", reason)
        self.refusal = reason

    def _record(self, root: nn.Module, function: Any, inputs: list[Any], key: Key) -> Program:
        weights, constants = _weights_and_constants(root)
        self._snapshot = self._snapshot or Snapshot(root)
        if self._snapshot.has_hooks or not self._still_holds(root) or not can_intercept():
            raise Refused("a module has hooks, or a block was changed")
        for node in self._graph.nodes:
            _check_node(root, node)
        try:
            program = Recorder(weights, constants).program(partial(function, root), inputs)
            layers = len(self._graph.find_nodes(op="call_module"))
            if sum(step.cost for step in program.left_to_torch) > layers * MAX_TORCH_CALLS[key[0]]:
                name = max(program.left_to_torch, key=lambda step: step.cost).operator.name()
                raise Refused(f"too much of its work has no kernel, such as {name}")
        except Refused:
            self._in_vain.add(key)
            raise
        return program

    def _program_for(
        self, root: nn.Module, function: Any, inputs: list[Any], key: Key
    ) -> Program | None:
        if self._snapshot is None or not self._snapshot.holds(root):
            self.forget()
        program = self.programs.get(key)
        if program.is_outdated() if program else key not in self.programs:
            if self._recordings >= MAX_RECORDINGS or len(self._in_vain) >= MAX_IN_VAIN:
                self._refuse("it has been recorded too often")
                return None
            self._recordings += 1
            try:
                program, self.refusal = self._record(root, function, inputs, key), None
            except Refused as refusal:
                program = None
                self._refuse(str(refusal))
            self.programs[key] = program
        return program

    def run(
        self, root: nn.Module, function: Any, inputs: list[Any], mode: str
    ) -> tuple[Any] | None:
        """Return `function(root, *inputs)` in a tuple, or None without a program for it."""
        if not all(isinstance(x, Tensor) and x.layout == torch.strided for x in inputs):
            self._refuse("an input is not a dense tensor")
            return None
        key = mode, torch.get_num_threads(), *[(x.shape, x.dtype) for x in inputs]
        if key in self._in_vain or not (program := self._program_for(root, function, inputs, key)):
            return None
        if (results := program.run(inputs)) is None:
            self._refuse("a kernel gave up on a call's values, or torch has changed a layout")
        return results or (function(root, *inputs),)
