"""What people do with blocks in PyTorch works on loaded ones."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import onnx_fx
from tests.support import authored, families
from tests.support.models import run_onnxruntime


@pytest.fixture
def module():
    torch.compiler.reset()
    return onnx_fx.load(authored.hybrid_file(), blocks=True)


@pytest.fixture
def x():
    return authored.images(3)


def gradients(model, x):
    model(x).square().sum().backward()
    return [parameter.grad for _, parameter in sorted(model.named_parameters())]


def in_onnxruntime(path, x):
    return torch.from_numpy(run_onnxruntime(path, [x.numpy()])[0])


def test_grad_cam(module, x):
    def heat_map(model):
        seen = {}
        model.layer1[-1].register_forward_hook(lambda _, __, y: seen.update(y=y))
        model.layer1[-1].register_full_backward_hook(lambda _, __, dy: seen.update(dy=dy[0]))
        model(x)[:, 2].sum().backward()
        return (seen["dy"].mean([2, 3], keepdim=True) * seen["y"]).sum(1)

    torch.testing.assert_close(heat_map(module), heat_map(authored.hybrid()))


def test_checkpointing_saves_memory_and_changes_no_gradient(module, x, tmp_path):
    def saved_bytes():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            module(x)
        return sum(sizes)

    before = saved_bytes()
    for blocks in (module.layer1, module.blocks):
        for index, block in enumerate(blocks):
            blocks[index] = checkpoint_wrapper(block)
    assert saved_bytes() < before / 5
    torch.testing.assert_close(
        gradients(module, x), gradients(authored.hybrid(), x), rtol=1e-4, atol=1e-4
    )
    onnx_fx.save(module, tmp_path / "saved.onnx")
    torch.testing.assert_close(in_onnxruntime(tmp_path / "saved.onnx", x), module(x))


def test_a_replaced_block_runs_in_every_mode(module, x):
    model = authored.hybrid()
    for edited in (module, model):
        edited.blocks[1], edited.layer1[0].relu = nn.Identity(), nn.Tanh()
    for run in (
        module,
        torch.jit.script(module),
        torch.compile(module, backend="eager", fullgraph=True),
    ):
        torch.testing.assert_close(run(x), model(x))
    with pytest.raises(onnx_fx.InputError, match="export"):
        onnx_fx.save(module, "unused.onnx")


def test_an_edited_block_is_exported(module, x, tmp_path):
    module.blocks[1] = nn.Identity()
    onnx_fx.export(module, x[:2], tmp_path / "edited.onnx")
    torch.testing.assert_close(in_onnxruntime(tmp_path / "edited.onnx", x), module(x))


def compiled_graphs(model, x):
    found = []

    def is_tensor(node):
        return node.op.startswith("call") and isinstance(node.meta["example_value"], torch.Tensor)

    def backend(graph, _):
        targets = [node.target for node in graph.graph.nodes if is_tensor(node)]
        found.append([getattr(target, "__name__", target) for target in targets])
        return graph

    with torch.no_grad():
        return torch.compile(model, backend=backend, fullgraph=True)(x), found


def test_the_compiler_sees_the_graph_of_the_flat_model(module, x):
    flat = onnx_fx.load(authored.hybrid_file())
    (actual, ours), (expected, theirs) = compiled_graphs(module, x), compiled_graphs(flat, x)
    assert [sorted(graph) for graph in ours] == [sorted(graph) for graph in theirs]
    torch.testing.assert_close(actual, expected)


def test_hooks_and_edits_hold_when_compiled(module, x):
    module.layer1.register_forward_hook(lambda _, __, y: y * 2)
    torch.testing.assert_close(compiled_graphs(module, x)[0], module(x))
    module, block = (loaded := onnx_fx.load(authored.hybrid_file(), blocks=True)), loaded.blocks[0]
    before = compiled_graphs(module, x)[0]
    block.graph.output_node().args = (*block.graph.find_nodes(op="placeholder"),)
    block.recompile()
    torch.testing.assert_close(compiled_graphs(module, x)[0], module(x))
    assert not torch.allclose(before, module(x))


def test_each_block_compiles_alone(module, x):
    expected, graphs = module(x), []
    for block in module.blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(module(x), expected)
    assert len(graphs) == 3


class Tied(nn.Module):
    class Head(nn.Module):
        def forward(self, x):
            return (x.unsqueeze(-2) * self.weight).sum(-1)

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), self.Head()
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids).exp())


COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("duplicate", COPIES, ids=["deepcopy", "pickle"])
def test_a_copy_has_its_own_tied_weights(duplicate, tmp_path):
    given = {"ids": torch.randint(9, [2, 3])}
    module = onnx_fx.load(families.export(Tied(), given, tmp_path / "tied.onnx"), blocks=True)
    expected = module(**given)
    # The head comes first, so it is copied before the model whose embedding it reads.
    head, again = duplicate([module.head, module])
    module.embed.weight.data.zero_()
    assert head is again.head and not module(**given).any()
    torch.testing.assert_close(again(**given), expected)
    torch.testing.assert_close(torch.jit.script(again)(*given.values()), expected)
    onnx_fx.save(again, tmp_path / "saved.onnx")
    assert not copy.deepcopy(module.head)(torch.ones(1, 4)).any()


def test_dtypes_follow_the_model(module, x):
    assert module.double()(x).dtype == torch.float64
    torch.testing.assert_close(module(x), authored.hybrid().double()(x.double()))


def test_a_failure_names_its_node(module):
    module.blocks[1].attn.qkv = nn.Linear(8, 9)
    with pytest.raises(RuntimeError, match="Reshape '/blocks.1/attn/Reshape'"):
        module(authored.images(1))


def test_printing_folds_equal_blocks(module):
    assert "(0-2): 3 x Block(" in str(module) and str(module).count("qkv") == 1
    assert len(str(onnx_fx.load(authored.hybrid_file())).splitlines()) < 40
