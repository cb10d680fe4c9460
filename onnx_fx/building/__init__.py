"""A module as a native library that needs neither torch nor a compiler.

`samples` finds calls that the module takes. For each that the library does not yet serve,
`programs` stages one more variant, `writing` links all of them, and `judging` compares.
"""

import logging
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnx_ir import DataType
from torch import nn

from onnx_fx.building.judging import describe, session_of, why_not_served
from onnx_fx.building.programs import Model, Variant, pattern_of
from onnx_fx.building.replacing import replacing
from onnx_fx.building.samples import Sample, Sampler, with_shapes
from onnx_fx.building.writing import Folder
from onnx_fx.checking.comparing import arrays_in
from onnx_fx.checking.generating import CannotGenerate, Wishes
from onnx_fx.checking.user_inputs import Inputs, data_sets
from onnx_fx.deploy.exporting.eval_mode import in_eval_mode
from onnx_fx.deploy.save import unwrapped
from onnx_fx.errors import InputError, UnsupportedError
from onnx_fx.fallbacks import Refused
from onnx_fx.library import toolchain
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.signature import Port

MAX_VARIANTS = 16
# A program assumes that tests of sizes go as in its sample, so another sample may have more luck.
MAX_TRIES = 3
# So many more generated calls are tried, if no program serves the first.
MAX_BASES = 12

_CUT = "load(..., inputs=[...], outputs=[...]) cuts such nodes off at either end of a model."
_FIX = "Give real inputs with `inputs` or --inputs, or fix free axes with `shapes` or --shape."
_LACKING = "the library gives an error for some inputs that the module takes:"
_NOT_RUN = "this machine cannot run the library, so only its sources, as built here, were checked"

progress = logging.getLogger(__name__).info


def _refusal(obstacles: Sequence[str], advice: str) -> UnsupportedError:
    lines = ["the module cannot be built:", *(f"  {x}" for x in obstacles), advice]
    return UnsupportedError("\n".join(lines))


def _as_held(ports: Sequence[Port], values: Sequence[Any]) -> list[Port]:
    """With the types that the module now has, as after `half()`."""
    firsts = [next(arrays_in(x), None) for x in values]
    return [
        port if x is None else replace(port, dtype=DataType.from_numpy(x.dtype).name)
        for port, x in zip(ports, firsts)
    ]


class _Library:
    """The programs so far, in a draft of the folder."""

    def __init__(
        self, model: Model, folder: Folder, inputs: list[Port], outputs: list[Port]
    ) -> None:
        self._model, self._folder, self._inputs, self._outputs = model, folder, inputs, outputs
        self._checked = toolchain.target()  # or the host, if this machine cannot run that
        self._variants: list[Variant] = []
        self._session: Any = None
        self._failures: dict[Any, list[str]] = defaultdict(list)

    def _write(self, target: toolchain.Target) -> None:
        self._folder.write(self._inputs, self._outputs, self._variants, target)

    def _why_not_served(self, sample: Sample) -> str | None:
        if not self._variants:
            return "there is no program"
        while self._session is None:
            self._write(self._checked)
            if (session := session_of(self._folder.path)) is None:
                if self._checked == self._model.host:
                    raise UnsupportedError("this machine cannot load what $CC makes; give a `cpu`")
                self._checked = self._model.host
            self._session = session
        rounds = any("ROUNDS" in unit for x in self._variants for unit in x.source.units)
        return why_not_served(self._model.module, self._session, sample, rounds)

    def _add(self, sample: Sample, is_exact: bool) -> str | None:
        """Add the programs for calls like the sample, unless they do not serve it."""
        try:
            pattern, before = pattern_of(self._inputs, sample, is_exact), self._variants
            if len(failures := self._failures[pattern.inputs]) >= MAX_TRIES:
                return failures[-1]
            if len(before) >= MAX_VARIANTS:
                return f"the library has {MAX_VARIANTS} programs already"
        except Refused as refusal:
            return str(refusal)
        progress("Building a program for %s", describe(sample))
        try:
            added = self._model.variants(pattern, self._folder.weights.add)
            self._variants, self._session = [*before, *added], None
            reason = self._why_not_served(sample)
        except Refused as refusal:
            reason = str(refusal)
        if reason:
            failures.append(reason)
            self._variants, self._session = before, None
        return reason

    def serve(self, sample: Sample, may_be_exact: bool) -> str | None:
        """See to it that a program serves the sample. Returns why that failed, if it did."""
        reason = self._why_not_served(sample) and self._add(sample, False)
        return self._add(sample, True) if reason and may_be_exact else reason

    def finish(self) -> bool:
        """Returns whether it was the library itself that ran."""
        self._write(toolchain.target())
        return self._checked == toolchain.target()


def _build(model: Model, folder: Path, inputs: Inputs | None, wishes: Wishes) -> list[str]:
    """Returns what the user must be warned of."""
    module, lacking = model.module, dict[str, str]()
    ports, outputs = with_shapes(module, wishes)
    sampler = Sampler(module, ports, wishes)
    try:
        bases = sampler.bases([] if inputs is None else data_sets(module, inputs))
    except CannotGenerate:
        if obstacles := model.obstacles():
            raise _refusal(obstacles, _CUT) from None
        raise
    if model.obstacles():
        raise _refusal(model.obstacles(bases[0].feeds), _CUT)
    held = _as_held(ports, [*bases[0].feeds.values()]), _as_held(outputs, bases[0].outputs)
    name = re.sub(r"\W", "_", re.sub(r"^(?![a-zA-Z])", "model_", folder.name), flags=re.ASCII)
    with replacing(folder) as draft:
        library = _Library(model, Folder(draft, name), *held)
        if inputs is None:
            tried = chain(bases, islice(sampler.other_bases(), MAX_BASES))
            bases = next(([x] for x in tried if not library.serve(x, False)), bases)
        for sample in sampler.around(bases):
            reason = library.serve(sample, sample.is_base and inputs is not None)
            if reason and sample.is_base:
                obstacles = model.obstacles(sample.feeds)
                raise _refusal(obstacles or [reason], _CUT if obstacles else _FIX)
            if reason:
                lacking.setdefault(reason, f"  {describe(sample)}: {reason}")
        has_run = library.finish()
    return [_NOT_RUN] * (not has_run) + ["\n".join([_LACKING, *lacking.values()])] * bool(lacking)


def _stand_in_for(target: toolchain.Target) -> toolchain.Target:
    """This machine, with plain C for vectors of another size than its own."""
    (own, compiler), width = toolchain.host(), target.processor.vector_bytes
    plain = [f"-DPORTABLE={width // 4}"] * (width != own.vector_bytes)
    return toolchain.Target(own._replace(flags=(*own.flags, *plain)), compiler)


def build_for(module: Any, folder: Path, inputs: Inputs | None, wishes: Wishes, cpu: str) -> None:
    if not isinstance(module := unwrapped(module), OnnxModule):
        raise InputError(
            f"build takes a module from onnx_fx.load, not a {type(module).__name__}; "
            "onnx_fx.export writes any module as a file to load"
        )
    try:
        target = toolchain.target()._replace(processor=toolchain.processor(cpu))
        with in_eval_mode(module), toolchain.targeting(target):
            notes = _build(Model(module, _stand_in_for(target)), folder.resolve(), inputs, wishes)
    except toolchain.BuildError as error:
        raise UnsupportedError(str(error)) from error
    for note in notes:
        warnings.warn(note, stacklevel=3)


def build(
    module: nn.Module,
    folder: str | os.PathLike[str],
    *,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    cpu: str = "native",
    inputs: Inputs | None = None,
) -> None:
    """Write a loaded model, with the weights that it has now, as a native library.

    The folder gets the library, its C header, its sources with a Makefile, the weights, and an
    `__init__.py` whose `Session` needs only NumPy. The library is that of the module in eval mode,
    and is checked against it at several sizes. A failure leaves the folder as it was.

    Args:
        module: A module from `load`, perhaps tuned or with adapters.
        folder: A new or empty folder, or that of an earlier build. Its name starts the C names.
        shapes: Shapes by the input's name and sizes by the axis's name. Other free axes stay free.
        cpu: The oldest processor that must run it, as the C compiler's `-march` names it.
        inputs: Inputs to check on, as `verify` takes them. Without them, inputs are generated.

    Raises:
        UnsupportedError: Some nodes cannot be built. It names each.
    """
    build_for(module, Path(folder), inputs, Wishes(shapes or {}), cpu)
