"""Run plain torch code as a kernel, and compare it with torch."""

import contextlib
from unittest import mock

import torch

from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import Recorder, Route
from onnx_fx.engine.lowering import levels, windows
from onnx_fx.engine.passes import batching, library, packing, reusing
from onnx_fx.engine.printing import c_nests
from onnx_fx.engine.targets import cpu
from onnx_fx.loops.operands import Packed
from tests.support.loops import taking


@contextlib.contextmanager
def on_threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@contextlib.contextmanager
def as_if_large(threads):
    """Small programs get what only large ones repay: the library's kernels, panels and threads."""
    with (
        mock.patch.multiple(library, MIN_TOTAL_WORK=0, MIN_WORK=0, MIN_REPEATED_WORK=0),
        mock.patch.multiple(packing, MIN_PANELLED=0, MIN_PANEL_USES=0),
        mock.patch.object(library, "MAX_REUSED_WEIGHTS", 16),
        mock.patch.object(windows, "_MIN_LIBRARY_WORK", (0, 0)),
        mock.patch.object(levels, "MIN_WORK", 0),
        mock.patch.object(batching, "MIN_WEIGHTS", 1),
        mock.patch.object(reusing, "MIN_SAVED_TERMS", 1),
        mock.patch.object(cpu, "MIN_SHARED_WORK", 0),
        mock.patch.object(c_nests, "MIN_THREADED_CYCLES", 0),
        on_threads(threads),
    ):
        yield


class Function(Region):
    def __init__(self, function, count):
        super().__init__(Recorder("a function"), Packed((torch.empty(0),) * count).layout, False)
        self._function = function

    def in_python(self, args):
        results = self._function(*args)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    def staged(self, stager, args):
        return self.in_python(args)

    def __call__(self, *tensors):
        results = self.call(list(tensors), ())
        self.recorder.note(Route.KERNEL)
        return results


def check_kernel(function, *inputs, **tolerance):
    """Each of `inputs` is the tensors of a call. Sizes that differ between calls become symbols."""
    kernel = Function(function, len(inputs[0]))
    for tensors in inputs:
        actual, expected = kernel(*tensors), kernel.in_python(tensors)
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def check_gradients(function, *tensors, **tolerance):
    kernel = Function(function, len(tensors))
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]

    def gradients(results):
        floats = [y for y in results if y.is_floating_point()]
        loss = sum((y.flatten() * torch.linspace(-1, 2, y.numel())).sum() for y in floats)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    with taking(Route.KERNEL, backward=Route.KERNEL):
        actual = gradients(kernel(*tensors))
    torch.testing.assert_close(actual, gradients(kernel.in_python(tensors)), **tolerance)
