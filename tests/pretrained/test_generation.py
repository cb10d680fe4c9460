"""`generate` on optimum's files, against the models that they were exported from."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import onnx_fx
from tests.support import builder, pretrained
from tests.support.pretrained import LAYOUTS, check_generation, generate, prompts

load, original = functools.cache(pretrained.load), functools.cache(pretrained.original)
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sampling": {"do_sample": True, "top_k": 5},
    "no cache": {"use_cache": False},
}


@pytest.mark.parametrize("search", ["greedy", "beams", *pretrained.slow("sampling", "no cache")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_originals_tokens(layout, search):
    check_generation(load(layout), original(layout), prompts(load(layout)), **SEARCHES[search])


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 3}])
def test_several_tokens_after_a_past(options):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]])}
    assert generate(load("llama"), inputs, **options).equal(generate(original("llama"), inputs))


def test_a_decoder_for_one_token_takes_several():
    model, ids = load("t5 separate"), torch.tensor([[0, 4, 9, 3], [0, 7, 7, 5]])
    cache = model(**prompts(model), decoder_input_ids=ids[:, :1]).cache
    logits = model(**prompts(model), decoder_input_ids=ids[:, 1:], cache=cache).logits
    expected = original("t5 separate")(**prompts(model), decoder_input_ids=ids).logits
    torch.testing.assert_close(logits, expected[:, 1:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("maker", [load, original])
def test_a_cache_is_continued_and_copied(maker):
    ids = prompts(load("llama"))["input_ids"][:1]
    with torch.inference_mode():
        cache = maker("llama")(ids[:, :4], use_cache=True).cache
    expected = generate(original("llama"), {"input_ids": ids})
    for given in copy.deepcopy(cache), cache:
        assert generate(load("llama"), {"input_ids": ids}, cache=given).equal(expected)
    assert cache.layers[0].keys.shape == (1, 2, 14, 8)


@pytest.mark.parametrize("layout", ["llama", "gpt2", "t5 merged", "whisper"])
@torch.no_grad()
def test_a_token_is_written_into_the_cache_in_place(layout):
    model, cache, addresses = load(layout), None, set()
    is_seq2seq = model.config.is_encoder_decoder
    inputs, name = (prompts(model), "decoder_input_ids") if is_seq2seq else ({}, "input_ids")
    for step in range(6):
        cache = model(**inputs, **{name: torch.full([2, 1], 5 + step)}, cache=cache).cache
        own = cache.self_attention_cache if is_seq2seq else cache
        addresses |= {own.layers[1].values.data_ptr()} if step else set()
    assert len(addresses) == 1 and cache.get_seq_length() == 6


def test_the_cache_grows_past_its_room():
    inputs = prompts(load("llama"), [3])
    check_generation(load("llama"), original("llama"), inputs, tokens=70)


@pytest.mark.slow
def test_any_lengths_take_two_graphs():
    torch.compiler.reset()
    model, counter = pretrained.load("llama"), CompileCounterWithBackend("eager")
    model.compile(backend=counter)
    for length, tokens in (5, 4), (9, 70), (2, 3):
        check_generation(model, original("llama"), prompts(model, [length]), tokens=tokens)
    assert counter.frame_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["llama", "t5 merged", "whisper"])
def test_inductor(layout):
    torch.compiler.reset()
    model = pretrained.load(layout)
    model.forward = torch.compile(model.forward)
    check_generation(model, original(layout), prompts(model), num_beams=2)


@torch.no_grad()
def test_only_the_wanted_logits_are_computed():
    model, ids, seen = load("gpt2"), prompts(load("gpt2"))["input_ids"], []
    with model._graphs[0].register_forward_hook(lambda _, x, y: seen.append(y.size(1))):
        everything, last = (model(ids, logits_to_keep=count).logits for count in (0, 2))
    assert seen == [7, 2]
    torch.testing.assert_close(last, everything[:, -2:])


def test_embeddings_stand_in_for_tokens():
    model, ids = load("llama"), prompts(load("llama"))["input_ids"]
    embeds = original("llama").get_input_embeddings()(ids)
    torch.testing.assert_close(model(inputs_embeds=embeds).logits, model(ids).logits)


def test_pipelines_and_streams(capsys):
    words, texts = builder.tokenizer(), []
    for model in load("llama"), original("llama"):
        run = transformers.pipeline("text-generation", model, tokenizer=words, device="cpu")
        streamer = transformers.TextStreamer(words)
        texts += run("w5 w9", max_new_tokens=4, do_sample=False, streamer=streamer)[0].values()
    streamed = capsys.readouterr().out.splitlines()
    assert texts[0] == texts[1] and streamed[0] == streamed[1] and len(streamed[0].split()) == 6


@pytest.mark.parametrize("layout", ["llama", *pretrained.slow("whisper")])
def test_copies_and_other_dtypes(layout):
    model, inputs = load(layout), prompts(load(layout))
    expected = generate(model, inputs)
    assert generate(pickle.loads(pickle.dumps(model)), inputs).equal(expected)
    other = copy.deepcopy(model).double()
    assert (other.dtype, model.dtype) == (torch.float64, torch.float32)
    assert generate(other, inputs).equal(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.ones(1, 2)}, r"shape \[1, 3\]"),
        ({"cache": ((None, None),)}, "transformers Cache"),
    ],
)
def test_what_the_graph_cannot_do_is_refused(options, message):
    with pytest.raises(onnx_fx.InputError, match=message):
        load("llama")(torch.tensor([[4, 5, 6]]), **options)
