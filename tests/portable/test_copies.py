"""A deep copy and a pickle lose nothing."""

import copy
import pickle

import pytest
import torch
from torch import Tensor, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils import parametrize

import onnx_fx
from onnx_fx.loops import identity
from onnx_fx.loops.identity import digests
from tests.portable.samples import (
    FEEDS,
    Wrapper,
    check_equal,
    check_tagger,
    find,
    inputs,
    pickled,
    quantiser,
)
from tests.support.cases import assert_same
from tests.support.models import parse, run_module, run_onnxruntime
from tests.support.modes import compile_whole
from tests.support.weights import change_weights

WAYS = {
    "deepcopy": copy.deepcopy,
    "torch.save": pickled,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
}


@pytest.fixture(params=WAYS)
def again(request):
    return WAYS[request.param]


def double_first(module, args, results):
    return (results[0] * 2, *results[1:])


def twice(x: Tensor) -> Tensor:
    return x * 2


class Recorder:
    """It refers to the module that refers to it."""

    def __init__(self, module):
        self.module, self.calls = module, 0
        module.register_forward_pre_hook(self.count)

    def count(self, module, args):
        self.calls += module is self.module


def test_it_is_the_same_and_independent(module, again):
    other = again(module)
    assert isinstance(other, type(module).__base__)
    assert (repr(other), other.code) == (repr(module), module.code)
    assert list(other.state_dict()) == list(module.state_dict())
    assert digests(other.repeat.body) == digests(module.repeat.body)
    assert other.graph.owning_module is other
    change_weights(module)
    module.graph.output_node().args = (None,)
    module.recompile()
    check_tagger(other)


def test_keywords_checks_and_failures(module, again):
    other, (x, steps, flip) = again(module), inputs()
    assert_same(other(flip=flip, steps=steps, **{"input:0": x}), [*module(x, steps, flip)])
    with pytest.raises(onnx_fx.InputError, match="'input:0' must have rank 3"):
        other(x[0], steps, flip)
    with pytest.raises(IndexError, match="^Loop 'repeat' > body > Gather 'pick'"):
        other(*inputs(2, 3))


def test_modes_types_and_attributes(module, again):
    module.double().train().mix.eval()
    module.gain.requires_grad_(False)
    module.gain.decay, module.mix.weight.decay = 0.1, [0.2]
    module.note, module.repeat.body.note, module.meta["epoch"] = "root", "body", 3
    module.unused = nn.Linear(1, 1).double()
    find(module.repeat.body.graph, "choose").meta["note"] = "node"
    other = again(module)
    assert [m.training for m in other.modules()] == [m.training for m in module.modules()]
    assert [(p.dtype, p.requires_grad, vars(p)) for p in other.parameters()] == [
        (p.dtype, p.requires_grad, vars(p)) for p in module.parameters()
    ]
    assert (other.note, other.repeat.body.note, other.meta) == ("root", "body", {"epoch": 3})
    for new, old in [(other, module), (other.repeat.body, module.repeat.body)]:
        assert [n.meta for n in new.graph.nodes] == [n.meta for n in old.graph.nodes]
    assert other(*inputs())[0].dtype == torch.float64


def test_exact_constants_still_keep_their_type(again):
    other = again(onnx_fx.load(quantiser())).bfloat16()
    assert other(torch.tensor([20.0])).item() == 199


def test_hooks(module, again):
    module.register_forward_hook(double_first)
    module.repeat.body.choose.register_forward_hook(double_first)
    recorder = Recorder(module)
    other_recorder = again(recorder)
    check_equal(other_recorder.module, module)
    assert other_recorder.calls == recorder.calls == len(FEEDS)


def test_the_hooks_of_a_copy_do_not_reach_compiled_code_of_the_original(module):
    copies = [copy.deepcopy(module) for _ in range(20)]
    for other in copies:
        other.repeat.body.choose.register_forward_hook(double_first)
    assert identity.find(digests(module.repeat.body)) not in [other.repeat.body for other in copies]


def test_edits_and_replaced_layers(module, again):
    module.mix = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    branch = module.repeat.body.choose.else_branch
    (result,) = branch.graph.output_node().args[0]
    with branch.graph.inserting_after(result):
        edited = branch.graph.call_function(torch.ops.aten.leaky_relu.default, (result, 0.5))
    with branch.graph.inserting_after(edited):
        pooled = branch.graph.call_function(nn.functional.max_pool1d, (edited,), {"kernel_size": 1})
    branch.graph.output_node().args = ((pooled,),)
    branch.recompile()
    check_equal(again(module), module)


def test_save_writes_the_weights_of_the_copy(module, again, tmp_path):
    other = again(again(module))
    change_weights(other)
    onnx_fx.save(other, tmp_path / "model.onnx")
    assert_same(run_module(other, FEEDS[0]), run_onnxruntime(tmp_path / "model.onnx", FEEDS[0]))


def test_a_wrapper_keeps_its_ties(module, again):
    wrapper = Wrapper(module)
    wrapper.alias, wrapper.tied = module, module.mix.weight
    other = again(wrapper)
    assert other.alias is other.inner
    assert other.tied is other.inner.mix.weight
    check_equal(other, wrapper)


def test_a_body_alone(module, again):
    branch = module.repeat.body.choose.then_branch
    other = again(branch)
    assert (other.code, other.digest) == (branch.code, branch.digest)
    args = [torch.randn(4), torch.randn(4), None]
    assert_same(other(*args), branch(*args))


def test_a_supplied_operator(again):
    onnx_fx.op("Twice", domain="local")(twice)
    module = onnx_fx.load(parse("g(float[1] x) => (y) { y = local.Twice(x) }"))
    assert again(module)(torch.ones(1)).item() == 2


def test_the_copy_compiles_as_one_graph(module, again):
    given = FEEDS[0]
    assert_same(run_module(compile_whole(again(module)), given), run_module(module, given))


@pytest.mark.parametrize("way", ["deepcopy", "torch.save"])
def test_after_compiling(module, way):
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager")
    compiled(*inputs())
    module.compile(backend="eager")
    other = WAYS[way](compiled)
    expected = run_module(module, FEEDS[0])
    change_weights(module)
    assert_same(run_module(other, FEEDS[0]), expected)


@pytest.mark.slow
def test_the_copy_runs_its_loop_in_kernels(module, again):
    torch.compiler.reset()
    check_tagger(torch.compile(again(module), fullgraph=True))


def test_after_passes_that_annotate_nodes(module, again):
    ShapeProp(module).propagate(*inputs())
    with torch._subclasses.FakeTensorMode():
        find(module.graph, "mix").meta["val"] = torch.empty(1)
    check_tagger(again(module))


def test_a_parametrized_module_copies_but_like_any_other_does_not_pickle(module):
    parametrize.register_parametrization(module, "gain", nn.Tanh())
    check_equal(copy.deepcopy(module), module)
    with pytest.raises(RuntimeError, match="parametrized"):
        pickle.dumps(module)


def test_a_shallow_copy_shares_weights_only(module):
    other = copy.copy(module)
    assert other.gain is module.gain
    assert other.input_names == module.input_names
    other.mix = nn.Identity()
    check_tagger(module)
    assert module.graph.owning_module is module
