"""A loaded module as the source of plain `nn.Module` classes, one for each kind of block."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx import standalone
from onnx_fx.cli import kinds
from onnx_fx.cli.codegen import Code, CodeGenerator, is_name, is_sequential, path_to, wrapped
from onnx_fx.cli.kinds import Slot
from onnx_fx.cli.literals import Literals
from onnx_fx.cli.statements import INDENT, method
from onnx_fx.errors import UnsupportedError
from onnx_fx.runtime.block import ROOT, Block
from onnx_fx.runtime.constants import Constants, ExactConstants
from onnx_fx.runtime.containers import Container, ContainerList
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.gradient import Gradient
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.qdq import QDQLayer
from onnx_fx.runtime.strings import OnCodes, OnHost

WEIGHTS, CONSTANTS = "weights.pt", "constants.pt"

_PLAIN: dict[type, type] = {Container: nn.Module, ContainerList: nn.ModuleList}
_HEADER = '''"""An ONNX model as PyTorch source. `load()` gives it with its weights."""

{imports}
from torch import nn

from onnx_fx import standalone as rt
'''
_LOAD = f'''def load() -> Model:
    model = Model()
    model.load_state_dict(rt.read(__file__, "{WEIGHTS}"))
    return model.eval()'''


def _as_it_is(slot: Slot) -> Any:
    return slot.size


def _arguments_of(
    thing: Any, spell: Callable[[str, Any], Any] = lambda _, value: value
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that make a layer or a port, both of which keep them as attributes."""
    args, kwargs = [], {}
    kind = type(thing).__bases__[-1] if isinstance(thing, QDQLayer) else type(thing)
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name.startswith("_") or (name in ("device", "dtype") and parameter.default is None):
            continue
        value, default = getattr(thing, name), parameter.default
        if isinstance(default, bool) and not isinstance(value, bool | int):
            value = value is not None  # a tensor that may be absent, such as a bias
        if default is parameter.empty:
            args.append(spell(name, value))
        elif value != default and not (isinstance(value, tuple) and set(value) == {default}):
            kwargs[name] = spell(name, value)
    return args, kwargs | ({"grids": thing.grids} if isinstance(thing, QDQLayer) else {})


class Source:
    def __init__(self, module: OnnxModule) -> None:
        self._codegen = CodeGenerator()
        self._literals = Literals(self._codegen)
        self.constants = self._literals.stored
        self._fill: Callable[[Slot], Any] = _as_it_is
        self._instances: dict[nn.Module, tuple[str, list[Slot]]] = {}
        self._titles: dict[str, str] = {}  # by the text of the class
        self._paths = {child: path for path, child in module.named_modules()}
        self._is_traced = any(isinstance(child, Block) for child in self._paths)
        blocks = [m for m in self._paths if isinstance(m, Block) and not is_sequential(m)]
        for _, level in itertools.groupby(sorted(blocks, key=kinds.height), kinds.height):
            self._write_blocks(level)
        model = f"class Model(rt.Converted):\n{self._class(module, self._ports(module))}"
        classes = [f"class {title}(nn.Module):\n{text}" for text, title in self._titles.items()]
        self.text = "\n\n\n".join([self._top(), *classes, model, _LOAD])

    def _top(self) -> str:
        names = sorted({"torch", *self._codegen.imports})
        lines = [_HEADER.format(imports="\n".join(f"import {name}" for name in names))]
        operators = {short: stable for stable, short in self._codegen.operators.items()}
        if operators:
            items = sorted(self._codegen.arguments((), operators))
            lines.append(wrapped("ops = rt.operators(", items, ")", ""))
        if self.constants:
            lines.append(f'CONSTANTS = rt.read(__file__, "{CONSTANTS}")')
        return "\n".join(lines).rstrip()

    def _ports(self, module: OnnxModule) -> list[str]:
        lines = ["    # Name, name in the code, kind, whether optional, element type, shape."]
        for name, ports in (("inputs", module._inputs), ("outputs", module._outputs)):
            arguments = [self._codegen.arguments(*_arguments_of(port)) for port in ports]
            rows = [wrapped("rt.Port(", items, "),", INDENT) for items in arguments]
            lines += [f"    {name} = (", *rows, "    )"]
        if fixed := [f"{INDENT}{key!a}," for key in module._fixed_buffers]:
            lines += ["    # These keep their dtype.", "    _fixed_buffers = (", *fixed, "    )"]
        return lines

    def _methods(self, module: fx.GraphModule) -> Iterator[list[str]]:
        graphs = (
            [form.graph for form in module._forms()]
            if isinstance(module, Block)
            else [module.graph]
        )
        names = [f"form_{index}" for index in range(len(graphs))] if graphs[1:] else ["forward"]
        if graphs[1:]:
            choice = wrapped(
                "return (", [f"self.{name}" for name in names], ")[form](*args)", INDENT
            )
            yield ["    def forward(self, *args, form=0):", choice]
        for name, graph in zip(names, graphs):
            yield method(self._codegen, module, graph, name, self._is_traced)

    def _class(
        self, module: fx.GraphModule, head: list[str], parameters: Sequence[str] = ()
    ) -> str:
        """The text of the module's class, after its first line."""
        members = list(self._members(module, ""))
        sharing = [path for child, path in self._paths.items() if vars(child).get(ROOT) is module]
        if sharing:
            members.append(f"{INDENT}# These use weights that they do not own.")
            members += [
                f'{INDENT}vars({path_to(module, path)})["{ROOT}"] = self' for path in sharing
            ]
        signature = wrapped("def __init__(", ["self", *parameters], "):", "    ")
        init = [signature, f"{INDENT}super().__init__()", *members] if members else []
        return "\n\n".join("\n".join(part) for part in [head, init, *self._methods(module)] if part)

    def _named(self, text: str, title: str) -> str:
        """The name of the class with this text."""
        if text not in self._titles:
            numbered = (f"{title}_{number}" for number in itertools.count(2))
            free = (t for t in itertools.chain([title], numbered) if t not in self._titles.values())
            self._titles[text] = next(free)
        return self._titles[text]

    @contextmanager
    def _filling(self, fill: Callable[[Slot], Any]) -> Iterator[None]:
        """Have `fill` say what to write for each size in a constructor."""
        outer, self._fill = self._fill, fill
        yield
        self._fill = outer

    def _size(self, name: str, value: Any) -> Any:
        return self._fill(Slot(name, value)) if kinds.is_size(value) else value

    def _write_blocks(self, blocks: Iterable[Block]) -> None:
        """Write a class for each kind among blocks whose children have theirs."""
        groups: dict[str, dict[Block, list[Slot]]] = defaultdict(dict)
        for block in blocks:
            slots: list[Slot] = []
            with self._filling(slots.append):
                groups[self._class(block, [])][block] = slots
        for group in groups.values():
            filled, arguments = kinds.parameters(list(group.values()))
            first, sizes = next(iter(group)), iter(filled)
            with self._filling(lambda _, sizes=sizes: next(sizes)):  # type: ignore[misc]
                text = self._class(first, [], [slot.name for slot in arguments[0]])
            title = self._named(text, kinds.title(self._paths[first]))
            self._instances |= {block: (title, slots) for block, slots in zip(group, arguments)}

    def _body(self, name: str, control: nn.Module, role: str, body: Any) -> Code:
        note = f"The {role.replace('_', ' ')} of `{name}`."
        if isinstance(control, Loop):
            note += "\n    # (step, *state, *scanned, *captured) -> (go on, *state, *rows)"
        with self._filling(_as_it_is):
            text = self._class(body, [f"    # {note}"])
        return Code(f"{self._named(text, kinds.title(f'{name}_{role}'))}()")

    def _construction(self, name: str, child: nn.Module) -> tuple[str, list[str], str]:
        """The expression that makes a module: its start, its arguments and its end."""
        if child in self._instances:
            title, slots = self._instances[child]
            return f"{title}(", self._codegen.arguments([self._size(*s) for s in slots], {}), ")"
        kind = nn.Sequential if isinstance(child, Block) else _PLAIN.get(type(child), type(child))
        home = "rt" if kind.__name__ in standalone.__all__ else "nn"
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        end = ")"
        if isinstance(child, If | Loop | Gradient):
            args = [self._body(name, child, *pair) for pair in child.named_children()]
        elif isinstance(child, OnHost):
            args = [child.function, child.keywords, self._literals.of(name, child.attributes)]
            if isinstance(child, OnCodes):
                kwargs = {"compares": child.compares, "are_strings": child.are_strings}
        elif kind not in (
            getattr(nn, kind.__name__, None),
            getattr(standalone, kind.__name__, None),
        ):
            raise UnsupportedError(f"{name!r} is a {kind.__name__}, whose source is not known")
        elif not _is_holder(child):
            args, kwargs = _arguments_of(child, self._size)
            floats = [x.dtype for x in child.state_dict().values() if x.is_floating_point()]
            dtype = floats[0] if floats else torch.float32
            end = ")" if dtype == torch.float32 else f").to({dtype})"
        return f"{home}.{kind.__name__}(", self._codegen.arguments(args, kwargs), end

    def _zeros(self, like: Tensor) -> str:
        shape = self._codegen.value([self._size("size", size) for size in like.shape])
        return f"torch.zeros({shape}, dtype={like.dtype})"

    def _members(self, root: nn.Module, path: str) -> Iterator[str]:
        """The statements that fill the holder at `path`, in the order of the `state_dict`."""
        holder, owner = root.get_submodule(path), path_to(root, path)

        def assign(name: str, start: str, items: list[str], end: str) -> str:
            if _is_list(holder):
                return wrapped(f"{owner}.append({start}", items, f"{end})", INDENT)
            if is_name(name):
                return wrapped(f"{owner}.{name} = {start}", items, end, INDENT)
            return wrapped(f"setattr({owner}, {name!a}, {start}", items, f"{end})", INDENT)

        for name, tensor in [*holder.named_parameters(recurse=False), *holder._buffers.items()]:
            assert tensor is not None
            if isinstance(tensor, nn.Parameter):
                yield assign(name, "nn.Parameter(", [self._zeros(tensor)], ")")
            elif name in holder._non_persistent_buffers_set:
                yield assign(
                    name, "nn.Buffer(", [self._literals.of(name, tensor), "persistent=False"], ")"
                )
            else:
                yield assign(name, "nn.Buffer(", [self._zeros(tensor)], ")")
        for name, array in vars(holder).items():
            if isinstance(array, np.ndarray):
                yield assign(name, self._literals.of(name, array), [], "")
        for name, child in _children(holder):
            inner = f"{path}.{name}" if path else name
            if whole := self._list(child):
                yield assign(name, *whole)
                continue
            yield assign(name, *self._construction(name, child))
            if _is_holder(child):
                yield from self._members(root, inner)
            for key in _frozen(child):
                zeros, layer = self._zeros(child.get_buffer(key)), path_to(root, inner)
                yield f"{INDENT}del {layer}.{key}  # it does not train"
                yield wrapped(f"{layer}.{key} = nn.Buffer(", [zeros], ")", INDENT)

    def _list(self, module: nn.Module) -> tuple[str, list[str], str] | None:
        """The one expression that makes a list of modules, unless an item needs statements."""
        children = _children(module) if _is_list(module) else []
        if not children or any(_is_holder(child) or _frozen(child) for _, child in children):
            return None

        def spelled(name: str, child: nn.Module) -> str:
            start, args, end = self._construction(name, child)
            return f"{start}{', '.join(args)}{end}"

        with self._filling(_as_it_is):
            are_equal = len(children) > 2 and len({spelled(*pair) for pair in children}) == 1
        is_plain = isinstance(module, nn.ModuleList)
        start, end = ("nn.ModuleList([", "])") if is_plain else ("nn.Sequential(", ")")
        if are_equal:
            repeated = f"{spelled(*children[0])} for _ in range({len(children)})"
            return (
                start[:-1] if is_plain else start,
                [],
                f"{repeated})" if is_plain else f"*[{repeated}])",
            )
        return start, [spelled(*pair) for pair in children], end


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) or is_sequential(module)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """In a sequence, an Identity stands for each child of which the file has no trace."""
    children = dict(module.named_children())
    names = map(str, range(max(map(int, children)) + 1)) if is_sequential(module) else children
    return [(name, children[name] if name in children else nn.Identity()) for name in names]


def _frozen(layer: nn.Module) -> list[str]:
    """The buffers that one of torch's layers would have as parameters."""
    is_torchs = type(layer) is getattr(nn, type(layer).__name__, None) or isinstance(
        layer, QDQLayer
    )
    return [name for name in ("weight", "bias") if is_torchs and name in layer._buffers]


def _is_holder(module: nn.Module) -> bool:
    return type(module) in (Container, ContainerList, Constants, ExactConstants) or is_sequential(
        module
    )
