"""Arguments are checked, and converted, on every way into a module."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_fx
from tests.support.models import parse

X, N = torch.tensor([1.0, 2.0]), torch.tensor([3, 4], dtype=torch.int32)


@pytest.fixture
def module():
    torch._dynamo.reset()
    return onnx_fx.load(
        parse("""g(float[2] "x:0", int32[2] self) => (float[2] y, int32[2] m)
            <float[2] w = {2, 3}> { y = Mul("x:0", w)  m = Neg(self) }""")
    )


def identity(declared):
    return onnx_fx.load(parse(f"g({declared} x) => (y) {{ y = Identity(x) }}"))


def check(results):
    assert [y.tolist() for y in results] == [[2, 6], [-3, -4]]
    assert [y.dtype for y in results] == [torch.float32, torch.int32]


def test_by_position_and_by_name(module):
    check(module(X, N))
    check(module(X, self=N))
    check(module(**{"self": N, "x:0": X}))
    check(module.forward(X, N))


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((X,), {}, "'self' is missing"),
        ((X, N, N), {}, "takes 2 inputs"),
        ((X, N), {"mask": N}, "no input 'mask'"),
        ((X, N), {"x:0": X}, "both by position and by name"),
        ((N, N), {}, "'x:0' must be a float tensor.*torch.int32"),
        ((X, X), {}, "'self' must be an integer tensor"),
        ((X, N.bool()), {}, "'self' must be an integer tensor"),
        ((X[None], N), {}, r"'x:0' must have rank 1.*\[1, 2\]"),
        ((X.numpy(), N), {}, "torch.from_numpy"),
        ((None, N), {}, "not NoneType"),
    ],
)
def test_wrong_calls(module, args, kwargs, cause):
    with pytest.raises(onnx_fx.InputError, match=cause):
        module(*args, **kwargs)


def test_declared_sizes_are_not_enforced():
    assert identity("float[2]")(torch.zeros(5)).shape == (5,)


@pytest.mark.parametrize(
    ("declared", "given", "fits", "overflows"),
    [
        ("int32", torch.int64, -(2**31), 2**31),
        ("uint8", torch.int8, 127, -1),
        ("int8", torch.uint8, 127, 128),
        ("uint64", torch.int64, 2**63 - 1, -1),
        ("int64", torch.uint64, 2**63 - 1, 2**63),
    ],
)
def test_integers_are_converted_if_they_fit(declared, given, fits, overflows):
    module = identity(f"{declared}[1]")
    result = module(torch.tensor([fits], dtype=given))
    assert (result.dtype, result.tolist()) == (getattr(torch, declared), [fits])
    with pytest.raises(onnx_fx.InputError, match="'x' has values that do not fit"):
        module(torch.tensor([overflows], dtype=given))


def test_floats_follow_the_module(module):
    check(module(X.double(), N))
    for dtype in (torch.float64, torch.bfloat16):
        assert module.to(dtype)(X, N)[0].dtype == dtype
        assert identity("float[2]").to(dtype)(X).dtype == dtype


def test_floats_follow_weights_that_are_passed_in(module):
    weights = {name: weight.double() for name, weight in module.named_parameters()}
    precise = X.double() + 1e-12
    result = torch.func.functional_call(module, weights, (precise, N))[0]
    assert torch.equal(result, precise * torch.tensor([2, 3]))


@pytest.mark.parametrize(
    "text", [np.array(["a", "é"]), np.array([b"a", "é".encode()]), np.array(["a", "é"], object)]
)
def test_strings(text):
    result = identity("string[2]")(text)
    assert (result.dtype, result.tolist()) == (object, ["a", "é"])


@pytest.mark.parametrize("text", [X, ["a"], np.array([None]), np.array([b"\xff"])])
def test_what_is_not_strings(text):
    with pytest.raises(onnx_fx.InputError, match="'x'"):
        identity("string[1]")(text)


def test_sequences():
    module = identity("seq(float[2])")
    assert [item.tolist() for item in module((X.double(), X[0]))] == [[1, 2], 1]
    with pytest.raises(onnx_fx.InputError, match="must be a list"):
        module(X)
    with pytest.raises(onnx_fx.InputError, match="must hold a float tensor"):
        module([X, N])


def test_an_optional_may_be_left_out():
    module = onnx_fx.load(parse("g(optional(float[2]) x) => (y) { y = OptionalHasElement(x) }"))
    assert [module().item(), module(None).item(), module(x=X).item()] == [False, False, True]


def test_maps():
    assert identity("map(string, float)")({"a": 1.0}) == {"a": 1.0}
    assert identity("seq(map(int64, float))")([{1: 2.0}]) == [{1: 2.0}]
    with pytest.raises(onnx_fx.InputError, match="must be a dict"):
        identity("map(string, float)")(X)


def test_hooks_see_the_checked_arguments_in_order(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append([a.dtype for a in args]))
    check(module(**{"self": N.long(), "x:0": X}))
    assert seen == [[torch.float32, torch.int32]]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, n):
        return self.inner(x, self=n)


def compiled_in_place(module, **options):
    module.compile(**options)
    return module


WAYS = {
    "compile": torch.compile,
    "in_place": compiled_in_place,
    "wrapped": lambda module, **options: torch.compile(Wrapper(module), **options),
}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_compiled_calls_are_converted(module, way, hooked):
    if hooked:
        module.register_forward_pre_hook(lambda _, args: (args[0] * 2, args[1]))
    graphs = []
    run = WAYS[way](module, fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    check(run(X.double() / (1 + hooked), N.long()))
    assert graphs
    with pytest.raises((onnx_fx.InputError, RuntimeError), match="do not fit"):
        run(X.double(), N.long() + 2**40)


@pytest.mark.parametrize("way", WAYS)
def test_compiled_calls_are_checked(module, way):
    with pytest.raises(onnx_fx.InputError, match="must have rank 1"):
        WAYS[way](module, backend="eager")(X[None], N)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("way", ["compile", "in_place"])
def test_many_models_share_no_compiled_frame(way, fullgraph):
    torch._dynamo.reset()
    graphs = []
    count = torch._dynamo.config.recompile_limit + 2
    for i in range(count):
        text = f"g(float[2] x{i}) => (y) <float k = {{{i + 2}}}> {{ y = Mul(x{i}, k) }}"
        run = WAYS[way](
            onnx_fx.load(parse(text)),
            fullgraph=fullgraph,
            backend=lambda g, _: graphs.append(g) or g.forward,
        )
        assert run(**{f"x{i}": X}).tolist() == [i + 2, 2 * i + 4]
    assert len(graphs) == count


def test_tracing_a_wrapper(module):
    check(torch.fx.symbolic_trace(Wrapper(module))(X, N))
    check(torch.export.export(Wrapper(module), (X, N.long())).module()(X, N.long()))


def test_no_error_lists_dozens_of_inputs():
    names = [f"past_{i}" for i in range(62)]
    inputs = ", ".join(f"float {name}" for name in ["input_ids", *names])
    module = onnx_fx.load(parse(f"g ({inputs}) => (float y) {{ y = Sum({', '.join(names)}) }}"))
    for args, kwargs in [((), {}), ((), {"input_id": 0}), (range(64), {})]:
        with pytest.raises(onnx_fx.InputError, match="'input_ids'.* more") as caught:
            module(*args, **kwargs)
        assert len(str(caught.value)) < 160
