"""A kernel as C. Each nest that is not tiny is a function, and equal nests share one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import F64, Expr
from onnx_fx.engine.passes.liveness import buffers_of
from onnx_fx.engine.passes.vectorising import Machine
from onnx_fx.engine.printing.c_nests import NestPrinter
from onnx_fx.engine.printing.control_code import ControlPrinter, aligned, work_of
from onnx_fx.engine.printing.scalar_code import TYPES, literal
from onnx_fx.engine.printing.vector_code import VectorCode

# In a loop, a call would cost more than a nest of this many points, and keep its buffers out of
# registers.
MAX_INLINED_POINTS = 16
_EPILOGUE = "const int64_t* captured, const void* sums, "
_EPILOGUE += ", ".join(f"int64_t given{i}" for i in range(6))
_KERNEL = "const i64* call, Python* python, Arena arena, i64* report, i64 share"

Named = Expr | s.Buffer


class Source(NamedTuple):
    text: str
    units: list[str]  # of the hand-written kernels that it calls
    fixed_bytes: int  # of the arena, before anything whose size varies
    places: list[tuple[str, ...]]  # with a profile, those of each element of `spent`


@cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def _declaration(thing: Named, name: str) -> str:
    return f"i64 {name}" if isinstance(thing, Expr) else f"{TYPES[thing.storage]}* restrict {name}"


class _MainCode(VectorCode):
    """Outside loops, buffers need no variables. With thousands of them, compilers become slow."""

    def __init__(self, in_loops: set[s.Buffer]) -> None:
        super().__init__()
        self._in_loops = in_loops

    def name(self, thing: Named) -> str:
        if isinstance(thing, s.Buffer) and thing.home is not None:
            return f"(({TYPES[thing.storage]}*){super().name(thing.home)})"
        if (
            isinstance(thing, s.Buffer)
            and thing.argument is not None
            and thing not in self._in_loops
        ):
            return f"(({TYPES[thing.storage]}*)call[FIRST_TENSOR + {thing.argument}])"
        return super().name(thing)


class _Printer(ControlPrinter):
    code: VectorCode

    def __init__(self, kernel: s.Kernel, machine: Machine, is_profiled: bool) -> None:
        loops = [x for x in s.statements_in(kernel.body) if isinstance(x, s.Repeat)]
        super().__init__(kernel, _MainCode({buffer for x in loops for buffer in buffers_of(x)}))
        self._machine, self._is_profiled = machine, is_profiled
        self._repeated = {x for loop in loops for x in s.statements_in(loop.body)}
        self._functions: dict[tuple[str, str], str] = {}
        self._nests: dict[Any, tuple[str, list[Named]]] = {}
        self._stand_ins: dict[Any, s.Buffer] = {}
        self._units: list[str] = []
        self._kernels: dict[str, None] = {}
        self._places: dict[tuple[str, ...], int] = {}

    def _function(self, returns: str, parameters: Iterable[str], lines: Sequence[str]) -> str:
        text = "\n".join([f"({', '.join(parameters)}) {{", *lines, "}"])
        return self._functions.setdefault((returns, text), f"nest{len(self._functions)}")

    def _nest(self, store: s.Store, machine: Machine) -> tuple[str, list[Named]]:
        """Its function and the arguments. One that differs only in its buffers is printed once."""
        parts = scalars.make("put", store.expr.dtype, (store.expr, scalars.lift(store.address)))
        buffers = dict.fromkeys([store.buffer, *(load.data for load in parts.loads)])
        blanks = {
            x: self._stand_ins.setdefault((i, x.storage), s.Buffer(x.storage, None))
            for i, x in enumerate(buffers)
        }
        parts = indices.transform(
            parts,
            lambda x: (
                scalars.make("load", x.dtype, x.args, blanks[x.data]) if x.op == "load" else None
            ),
        )
        target = blanks[store.buffer]
        scatter = store.is_scatter, *store.apart
        key = parts, target, *store.axes, store.over, store.combine, scatter, machine
        if key not in self._nests:
            inner, (expr, address) = VectorCode(), parts.args
            blank = replace(store, buffer=target, expr=expr, address=scalars.as_size(address))
            NestPrinter(inner, blank, machine).print()
            parameters = ["int threads", *(_declaration(x, inner.name(x)) for x in inner.outer)]
            self._nests[key] = self._function("void", parameters, inner.lines), inner.outer
        name, outer = self._nests[key]
        originals: dict[Named, Named] = {blank: x for x, blank in blanks.items()}
        return name, [originals.get(x, x) for x in outer]

    @contextmanager
    def _timed(self, places: tuple[str, ...]) -> Iterator[None]:
        if self._is_profiled:
            self.code.line("f64 start = seconds();")
        yield
        if self._is_profiled:
            position = self._places.setdefault(places, len(self._places))
            self.code.line(f"spent[{position}] += seconds() - start;")

    def store(self, statement: s.Store) -> None:
        work, most = work_of(statement), MAX_INLINED_POINTS if statement in self._repeated else 1
        with self._timed(statement.places):
            if isinstance(work, int) and work <= most:
                NestPrinter(self.code, statement, self._machine).print()
                return
            name, given = self._nest(statement, self._machine)
            self.code.line(f"{name}({', '.join(['threads', *map(self.code.name, given)])});")

    def _epilogue(self, epilogue: s.Epilogue, code: VectorCode) -> tuple[str, list[str]]:
        """Its function, and the words that this takes from the call."""
        name, given = self._nest(epilogue.store, self._machine._replace(threads=1))
        own: dict[Named, str] = {x: f"given{i}" for i, x in enumerate(epilogue.given)}
        own[epilogue.sums] = "(void*)sums"
        captured = [x for x in given if x not in own]
        own |= {
            x: f"{'(void*)' * isinstance(x, s.Buffer)}captured[{i}]" for i, x in enumerate(captured)
        }
        function = self._function(
            "void", [_EPILOGUE], [f"  {name}({', '.join(['1', *map(own.__getitem__, given)])});"]
        )
        words = [
            code.size(epilogue.strides.get(x, x)) if isinstance(x, Expr) else f"(i64){code.name(x)}"
            for x in captured
        ]
        return function, words

    def call(self, statement: s.Call) -> None:
        inner, kernel = VectorCode(), statement.kernel
        words = [f"(i64){inner.name(statement.result)}"]
        for buffer, offset, shape, strides in statement.operands:
            words += [
                f"(i64)({inner.name(buffer)} + {inner.size(offset)})",
                *map(inner.size, shape + strides),
            ]
        for x in statement.options:
            words.append(
                f"bits_as_i64({literal(x, F64)})" if isinstance(x, float) else inner.size(x)
            )
        epilogue, captured = (
            self._epilogue(statement.epilogue, inner) if statement.epilogue else ("0", [])
        )
        inner.line(f"const i64 arguments[] = {{{', '.join(words)}}};")
        inner.line(f"const i64 captured[] = {{{', '.join([*captured, '0'])}}};")
        context = "arena, python, threads, reason"
        inner.line(
            f"return call_kernel({kernel.name}, arguments, {epilogue}, captured, {context});"
        )
        parameters = ["Arena* arena", "Python* python", "int threads", "i64 reason"]
        parameters += [_declaration(x, inner.name(x)).replace(" restrict", "") for x in inner.outer]
        given = [f"&arena, python, threads, {statement.reason}", *map(self.code.name, inner.outer)]
        function = self._function("i64", parameters, inner.lines)
        with self._timed(statement.places):
            self.code.line(f"if ((status = {function}({', '.join(given)}))) return status;")
        if kernel.name not in self._kernels:
            self._kernels[kernel.name] = None
            self._units += kernel.units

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

    def _shapes(self) -> list[str]:
        """The function that tells the caller the sizes of the results that it must allocate."""
        code = VectorCode()
        code.names |= {x: f"numbers[{i}]" for i, x in enumerate(self.kernel.numbers)}
        sizes = [n for result in self.kernel.results if result.word is None for n in result.shape]
        for i, size in enumerate(sizes):
            code.line(f"sizes[{i}] = {code.size(size)};")
        return ["EXPORTED void shapes(const i64* numbers, i64* sizes) {", *code.lines, "}"]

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
                *(f"Kernel {name};" for name in self._kernels),
                *[f"EXPORTED f64 spent[{len(self._places) + 1}];"] * self._is_profiled,
                *(
                    f"static __attribute__((noinline)) {returns} {name}{text}"
                    for (returns, text), name in self._functions.items()
                ),
                *self._shapes(),
                f"static {'' if self._repeated else 'RUNS_ONCE '}i64 kernel({_KERNEL}) {{",
                "  i64 fuel = FUEL, status; int threads = call[THREADS];",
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
        settings = f"#define REPORT_BYTES {report_bytes}\n#define SHARES {shares}"
        fixed = [(x.count or 0) * x.storage.itemsize for x in buffers if not x.is_small]
        return Source(
            "\n".join([settings, runtime, *vectors, body]),
            list(dict.fromkeys(self._units)),
            report_bytes + shares * sum(map(aligned, fixed)),
            list(self._places),
        )


def c_source(
    kernel: s.Kernel, machine: Machine, shares: int = 1, is_profiled: bool = False
) -> Source:
    """With several shares, the kernel's last number says which one it computes."""
    return _Printer(kernel, machine, is_profiled).source(shares)
