"""`blocks=True` gives the modules that the authors wrote."""

import pickle

import onnx
import pytest
import torch
from torch import fx, nn

import onnx_fx
from tests.support import authored, families
from tests.support.cases import CASES, check_case, model_path
from tests.support.weights import with_weights

EXPORTERS = [False, pytest.param(True, marks=pytest.mark.slow)]


def calls(model, *args):
    """For each module, the arguments and the result of each of its calls."""
    found = {}
    for path, child in model.named_modules():
        if isinstance(child, fx.GraphModule) or "onnx_fx" not in type(child).__module__:
            child.register_forward_hook(
                lambda _, given, result, path=path: found.setdefault(path, []).append(
                    (given, result)
                )
            )
    model(*args)
    return found


def exported(model, x, folder, dynamo=False):
    path = families.export(model, {"x": x}, folder / "model.onnx", dynamo, dynamic=True)
    return onnx_fx.load(path, blocks=True)


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_each_module_is_called_as_in_the_original(dynamo):
    module, x = onnx_fx.load(authored.hybrid_file(dynamo), blocks=True), authored.images(3)
    expected = {
        path: seen for path, seen in calls(authored.hybrid(), x).items() if "mlp.2" not in path
    }
    torch.testing.assert_close(calls(module, x), expected)
    assert (type(module.layer1[-1].relu), type(module.blocks[0].mlp[1])) == (nn.ReLU, nn.GELU)
    assert module.blocks[0].mlp[-1] is module.get_submodule("blocks.0.mlp.3")


@pytest.mark.parametrize(("family", "dynamo"), families.with_both_exporters("llama", "swin", "t5"))
def test_a_family_keeps_its_keys_and_results(family, dynamo):
    path, given = families.exported(family, dynamo), families.inputs(family)
    flat, module = onnx_fx.load(path), onnx_fx.load(path, blocks=True)
    assert list(module.state_dict()) == list(flat.state_dict())
    seen = calls(module, *given.values())
    torch.testing.assert_close(seen[""][0][1], flat(**given))
    blocks = [name for name, child in module.named_modules() if isinstance(child, fx.GraphModule)]
    assert len(blocks) > 4 and all(len(seen[name]) == 1 for name in blocks)
    assert all(isinstance(x, torch.Tensor) for name in blocks for x in seen[name][0][0])


def test_what_the_first_layer_computed_for_all_is_no_result_of_it():
    module = onnx_fx.load(families.exported("llama", dynamic=True), blocks=True)
    first, second = module.model.model.layers
    assert first.code == second.code and first.self_attn.code == second.self_attn.code
    assert [node.name for node in first.graph.find_nodes(op="placeholder")] == [
        "x",
        "cos",
        "sin",
        "mask",
    ]
    assert isinstance(first.graph.output_node().args[0], fx.Node)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "swin", "vit"])
def test_the_dynamo_exporters_batch_size_is_no_argument(family):
    module = onnx_fx.load(families.exported(family, True, True), blocks=True)
    given = families.inputs(family, 3)
    seen = calls(module, *given.values())
    assert all(isinstance(x, torch.Tensor) for (args, _), *_ in seen.values() for x in args)
    expected = families.authored(family)(*given.values())
    torch.testing.assert_close(seen[""][0][1], expected, rtol=1e-4, atol=1e-4)


def test_inputs_must_agree_on_a_size_that_stood_in_for_another():
    text = """g (float[batch, 4] a, float[batch, 4] b) => (float[batch, 2, 2] y)
        <float[batch, 4] h> {
        size = Shape<end = 1>(a)  h = Mul(b, w)  shape = Concat<axis = 0>(size, rest)
        y = Reshape(h, shape) }"""
    model = with_weights(text, {"w": (4,), "rest": [-1, 2]})
    for node, scope in zip(model.graph.node, ["", "", "'fold', ", "'fold', "]):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=f"['', {scope}'op']")
    module = onnx_fx.load(model, blocks=True)
    assert module.fold(torch.ones(3, 4)).shape == (3, 2, 2)
    with pytest.raises(ValueError, match="differ in the size of the axis 'batch'"):
        module(torch.ones(1, 4), torch.ones(3, 4))


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_module_that_is_called_several_times(dynamo, tmp_path):
    model, x = authored.Reusing(), torch.randn(2, 4)
    module = exported(model, x, tmp_path, dynamo)
    expected = model(x)
    torch.compiler.reset()
    for run in (torch.jit.script(module), torch.compile(module, backend="eager", fullgraph=True)):
        torch.testing.assert_close(run(x), expected)
    seen, wanted = calls(module, x), calls(model, x)
    torch.testing.assert_close(seen, wanted)


def test_weights_below_a_module_that_was_not_called(tmp_path):
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"first": authored.Residual(2)})

        def forward(self, x):
            return self.parts["first"](x)

    model, x = Skipping(), torch.randn(2, 2, 3, 3)
    torch.testing.assert_close(calls(exported(model, x, tmp_path), x), calls(model, x))


ACTIVATIONS = [nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.ReLU6(), nn.Hardswish()]
ACTIVATIONS += [nn.Hardsigmoid(), nn.Mish(), nn.ELU(), nn.SELU(), nn.LeakyReLU(0.2), nn.Softplus()]


def test_activations_get_torchs_classes_and_lookalikes_do_not(tmp_path):
    lookalikes = [nn.Hardtanh(0, 1000), nn.ELU(1.1)]
    model, x = nn.Sequential(*ACTIVATIONS, *lookalikes), torch.randn(2, 4)
    module = exported(model, x, tmp_path)
    children = [module.get_submodule(str(index)) for index in range(len(model))]
    assert list(map(repr, children[:-2])) == list(map(repr, ACTIVATIONS))
    assert all(isinstance(child, fx.GraphModule) for child in children[-2:])
    torch.testing.assert_close(module(x), model(x))


@pytest.mark.filterwarnings("ignore:blocks=True")
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("exported/")])
def test_a_model_with_control_flow(case):
    module = onnx_fx.load(model_path(case), blocks=True)
    check_case(module, case)
    assert list(module.state_dict()) == list(onnx_fx.load(model_path(case)).state_dict())


def test_a_file_without_scopes_loads_flat():
    model = with_weights(
        'g (float[2] x) => (float[2] y) { y = MatMul(x, "a.b.weight") }', {"a.b.weight": (2, 2)}
    )
    with pytest.warns(UserWarning, match="blocks=True has no effect") as caught:
        module = onnx_fx.load(model, blocks=True)
    assert module.code == onnx_fx.load(model).code and caught[0].filename == __file__


def test_a_flat_model_says_that_its_containers_are_not_called():
    module = onnx_fx.load(authored.hybrid_file())
    with pytest.warns(UserWarning, match="will not fire.*blocks=True") as caught:
        module.layer1.register_forward_hook(lambda _, x, y: [].append(y))
    assert caught[0].filename == __file__
    with pytest.raises(onnx_fx.InputError, match="no effect.*blocks=True"):
        module.layer1.register_forward_hook(lambda _, x, y: -y)
    with pytest.raises(onnx_fx.InputError, match="blocks=True"):
        module.blocks[0](torch.ones(1, 2, 8))
    for owner, name in (module, "layer1"), (module.blocks, "0"):
        for replace in owner.__setattr__, owner.add_module, owner.set_submodule:
            with pytest.raises(onnx_fx.InputError, match="would not run.*blocks=True"):
                replace(name, nn.Identity())
    with pytest.warns(UserWarning, match="will not run.*blocks=True") as caught:
        module.layer1 = nn.Sequential(module.layer1)
    assert caught[0].filename == __file__


def merged(folder):
    """One If around two traces of a model, as optimum merges decoders."""
    model, x, branches = nn.Sequential(authored.Reusing.Scaled()), torch.randn(2, 4), {}
    for name, forward in {"then": lambda x: model[0](x), "else": lambda x: model[0](x, x)}.items():
        model.forward = forward
        proto = onnx.load(families.export(model, {"x": x}, folder / "part.onnx", dynamic=True))
        nodes, outputs = proto.graph.node, proto.graph.output
        branches[f"{name}_branch"] = onnx.helper.make_graph(nodes, name, [], outputs)
    whole = with_weights("g (float[n, 4] x, bool c) => (float[n, 4] y) { y = Neg(x) }", {})
    whole.graph.node[0].CopyFrom(onnx.helper.make_node("If", ["c"], ["y"], "merged", **branches))
    whole.graph.initializer.extend(proto.graph.initializer)
    return model[0], whole


def test_the_branches_of_a_merged_model_call_one_block(tmp_path):
    (block, proto), x = merged(tmp_path), torch.randn(3, 4)
    module = onnx_fx.load(proto, blocks=True)
    assert list(module.state_dict()) == list(onnx_fx.load(proto).state_dict())
    torch.compiler.reset()
    runs = [pickle.loads(pickle.dumps(module)), torch.jit.script(module)]
    runs += [torch.compile(module, backend="eager")]
    runs += [torch.export.export(module, (x, torch.tensor(True))).module()]
    for run in runs:
        torch.testing.assert_close(run(x, torch.tensor(True)), block(x))
        torch.testing.assert_close(run(x, torch.tensor(False)), block(x, x))
    module.get_submodule("0").register_forward_hook(lambda _, __, y: y * 0)
    assert not module(x, torch.tensor(True)).any() and not module(x, torch.tensor(False)).any()
