"""The files of a built folder."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from torch import Tensor

from onnx_fx.building.programs import Variant
from onnx_fx.checking.generating import is_fixed
from onnx_fx.common.dtypes import onnx_dtype
from onnx_fx.engine.printing.control_code import ALIGNMENT
from onnx_fx.engine.staging.program import Unknown
from onnx_fx.library import toolchain
from onnx_fx.runtime.signature import Port

# `template/interface.h` and `template/session.py` have it too.
FORMAT = 1
MANIFEST, WEIGHTS = "build.json", "weights.bin"
_WORDS_AT_ONCE = 2**16


def _template(file: str) -> str:
    """With the files that it includes. They say NAME for the name of the library."""
    text = resources.files(__package__).joinpath("template", file).read_text()
    return re.sub(r'#include "(.*)"\n', lambda found: _template(found[1]), text)


def _initialiser(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(_initialiser, value))}}}"
    return value if isinstance(value, str) else str(int(value))


def _array(kind: str, items: Iterable[Any]) -> str:
    items = list(items)
    return f"(const {kind}[]){_initialiser(items)}" if items else "0"


def _described(port: Port) -> dict[str, Any]:
    """In onnxruntime's words."""
    kind = f"tensor({(port.dtype or 'undefined').lower()})"
    kind = f"seq({kind})" if port.kind == "sequence" else kind
    return {
        "name": port.name,
        "type": f"optional({kind})" if port.optional else kind,
        "shape": [n if isinstance(n, str) or is_fixed(n) else None for n in port.shape or ()],
        "element": int(DataType[port.dtype or "UNDEFINED"]),
    }


class Weights:
    """The file of all tensors and texts, each once. The model's text thus never becomes code."""

    def __init__(self, path: Path) -> None:
        self._path, self._places = path, dict[bytes, int]()
        self.size = self.checksum = 0
        self.add(f"onnx_fx weights, format {FORMAT}")

    def add(self, content: Tensor | str) -> int:
        """Returns where it is."""
        if isinstance(content, str):
            data = np.frombuffer(content.encode(errors="replace") + b"\0", np.uint8)
        else:
            data = content.flatten().as_strided([content.numel()], [1]).view(torch.uint8).numpy()
        if (key := hashlib.sha256(data.data).digest()) not in self._places:
            words = np.pad(data, (0, -len(data) % ALIGNMENT)).view(np.uint64)
            with self._path.open("ab") as file:
                file.write(words.data)
            # As `checksum` in `template/runtime.c` computes it.
            for start in range(0, len(words), _WORDS_AT_ONCE):
                part, first = words[start : start + _WORDS_AT_ONCE], self.size // 8 + start
                odd = 2 * np.arange(first, first + len(part), dtype=np.uint64) + np.uint64(1)
                total = int(((part ^ part >> np.uint64(32)) * odd).sum())
                self.checksum = (self.checksum + total) % 2**64
            self._places[key], self.size = self.size, self.size + words.nbytes
        return self._places[key]


class Folder:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self._name = path, name
        path.mkdir()
        self.weights = Weights(path / WEIGHTS)

    def _port(self, port: Port) -> Any:
        shape = _array("int64_t", [n if is_fixed(n) else -1 for n in port.shape or ()])
        rank = -1 if port.shape is None else len(port.shape)
        fields = _described(port)["element"], rank, shape, port.kind == "sequence", port.optional
        return self.weights.add(port.name), (0, *fields)

    def _program(self, number: int, x: Variant) -> Any:
        def sizes(given: Sequence[int | Unknown]) -> str:
            return _array("int64_t", [n if isinstance(n, int) else -1 - n.position for n in given])

        inputs = zip(x.pattern.inputs, x.written)
        results = [(onnx_dtype(t), rank, -1 if at is None else at) for t, rank, at in x.results]
        return (
            f"\n    run{number}, shapes{number}",
            *(x.arena_bytes, len(x.pattern.typical), x.least, len(x.weights), len(results)),
            _array("Input", [(y.form, y.rank, is_set, sizes(y.sizes)) for y, is_set in inputs]),
            _array("int64_t", x.weights),
            _array("Result", results),
            _array("Output", x.outputs),
            _array("Reason", [(self.weights.add(text), is_error) for text, is_error in x.reasons]),
        )

    def _sources(
        self, inputs: Sequence[Port], outputs: Sequence[Port], variants: Sequence[Variant]
    ) -> dict[str, str]:
        sources, lines = {}, [_template("interface.h"), _template("tables.h")]
        for i, variant in enumerate(variants):
            names = f'#include "calls.h"\n#undef EXPORTED\n#define EXPORTED\n#define run run{i}\n'
            sources[f"program{i}"] = f"{names}#define shapes shapes{i}\n{variant.source.text}"
            lines.append(f"int64_t run{i}(const int64_t *);")
            lines.append(f"void shapes{i}(const int64_t *, int64_t *);")
        units = dict.fromkeys(unit for variant in variants for unit in variant.source.units)
        sources |= {f"kernel{i}": unit for i, unit in enumerate(units)}
        sources["instructions"] = "#include <instructions.c>\n"
        sources["runtime"] = _template("runtime.c").replace("NAME", self._name)
        # One that is made for more of the sizes is the faster.
        ordered = sorted(enumerate(variants), key=lambda x: len(x[1].pattern.typical))
        tables = (
            _array("Port", map(self._port, [*inputs, *outputs])),
            _array("Program", [self._program(*pair) for pair in ordered]),
        )
        file = self.weights.size, f"{self.weights.checksum}u"
        description = *file, len(inputs), len(outputs), len(variants), *tables
        lines.append(f"const Description description = {_initialiser(description)};")
        return sources | {"model": "\n".join(lines).replace("NAME", self._name)}

    def _compile(self, sources: dict[str, str], target: toolchain.Target) -> None:
        build = toolchain.Build(True, target)
        plain = toolchain.Build(
            True, target._replace(processor=target.processor._replace(flags=()))
        )
        units = [text for name, text in sources.items() if name != "runtime"]
        programs = [text for name, text in sources.items() if name.startswith("program")]
        build.start(programs, toolchain.GENERATED_FLAGS)
        build.start(units)
        objects = plain.objects([sources["runtime"]]) + build.objects(units)
        # A library that is loaded must not be written over.
        (library := self.path / f"lib{self._name}.so").unlink(missing_ok=True)
        build.link(objects, library)

    def write(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        variants: Sequence[Variant],
        target: toolchain.Target,
    ) -> None:
        """All but the weights. It may be called again, with more variants or another target."""
        sources = self._sources(inputs, outputs, variants)
        identity = int(hashlib.sha256(repr((sources, target)).encode()).hexdigest()[:15], 16)
        exported = '__attribute__((visibility("default"))) const int64_t'
        sources["model"] += f"\n{exported} {self._name}_build = {identity};\n"
        self._compile(sources, target)
        settings = {
            "processor": target.processor.flags,
            "openmp": ["-fopenmp"] * toolchain.has_openmp(target.compiler),
            "common": toolchain.COMMON_FLAGS,
            "kernel": toolchain.KERNEL_FLAGS,
            "generated": toolchain.GENERATED_FLAGS,
        }
        makefile = re.sub(r"@(\w+)@", lambda x: " ".join(settings[x[1]]), _template("library.mk"))
        files = {f"src/{name}.c": text for name, text in sources.items()} | {
            "Makefile": makefile.replace("NAME", self._name),
            f"{self._name}.h": _template("interface.h").replace("NAME", self._name),
            "__init__.py": _template("session.py"),
        }
        (library := self.path / "src" / "library").mkdir(parents=True, exist_ok=True)
        for file in toolchain.FOLDER.glob("*.[ch]"):
            shutil.copyfile(file, library / file.name)
        for name, text in files.items():
            (self.path / name).write_text(text)
        described = {"inputs": [*map(_described, inputs)], "outputs": [*map(_described, outputs)]}
        types = {x["element"] for x in described["inputs"]}
        types |= {int(onnx_dtype(x[0])) for variant in variants for x in variant.results}
        written = [x.relative_to(self.path).as_posix() for x in self.path.rglob("*")]
        manifest = {"format": FORMAT, "name": self._name, "build": identity, **described}
        manifest |= {"types": sorted(types), "files": sorted({*written, MANIFEST})}
        (self.path / MANIFEST).write_text(json.dumps(manifest, indent=1))
