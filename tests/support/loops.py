"""Look at how a module's loops were converted, and at how they ran."""

import contextlib
import gc
import sys
from unittest import mock

import torch

from onnx_fx.compiler import routes
from onnx_fx.compiler.routes import Route
from onnx_fx.library import toolchain
from onnx_fx.runtime.control import Loop
from tests.support.cases import as_outputs, to_torch


def loops_of(module):
    return [child for child in module.modules() if isinstance(child, Loop)]


class NotTaken(Exception):
    """The model was not one kernel."""


def in_one_kernel(module):
    """`torch.compile(module)`, but it raises unless a call is one program."""

    def run(*inputs):
        with (
            mock.patch.object(type(module), "_forward_to_compile", side_effect=NotTaken),
            routes.recording() as records,
        ):
            results = compiled(*inputs)
        if {record.route for record in records} != {Route.KERNEL}:
            raise NotTaken(*map(str, records))
        return results

    compiled = torch.compile(module)
    return run


@contextlib.contextmanager
def sources():
    """Collects the C of each program that is built inside."""
    found, library = [], toolchain.Build.library

    def note(build, source, units=()):
        found.append(source)
        return library(build, source, units)

    with mock.patch.object(toolchain.Build, "library", note):
        yield found


@contextlib.contextmanager
def taking(route, backward=None):
    """Asserts that calls were made inside, and that all took this route."""
    with routes.recording() as records:
        yield records
    expected = {(route, False)} | ({(backward, True)} if backward else set())
    # A model around a loop that has no kernel is in parts, or as written.
    is_of_loops = route not in (Route.KERNEL, Route.PARTS, Route.AS_WRITTEN)
    own = [x for x in records if not (is_of_loops and x.place == routes.MODEL)]
    found = {(record.route, record.is_backward) for record in own}
    assert found - {(Route.COMPILED_GRAPH, False)} == expected, list(map(str, records))


def in_kernels():
    return taking(Route.KERNEL, backward=Route.KERNEL)


def as_written(module):
    """The module, with hooks that keep every loop from being rearranged."""
    for loop in loops_of(module):
        loop.body.register_forward_pre_hook(lambda *_: None)
    return module


def python_calls(function, *args):
    """How many Python functions a call enters."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call"

    gc.disable()  # a collection calls other libraries' callbacks
    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
        gc.enable()
    return count


def gradients(run, module, inputs):
    """Those of all weights and float inputs, for a fixed weighted sum of the float outputs."""
    inputs = [x.requires_grad_() if x.is_floating_point() else x for x in to_torch(inputs)]
    outputs = [y for y in as_outputs(run(*inputs)) if y.requires_grad]
    loss = sum((y.flatten() * torch.linspace(-1, 2, y.numel())).sum() for y in outputs)
    leaves = [x for x in (*module.parameters(), *inputs) if x.requires_grad]
    return torch.autograd.grad(loss, leaves, materialize_grads=True)
