"""GreedySearch, Sampling, BeamSearch and WhisperBeamSearch against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import onnx_fx
from tests.support import searches
from tests.support.cases import assert_same, to_torch
from tests.support.models import run_module, run_onnxruntime
from tests.support.searches import END, PAD, WORDS, as_feeds, graphs_of, search_model

SCORED = "sequences", "sequences_scores", "scores"
WHISPER_TOKENS = {
    "translate_token_id": 3,
    "transcribe_token_id": 4,
    "start_of_lm_token_id": 5,
    "no_timestamps_token_id": 6,
    "beginning_timestamp_token_id": 9,
}


def draw_feeds(rng, op_type, kind, everything=False, words=WORDS):
    batch, length, beams = rng.integers(1, 5, 3)
    tokens = rng.integers(0, words, (batch, length))
    tokens[:, -1] = rng.integers(2, words, batch)
    source = rng.normal(size=(batch, 5, 3)) if kind == "whisper" else tokens
    feeds = {"input_ids": source, "max_length": length + rng.integers(2, 12)}
    if "Beam" in op_type:
        feeds |= {"num_beams": beams, "num_return_sequences": rng.integers(1, beams + 1)}
        feeds |= {"length_penalty": rng.uniform(-0.5, 2), "min_length": 0}
    if everything:
        feeds["min_length"] = rng.integers(feeds["max_length"])
        feeds["repetition_penalty"] = rng.uniform(0.7, 1.6)
        feeds["vocab_mask"] = rng.random(words) > 0.15
        feeds["prefix_vocab_mask"] = rng.random((batch, words)) > 0.3
        if kind == "whisper":
            feeds["decoder_input_ids"] = tokens
        else:
            feeds["attention_mask"] = (rng.random(tokens.shape) > 0.3) | (np.arange(length) == 0)
        feeds |= {"temperature": rng.uniform(0.5, 2)} if "Whisper" in op_type else {}
        feeds |= {"seed": rng.integers(2**31)} if op_type == "Sampling" else {}
    return as_feeds(**feeds)


def assert_same_where_written(actual, expected, prompt_length):
    """onnxruntime leaves what follows the last step unwritten."""
    if actual[0].dim() == 2:
        written = actual[0][:, prompt_length:].ne(PAD).any(0).flip(0).cummax(0)[0].sum()
        end = prompt_length + written + 1
        assert_same(actual[0][:, :end], expected[0][:, :end])
        assert actual[0].shape == expected[0].shape
        return
    assert_same(actual[:2], expected[:2])
    if len(actual) > 2:
        steps = actual[2].flatten(1).ne(0).any(1).sum()
        assert steps > 0
        assert actual[2].shape == expected[2].shape
        assert_same(actual[2][:steps], expected[2][:steps])


def check_calls(model, calls, reference=None):
    module = onnx_fx.load(model)
    for feeds in calls:
        expected = run_onnxruntime(reference or model, feeds)
        assert_same_where_written(run_module(module, feeds), expected, feeds["input_ids"].shape[1])


def check_search(op_type, kind, everything, count=8, **attributes):
    rng = np.random.default_rng(0)
    calls = [draw_feeds(rng, op_type, kind, everything) for _ in range(count)]
    outputs = SCORED if "Beam" in op_type else SCORED[:1]
    check_calls(search_model(op_type, calls[0], outputs, **graphs_of(kind), **attributes), calls)


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize(("kind", "ngrams"), [("gpt", 0), ("gpt with a first decoder", 2)])
def test_greedy_search(kind, ngrams, everything):
    check_search("GreedySearch", kind, everything, no_repeat_ngram_size=ngrams)


@pytest.mark.parametrize(
    ("everything", "options"),
    [
        (False, {"top_p": 1.0}),
        (True, {"top_p": 0.8, "temperature": 1.3, "no_repeat_ngram_size": 2}),
        (True, {"top_p": 0.6, "custom": 1}),
        (True, {"top_p": 0.1, "min_tokens_to_keep": 3}),
        (True, {"top_p": 0.5, "min_tokens_to_keep": 1, "filter_value": 0.0}),
    ],
)
def test_sampling_draws_the_tokens_of_onnxruntime(everything, options):
    check_search("Sampling", "gpt", everything, **options)


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt", {}),
        ("gpt with a first decoder", {"early_stopping": 1, "no_repeat_ngram_size": 3}),
        ("t5", {}),
        ("t5 with hidden states", {"no_repeat_ngram_size": 1}),
        ("t5 with all tokens", {}),
        ("bart", {"early_stopping": 1}),
        ("whisper", {}),
    ],
)
def test_beam_search(kind, options, everything):
    check_search("BeamSearch", kind, everything, **options)


@pytest.mark.parametrize("everything", [False, True])
def test_whisper_beam_search(everything):
    check_search("WhisperBeamSearch", "whisper", everything, no_repeat_ngram_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "t5", "bart", "whisper"])
@pytest.mark.parametrize("everything", [False, True])
def test_many_beam_searches(kind, everything):
    check_search("BeamSearch", kind, everything, count=300)


def test_a_batch_stops_where_it_does_in_onnxruntime():
    """With a penalty that rewards length, going on for longer finds better beams."""
    rng = np.random.default_rng(1)
    settings = {"max_length": 20, "num_beams": 2, "num_return_sequences": 2, "length_penalty": 1.5}
    calls = [
        as_feeds(input_ids=rng.integers(2, WORDS, (6, 2)), min_length=0, **settings)
        for _ in range(6)
    ]
    check_calls(search_model("BeamSearch", calls[0], SCORED[:2], **graphs_of("gpt")), calls)


@pytest.mark.parametrize("words", [WORDS, 70, 1100])
def test_whispers_timestamps(words):
    rng = np.random.default_rng(0)
    calls = [
        draw_feeds(rng, "WhisperBeamSearch", "whisper", True, words) | as_feeds(logits_processor=on)
        for on in [0, *[1] * 8]
    ]
    given = graphs_of("whisper", words) | WHISPER_TOKENS
    check_calls(search_model("WhisperBeamSearch", calls[0], SCORED, words=words, **given), calls)


def test_ties_in_a_large_vocabulary_go_to_the_first():
    feeds = draw_feeds(np.random.default_rng(2), "BeamSearch", "gpt", True, 1100)
    model = search_model("BeamSearch", feeds, SCORED, words=1100, **graphs_of("gpt", 1100))
    for tensor in model.graph.initializer:
        if tensor.name.startswith("head"):
            columns = onnx.numpy_helper.to_array(tensor)[..., np.arange(1100) % 250]
            tensor.raw_data = (columns * (tensor.name == "head_bias")).tobytes()
    check_calls(model, [feeds])


def test_timestamps_in_files_without_the_attributes():
    feeds = draw_feeds(np.random.default_rng(0), "BeamSearch", "whisper", words=170)
    feeds |= as_feeds(logits_processor=1)
    offsets = zip(WHISPER_TOKENS, [101, 102, 105, 106, 107])
    given = graphs_of("whisper", 170) | {"words": 170}
    stated = given | {name: END + offset for name, offset in offsets}
    reference = search_model("WhisperBeamSearch", feeds, SCORED, **stated)
    check_calls(search_model("BeamSearch", feeds, SCORED, **given), [feeds], reference)


def whisper_feeds(**more):
    frames = np.random.default_rng(0).normal(size=(2, 5, 3))
    settings = {"max_length": 8, "num_beams": 2, "num_return_sequences": 1, "length_penalty": 1.0}
    return as_feeds(input_ids=frames, min_length=0, **settings | more)


def test_extra_decoding_ids_continue_the_prompt():
    """onnxruntime's CPU kernel ignores them."""
    feeds = whisper_feeds(extra_decoding_ids=[[5, 6, -1], [8, 3, -1]], length_penalty=0.0)
    model = search_model("WhisperBeamSearch", feeds, SCORED[:2], **graphs_of("whisper"))
    prompted = whisper_feeds(decoder_input_ids=[[2, 5, 6], [2, 8, 3]], length_penalty=0.0)
    reference = search_model("WhisperBeamSearch", prompted, SCORED[:2], **graphs_of("whisper"))
    assert_same(run_module(onnx_fx.load(model), feeds), run_onnxruntime(reference, prompted))


def test_the_probability_of_no_speech():
    """onnxruntime's CPU kernel does not write it, but its first scores hold the logarithm."""
    feeds, given = whisper_feeds(), graphs_of("whisper") | {"no_speech_token_id": 4}
    model = search_model("WhisperBeamSearch", feeds, [*SCORED, "", "non_speech_probs"], **given)
    expected = np.exp(run_onnxruntime(model, feeds)[2][0, :, 0, 4])
    assert_same(run_module(onnx_fx.load(model), feeds)[3], expected)


def test_the_presence_penalty_lowers_the_marked_tokens():
    """onnxruntime's CPU kernel takes it all from the first token, so compare with a ban."""
    marked = np.arange(WORDS) % 2
    shared = {"input_ids": [[3, 4], [5, 6]], "max_length": 12, "seed": 3}
    feeds = as_feeds(presence_mask=[marked, marked], **shared)
    banned = as_feeds(vocab_mask=1 - marked, **shared)
    given = graphs_of("gpt") | {"top_p": 1.0, "custom": 1}
    model = search_model("Sampling", feeds, presence_penalty=1e4, **given)
    expected = run_onnxruntime(search_model("Sampling", banned, **given), banned)
    assert_same(run_module(onnx_fx.load(model), feeds), expected)


def test_a_padded_vocabulary():
    feeds = as_feeds(input_ids=[[3]], max_length=12, min_length=11)
    check_calls(search_model("GreedySearch", feeds, vocab_size=6, **graphs_of("gpt")), [feeds])


def test_greedy_search_with_an_encoder_is_a_single_beam():
    """onnxruntime has GreedySearch for decoders alone."""
    feeds = as_feeds(input_ids=[[0, 3, 4], [5, 6, 7]], max_length=9, min_length=9)
    module = onnx_fx.load(search_model("GreedySearch", feeds, **graphs_of("t5")))
    beam = feeds | as_feeds(num_beams=1, num_return_sequences=1, length_penalty=1.0, min_length=8)
    (expected,) = run_onnxruntime(search_model("BeamSearch", beam, **graphs_of("t5")), beam)
    assert_same(run_module(module, feeds)[0][:, :8], expected[:, 0, :8])


@pytest.mark.parametrize("kind", ["whisper", "t5"])
def test_a_decoder_that_onnxruntimes_converter_gave_buffers(kind):
    rng = np.random.default_rng(0)
    calls = [draw_feeds(rng, "BeamSearch", kind, True) for _ in range(4)]
    given = graphs_of(kind)
    reference = search_model("BeamSearch", calls[0], SCORED, **given)
    converter = searches.converter()
    assert converter.update_decoder_subgraph_share_buffer_and_use_decoder_masked_mha(
        given["decoder"]
    )
    converter.update_decoder_subgraph_output_cross_attention(given["decoder"])
    check_calls(search_model("BeamSearch", calls[0], SCORED, **given), calls, reference)


@pytest.mark.parametrize("kind", ["gpt", "t5", "whisper"])
def test_weights_train_through_the_scores_and_save(kind, tmp_path):
    feeds = draw_feeds(np.random.default_rng(3), "BeamSearch", kind, True)
    model = search_model("BeamSearch", feeds, SCORED[:2], **graphs_of(kind))
    module = onnx_fx.load(model).double()
    inputs = [x.double() if x.is_floating_point() else x for x in to_torch(list(feeds.values()))]
    stored = {t.name for g in searches.all_graphs(model) for t in g.initializer} - {"heads"}
    assert len(list(module.parameters())) == len(stored)

    before = module(*inputs)[1][:, 0].sum()
    before.backward()
    rate, slope = 1e-6, sum(weight.grad.square().sum() for weight in module.parameters())
    assert all(weight.grad.any() for weight in module.parameters())
    torch.optim.SGD(module.parameters(), rate, maximize=True).step()
    assert_same((module(*inputs)[1][:, 0].sum() - before).detach() / rate, slope)

    torch.optim.SGD(module.parameters(), 0.01, maximize=True).step()
    onnx_fx.save(module.float(), tmp_path / "tuned.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "tuned.onnx").graph.node] == [
        "BeamSearch"
    ]
    tuned = run_onnxruntime(tmp_path / "tuned.onnx", feeds)
    assert_same(run_module(module, feeds), tuned)
    assert not np.allclose(tuned[1], run_onnxruntime(model, feeds)[1], atol=1e-2)


def test_a_decoder_trains_though_only_tokens_come_out():
    feeds = as_feeds(input_ids=[[3, 4]], max_length=6, min_length=6)
    module = onnx_fx.load(search_model("GreedySearch", feeds, **graphs_of("gpt")))
    logits = []
    module.head.register_forward_hook(lambda _, inputs, output: logits.append(output[:, -1]))
    module(*to_torch(list(feeds.values())))
    assert len(logits) == 4
    torch.stack(logits).logsumexp(2).sum().backward()
    assert module.qkv.grad.any()
    assert isinstance(module.greedy_search.body, torch.fx.GraphModule)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_length": 1}, "max_length=1 leaves no room"),
        ({"num_beams": 0}, "num_beams must be positive"),
        ({"num_return_sequences": 3}, "num_return_sequences=3 is not from 1 to num_beams=2"),
        ({"repetition_penalty": 0.0}, "repetition_penalty must be positive"),
    ],
)
def test_wrong_settings_name_the_search(change, message):
    feeds = whisper_feeds(**change)
    module = onnx_fx.load(search_model("WhisperBeamSearch", feeds, **graphs_of("whisper")))
    with pytest.raises(onnx_fx.Error, match=f"WhisperBeamSearch 'sequences'.*{message}"):
        run_module(module, feeds)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 3}, onnx_fx.UnsupportedError, "'top_k' is not known"),
        ({"model_type": 7}, onnx_fx.UnsupportedError, "model_type=7"),
        ({"eos_token_id": 1.0}, onnx_fx.ModelError, "'eos_token_id' must be INT"),
        ({"encoder": None}, onnx_fx.ModelError, "needs 'encoder'"),
        ({"decoder_start_token_id": -1}, onnx_fx.ModelError, "-1 is not a token"),
        ({"encoder": searches.decoder(True)}, onnx_fx.ModelError, "must have 2 or 6 outputs"),
        ({"encoder": searches.encoder(False)}, onnx_fx.ModelError, "the search has 2 values"),
    ],
)
def test_wrong_nodes_are_refused(change, error, message):
    model = search_model("WhisperBeamSearch", whisper_feeds(), **graphs_of("whisper") | change)
    with pytest.raises(error, match=f"WhisperBeamSearch 'sequences'.*{message}"):
        onnx_fx.load(model)


def test_cross_qk_is_refused_unless_it_is_cut_off():
    feeds, given = whisper_feeds(), graphs_of("whisper")
    model = search_model("WhisperBeamSearch", feeds, ["sequences", "", "", "cross_qk"], **given)
    with pytest.raises(onnx_fx.UnsupportedError, match="'cross_qk' is not computed.*outputs="):
        onnx_fx.load(model)
    expected = run_onnxruntime(search_model("WhisperBeamSearch", feeds, **given), feeds)
    assert_same(run_module(onnx_fx.load(model, outputs=["sequences"]), feeds), expected)


def test_a_search_in_a_branch_between_other_nodes():
    feeds = whisper_feeds()
    model = search_model("WhisperBeamSearch", feeds, **graphs_of("whisper"))
    (expected,) = run_onnxruntime(model, feeds)
    graph = model.graph
    branch = helper.make_graph(graph.node, "search", [], graph.output)
    other = onnx.parser.parse_graph("none () => (int32[1] beams) { beams = Identity(num_beams) }")
    del graph.node[:]
    graph.node.append(
        helper.make_node("If", ["wanted"], ["y"], then_branch=branch, else_branch=other)
    )
    graph.node.append(helper.make_node("Neg", ["y"], ["negated"]))
    graph.input.append(helper.make_tensor_value_info("wanted", onnx.TensorProto.BOOL, []))
    graph.output[0].name = "negated"
    assert_same(run_module(onnx_fx.load(model), feeds | {"wanted": np.array(True)}), [-expected])


@pytest.mark.parametrize(("name", "padding"), [("gpt2", 1), ("t5", 0)])
def test_files_from_onnxruntimes_converter(name, padding):
    tokens = np.random.default_rng(0).integers(2, 200, (2, 9))
    tokens[0, :2] = padding
    sizes = {"max_length": 16, "min_length": 3, "num_beams": 3, "num_return_sequences": 2}
    feeds = as_feeds(input_ids=tokens, **sizes, length_penalty=1.0, repetition_penalty=1.3)
    check_calls(Path(__file__).parent / "converted" / f"{name}.onnx", [feeds])


def test_a_file_in_float16():
    """onnxruntime has no such kernel for the CPU. Totals must not be rounded from step to step."""
    feeds = whisper_feeds(max_length=20, repetition_penalty=1.25)
    model = search_model("WhisperBeamSearch", feeds, SCORED[:2], **graphs_of("whisper"))
    tokens, scores = run_onnxruntime(model, feeds)
    for graph in searches.all_graphs(model):
        for tensor in graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                halves = onnx.numpy_helper.to_array(tensor).astype(np.float16)
                tensor.CopyFrom(onnx.numpy_helper.from_array(halves, tensor.name))
        for value in [*graph.input, *graph.output]:
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    feeds = {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    assert_same(run_module(onnx_fx.load(model), feeds), [tokens, scores.astype(np.float16)], 1e-2)
