"""Call a decoder's graphs with a cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from onnx_fx._torch.dynamo import call_under, mark_dynamic
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.pretrained import markers
from onnx_fx.pretrained.cache import History, own_layers
from onnx_fx.pretrained.edits import Roles
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import ANCHORS, HELD_AS

Feeds = dict[str, Any]
# The axis of each input that counts tokens. That of keys and values is 2.
_TOKEN_AXES = {
    **dict.fromkeys(("input_ids", "attention_mask", "decoder_attention_mask", "position_ids"), -1),
    "cache_position": 0,
    **dict.fromkeys(("encoder_hidden_states", "encoder_attention_mask"), 1),
}


def dtype_of(module: OnnxModule, name: str) -> torch.dtype:
    """The dtype in which the module now takes this input."""
    kind = next(port.dtype for port in module._inputs if port.name == name) or "FLOAT"
    anchor = getattr(module._modules.get("_constants"), ANCHORS.get(kind, ""), None)
    return HELD_AS[kind] if anchor is None else anchor.dtype


@dataclass(frozen=True)
class Step:
    """New tokens. `mask` covers those before them too."""

    ids: Tensor
    mask: Tensor
    positions: Tensor
    kept: int  # how many of the last tokens need logits
    encoded: Feeds
    callback: Any  # what compiles the graph, if anything does
    reach: int = 0  # the length that chooses a rotary table, which is the same for a whole batch
    is_embedded: bool = False  # `ids` are rows of `inputs_embeds`

    @property
    def past(self) -> int:
        return self.mask.size(1) - self.ids.size(1)


class Graph(NamedTuple):
    module: OnnxModule
    roles: Roles

    def zeros(self, name: str, like: Tensor) -> Tensor:
        """An input before the first token."""
        dtype = dtype_of(self.module, name)
        return like.new_zeros([like.size(0), *self.roles.sizes[name]], dtype=dtype)

    def run(self, step: Step, memory: Feeds, dropped: dict[str, int]) -> Feeds:
        """The outputs by name, given the cache's tensors by the names of their inputs.

        `dropped` has the number of rows that each window has dropped, by its marker.
        """
        ids, mask, length = step.ids, step.mask, step.ids.size(1)
        if self.roles.pads_right:
            mask = (torch.arange(mask.size(1), device=ids.device) < mask.sum(1, True)).long()
        feeds = step.encoded | memory | {"input_ids": ids, "position_ids": step.positions}
        feeds |= {"attention_mask": mask, "decoder_attention_mask": mask}
        counts = {markers.PAST: step.past, markers.LOGITS: step.kept, markers.REACH: step.reach}
        given = []
        for name, shape in [(port.name, port.shape) for port in self.module._inputs]:
            if is_marker := name.startswith(markers.PREFIX):
                count = counts.get(name, dropped.get(name, 0) + markers.LEAST_SIZE)
                feeds[name] = markers.tensor(count, ids)
            elif name == "cache_position":
                feeds[name] = torch.arange(step.past, step.past + length, device=ids.device)
            elif name == "num_logits_to_keep":
                feeds[name] = ids.new_full([1] * len(shape or ()), step.kept)
            elif name == "position_ids" and shape and len(shape) > step.positions.dim():
                # Text has the same position in time, height and width.
                feeds[name] = step.positions.repeat(
                    shape[0] if isinstance(shape[0], int) else 3, 1, 1
                )
            elif name not in feeds:
                raise InputError(f"the decoder needs {name!r}, which comes from an encoder")
            given.append(feeds[name])
            if step.callback and name not in self.roles.states and name != "num_logits_to_keep":
                if name not in memory:  # a mark stays on its tensor, which may be the caller's
                    given[-1] = given[-1].clone(memory_format=torch.contiguous_format)
                axis = 0 if is_marker else _TOKEN_AXES.get(name, 2)
                mark_dynamic(given[-1], axis % given[-1].dim())
        results = call_under(step.callback, self.module, *given)
        outputs = dict(
            zip(self.module.output_names, results if isinstance(results, tuple) else [results])
        )
        outputs["logits"] = logits = outputs["logits"][:, -step.kept :]
        if logits.size(1) != step.kept:
            raise InputError("the graph gives only the last token's logits; pass logits_to_keep=1")
        return outputs

    def run_rows(self, step: Step, memory: Feeds, dropped: dict[str, int]) -> Feeds:
        """The same, but each entry of the batch runs alone, without its padding."""
        length, states = step.ids.size(1), self.roles.states
        logits: list[Tensor | None] = []
        collected: dict[str, list[Tensor]] = {name: [] for name in states}
        for row, mask in enumerate(step.mask.bool()):
            own = {name: tensor[row : row + 1] for name, tensor in memory.items()}
            places = mask[-length:].nonzero()[:, 0]
            wanted = places[places >= length - step.kept] - (length - step.kept)
            outputs = {present: own[name] for name, present in states.items()}
            if len(places):
                ids, positions = step.ids[row : row + 1], step.positions[..., row : row + 1, :]
                alone = replace(
                    step,
                    ids=ids[:, places],
                    mask=step.mask.new_ones([1, int(mask.sum())]),
                    positions=positions[..., places],
                    kept=max(1, len(wanted)),
                )
                outputs = self.run(alone, own, dropped)
                rows = outputs["logits"][:, : len(wanted)]
                logits.append(
                    rows.new_zeros([1, step.kept, rows.size(2)]).index_copy(1, wanted, rows)
                )
            else:
                logits.append(None)
            for name, present in states.items():
                collected[name].append(outputs[present])
        if (like := next((x for x in logits if x is not None), None)) is None:
            raise InputError("attention_mask hides every new token")
        joined = torch.cat([torch.zeros_like(like) if x is None else x for x in logits])
        return {"logits": joined} | {states[name]: torch.cat(x) for name, x in collected.items()}


def _was_long(history: History | None, step: Step, roles: Roles) -> bool:
    """Whether the cache's keys were turned with the long rotary table."""
    if history is not None or roles.switch is None:
        return history is not None and history.is_long
    return step.past > roles.switch


def _continued(history: History | None, step: Step, roles: Roles) -> History:
    """The history after the step. Raises if the step's mask contradicts what was cached."""
    past = step.past
    if past and roles.pads_right:
        given = step.mask[:, :past]
        if not (given.all() if history is None else given.equal(history.mask[:, :past].to(given))):
            raise InputError(
                "attention_mask must hide just those cached tokens that it hid when this model "
                "cached them, since GroupQueryAttention stores no padding and skips no token; "
                "to hide others, start with a new cache"
            )
    ids, positions = step.ids, step.positions
    is_long = roles.switch is not None and step.reach > roles.switch
    if roles.switch is None or step.is_embedded or positions.dim() > 2:
        return History(step.mask.clone(), is_long=is_long)
    if not past:
        return History(step.mask.clone(), ids.clone(), positions.clone(), is_long)
    if history is None or history.ids is None or history.positions is None:
        return History(step.mask.clone(), is_long=is_long)
    ids = torch.cat([history.ids[:, :past].to(ids), ids], 1)
    positions = torch.cat([history.positions[:, :past].to(positions), positions], 1)
    return History(step.mask.clone(), ids, positions, is_long)


def _from_the_start(history: History, step: Step, roles: Roles) -> Step:
    """The step for all tokens so far, whose keys the other rotary table must turn."""
    if history.ids is None or history.positions is None:
        raise InputError(
            f"the model changes its rotary table after {roles.switch} tokens and must then compute "
            "its cache again, but the cache's token ids are not known; use use_cache=False, or "
            "pass the whole sequence with a new cache"
        )
    return replace(step, ids=history.ids, positions=history.positions)


@dataclass
class Decoder:
    """`later` serves the calls that have a past. It is `first` in most decoder-only models."""

    first: Graph
    later: Graph | None
    # Weights of `later` that have no twin in `first`, so that training would not reach them.
    strays: tuple[str, ...] = ()

    @property
    def graphs(self) -> list[Graph]:
        return [self.first] if self.later in (None, self.first) else [self.first, self.later]  # type: ignore[list-item]

    def takes(self, *names: str) -> bool:
        return not set(names).isdisjoint(self.first.module.input_names)

    def layers(self, cache: Cache) -> list[Any]:
        roles = self.graphs[-1].roles
        windows = roles.windows or [None] * len(roles.present)
        return own_layers(cache, windows, bool(roles.states))

    def logits(self, step: Step, cache: Cache | None, cross: Cache | None) -> Tensor:
        """Run the step, and add its tokens to the cache if there is one."""
        roles = self.first.roles
        if cache is None or not roles.present or not (roles.pads_right or roles.switch):
            logits = self._extend(step, cache, cross)
        else:
            first = self.layers(cache)[0]
            history = _continued(first.history, step, roles)
            if step.past and history.is_long != _was_long(first.history, step, roles):
                step = _from_the_start(history, step, roles)
            logits, first.history = self._extend(step, cache, cross), history
        if self.strays and logits.requires_grad:
            logits.register_hook(self._refuse_training)
        return logits

    def _refuse_training(self, _: Tensor) -> None:
        raise UnsupportedError(
            f"the two decoders differ in {len(self.strays)} weights, such as {self.strays[0]!r}, "
            "so training would change only the first token; load the merged decoder, or a folder "
            "without decoder_with_past_model"
        )

    def _extend(self, step: Step, cache: Cache | None, cross: Cache | None) -> Tensor:
        length, later = step.ids.size(1), self.later
        if not step.past or later is None:
            return self._run(self.first, step, cache, cross)
        if later is self.first or length == 1:
            return self._run(later, step, cache, cross)
        # A graph that was exported for later tokens may be right for only one at a time.
        singles = [
            replace(
                step,
                ids=step.ids[:, i : i + 1],
                mask=step.mask[:, : step.past + i + 1],
                positions=step.positions[..., i : i + 1],
                kept=1,
            )
            for i in range(length)
        ]
        return torch.cat([self._run(later, x, cache, cross) for x in singles], 1)[:, -step.kept :]

    def _goes_by_rows(self, roles: Roles, step: Step, is_cached: bool) -> bool:
        has_mask = self.takes("attention_mask", "decoder_attention_mask")
        if (has_mask and not roles.pads_right) or step.mask.all():
            return False
        if not is_cached and (step.mask[:, :-1] >= step.mask[:, 1:]).all():
            return False  # padding at the end changes no token before it
        if not has_mask or (is_cached and not roles.in_place):
            raise InputError("this decoder takes no mask, so it cannot skip the padding in one")
        return not step.mask[:, step.past :].all()

    def _run(self, graph: Graph, step: Step, cache: Cache | None, cross: Cache | None) -> Tensor:
        roles, total = graph.roles, step.mask.size(1)
        by_rows = self._goes_by_rows(roles, step, cache is not None)
        run = graph.run_rows if by_rows else graph.run
        if cache is None:
            zeros = {name: graph.zeros(name, step.ids) for name in roles.sizes}
            return run(step, zeros, {})["logits"]
        memory: Feeds = {}
        layers, dropped = self.layers(cache), {}
        # GroupQueryAttention writes each entry's rows right after its own tokens.
        start = int(step.mask[:, : step.past].sum(1).min()) if roles.pads_right else step.past
        for layer, names in zip(layers, roles.past):
            if not step.past:
                layer.hold(*[graph.zeros(name, step.ids) for name in names])
            elif layer.get_seq_length() != step.past:
                raise InputError("the layers of the cache hold different numbers of tokens")
            if roles.in_place:
                layer.reserve(start, total)
            if layer.window:
                dropped[markers.dropped(layer.window)] = layer.dropped
            memory.update(
                zip(names, layer.buffers if roles.in_place else (layer.keys, layer.values))
            )
        for name in roles.states:
            memory[name] = layers[-1].states[name] if step.past else graph.zeros(name, step.ids)
        count = max(len(roles.cross_past), len(self.first.roles.cross_present))
        crossed = [] if cross is None else own_layers(cross, [None] * count)
        for layer, names in zip(crossed, roles.cross_past):
            if not step.past and names[0] in step.encoded:
                layer.hold(*[step.encoded[name].contiguous() for name in names])
            if not layer.get_seq_length():
                raise InputError("the cache has tokens, but nothing of the encoder's output")
            memory.update(zip(names, layer.buffers))
        if (held := next(iter(memory.values()), step.ids).size(0)) != step.ids.size(0):
            raise InputError(
                f"the cache has a batch of {held}, but the call one of {len(step.ids)}"
            )
        outputs = run(step, memory, dropped)
        for layer, names in zip(layers, roles.present):
            if roles.in_place:
                layer.lengths = [total - layer.dropped] * 2
                layer.slide(step.mask)
            else:
                layer.hold(*[outputs[name] for name in names])
        for layer, names in zip(crossed, roles.cross_present):
            layer.hold(*[outputs[name].contiguous() for name in names])
        if roles.states:
            layers[-1].states = {name: outputs[present] for name, present in roles.states.items()}
            layers[-1].length = total
        return outputs["logits"]  # type: ignore[no-any-return]
