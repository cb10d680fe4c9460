"""What each kind of model takes and returns: onnxruntime's conventions for a search's graphs."""

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.errors import ModelError
from onnx_fx.frontend.rewrite.searches.choosing import Greedy
from onnx_fx.frontend.rewrite.searches.node import DECODER_ONLY, WHISPER, Search
from onnx_fx.frontend.rewrite.searches.writing import TOKENS, SearchWriter, State, form_of

# The inputs that are known by name. A decoder that takes the first writes its cache in place.
_FOR_BUFFERS = ("past_sequence_length", "beam_width", "cache_indirection")
_FROM_ENCODER = ("encoder_input_ids", "encoder_attention_mask", "encoder_hidden_states")


def _declared(value: ir.Value) -> list[int | None]:
    return [n if isinstance(n, int) and n > 0 else None for n in graphs.expected_shape(value) or ()]


class Decoder:
    """Writes the calls of a search's graphs. Its methods take the writer as `Greedy`'s do.

    `start` returns the first state. It has `logits` if a graph before the loop has computed them.
    """

    cache_rank = 4
    prompt: ir.Value
    first_logits: ir.Value | None = None  # the encoder's, for each entry of the batch

    def __init__(self, search: Search, writer: SearchWriter, chooser: Greedy) -> None:
        self.search, self.writer, self.chooser = search, writer, chooser
        self.graph = search.graphs["decoder"]
        self.caches: list[str] = []  # their names in the state

    def start(self) -> State:
        raise NotImplementedError

    def run(self, writer: SearchWriter, state: State) -> State:
        """The logits and the caches after one call of the decoder."""
        raise NotImplementedError

    def advance(self, writer: SearchWriter, state: State, chosen: State) -> State:
        """What the decoder reads next, after these tokens were chosen."""
        return {name: self.chooser.follow(writer, state[name], chosen) for name in self.caches}

    def _takes_buffers(self) -> bool:
        return any(value.name == _FOR_BUFFERS[0] for value in self.graph.inputs)

    def _with_room(self, cache: ir.Value) -> ir.Value:
        if not self._takes_buffers():
            return cache
        inputs = [cache, self.search.inputs["max_length"]]
        return self.writer.one("CacheAsBuffer", inputs, form_of(cache))

    def _empty_caches(self, pasts: list[ir.Value]) -> State:
        caches = {}
        for name, past, present in zip(self.caches, pasts, self.graph.outputs[1:]):
            shapes = [s for s in map(_declared, (past, present)) if len(s) == self.cache_rank]
            heads, width = (next(filter(None, (s[i] for s in shapes)), None) for i in (-3, -1))
            if heads is None or width is None:
                raise ModelError(f"{past.name!r} does not declare its number and size of heads")
            given = {"heads": heads, "width": width, "paired": self.cache_rank == 5}
            form = past.dtype, self.cache_rank
            caches[name] = self._with_room(
                self.writer.one("EmptyCache", [self.prompt], form, **given)
            )
        return caches

    def _for_buffer(self, writer: SearchWriter, name: str, state: State) -> ir.Value:
        inputs, vector = self.search.inputs, (DataType.INT64, 1)
        if name == "past_sequence_length":
            lengths = [
                writer.standard("Shape", [state[tokens]], vector, start=1)
                for tokens in ("sequences", "tokens")
            ]
            past = writer.standard("Sub", lengths, vector)
            return writer.standard("Cast", [past], (DataType.INT32, 1), to=DataType.INT32)
        beams = inputs.get("num_beams") or self.writer.constant([1], DataType.INT32)
        if name == "beam_width":
            return beams
        given = [self.prompt, beams, inputs["max_length"]]
        return self.writer.one("OwnBeams", given, (DataType.INT32, 3))

    def _call(
        self, writer: SearchWriter, graph: ir.Graph, feeds: list[ir.Value], state: State
    ) -> State:
        last = [value.name for value in graph.inputs[len(feeds) :]]
        more = [self._for_buffer(writer, name, state) for name in last if name in _FOR_BUFFERS]
        if len(graph.outputs) <= len(self.caches):
            raise ModelError(f"a decoder must return logits and {len(self.caches)} caches")
        logits, *presents = writer.inline(graph, feeds + more)
        for present in presents:
            present.shape = ir.Shape([None] * self.cache_rank)
        return {"logits": logits, **dict(zip(self.caches, presents))}


class DecoderOnly(Decoder):
    """GPT-2's convention: tokens, positions, a mask, and one cache of keys and values per layer."""

    cache_rank = 5

    def start(self) -> State:
        search, writer = self.search, self.writer
        pasts = [value for value in self.graph.inputs[3:] if value.name not in _FOR_BUFFERS]
        self.caches = [f"past_{index}" for index in range(len(pasts))]
        self.prompt = self.chooser.for_rows(search.inputs["input_ids"])
        forms = dict.fromkeys(("mask", "positions", "next_position"), TOKENS)
        pad = search.attributes("pad_token_id")
        state = writer.several("PromptPositions", [self.prompt], forms, **pad)
        if "attention_mask" in search.inputs:
            state["mask"] = self.chooser.for_rows(search.inputs["attention_mask"])
        state |= {"tokens": self.prompt, "sequences": self.prompt} | self._empty_caches(pasts)
        if (first := search.graphs.get("init_decoder")) is not None:
            state |= self._call(writer, first, self._feeds(state), state)
        return state

    def _feeds(self, state: State) -> list[ir.Value]:
        return [state[name] for name in ("tokens", "positions", "mask", *self.caches)]

    def run(self, writer: SearchWriter, state: State) -> State:
        return self._call(writer, self.graph, self._feeds(state), state)

    def advance(self, writer: SearchWriter, state: State, chosen: State) -> State:
        position, one = state["next_position"], writer.constant(1, DataType.INT32)
        return super().advance(writer, state, chosen) | {
            "mask": writer.one("ExtendMask", [state["mask"]], TOKENS),
            "positions": position,
            "next_position": writer.standard("Add", [position, one], TOKENS),
        }


class EncoderDecoder(Decoder):
    """The convention of T5, BART and Whisper.

    The decoder takes tokens, what it names of `_FROM_ENCODER`, the keys and values of each layer's
    own attention, and those of its cross-attention. The encoder returns the last kind. It may also
    decode the prompt, and then returns logits, its hidden states and both kinds.
    """

    def start(self) -> State:
        search, for_rows = self.search, self.chooser.for_rows
        formals = [value for value in self.graph.inputs[1:] if value.name not in _FOR_BUFFERS]
        pasts = [value for value in formals if value.name not in _FROM_ENCODER]
        count = len(pasts) // 2
        self.caches = [f"past_{index}" for index in range(count)]
        known, prompt = self._encoder_inputs()
        encoder = search.graphs["encoder"]
        decodes = len(encoder.outputs) == 2 + 2 * count
        if not decodes and len(encoder.outputs) != count:
            raise ModelError(
                f"the decoder takes {len(pasts)} caches, so the encoder must have {count} or "
                f"{2 + 2 * count} outputs, not {len(encoder.outputs)}"
            )
        feeds = [*known.values(), prompt]
        results = self.writer.inline(encoder, feeds[: max(len(encoder.inputs), 1)])
        for cache in results[2 * decodes :]:
            cache.shape = ir.Shape([None] * self.cache_rank)
        self.prompt = for_rows(prompt)
        state = {"tokens": self.prompt, "sequences": self.prompt}
        if decodes:
            self.first_logits, known["encoder_hidden_states"], *results = results
            state["logits"] = for_rows(self.first_logits)
            state |= {n: self._with_room(for_rows(x)) for n, x in zip(self.caches, results)}
        else:
            state |= self._empty_caches(pasts)
        named = [value.name or "" for value in formals if value.name in _FROM_ENCODER]
        for name in named:
            if name not in known:
                raise ModelError(f"the decoder takes {name!r}, which the encoder does not give")
        self._encoded = [for_rows(known[name]) for name in named]
        self._cross = [for_rows(cache) for cache in results[len(results) - count :]]
        return state

    def _encoder_inputs(self) -> tuple[State, ir.Value]:
        """What the encoder takes, and the tokens that the decoder starts with."""
        search, inputs = self.search, self.search.inputs
        source = inputs["input_ids"]
        known = {"encoder_input_ids": source}
        if search.model_type != WHISPER:
            known["encoder_attention_mask"] = inputs.get("attention_mask") or self.writer.one(
                "EncoderMask", [source], TOKENS, **search.attributes("pad_token_id")
            )
        elif "decoder_input_ids" in inputs:
            return known, inputs["decoder_input_ids"]
        token = search.number("decoder_start_token_id")
        return known, self.writer.one("StartTokens", [source], TOKENS, token=token)

    def run(self, writer: SearchWriter, state: State) -> State:
        # A decoder that does not declare a single token gets all of them, and cuts them itself.
        takes_one = _declared(self.graph.inputs[0])[1:] == [1]
        tokens = state["tokens" if takes_one else "sequences"]
        feeds = [tokens, *self._encoded, *map(state.__getitem__, self.caches), *self._cross]
        return self._call(writer, self.graph, feeds, state)


def decoder(search: Search, writer: SearchWriter, chooser: Greedy) -> Decoder:
    kind = DecoderOnly if search.model_type == DECODER_ONLY else EncoderDecoder
    return kind(search, writer, chooser)
