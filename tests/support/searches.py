"""Small random models around onnxruntime's searches."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from tests.support.models import parse

WORDS, WIDTH, END, PAD = 13, 8, 1, 0
BEAM_INPUTS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty "
    "repetition_penalty vocab_mask prefix_vocab_mask attention_mask decoder_input_ids "
    "logits_processor cross_qk_layer_head extra_decoding_ids temperature"
)
GREEDY_INPUTS = (
    "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask "
    "attention_mask presence_mask seed"
)
_CACHE = "float[N, 2, {}, 4]"
_PAST = f"{_CACHE} past_key_self_0, {_CACHE} past_value_self_0".format("P", "P")
_CROSS = f"{_CACHE} past_key_cross_0, {_CACHE} past_value_cross_0".format("T", "T")
_PRESENT = f"{_CACHE} present_key_self_0, {_CACHE} present_value_self_0".format("L", "L")
_ENCODED = f"{_CACHE} present_key_cross_0, {_CACHE} present_value_cross_0".format("T", "T")


def weights(seed, words=WORDS):
    """The token that ends a text is likely enough for beams to end at different steps."""
    rng = np.random.default_rng(seed)
    shapes = {
        "words": (words, WIDTH),
        "places": (32, WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "qkv_bias": (3 * WIDTH,),
        "mix": (WIDTH, WIDTH),
        "listen": (5, WIDTH),
        "head": (WIDTH, words),
        "head_bias": (words,),
    }
    found = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    found["head_bias"][END] = 1.0
    return found | {"heads": np.array([0, 0, 2, 4])}


def _logits(hidden):
    return f"product = MatMul({hidden}, head) logits = Add(product, head_bias)"


def decoder_only(words=WORDS):
    return parser.parse_graph(f"""
        step (int32[N, S] input_ids, int32[N, S] position_ids, int32[N, L] attention_mask,
              float[2, N, 2, P, 4] past_0)
            => (float[N, S, {words}] logits, float[2, N, 2, L, 4] present_0) {{
            word = Gather(words, input_ids)
            place = Gather(places, position_ids)
            x = Add(word, place)
            seen, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (
                x, qkv, qkv_bias, attention_mask, past_0)
            h = Add(x, seen)
            {_logits("h")}
        }}""")


def encoder(whisper, decodes=True, words=WORDS):
    """With `decodes`, it also runs the decoder on the prompt."""
    if whisper:
        inputs, mask = "float[N, 5, T] encoder_input_ids", ""
        embed = """frames = Transpose <perm = [0, 2, 1]> (encoder_input_ids)
            encoder_hidden_states = MatMul(frames, listen)"""
    else:
        inputs = "int32[N, T] encoder_input_ids, int32[N, T] encoder_attention_mask"
        embed = "encoder_hidden_states = Gather(words, encoder_input_ids)"
        mask = ', "", encoder_attention_mask'
    outputs, rest = _ENCODED, ""
    if decodes:
        inputs += ", int32[N, S] decoder_input_ids"
        hidden = f"float[N, T, {WIDTH}] encoder_hidden_states"
        outputs = f"float[N, S, {words}] logits, {hidden}, {_PRESENT}, {_ENCODED}"
        rest = f"""x = Gather(words, decoder_input_ids)
            v = MatMul(x, mix)
            own, present_key_self_0, present_value_self_0 = com.microsoft.MultiHeadAttention
                <num_heads = 2, unidirectional = 1> (x, x, v)
            h = Add(x, own)
            heard = com.microsoft.MultiHeadAttention <num_heads = 2> (
                h, encoder_hidden_states, values{mask})
            both = Add(h, heard)
            {_logits("both")}"""
    return parser.parse_graph(f"""first ({inputs}) => ({outputs}) {{
        {embed}
        values = MatMul(encoder_hidden_states, mix)
        split_keys = Reshape(encoder_hidden_states, heads)
        split_values = Reshape(values, heads)
        present_key_cross_0 = Transpose <perm = [0, 2, 1, 3]> (split_keys)
        present_value_cross_0 = Transpose <perm = [0, 2, 1, 3]> (split_values)
        {rest}
    }}""")


def decoder(whisper, words=WORDS, takes=(), whole=False):
    """`takes` names further inputs. With `whole`, it is given all tokens and takes the last."""
    inputs = [f"int32[N, {'S' if whole else 1}] input_ids"]
    inputs += ["int32[N, T] encoder_input_ids"] * ("encoder_input_ids" in takes)
    inputs += [] if whisper else ["int32[N, T] encoder_attention_mask"]
    inputs += [f"float[N, T, {WIDTH}] encoder_hidden_states"] * ("encoder_hidden_states" in takes)
    extra = "mean = Sub(x, x)"
    if "encoder_input_ids" in takes:
        extra = """source = Gather(words, encoder_input_ids)
            mean = ReduceMean <axes = [1]> (source)"""
    embed = "x = Gather(words, input_ids)"
    if whole:  # in which the order of all tokens shows
        embed = """all = Gather(words, input_ids) sums = CumSum(all, axis)
            x = ReduceMean <axes = [1]> (sums)"""
        embed = "axis = Constant <value = int64 {1}> () " + embed
    mask = "" if whisper else ', "", encoder_attention_mask'
    return parser.parse_graph(f"""
        step ({", ".join(inputs)}, {_PAST}, {_CROSS})
            => (float[N, 1, {words}] logits, {_PRESENT}) {{
            {embed}
            {extra}
            v = MatMul(x, mix)
            own, present_key_self_0, present_value_self_0 = com.microsoft.MultiHeadAttention
                <num_heads = 2> (x, x, v, "", "", "", past_key_self_0, past_value_self_0)
            h = Add(x, own)
            heard = com.microsoft.MultiHeadAttention <num_heads = 2> (
                h, past_key_cross_0, past_value_cross_0{mask})
            both = Sum(h, heard, mean)
            {_logits("both")}
        }}""")


def graphs_of(kind, words=WORDS):
    """The attributes that say which kind of model a search runs."""
    if kind in ("gpt", "gpt with a first decoder"):
        first = {"init_decoder": decoder_only(words)} if kind != "gpt" else {}
        return {"decoder": decoder_only(words), **first}
    whisper = kind == "whisper"
    takes = {"t5 with hidden states": "encoder_hidden_states", "bart": "encoder_input_ids"}
    return {
        "model_type": 2 if whisper else 1,
        "decoder_start_token_id": 2,
        "encoder": encoder(whisper, kind != "t5", words),
        "decoder": decoder(whisper, words, [takes.get(kind)], kind == "t5 with all tokens"),
    }


def search_model(op_type, feeds, outputs=("sequences",), seed=0, words=WORDS, **attributes):
    """A model whose inputs are the `feeds`. Weights that its graphs share are the main one's."""
    order = (BEAM_INPUTS if "Beam" in op_type else GREEDY_INPUTS).split()
    inputs = [name if name in feeds else "" for name in order]
    while not inputs[-1]:
        inputs.pop()
    attributes = {"eos_token_id": END, "pad_token_id": PAD} | attributes
    model = parse("search () => () {}", opset=17)
    graph = model.graph
    graph.node.append(
        helper.make_node(op_type, inputs, outputs, domain="com.microsoft", **attributes)
    )
    for name, array in feeds.items():
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = [1] if array.shape == (1,) else [None] * array.ndim
        graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    for name in filter(None, outputs):
        dtype = TensorProto.INT32 if name == "sequences" else TensorProto.FLOAT
        graph.output.append(helper.make_tensor_value_info(name, dtype, None))
    bodies = [a.g for a in graph.node[0].attribute if a.HasField("g")]
    for name, array in weights(seed, words).items():
        readers = [body for body in bodies if any(name in node.input for node in body.node)]
        for owner in [graph] if len(readers) == len(bodies) else readers:
            owner.initializer.append(numpy_helper.from_array(array, name))
    return model


def as_feeds(**values):
    """Integers as int32 and floats as float32, with numbers as vectors of one element."""
    arrays = {name: np.atleast_1d(value) for name, value in values.items()}
    return {n: x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for n, x in arrays.items()}


def all_graphs(model):
    return [model.graph, *(a.g for a in model.graph.node[0].attribute if a.HasField("g"))]


def converter():
    """onnxruntime's tool that writes searches."""
    return pytest.importorskip("onnxruntime.transformers.convert_generation")
