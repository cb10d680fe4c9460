"""A kernel as CUDA. One block runs all its statements for one share of the rows."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx_fx.engine.language import indices
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import Expr, symbols_of
from onnx_fx.engine.passes.barriers import buffers_changed, buffers_read, insert_barriers
from onnx_fx.engine.passes.prefetching import prefetch_rows, unguarded_stores
from onnx_fx.engine.printing.c_nests import merged_axes
from onnx_fx.engine.printing.c_source import header
from onnx_fx.engine.printing.control_code import ControlPrinter, aligned, work_of
from onnx_fx.engine.printing.cuda_nests import Held, NestPrinter, Spread
from onnx_fx.engine.printing.scalar_code import TYPES, Code
from onnx_fx.library.cuda import WARP, Gpu, Source

POINTS_FOR_A_THREAD = 8
# A thread waits for memory once for each element that it takes of a step's rows. On an H100, a scan
# over rows of 1,024 is three times slower with 8.
ROW_ELEMENTS_FOR_A_THREAD = 2
# Every thread computes a buffer of so few points for itself, which saves a barrier.
MAX_PRIVATE_POINTS = 4
# A buffer up to this size goes into shared memory before any weight does.
MAX_STATE_BYTES = 2**14
# With 512 threads each has 128 registers, and the statements need the rest. On an H100, a step of
# an LSTM of width 128 is a quarter slower with 32.
HELD_REGISTERS = 64
MAX_HELD_ELEMENTS = 192


def _bytes(buffer: s.Buffer) -> int:
    return aligned((buffer.count or 0) * buffer.storage.itemsize)


def _in_loops(kernel: s.Kernel) -> list[s.Statement]:
    loops = [x for x in s.statements_in(kernel.body) if isinstance(x, s.Repeat)]
    return [statement for loop in loops for statement in s.statements_in(loop.body)]


def _threads(kernel: s.Kernel, gpu: Gpu) -> int:
    """Enough for the largest nest of a step. More would only slow its barriers."""
    statements = _in_loops(kernel) or s.statements_in(kernel.body)
    points = max((indices.typical(work_of(x)) for x in statements), default=1)
    steps = {x.step for x in s.statements_in(kernel.body) if isinstance(x, s.Repeat)}
    rows = [
        indices.typical(indices.product(indices.extent(a) for a in x.axes if a in load.symbols))
        for x in statements
        if isinstance(x, s.Store)
        for load in x.expr.loads
        if load.symbols & steps
    ]
    wanted = max(points // POINTS_FOR_A_THREAD, max(rows, default=0) // ROW_ELEMENTS_FOR_A_THREAD)
    return min(gpu.threads, max(WARP, 1 << (wanted - 1).bit_length()))


def _private_buffers(kernel: s.Kernel) -> set[s.Buffer]:
    stores = [x for x in s.statements_in(kernel.body) if isinstance(x, s.Store)]
    large = {x.buffer for x in stores if not indices.is_at_most(work_of(x), MAX_PRIVATE_POINTS)}
    small = {x for x in kernel.buffers if x.is_small and (x.count or 0) <= MAX_PRIVATE_POINTS}
    return small - large


class _Loop(NamedTuple):
    changed: set[s.Buffer]
    unguarded: list[s.Store]
    before: list[str]  # the lines that go ahead of it


class _Printer(ControlPrinter):
    def __init__(self, kernel: s.Kernel, gpu: Gpu, share: Expr | None) -> None:
        super().__init__(kernel, Code())
        self._gpu, self._share, self._threads = gpu, share, _threads(kernel, gpu)
        prefetch_rows(kernel)
        self._private = _private_buffers(kernel)
        self._on_chip: dict[s.Buffer, str] = {}
        self._shared_bytes, self._fixed_bytes, self._free_registers = 0, 0, HELD_REGISTERS
        self._declarations: list[str] = []
        self._loops: list[_Loop] = []

    def _shared(self, kind: str, size: int) -> str:
        offset, self._shared_bytes = self._shared_bytes, self._shared_bytes + aligned(size)
        return f"({kind}*)ON_CHIP({offset}, {size})"

    def _in_arena(self, kind: str, size: int) -> str:
        self._fixed_bytes += aligned(size)
        return f"({kind}*)take(&arena, {size}, 0, 0)"

    def _put_on_chip(self, largest: int, budget: int) -> None:
        """The smallest first, of the buffers that steps read."""
        used = {x for statement in _in_loops(self.kernel) for x in buffers_read(statement)}
        used -= self._private | {*self._on_chip}
        for buffer in sorted([x for x in self.kernel.buffers if x in used], key=_bytes):
            if buffer.count and _bytes(buffer) <= min(largest, budget - self._shared_bytes):
                size = buffer.count * buffer.storage.itemsize
                self._on_chip[buffer] = self._shared(TYPES[buffer.storage], size)

    def _invariant_loads(self, store: s.Store) -> Iterator[Expr]:
        """The loads that give each thread elements of its own, and the same at every step."""
        own = {*store.axes, *[store.over] * (store.over is not None)}
        is_steady = self._loops and symbols_of(work_of(store)) <= {*self.kernel.numbers}
        for load in store.expr.loads if is_steady else ():
            is_fixed = load.symbols <= own | {*self.kernel.numbers} and load.loads == (load,)
            is_unchanged = load.data not in self._loops[-1].changed
            if is_fixed and is_unchanged and load.dtype.itemsize == 4 and load.symbols & own:
                yield load

    def _hold(self, load: Expr, spread: Spread) -> Held | None:
        count = spread.rounds * spread.terms
        if not isinstance(count, int) or not 0 < count <= MAX_HELD_ELEMENTS:
            return None
        if load.data in self._on_chip and count > self._free_registers:
            return None
        name, kind = self.code.fresh("held"), TYPES[load.dtype]
        in_registers, row = min(count, self._free_registers), 4 * self._threads
        if row * (count - in_registers) <= self._gpu.shared_bytes - self._shared_bytes:
            memory = self._shared(kind, row * (count - in_registers))
        elif spread.over is not None and load.symbols >= {*spread.axes, spread.over}:
            # Off the chip, a matrix is still read fastest in the order of the threads.
            in_registers, memory = 0, self._in_arena(kind, row * count)
        else:
            return None
        self._free_registers -= in_registers
        self._declarations += [f"  {kind} {name}[{in_registers}] = {{0}};"] * (in_registers > 0)
        self._declarations.append(f"  {kind}* {name}_rest = {memory};")
        return Held(load, name, in_registers)

    def _nest(self, store: s.Store, threads: int, statement: s.Store) -> NestPrinter:
        """What is held is read before the loop, or else at the first step that needs it."""
        code, spread = self.code, Spread.of(store, threads)
        loads = self._invariant_loads(store) if threads > 1 else ()
        if not (held := [x for load in loads if (x := self._hold(load, spread))]):
            far = [load for load in store.expr.loads if load.data not in self._private]
            return NestPrinter(code, spread.coalesced(far), [])
        nest, loop, start = NestPrinter(code, spread, held), self._loops[-1], len(code.lines)
        if statement in loop.unguarded:
            with code.braces():
                nest.fill()
            loop.before.extend(code.lines[start:])
            del code.lines[start:]
            return nest
        loop.before.append(f"  int {(flag := code.fresh('has_read'))} = 0;")
        with code.braces(f"if (!{flag})"):
            nest.fill()
            code.line(f"{flag} = 1;")
        return nest

    def store(self, statement: s.Store) -> None:
        threads = 1 if statement.buffer in self._private else self._threads
        if statement.is_scatter:
            NestPrinter(self.code, Spread(statement.apart, None, threads), []).scatter(statement)
            return
        store = merged_axes(statement)
        nest = self._nest(store, threads, statement)
        (nest.map if store.over is None else nest.reduce)(store)

    def guard(self, statement: s.Guard) -> None:
        code, stop = self.code, f"return FIRST_REASON + {statement.reason};"
        if not statement.axes:
            code.line(f"if (!{code.scalar(statement.holds)}) {stop}")
            return
        fails = code.variable("int", "0")
        nest = NestPrinter(code, Spread(statement.axes, None, self._threads), [])
        with nest.points() as (point, is_inside, _), code.braces(f"if ({is_inside})"):
            code.line(f"{fails} |= !{code.scalar(indices.substitute(statement.holds, point))};")
        code.line(f"if (__syncthreads_or({fails})) {stop}")

    def poll(self) -> None:
        with self.code.braces("if (fuel < 0)"):
            self.code.line("if (is_interrupted(mailbox)) return INTERRUPTED;")
            self.code.line("fuel = FUEL;")

    def report(self, word: int, text: str) -> None:
        self.code.line(f"if (threadIdx.x == 0) mailbox[{1 + word}] = {text};")

    def _barrier(self, statement: s.Barrier) -> None:
        self.code.line("__syncthreads();")

    def _repeat(self, statement: s.Repeat) -> None:
        start = len(self.code.lines)
        self._loops.append(_Loop(buffers_changed(statement.body), unguarded_stores(statement), []))
        super()._repeat(statement)
        self.code.lines[start:start] = self._loops.pop().before

    def _declare(self, buffer: s.Buffer) -> str:
        name, kind = self.code.name(buffer), TYPES[buffer.storage]
        if buffer.argument is not None:
            return f"  {kind}* {name} = ({kind}*)call.words[FIRST_TENSOR + {buffer.argument}];"
        if buffer.count is None:
            return f"  {kind}* {name} = 0; i64 {name}_room = 0;"
        if buffer in self._private:
            return f"  {kind} {name}[{max(buffer.count, 1)}];"
        size = buffer.count * buffer.storage.itemsize
        return f"  {kind}* {name} = {self._on_chip.get(buffer) or self._in_arena(kind, size)};"

    def source(self) -> Source:
        kernel, code, budget = self.kernel, self.code, self._gpu.shared_bytes
        insert_barriers(kernel, self._private)
        self._put_on_chip(MAX_STATE_BYTES, budget // 2)
        self.block(kernel.body)
        self._put_on_chip(budget, budget)
        buffers = [x for x in code.outer if isinstance(x, s.Buffer)]
        first = sum(buffer.argument is not None for buffer in kernel.buffers)
        given = [x for x in kernel.numbers if x is not self._share]
        values = {x: f"call.words[FIRST_TENSOR + {i}]" for i, x in enumerate(given, first)}
        function = [
            "INLINE i64 kernel(const Call call, i64 share, Arena arena, i64* mailbox) {",
            "  i64 fuel = FUEL;",
            *(f"  i64 {code.name(x)} = {values.get(x, 'share')};" for x in kernel.numbers),
            *self.declare_symbols(),
            *map(self._declare, buffers),
            *self._declarations,
            *code.lines,
            "  return FINISHED;\n}",
        ]
        words = first + len(given)
        text = _with_runtime("\n".join(function), self._threads, words, kernel.report_words)
        return Source(text, self._threads, self._shared_bytes, self._fixed_bytes)


def _with_runtime(function: str, threads: int, words: int, report_words: int) -> str:
    """The whole source, given the function `kernel` and how many words of a call are its own."""
    runtime = header("cuda_runtime.h").replace("/* scalars.h */", header("scalars.h"))
    lines = [
        f"#define THREADS {threads}",
        f"#define WORDS (FIRST_TENSOR + {words})",
        f"#define REPORT_WORDS {report_words}",
        runtime.replace("/* kernel */", function),
    ]
    return "\n".join(lines)


def cuda_source(kernel: s.Kernel, gpu: Gpu, share: Expr | None) -> Source:
    """`share` is the one of the kernel's numbers that counts the shares. No call gives it."""
    return _Printer(kernel, gpu, share).source()
