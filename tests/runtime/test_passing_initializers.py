"""An initializer that is also an input stays a weight, and may be passed by keyword."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.arrays import Draw
from tests.support.cases import as_outputs, assert_same, to_torch
from tests.support.models import parse, run_onnxruntime

draw = Draw()
X = draw.floats(4, 1, 3)
STORED = {
    "w": draw.floats(3, 2),
    "b": draw.floats(1, 1, 2),
    "gates": draw.floats(1, 8, 2),
    "recurrent": draw.floats(1, 8, 2),
    "floor": np.float32(-0.1),
    "shape": np.array([-1, 2]),
    "k": np.array([1]),
}
PASSED = {
    "a constant": {"floor": np.array(0.05, np.float32)},
    "a shape and a count": {"shape": np.array([2, 4]), "k": np.array([3])},
    "a transposed weight": {"w": draw.floats(3, 2)},
    "a bias of another shape": {"b": draw.floats(4, 1, 2)},
    "reordered gates": {"gates": draw.floats(1, 8, 2)},
}


def model():
    proto = parse("""g (float[T, 1, 3] x, float[3, 2] w, float[A, 1, 2] b, float[1, 8, 2] gates,
        float[1, 8, 2] recurrent, float floor, int64[2] shape, int64[1] k) => (float[N, K] y) {
        product = MatMul(x, w)
        shifted = Add(product, b)
        states = LSTM<hidden_size = 2>(shifted, gates, recurrent)
        raised = Max(states, floor)
        rows = Reshape(raised, shape)
        y, where = TopK(rows, k)
    }""")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in STORED.items())
    return proto


def check(run, passed, source=None, **tolerance):
    result = run(to_torch(X), **{name: to_torch(value) for name, value in passed.items()})
    expected = run_onnxruntime(source or model(), {"x": X} | passed)
    assert_same(as_outputs(result.detach().float()), expected, **tolerance)


@pytest.fixture
def module():
    return onnx_fx.load(model())


@pytest.mark.parametrize("name", PASSED)
def test_for_one_call(module, name):
    keys, code = list(module.state_dict()), module.code
    check(module, PASSED[name])
    check(module, {})
    assert (module.input_names, list(module.state_dict()), module.code) == (["x"], keys, code)


@pytest.mark.every_torch
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("name", ["a constant", "a transposed weight"])
def test_compiled_as_one_graph_and_after_new_weights(module, name, is_inner, tmp_path):
    torch.compiler.reset()
    call = (lambda x, **passed: module(x, **passed)) if is_inner else module
    compiled = torch.compile(call, backend="eager", fullgraph=True)
    with torch.no_grad():
        check(compiled, PASSED[name])
        check(compiled, {})
        module.load_state_dict({k: x / 2 for k, x in module.state_dict().items()}, assign=True)
        onnx_fx.save(module, tmp_path / "halved.onnx")
        for run in (compiled, module):
            check(run, PASSED[name], tmp_path / "halved.onnx")


@pytest.mark.parametrize("name", ["w", "gates"])
def test_gradients_reach_the_argument_and_the_other_weights(module, name):
    module(to_torch(X)).sum().backward()
    expected = {key: weight.grad for key, weight in module.named_parameters()}
    module.zero_grad()
    given = to_torch(STORED[name]).requires_grad_()
    module(to_torch(X), **{name: given}).sum().backward()
    (replaced,) = [key for key, weight in module.named_parameters() if weight.grad is None]
    torch.testing.assert_close(given.grad.norm(), expected.pop(replaced).norm())
    torch.testing.assert_close({key: module.get_parameter(key).grad for key in expected}, expected)


@pytest.mark.parametrize("blocks", [False, True])
def test_each_weight_of_an_exported_network(blocks, tmp_path):
    block = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.BatchNorm1d(3))
    network, x = nn.Sequential(block, nn.Linear(4, 2)).eval(), draw.floats(2, 2, 4)
    options = {"dynamo": False, "keep_initializers_as_inputs": True, "input_names": ["x"]}
    torch.onnx.export(network, (to_torch(x),), path := tmp_path / "model.onnx", **options)
    module = onnx_fx.load(path, blocks=blocks)
    for tensor in onnx.load(path).graph.initializer:
        passed = abs(draw.floats(*tensor.dims))
        result = module(to_torch(x), **{tensor.name: to_torch(passed)}).detach()
        assert_same([result], run_onnxruntime(path, {"x": x, tensor.name: passed}))


def test_follows_the_dtype(module):
    check(module, PASSED["a constant"])
    assert module.double()(to_torch(X), floor=torch.tensor(0.0)).dtype == torch.float64
    check(module, PASSED["a constant"])


def test_follows_the_training_mode():
    module = onnx_fx.load(
        parse("""g (float[N] x, float floor) => (float[N] y) <float floor = {-1}> {
            kept = Dropout(x)  y = Max(kept, floor) }""")
    )
    x, floor = torch.ones(100), torch.tensor(0.5)
    assert set(module(x, floor=floor).tolist()) == {1}
    assert set(module.train()(x, floor=floor).tolist()) == {0.5, 2}


def test_copies_hold_no_variant(module):
    size = len(pickle.dumps(module))
    check(module, PASSED["a constant"])
    assert len(pickle.dumps(module)) == size
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        check(other, PASSED["a constant"])
    check(torch.jit.script(module), {})


def test_wrong_arguments_are_named(module):
    with pytest.raises(onnx_fx.InputError, match=r"no input 'flor'.*\['x'\].*'floor'"):
        module(to_torch(X), flor=torch.tensor(0.0))
    with pytest.raises(onnx_fx.InputError, match="'floor' must be a float tensor"):
        module(to_torch(X), floor=torch.tensor(0))


def test_a_changed_module_is_refused(module):
    check(module, PASSED["a constant"])
    hook = module.linear.register_forward_hook(lambda *args: None)
    with pytest.raises(onnx_fx.InputError, match="'linear' has a hook"):
        check(module, PASSED["a constant"])
    hook.remove()
    module.linear = nn.Sequential(module.linear)
    with pytest.raises(onnx_fx.InputError, match="original graph, but the type of 'linear'"):
        check(module, PASSED["a constant"])


def test_an_operator_that_was_replaced_since_the_load_is_refused():
    module = onnx_fx.load(model())
    onnx_fx.op("Max")(torch.minimum)
    with pytest.raises(onnx_fx.InputError, match="Max has another definition"):
        module(torch.from_numpy(X), floor=torch.tensor(0.0))
