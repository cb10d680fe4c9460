"""A module as a native library that needs neither torch nor a compiler.

`samples` finds calls that the module takes. For each that the library does not yet serve,
`programs` stages one more variant, `writing` links all of them, and `judging` compares.
"""

import logging
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx_ir import DataType
from torch import nn

from onnx_fx.building.judging import describe, session_of, why_not_served
from onnx_fx.building.programs import Model, Pattern, Variant, pattern_of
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

progress = logging.getLogger(__name__).info


def _refusal(obstacles: Sequence[str], advice: str) -> UnsupportedError:
    lines = ["the module cannot be built:", *(f"  {x}" for x in obstacles), advice]
    return UnsupportedError("\n".join(lines))


_CUT = "load(..., inputs=[...], outputs=[...]) cuts such nodes off at either end of a model."


def _as_held(ports: Sequence[Port], values: Sequence[Any]) -> list[Port]:
    """With the types that the module now has, as after `half()`."""
    firsts = [next(arrays_in(x), None) for x in values]
    return [
        port if x is None else replace(port, dtype=DataType.from_numpy(x.dtype).name)
        for port, x in zip(ports, firsts)
    ]


class _Builder:
    def __init__(
        self, module: OnnxModule, model: Model, folder: Folder, ports: Any, host: Any
    ) -> None:
        self._module, self._model, self._folder = module, model, folder
        self._inputs, self._outputs = ports
        self._target = self._checked = toolchain.target()
        self._host = host
        self._variants: list[Variant] = []
        self._tried: dict[Any, str] = {}
        self._session: Any = None

    def _write(self, target: toolchain.Target) -> None:
        self._folder.write(self._inputs, self._outputs, self._variants, target)

    def _add(self, pattern: Pattern) -> str:
        """Returns why no program could be made, if none could."""
        if pattern.inputs in self._tried or len(self._variants) >= MAX_VARIANTS:
            return self._tried.get(pattern.inputs, "")
        self._tried[pattern.inputs], self._session, count = "", None, len(self._variants)
        progress("Building program %d", count + 1)
        try:
            self._variants.extend(self._model.variants(pattern, self._folder.weights.add))
        except Refused as refusal:
            self._tried[pattern.inputs] = str(refusal)
        return self._tried[pattern.inputs]

    def _why_not_served(self, sample: Sample) -> str | None:
        if not self._variants:
            return "there is no program"
        while self._session is None:
            self._write(self._checked)
            self._session = session_of(self._folder.path)
            if self._session is None and self._checked == self._host:
                raise UnsupportedError("this machine cannot load what $CC makes; name its `cpu`")
            if self._session is None:
                self._checked = self._host
        rounds = any("ROUNDS" in unit for x in self._variants for unit in x.source.units)
        return why_not_served(self._module, self._session, sample, rounds)

    def serve(self, sample: Sample, may_be_exact: bool) -> str | None:
        """Add programs until one serves the sample. Returns why that failed, if it did."""
        reason = self._why_not_served(sample)
        for is_exact in [False, True][: 1 + may_be_exact]:
            if reason:
                refusal = self._add(pattern_of(self._inputs, sample.feeds, is_exact))
                reason = self._why_not_served(sample)
                reason = reason and (refusal or reason)
        return reason

    def finish(self) -> None:
        if self._checked != self._target:
            self._write(self._target)
            warnings.warn(
                "this machine cannot run the library, so its sources were checked instead",
                stacklevel=5,
            )


def _build(
    module: OnnxModule, folder: Path, inputs: Inputs | None, wishes: Wishes, host: Any
) -> None:
    model, ports = Model(module, host), with_shapes(module._inputs, wishes)
    sampler = Sampler(module, ports, wishes)
    try:
        bases = sampler.bases([] if inputs is None else data_sets(module, inputs))
    except CannotGenerate:
        if obstacles := model.obstacles():
            raise _refusal(obstacles, _CUT) from None
        raise
    if model.obstacles():
        raise _refusal(model.obstacles(bases[0].feeds), _CUT)
    held = _as_held(ports, [*bases[0].feeds.values()]), _as_held(module._outputs, bases[0].outputs)
    name = re.sub(r"\W", "_", re.sub(r"^(?![a-zA-Z])", "model_", folder.name), flags=re.ASCII)
    with replacing(folder) as draft:
        builder, lacking = _Builder(module, model, Folder(draft, name), held, host), []
        for sample in sampler.around(bases):
            reason = builder.serve(sample, sample.is_base and inputs is not None)
            if reason and sample.is_base:
                if obstacles := model.obstacles(sample.feeds):
                    raise _refusal(obstacles, _CUT)
                raise _refusal([reason], "Fix the free axes with `shapes`, or give `inputs`.")
            lacking += [f"  {describe(sample)}: {reason}"] if reason else []
        builder.finish()
        if lacking:
            lines = ["the library gives an error for some inputs that the module takes:", *lacking]
            warnings.warn("\n".join(lines), stacklevel=4)


def _stand_in_for(target: toolchain.Target) -> toolchain.Target:
    """This machine, with plain C for vectors that are wider than its own."""
    (own, compiler), width = toolchain.host(), target.processor.vector_bytes
    plain = [f"-DPORTABLE={width // 4}"] * (width > own.vector_bytes)
    return toolchain.Target(own._replace(flags=(*own.flags, *plain)), compiler)


def build_for(module: Any, folder: Path, inputs: Inputs | None, wishes: Wishes, cpu: str) -> None:
    if not isinstance(module := unwrapped(module), OnnxModule):
        raise InputError(
            f"build takes a module from onnx_fx.load, not a {type(module).__name__}; "
            "onnx_fx.export writes any module as a file to load"
        )
    try:
        target = toolchain.target()._replace(processor=toolchain.processor(cpu))
        token = toolchain.TARGET.set(target)
        try:
            with in_eval_mode(module):
                _build(module, folder.resolve(), inputs, wishes, _stand_in_for(target))
        finally:
            toolchain.TARGET.reset(token)
    except toolchain.BuildError as error:
        raise UnsupportedError(str(error)) from error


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
