"""Run plain torch code as a kernel, and compare it with torch."""

import torch

from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import Recorder, Route
from onnx_fx.loops.operands import Packed
from tests.support.loops import taking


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
