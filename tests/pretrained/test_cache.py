"""The cache: copies of it, masks over it, sliding windows, and rotary tables that switch."""

import copy
import json
import shutil

import pytest
import torch
import transformers

import onnx_fx
from tests.support import builder, pretrained
from tests.support.builder import SWITCH
from tests.support.pretrained import check_generation, generate, prompts

IDS = torch.randint(3, 96, [2, 120], generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(params=["Concat", "GroupQueryAttention"])
def model(request, opened):
    return pretrained.load("llama") if request.param == "Concat" else opened("llama")


def assert_continues(model, cache, ids, mask=None):
    """The cache holds all of `ids` but the last."""
    logits = model(ids[:, -1:], mask, cache=cache).logits[:, -1]
    torch.testing.assert_close(logits, model(ids, mask).logits[:, -1], rtol=1e-4, atol=1e-4)


def fork(cache):
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    return twin


@pytest.mark.parametrize("removed", [0, 2])
def test_shallow_copies_go_their_own_ways(model, removed):
    caches = [model(IDS[:1, :5]).cache]
    caches += [fork(caches[0]), fork(caches[0])]
    for number, cache in enumerate(caches):
        cache.crop(-removed)
        model(IDS[1:, number : number + 1], cache=cache)
    for number, cache in enumerate(caches):
        ids = torch.cat([IDS[:1, : 5 - removed], IDS[1:, number : number + 2]], 1)
        assert_continues(model, cache, ids)


@pytest.mark.parametrize(("padding", "removed"), [(0, 2), (3, 0)])
def test_keys_that_were_read_never_change(model, padding, removed):
    mask = torch.ones(2, 7, dtype=torch.long)
    mask[1, :padding] = 0
    cache = model(IDS[:, :6], mask[:, :6]).cache
    before = (keys := cache.layers[1].keys).clone()
    cache.crop(-removed)
    model(IDS[:, 9:10], mask[:, : 7 - removed], cache=cache)
    assert keys.equal(before)


@pytest.mark.parametrize(
    ("first", "second"), [([1, 1, 1, 1], [1, 0, 0, 1, 1]), ([0, 1, 1, 1], [1, 1, 1, 1, 1])]
)
def test_a_mask_that_contradicts_the_cache_is_refused(opened, first, second):
    cache = opened("llama")(IDS[:1, :4], torch.tensor([first])).cache
    with pytest.raises(onnx_fx.InputError, match="just those cached tokens"):
        opened("llama")(IDS[:1, 4:5], torch.tensor([second]), cache=cache)
    assert_continues(opened("llama"), cache, IDS[:1, :5], torch.tensor([[*first, 1]]))


def test_the_padding_follows_the_rows_of_the_batch(opened):
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    cache = opened("llama")(IDS[:, :4], mask[:, :4]).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    assert_continues(opened("llama"), cache, IDS[:, :5].flip(0), mask.flip(0))


def test_positions_that_the_graph_cannot_take_are_refused(opened):
    cache = opened("llama")(IDS[:, :4]).cache
    with pytest.raises(onnx_fx.InputError, match="no input for position_ids"):
        opened("llama")(IDS[:, 4:5], position_ids=torch.tensor([[9]]), cache=cache)


def test_a_window_bounds_the_cache(opened):
    model, original = opened("gemma2"), builder.original("gemma2")
    inputs, cache = prompts(model, [45, 42]), transformers.DynamicCache()
    check_generation(model, original, inputs, tokens=40)
    generate(model, inputs, 70, cache=cache)
    rows = [layer.keys.untyped_storage().nbytes() // (2 * 2 * 16 * 4) for layer in cache.layers]
    assert cache.get_seq_length() == 114 and rows[0] < 50 and rows[1] >= 114


def test_a_window_takes_tokens_back_if_it_was_told(opened):
    model = opened("gemma2")
    told, untold = (model(IDS[:, :40]).cache for _ in range(2))
    told.activate_past_recording()
    for cache in told, untold:
        model(IDS[:, 40:100], cache=cache)
        cache.crop(-5)
        assert_continues(model, cache, IDS[:, :96])
    with pytest.raises(onnx_fx.InputError, match="activate_past_recording"):
        untold.crop(-50)
        model(IDS[:, 46:47], cache=untold)
    told.crop(0)
    model(IDS.repeat(1, 2)[:, 96:126], cache=told)
    told.crop(-29)
    assert_continues(model, told, IDS[:, :98])


def test_a_window_under_an_assistant(opened):
    model, inputs = opened("gemma2"), {"input_ids": IDS[:1, :60]}
    assisted = generate(model, inputs, 6, assistant_model=model, num_assistant_tokens=3)
    assert assisted.equal(generate(model, inputs, 6))


@pytest.mark.parametrize(
    ("lengths", "options"),
    [([12], {}), ([13, 5], {"num_beams": 2}), ([20, 5], {}), ([20], {"prefill_chunk_size": 6})],
    ids=["one", "padded beams", "one row past it", "chunks"],
)
def test_the_originals_logits_across_the_rotary_switch(opened, lengths, options):
    model, original = opened("phi3"), builder.original("phi3")
    inputs = prompts(model, lengths)
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours = generate(model, inputs, **options)
    theirs = generate(original, inputs, **options | {"prefill_chunk_size": None}, use_cache=False)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("provider", ["dml", "trt-rtx"])
def test_rotary_tables_that_are_joined_in_one(built, provider):
    model = onnx_fx.from_pretrained(built("phi3", "fp16", provider=provider)).float()
    original, cache = builder.original("phi3").half().float(), model(IDS[:, :14]).cache
    for end in range(15, 19):
        logits = model(IDS[:, end - 1 : end], cache=cache).logits[:, -1]
        # The file's tables are rounded to float16.
        torch.testing.assert_close(logits, original(IDS[:, :end]).logits[:, -1], rtol=0, atol=0.02)


def test_a_cache_crosses_the_rotary_switch_both_ways(opened):
    model = opened("phi3")
    cache = model(IDS[:, :SWITCH]).cache
    assert_continues(model, cache, IDS[:, : SWITCH + 1])
    cache.crop(-5)
    assert_continues(model, cache, IDS[:, : SWITCH - 3])
    cache = model(inputs_embeds=model.get_input_embeddings()(IDS[:, :SWITCH])).cache
    with pytest.raises(onnx_fx.InputError, match="changes its rotary table"):
        model(IDS[:, :1], cache=cache)


def test_rotary_frequencies_that_the_export_lost_are_refused(tmp_path):
    shutil.copytree(pretrained.EXPORTED / "llama", tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 8}))
    model = onnx_fx.from_pretrained(tmp_path)
    cache = model(IDS[:, :8]).cache
    with pytest.raises(onnx_fx.InputError, match="changes its rotary frequencies after 8"):
        model(IDS[:, :1], cache=cache)


def test_a_pruned_head_gives_all_logits(built):
    model = onnx_fx.from_pretrained(built("llama", "fp32", "prune_lm_head=true"))
    expected = builder.original("llama")(IDS[:, :5]).logits
    torch.testing.assert_close(model(IDS[:, :5]).logits, expected, rtol=1e-3, atol=1e-3)
