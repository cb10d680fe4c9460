"""Branches, loops and the bookkeeping of buffers as lines of C, which CUDA reads too."""

from onnx_fx.engine.language import indices, scalars
from onnx_fx.engine.language import statements as s
from onnx_fx.engine.language.scalars import Expr, Size
from onnx_fx.engine.printing.scalar_code import TYPES, Code

# The statuses of scalars.h.
FINISHED, FULL, TOO_LARGE, INTERRUPTED, FIRST_REASON = range(5)
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def work_of(statement: s.Statement) -> Size:
    """The number of points that it visits, apart from those of the statements inside it."""
    if not isinstance(statement, s.Store | s.Guard):
        return 1
    over = getattr(statement, "over", None)
    axes = statement.axes if over is None else [*statement.axes, over]
    return indices.product(map(indices.extent, axes))


class ControlPrinter:
    """A target says how nests run, and how `take(bytes, old, kept bytes)` finds memory."""

    def __init__(self, kernel: s.Kernel, code: Code) -> None:
        self.kernel, self.code = kernel, code

    def store(self, statement: s.Store) -> None:
        raise NotImplementedError

    def guard(self, statement: s.Guard) -> None:
        raise NotImplementedError

    def poll(self) -> None:
        """Runs after each step. `fuel` falls by the work that has been done."""
        raise NotImplementedError

    def report(self, word: int, text: str) -> None:
        self.code.line(f"report[{word}] = {text};")

    def _reserve(self, statement: s.Reserve) -> None:
        code, buffer = self.code, statement.buffer
        name, item = code.name(buffer), buffer.storage.itemsize
        sizes = list(map(code.size, statement.shape))
        varying = [text for text, n in zip(sizes, statement.shape) if isinstance(n, Expr)]
        for text in varying:
            code.line(f"if ((u64){text} > {indices.MAX_SIZE}) return TOO_LARGE;")
        # A product of doubles cannot wrap.
        needed = code.variable("f64", " * ".join([f"{item}.0", *sizes]))
        with code.braces(f"if ({needed} > {name}_room)"):
            code.line(f"if ({needed} > 0x1p48) return TOO_LARGE;")
            code.line(f"{name}_room = max_i64((i64){needed}, 2 * {name}_room);")
            kept = code.size(statement.kept * item)
            code.line(
                f"{name} = ({TYPES[buffer.storage]}*)take(&arena, {name}_room, {name}, {kept});"
            )
            code.line(f"if (!{name}) return FULL;")

    def _swap(self, statement: s.Swap) -> None:
        first, second = map(self.code.name, (statement.first, statement.second))
        pairs = [(f"{TYPES[statement.first.storage]}*", first, second)]
        pairs += [("i64", f"{first}_room", f"{second}_room")] * (statement.first.count is None)
        for kind, a, b in pairs:
            self.code.line(f"{a} = {b}; {b} = {self.code.variable(kind, a)};")

    def _assign(self, statement: s.Assign) -> None:
        values = [self.code.variable("i64", self.code.scalar(x)) for _, x in statement.pairs]
        for (symbol, _), value in zip(statement.pairs, values):
            self.code.line(f"{self.code.name(symbol)} = {value};")

    def _branch(self, statement: s.Branch) -> None:
        heads = f"if ({self.code.scalar(statement.condition)})", "else"
        for head, side in zip(heads, statement.sides):
            with self.code.braces(head):
                self.block(side)

    def _repeat(self, statement: s.Repeat) -> None:
        code, step = self.code, self.code.name(statement.step)
        ends = [] if statement.done is None else [code.name(statement.done)]
        ends += [] if statement.count is None else [f"{step} >= {code.size(statement.count)}"]
        with code.braces(f"for ({step} = 0;;)"):
            self.block(statement.body)
            self.poll()
            code.line(f"{step}++;")
            code.line(f"if ({' || '.join(ends)}) break;")

    def _report(self, statement: s.Report) -> None:
        sizes = list(map(self.code.size, statement.shape))
        for word, text in enumerate([f"(i64){self.code.name(statement.buffer)}", *sizes]):
            self.report(statement.word + word, text)

    def block(self, body: list[s.Statement]) -> None:
        """Each statement has braces of its own, so that nothing it has loaded outlives a store."""
        fixed = 1
        for statement in [x for x in body if not (isinstance(x, s.Assign) and not x.pairs)]:
            name = type(statement).__name__.lower()
            with self.code.braces():
                getattr(self, name if name in ("store", "call", "guard") else f"_{name}")(statement)
                if scalars.symbols_of(work := work_of(statement)):
                    self.code.line(f"fuel -= {self.code.size(work)};")
                else:
                    fixed += indices.typical(work)
        self.code.line(f"fuel -= {fixed};")

    def declare_symbols(self) -> list[str]:
        """Call it last: the declarations of the symbols that the statements assign."""
        symbols = [
            x for x in self.code.outer if isinstance(x, Expr) and x not in self.kernel.numbers
        ]
        return [f"  i64 {self.code.name(symbol)} = 0;" for symbol in symbols]
