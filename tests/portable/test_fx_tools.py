"""fx's own tools take a loaded module."""

import operator

import torch
from torch import fx

import onnx_fx
from tests.portable.samples import Wrapper, check_equal, check_tagger, find, inputs, pickled
from tests.support.cases import CASES, assert_same, check_case, model_path
from tests.support.models import parse


def graphs_in(module):
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def test_every_case_survives_lint_dead_code_removal_and_the_interpreter():
    for case in CASES:
        module = onnx_fx.load(model_path(case))
        for part in graphs_in(module):
            part.graph.lint()
            part.graph.eliminate_dead_code()
            part.recompile()
        check_case(fx.Interpreter(module).run, case)


def test_a_transformer(module):
    transformed = fx.Transformer(module).transform()
    check_tagger(transformed)
    module.graph = transformed.graph
    check_tagger(torch.jit.script(pickled(module)))


def test_an_edit_of_a_body_takes_effect(module):
    given = inputs(20, 17, True)
    module(*given)
    branch = module.repeat.body.choose.then_branch
    find(branch.graph, operator.mul).target = torch.minimum
    branch.recompile()
    expected = module(given[0], torch.tensor(0), given[2])[0]
    for _ in range(17):
        expected = torch.minimum(module.mix(expected), module.gain)
    assert_same(module(*given)[0], expected)


def test_print_readable(module):
    text = module.print_readable(print_output=False)
    assert "self.repeat(" in text
    assert "self.choose(" in module.repeat.body.print_readable(print_output=False)


def test_symbolic_trace_keeps_the_model_as_one_call(module):
    wrapper = Wrapper(module)
    traced = fx.symbolic_trace(wrapper)
    assert traced.inner is module
    check_equal(traced, wrapper)


def test_symbolic_trace_with_a_sequence():
    class Joiner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            text = "g(seq(float) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }"
            self.inner = onnx_fx.load(parse(text))

        def forward(self, x):
            return self.inner(s=[x, -x])

    assert fx.symbolic_trace(Joiner())(torch.ones(1)).tolist() == [1, -1]
