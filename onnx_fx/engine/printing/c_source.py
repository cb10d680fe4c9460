"""A kernel as C. Each nest that is not tiny is a function, and equal nests share one."""

import re
from contextlib import ExitStack
from functools import cache
from importlib import resources
from typing import NamedTuple

from onnx_fx.engine.language import indices
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import Expr
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.engine.printing.c_nests import NestPrinter
from onnx_fx.engine.printing.control_code import ControlPrinter, aligned, work_of
from onnx_fx.engine.printing.scalar_code import TYPES
from onnx_fx.engine.printing.vector_code import VectorCode

# A call would cost more than a nest of this many points, and keep its buffers out of registers.
MAX_INLINED_POINTS = 16


class Source(NamedTuple):
    text: str
    fixed_bytes: int  # of the arena, before anything whose size varies


@cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


class _Printer(ControlPrinter):
    code: VectorCode

    def __init__(self, kernel: s.Kernel, machine: Machine) -> None:
        super().__init__(kernel, VectorCode())
        self._machine = machine
        self._functions: dict[str, str] = {}

    def store(self, statement: s.Store) -> None:
        work = work_of(statement)
        if isinstance(work, int) and work <= MAX_INLINED_POINTS:
            NestPrinter(self.code, statement, self._machine).print()
            return
        inner = VectorCode()
        NestPrinter(inner, statement, self._machine).print()
        parameters = [
            f"i64 {inner.name(x)}"
            if isinstance(x, Expr)
            else f"{TYPES[x.storage]}* restrict {inner.name(x)}"
            for x in inner.outer
        ]
        text = "\n".join([f"({', '.join(['int threads', *parameters])}) {{", *inner.lines, "}"])
        name = self._functions.setdefault(text, f"nest{len(self._functions)}")
        self.code.line(f"{name}({', '.join(['threads', *map(self.code.name, inner.outer)])});")

    def guard(self, statement: s.Guard) -> None:
        code, point = self.code, {}
        with ExitStack() as loops:
            for axis in statement.axes:
                extent = indices.extent(axis)
                point[axis] = code.bind(loops.enter_context(code.counting(extent)), extent)
            holds = code.scalar(indices.substitute(statement.holds, point))
            code.line(f"if (!{holds}) return FIRST_REASON + {statement.reason};")

    def poll(self) -> None:
        with self.code.braces("if (__builtin_expect(fuel < 0, 0))"):
            self.code.line("if (is_interrupted(python)) return INTERRUPTED;")
            self.code.line("fuel = FUEL;")

    def _declare(self, buffer: s.Buffer) -> str:
        name, kind = self.code.name(buffer), TYPES[buffer.storage]
        if buffer.argument is not None:
            return f"  {kind}* {name} = ({kind}*)call[FIRST_TENSOR + {buffer.argument}];"
        if buffer.count is None:
            return f"  {kind}* {name} = 0; i64 {name}_room = 0;"
        if buffer.is_small:
            return f"  {kind} {name}[{max(buffer.count, 1)}];"
        return f"  {kind}* {name} = take(&arena, {buffer.count * buffer.storage.itemsize}, 0, 0);"

    def source(self, shares: int) -> Source:
        kernel, code = self.kernel, self.code
        self.block(kernel.body)
        buffers = [x for x in code.outer if isinstance(x, s.Buffer)]
        first = sum(buffer.argument is not None for buffer in kernel.buffers)
        numbers = [
            f"  i64 {code.name(x)} = call[FIRST_TENSOR + {i}];"
            for i, x in enumerate(kernel.numbers, first)
        ]
        if shares > 1:
            numbers[-1] = f"  i64 {code.name(kernel.numbers[-1])} = share;"
        body = "\n".join(
            [
                *(
                    f"static __attribute__((noinline)) void {n}{text}"
                    for text, n in self._functions.items()
                ),
                "static i64 kernel(const i64* call, Python* python, Arena arena, i64* report,"
                " i64 share) {",
                "  i64 fuel = FUEL; int threads = call[THREADS];",
                *numbers,
                *self.declare_symbols(),
                *map(self._declare, buffers),
                *code.lines,
                "  return FINISHED;\n}\n",
            ]
        )
        report_bytes = aligned(8 * (1 + kernel.report_words))
        runtime = header("c_runtime.h").replace("/* scalars.h */", header("scalars.h"))
        vectors = [f"NARROW({n})" for n in sorted({*re.findall(r"[fiu]\d+x(\d+)", body)})]
        vectors += [f"WIDE({n})" for n in sorted({*re.findall(r"64x(\d+)", body)})]
        text = "\n".join(
            [
                f"#define REPORT_BYTES {report_bytes}\n#define SHARES {shares}",
                runtime,
                header("vectors.h"),
                *vectors,
                body,
            ]
        )
        fixed = [(x.count or 0) * x.storage.itemsize for x in buffers if not x.is_small]
        return Source(text, report_bytes + shares * sum(map(aligned, fixed)))


def c_source(kernel: s.Kernel, machine: Machine, shares: int = 1) -> Source:
    """With several shares, the kernel's last number says which one it computes."""
    return _Printer(kernel, machine).source(shares)
