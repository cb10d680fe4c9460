"""A loaded module as the source of plain `nn.Module` classes, one for each graph."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_fx import standalone
from onnx_fx.cli.codegen import Code, CodeGenerator, is_name, path_to, wrapped
from onnx_fx.conversion.scope import python_type
from onnx_fx.errors import UnsupportedError
from onnx_fx.identifiers import Identifiers
from onnx_fx.runtime.constants import Constants, ExactConstants
from onnx_fx.runtime.containers import Container, ContainerList
from onnx_fx.runtime.control import If, Loop
from onnx_fx.runtime.gradient import Gradient
from onnx_fx.runtime.module import OnnxModule
from onnx_fx.runtime.strings import OnCodes, OnHost, Strings

WEIGHTS, CONSTANTS = "weights.pt", "constants.pt"

# Longer constants go into the file of constants.
_MAX_LITERAL_ITEMS = 4
# A long `forward` lets go of its tensors in batches of this many.
_TENSORS_PER_DEL = 24
_GLOBALS = ("ops", "nn", "np", "rt", "load")
_PLAIN: dict[type, type] = {Container: nn.Module, ContainerList: nn.ModuleList}
_INDENT = " " * 8
_HEADER = '''"""An ONNX model as PyTorch source. `load()` gives it with its weights."""

{imports}
from torch import nn

from onnx_fx import standalone as rt
'''
_LOAD = f'''def load() -> Model:
    model = Model()
    model.load_state_dict(rt.read(__file__, "{WEIGHTS}"))
    return model.eval()'''
_SIGNATURES = {
    If: "(condition, captured)",
    Loop: "(trip limit, first condition, state, scanned, captured, results of zero trips)",
}


def _arguments_of(thing: Any) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that make a layer or a port, both of which keep them as attributes."""
    args, kwargs = [], {}
    for name, parameter in inspect.signature(type(thing)).parameters.items():
        if name.startswith("_") or (name in ("device", "dtype") and parameter.default is None):
            continue
        value, default = getattr(thing, name), parameter.default
        if isinstance(default, bool) and not isinstance(value, bool | int):
            value = value is not None  # a tensor that may be absent, such as a bias
        if default is parameter.empty:
            args.append(value)
        elif value != default and not (isinstance(value, tuple) and set(value) == {default}):
            kwargs[name] = value
    return args, kwargs


class Source:
    def __init__(self, module: OnnxModule) -> None:
        self.constants: dict[str, Any] = {}
        self._codegen = CodeGenerator()
        self._class_names: Counter[str] = Counter()
        self._constant_names = Identifiers()
        self._bodies: list[tuple[str, fx.GraphModule, str]] = []
        classes = [self._class("Model(rt.Converted)", module, self._ports(module))]
        # The list grows while bodies that hold bodies are written.
        classes += [
            self._class(f"{name}(nn.Module)", body, [note]) for name, body, note in self._bodies
        ]
        self.text = "\n\n\n".join([self._top(), *classes, _LOAD])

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
            rows = [wrapped("rt.Port(", items, "),", _INDENT) for items in arguments]
            lines += [f"    {name} = (", *rows, "    )"]
        if fixed := [f"{_INDENT}{key!a}," for key in module._fixed_buffers]:
            lines += ["    # These keep their dtype.", "    _fixed_buffers = (", *fixed, "    )"]
        return lines

    def _class(self, title: str, module: fx.GraphModule, head: list[str]) -> str:
        lines = [f"class {title}:", *head]
        if members := list(self._members(module, "")):
            lines += ["", "    def __init__(self):", f"{_INDENT}super().__init__()", *members]
        return "\n".join([*lines, "", *self._forward(module)])

    def _stored(self, name: str, value: Any) -> Code:
        key = self._constant_names.new(name)
        self.constants[key] = value
        return Code(f"CONSTANTS[{key!a}]")

    def _constant(self, name: str, value: Any) -> Any:
        """The value in a form that the codegen takes."""
        spell = self._codegen.value
        if isinstance(value, Tensor):
            if value.numel() > _MAX_LITERAL_ITEMS or value.is_complex():
                return self._stored(name, value)
            if not value.numel():
                return Code(f"torch.empty({list(value.shape)}, dtype={value.dtype})")
            return Code(f"torch.tensor({spell(value.tolist())}, dtype={value.dtype})")
        if isinstance(value, np.ndarray):
            self._codegen.imports.add("numpy as np")
            items = spell(self._constant(name, np.asarray(value).ravel().tolist()))
            text = f"np.array({items}, {value.dtype.str!a}).reshape({list(value.shape)})"
            return Code(f"rt.hidden({text})" if isinstance(value, Strings) else text)
        if isinstance(value, frozenset):
            return Code(f"frozenset({spell(self._constant(name, sorted(value)))})")
        if type(value) in (list, tuple, dict):
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            if len(value) > _MAX_LITERAL_ITEMS and set(map(type, parts)) <= {str, int, float}:
                return self._stored(name, value)
            if isinstance(value, dict):
                return {key: self._constant(str(key), item) for key, item in value.items()}
            return type(value)(self._constant(name, item) for item in value)
        return value

    def _body(self, name: str, control: nn.Module, role: str, body: Any) -> Code:
        title = f"{name}_{role}".title().replace("_", "")
        self._class_names[title] += 1
        title += f"_{count}" if (count := self._class_names[title]) > 1 else ""
        note = f"The {role.replace('_', ' ')} of `{name}`."
        if isinstance(control, Loop):
            note += " (step, *state, *scanned, *captured) -> (go on, *state, *rows)"
        self._bodies.append((title, body, f"    # {note}"))
        return Code(f"{title}()")

    def _construction(self, name: str, child: nn.Module) -> tuple[str, list[str], str]:
        """The expression that makes a module: its start, its arguments and its end."""
        kind = _PLAIN.get(type(child), type(child))
        home = "rt" if kind.__name__ in standalone.__all__ else "nn"
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        end = ")"
        if isinstance(child, If | Loop | Gradient):
            args = [self._body(name, child, *pair) for pair in child.named_children()]
        elif isinstance(child, OnHost):
            args = [child.function, child.keywords, self._constant(name, child.attributes)]
            if isinstance(child, OnCodes):
                kwargs = {"compares": child.compares, "are_strings": child.are_strings}
        elif kind not in (
            getattr(nn, kind.__name__, None),
            getattr(standalone, kind.__name__, None),
        ):
            raise UnsupportedError(f"{name!r} is a {kind.__name__}, whose source is not known")
        elif not _is_holder(child):
            args, kwargs = _arguments_of(child)
            floats = [x.dtype for x in child.state_dict().values() if x.is_floating_point()]
            dtype = floats[0] if floats else torch.float32
            end = ")" if dtype == torch.float32 else f").to({dtype})"
        return f"{home}.{kind.__name__}(", self._codegen.arguments(args, kwargs), end

    def _members(self, root: nn.Module, path: str) -> Iterator[str]:
        """The statements that fill the holder at `path`, in the order of the `state_dict`."""
        holder, owner = root.get_submodule(path), path_to(root, path)

        def assign(name: str, start: str, items: list[str], end: str) -> str:
            if isinstance(holder, nn.ModuleList):
                return wrapped(f"{owner}.append({start}", items, f"{end})", _INDENT)
            if is_name(name):
                return wrapped(f"{owner}.{name} = {start}", items, end, _INDENT)
            return wrapped(f"setattr({owner}, {name!a}, {start}", items, f"{end})", _INDENT)

        for name, tensor in [*holder.named_parameters(recurse=False), *holder._buffers.items()]:
            assert tensor is not None
            zeros = f"torch.zeros({list(tensor.shape)}, dtype={tensor.dtype})"
            if isinstance(tensor, nn.Parameter):
                yield assign(name, "nn.Parameter(", [zeros], ")")
            elif name in holder._non_persistent_buffers_set:
                yield assign(
                    name, "nn.Buffer(", [self._constant(name, tensor), "persistent=False"], ")"
                )
            else:
                yield assign(name, "nn.Buffer(", [zeros], ")")
        for name, array in vars(holder).items():
            if isinstance(array, np.ndarray):
                yield assign(name, self._constant(name, array), [], "")
        for name, child in holder.named_children():
            yield assign(name, *self._construction(name, child))
            if _is_holder(child):
                yield from self._members(root, f"{path}.{name}" if path else name)

    def _forward(self, module: fx.GraphModule) -> Iterator[str]:
        identifiers = Identifiers([*_GLOBALS, *_packages(module.graph)])
        names: dict[fx.Node, Code] = {}
        for node in module.graph.nodes:
            if node.op == "get_attr":
                names[node] = path_to(module, node.target)
            elif node.target is getattr:  # the module's dtype or device
                names[node] = Code(self._codegen.call(module, node, names.__getitem__)[0])
            else:
                names[node] = Code(identifiers.new(node.name))
        last_reader = {read: node for node in module.graph.nodes for read in node.all_input_nodes}
        parameters = [names[node] for node in module.graph.nodes if node.op == "placeholder"]
        yield wrapped("def forward(", ["self", *parameters], "):", "    ")
        dead: list[str] = []
        for node in module.graph.nodes:
            if node.op == "output":
                yield f"{_INDENT}return {self._codegen.value(fx.map_arg(node.args[0], names.get))}"
            if not node.op.startswith("call") or node.target is getattr:
                continue
            if len(dead) >= _TENSORS_PER_DEL:
                yield f"{_INDENT}del {', '.join(dead)}"
                dead.clear()
            called = module.get_submodule(node.target) if node.op == "call_module" else None
            if type(called) in _SIGNATURES:
                yield f"{_INDENT}# {_SIGNATURES[type(called)]}"
            start, items = self._codegen.call(module, node, names.__getitem__)
            start = f"{names[node]} = {start}"
            yield _INDENT + start if items is None else wrapped(f"{start}(", items, ")", _INDENT)
            dead += [
                names[read]
                for read in node.all_input_nodes
                if last_reader[read] is node and read.op.startswith("call")
                if python_type(read) in (Tensor, tuple, list[Tensor])
            ]


def _is_holder(module: nn.Module) -> bool:
    return type(module) in (Container, ContainerList, Constants, ExactConstants)


def _packages(graph: fx.Graph) -> set[str]:
    """The names by which a graph reaches its functions, and which no variable may take."""
    functions = [node.target for node in graph.nodes if node.op == "call_function"]
    return {(getattr(f, "__module__", None) or "").partition(".")[0] for f in functions}
