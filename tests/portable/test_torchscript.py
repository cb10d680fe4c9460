"""`torch.jit.script` keeps a model's meaning and leaves the module as it was."""

import io
import operator

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

import onnx_fx
from tests.portable import samples
from tests.portable.samples import FEEDS, Wrapper, check_equal, check_tagger, find, inputs, pickled
from tests.support.cases import assert_same, check_case, data_sets, model_path, to_torch
from tests.support.models import node_model, parse, run_module, with_weights
from tests.support.modes import check_in_modes, compile_whole
from tests.support.weights import change_weights


def scripted_and_loaded(module):
    return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))


def test_it_shares_the_weights_under_the_same_keys(module):
    scripted = torch.jit.script(module)
    keys = [key for key in scripted.state_dict() if not key.startswith("_constants.")]
    assert keys == list(module.state_dict())
    check_tagger(scripted)
    change_weights(module)
    check_equal(scripted, module)


@pytest.mark.parametrize("flip", [False, True])
def test_gradients(module, flip):
    def gradients(run):
        loss = sum(y.square().sum() for y in run(*inputs(flip=flip)))
        return torch.autograd.grad(loss, list(run.parameters()), materialize_grads=True)

    scripted, expected = scripted_and_loaded(module), gradients(module)
    for _ in range(3):  # TorchScript optimises after the first runs
        assert_same(gradients(scripted), expected)


def test_a_wrapper_is_left_with_the_module_as_it_was(module, tmp_path):
    wrapper, code = Wrapper(module), module.code
    check_equal(scripted_and_loaded(wrapper), wrapper)
    assert wrapper.inner is module
    assert module.code == code
    check_tagger(module)
    check_tagger(scripted_and_loaded(pickled(module)))
    assert_same(run_module(compile_whole(module), FEEDS[0]), run_module(module, FEEDS[0]))
    onnx_fx.save(module, tmp_path / "model.onnx")


def test_it_follows_casts_and_moves(module):
    scripted = scripted_and_loaded(module).double()
    check_equal(scripted, module.double())
    assert scripted(*inputs())[0].dtype == torch.float64


def test_a_single_scale_survives_half_precision():
    scripted = scripted_and_loaded(onnx_fx.load(samples.quantiser())).to(torch.bfloat16)
    assert scripted(torch.tensor([20.0])).item() == 199


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 2, 2000])
@pytest.mark.parametrize("masked", [-1e9, np.finfo(np.float32).min])
def test_masks_stay_finite_and_epsilons_above_zero(masked, size, dtype):
    model = with_weights(
        """g (float[N] x) => (float[N] y, float[N] z) {
            y = Mul(x, mask)  floor = Add(x, eps)  z = Div(x, floor) }""",
        mask=np.resize(np.float32([masked, 0]), size),
        eps=np.full(size, 1e-12, np.float32),
    )
    module, x = onnx_fx.load(model), torch.zeros(size)
    scripted = scripted_and_loaded(module).to(dtype)
    assert not any(y.any() for y in scripted(x))
    assert_same(scripted(x + 1), module.to(dtype)(x + 1))


def test_scales_that_a_cast_would_round():
    x, scales = np.array([[0.31, 0.77]], np.float32), np.array([0.0101, 0.0203], np.float32)
    model, _ = node_model("QuantizeLinear", [x, scales], 21, constant=[1])
    x, module = torch.from_numpy(x), onnx_fx.load(model)
    assert_same(scripted_and_loaded(module).double()(x), module(x))
    with pytest.raises(torch.jit.Error, match="cast the module first"):
        scripted_and_loaded(module).half()(x)
    assert_same(scripted_and_loaded(module.half())(x), module(x))


def test_inputs_are_checked(module):
    scripted, (x, steps, flip) = torch.jit.script(module), inputs()
    assert_same(scripted(x.double(), flip=flip, steps=steps.int()), module(x, steps, flip))
    with pytest.raises(torch.jit.Error, match="'input_0' must have rank 3"):
        scripted(x[0], steps, flip)
    with pytest.raises(torch.jit.Error, match="'steps' has the wrong kind"):
        scripted(x, steps.float(), flip)
    narrow = torch.jit.script(onnx_fx.load(parse("g(int8 x) => (y) { y = Neg(x) }")))
    with pytest.raises(torch.jit.Error, match="do not fit"):
        narrow(torch.tensor(300))


def test_an_optional_input_may_be_left_out():
    text = "g(optional(seq(float)) s) => (bool y) { y = OptionalHasElement(s) }"
    scripted = scripted_and_loaded(onnx_fx.load(parse(text)))
    assert [scripted().item(), scripted([]).item()] == [False, True]


def test_scripting_again_sees_edits(module):
    torch.jit.script(module)
    branch = module.repeat.body.choose.then_branch
    branch.extra = nn.Linear(4, 4)
    product = find(branch.graph, operator.mul)
    product.op, product.target, product.args = "call_module", "extra", product.args[:1]
    branch.recompile()
    check_equal(scripted_and_loaded(module), module)
    product.op, product.target = "call_function", torch.tanh
    branch.recompile()
    check_equal(scripted_and_loaded(module), module)


def test_a_replaced_layer_is_the_one_that_bodies_call(module):
    module.mix = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    check_equal(scripted_and_loaded(module), module)


def test_the_result_of_convert():
    check_tagger(scripted_and_loaded(onnx_fx.convert(samples.tagger(), attach_onnx_mapping=True)))


def test_torch_export_works_after_scripting():
    module, x = onnx_fx.load(samples.quantiser()), torch.tensor([20.0])
    torch.jit.script(module)
    assert torch.export.export(module, (x,)).module()(x).item() == 199


def test_text_from_the_file_stays_text():
    text = "'\"\n# type: (int) -> int\n{x}\\"

    @onnx_fx.op("Count", domain="local")
    def count(x: Tensor, label: str, sizes: list[int]) -> Tensor:
        return x + len(label) + len(sizes)

    model, feeds = node_model("Count", [np.zeros(1, np.float32)], 1, domain="local", label=text)
    (node,) = model.graph.node
    node.attribute.add(name="sizes", type=onnx.AttributeProto.INTS)
    node.name = node.input[0] = model.graph.input[0].name = text
    assert run_module(scripted_and_loaded(onnx_fx.load(model)), feeds)[0].item() == len(text)


def test_extreme_constants():
    text = """g(int64[2] n, float[2] x) => (a, b) <int64 low = {-9223372036854775808}> {
        a = Greater(n, low)  b = LeakyRelu<alpha = inf>(x) }"""
    feeds = [np.array([-(2**63), 0]), np.array([-1, 1], np.float32)]
    check_in_modes(parse(text), feeds, modes=["scripted"])


def test_strings_are_refused_by_place():
    with pytest.raises(onnx_fx.UnsupportedError, match="input 'text'.*strings"):
        torch.jit.script(onnx_fx.load(samples.words()))
    text = "g(float[1] x) => (y) { [spell] y = Cast<to = 8>(x) }"
    with pytest.raises(onnx_fx.UnsupportedError, match="Cast 'spell'.*strings"):
        torch.jit.script(onnx_fx.load(parse(text)))


def test_maps_are_refused():
    text = "g(float[1, 2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(x) }"
    with pytest.raises(onnx_fx.UnsupportedError, match="ZipMap.*maps"):
        torch.jit.script(onnx_fx.load(parse(text)))


def test_a_hook_on_a_body_is_not_dropped(module):
    module.repeat.body.choose.else_branch.register_forward_hook(print)
    with pytest.raises(onnx_fx.UnsupportedError, match="If 'choose': it has a hook"):
        torch.jit.script(module)


def test_trace_refuses_to_freeze_control_flow(module):
    with pytest.raises(onnx_fx.UnsupportedError, match="use torch.jit.script"):
        torch.jit.trace(Wrapper(module), inputs())
    case = "corners/loop_for_without_cond"
    with pytest.raises(onnx_fx.UnsupportedError, match="^Loop.*only the trip count"):
        torch.jit.trace(onnx_fx.load(model_path(case)), tuple(to_torch(data_sets(case)[0][0])))
    text = """g(bool c, float x) => (y) { y = If(c) <
        then_branch = a() => (p) { p = Neg(x) }, else_branch = b() => (q) { q = Abs(x) }> }"""
    with pytest.raises(onnx_fx.UnsupportedError, match="only the branch"):
        torch.jit.trace(onnx_fx.load(parse(text)), (torch.tensor(True), torch.tensor(1.0)))


def test_trace_refuses_to_freeze_values():
    text = "g(float[N] x, int64[1] a, int64[1] b) => (y) { [cut] y = Slice(x, a, b) }"
    args = torch.ones(4), torch.tensor([0]), torch.tensor([2])
    with pytest.raises(onnx_fx.UnsupportedError, match="only the sizes or values"):
        torch.jit.trace(onnx_fx.load(parse(text)), args)


@pytest.mark.parametrize(
    "case", ["conv_same_upper_with_dynamic_size", "softmax_opset11_flattens_trailing_axes"]
)
def test_a_trace_that_freezes_nothing_is_right(case):
    case = f"reported/{case}"
    example = to_torch(data_sets(case)[0][0])
    check_case(torch.jit.trace(onnx_fx.load(model_path(case)), tuple(example)), case)


def test_a_wrapper_around_the_scripted_module_can_be_traced(module):
    wrapper = Wrapper(torch.jit.script(module))
    check_equal(torch.jit.trace(wrapper, inputs()), wrapper)
