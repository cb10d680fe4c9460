"""How each search chooses the next tokens, and what it returns at the end."""

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.frontend.rewrite.searches.node import WHISPER, Search
from onnx_fx.frontend.rewrite.searches.writing import TOKENS, Form, SearchWriter, State, form_of

_CHOSEN: dict[str, Form] = {"go_on": (DataType.BOOL, 0), "tokens": TOKENS, "sequences": TOKENS}
# How far Whisper's special tokens are from the one that ends a text, for the files from before
# onnxruntime had attributes for them.
_WHISPER_OFFSETS = {
    "decoder_start": 1,
    "translate": 101,
    "transcribe": 102,
    "start_of_lm": 105,
    "no_timestamps": 106,
    "beginning_timestamp": 107,
}


class Greedy:
    """Takes the best token. The other searches refine this.

    Everything is written by `writer`, before the loop, unless a method is handed another.
    """

    def __init__(self, search: Search, writer: SearchWriter) -> None:
        self.search, self.writer = search, writer
        self.floats = search.graphs["decoder"].outputs[0].dtype or DataType.FLOAT
        self.ids = search.attributes("eos_token_id", "pad_token_id")
        self.settings = dict(search.inputs)
        for name in ("prefix_vocab_mask", "extra_decoding_ids"):
            if name in self.settings:
                self.settings[name] = self.for_rows(self.settings[name])

    def for_rows(self, value: ir.Value) -> ir.Value:
        """A value that has one entry for each of the batch, with one for each sequence."""
        return value

    def start(self, prompt: ir.Value) -> State:
        self.prompt = prompt
        return {"sequences": prompt, "ended": self._none_ended(prompt)}

    def choose(self, writer: SearchWriter, logits: ir.Value, state: State) -> State:
        """The next state, with `go_on` and the new `tokens`."""
        scores = self._scores(writer, logits, state["sequences"])
        best = writer.standard("ArgMax", [scores], (DataType.INT64, 2), axis=1)
        return self._append(writer, best, state)

    def follow(self, writer: SearchWriter, cache: ir.Value, chosen: State) -> ir.Value:
        """The cache of each sequence, once `chosen` has extended them."""
        return cache

    def finish(self, state: State) -> State:
        return {"sequences": self._padded(state["sequences"])}

    def _none_ended(self, prompt: ir.Value) -> ir.Value:
        zeros = self.writer.one("StartTokens", [prompt], TOKENS, token=0)
        return self.writer.standard("Cast", [zeros], (DataType.BOOL, 2), to=DataType.BOOL)

    def _append(self, writer: SearchWriter, tokens: ir.Value, state: State) -> State:
        forms = _CHOSEN | {"ended": form_of(state["ended"])}
        inputs = [tokens, state["sequences"], state["ended"]]
        return writer.several("AppendTokens", inputs, forms, **self.ids)

    def _padded(self, sequences: ir.Value) -> ir.Value:
        inputs = [sequences, self.settings["max_length"]]
        pad = self.search.attributes("pad_token_id")
        return self.writer.one("PadSequences", inputs, form_of(sequences), **pad)

    def _scores(self, writer: SearchWriter, logits: ir.Value, sequences: ir.Value) -> ir.Value:
        search, settings, form = self.search, self.settings, (self.floats, 2)
        size = search.number("vocab_size")
        scores = writer.one(
            "NextLogits", [logits], form, vocab_size=size, normalise=search.has_beams
        )
        names = (
            "min_length repetition_penalty vocab_mask prefix_vocab_mask temperature presence_mask"
        )
        inputs = [scores, sequences, self.prompt, *map(settings.get, names.split())]
        given = search.attributes("eos_token_id", "no_repeat_ngram_size", "presence_penalty")
        scores = writer.one("ProcessLogits", inputs, form, **given)
        if search.model_type == WHISPER and "logits_processor" in settings:
            end = search.number("eos_token_id")
            is_old = search.number("beginning_timestamp_token_id") < 0
            ids = {
                name: end + offset if is_old else search.number(f"{name}_token_id")
                for name, offset in _WHISPER_OFFSETS.items()
            }
            scores = writer.one(
                "TimestampRules",
                [scores, sequences, settings["logits_processor"]],
                form,
                eos_token_id=end,
                first_timestamp=ids["beginning_timestamp"],
                never=[ids["no_timestamps"], ids["start_of_lm"]],
                only_in_prompt=[ids["decoder_start"], ids["translate"], ids["transcribe"]],
            )
        if "extra_decoding_ids" in settings:
            inputs = [scores, sequences, self.prompt, settings["extra_decoding_ids"]]
            scores = writer.one("ForceTokens", inputs, form)
        return scores


class Sampling(Greedy):
    def start(self, prompt: ir.Value) -> State:
        for name, number in self.search.attributes("temperature").items():
            self.settings[name] = self.writer.constant(number, DataType.FLOAT)
        forms: dict[str, Form] = {"generator": (DataType.INT64, 1), "factors": (DataType.INT64, 2)}
        seeded = self.writer.several("SeedDraws", [prompt, self.settings.get("seed")], forms)
        self._factors = seeded.pop("factors")
        return super().start(prompt) | seeded

    def choose(self, writer: SearchWriter, logits: ir.Value, state: State) -> State:
        scores = self._scores(writer, logits, state["sequences"])
        given = self.search.attributes("top_p", "min_tokens_to_keep", "custom", "filter_value")
        scores = writer.one("KeepNucleus", [scores], form_of(scores), **given)
        forms: dict[str, Form] = {"drawn": (DataType.INT64, 2), "generator": (DataType.INT64, 1)}
        drawn = writer.several("DrawTokens", [scores, state["generator"], self._factors], forms)
        return self._append(writer, drawn.pop("drawn"), state) | drawn


class Beams(Greedy):
    def for_rows(self, value: ir.Value) -> ir.Value:
        inputs = [value, self.search.inputs["num_beams"]]
        return self.writer.one("RepeatForBeams", inputs, form_of(value))

    def start(self, prompt: ir.Value) -> State:
        self.prompt = prompt
        self._forms: dict[str, Form] = {
            "totals": (self.floats, 2),
            "kept_scores": (self.floats, 2),
            "kept": (DataType.INT32, 3),
            "done": (DataType.BOOL, 2),
        }
        inputs = [prompt, self.settings["input_ids"], self.settings["num_beams"]]
        return {"sequences": prompt} | self.writer.several("StartBeams", inputs, self._forms)

    def choose(self, writer: SearchWriter, logits: ir.Value, state: State) -> State:
        scores = self._scores(writer, logits, state["sequences"])
        candidates = writer.one("BeamCandidates", [scores, state["totals"]], (self.floats, 3))
        beams = [state[name] for name in ("sequences", "kept_scores", "kept", "done")]
        return {"candidates": candidates} | writer.several(
            "AdvanceBeams",
            [candidates, *beams, self.settings.get("length_penalty")],
            _CHOSEN | {"sources": (DataType.INT64, 2)} | self._forms,
            early_stopping=self.search.number("early_stopping") == 1,
            **self.ids,
        )

    def follow(self, writer: SearchWriter, cache: ir.Value, chosen: State) -> ir.Value:
        form = form_of(cache)
        return writer.one("FollowBeams", [cache, chosen["sources"]], form, axis=int(form[1] == 5))

    def finish(self, state: State) -> State:
        inputs = [state[name] for name in ("sequences", *self._forms)]
        given = map(self.settings.get, ("length_penalty", "num_return_sequences"))
        forms: dict[str, Form] = {"sequences_scores": (self.floats, 2), "best": (DataType.INT32, 3)}
        results = self.writer.several("BestBeams", [*inputs, *given], forms)
        return results | {"sequences": self._padded(results["best"])}


def chooser(search: Search, writer: SearchWriter) -> Greedy:
    kind = Beams if search.has_beams else Sampling if search.node.op_type == "Sampling" else Greedy
    return kind(search, writer)
