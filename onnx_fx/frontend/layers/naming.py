"""The authors' names as paths of modules.

Users' checkpoints depend on every choice here, so none may change unless `Namer` also gives the
former path. `docs/weights.md` has the rule.
"""

import keyword
import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir

Path = tuple[str, ...]

_MAX_DEPTH = 24
_MAX_LENGTH = 96
# Written out, because keys must not depend on the version of torch.
_RESERVED = frozenset(
    """
    T_destination add_module add_submodule apply bfloat16 buffers call_super_init children code
    code_with_constants compile cpu cuda delete_all_unused_submodules delete_submodule double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule graph half inlined_graph input_names ipu load_state_dict meta modules mtia
    named_buffers named_children named_modules named_parameters original_name output_names
    parameters print_readable recompile register_backward_hook register_buffer
    register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ save set_extra_state
    set_submodule shape_env share_memory state_dict to to_empty to_folder train training type xpu
    zero_grad
    """.split()  # noqa: SIM905
).union(keyword.kwlist)

_NUMBERED = re.compile(
    r"(?:onnx::\w+?_|val_|const_fold_opt_+|_v_|p2o\.helper\.constant\.|/Constant_)?"
    r"(\d{1,32})(?:_output_0)?",
    re.ASCII,
)
_LITERAL = re.compile(r"const|_output_\d+$|(^|[._/])(zeros|ones|full|expand|new)", re.IGNORECASE)
_DOTTED = re.compile(r"[\w-]+(\.[\w-]+)*\.[A-Za-z_][\w-]*")
_ROLE = r"weights?|bias|gamma|beta|scale|offset|kernel|[wb](?:_\d+)?|running_mean|running_var"
_ROLE_IN_NAME = re.compile(rf"^(?:{_ROLE})$|^(?:weight|bias)_|_(?:{_ROLE})$", re.IGNORECASE)
_NUMBERED_ROLE = re.compile(r"(?:w|weights?|kernel)_(\d{1,32})", re.ASCII | re.IGNORECASE)
_RECURRENT_ROLE = re.compile(r"(?:weight|bias)_[ih]h(?:_l(\d+))?(?:_reverse)?")
# What optimum adds to the name of a tensor that two decoders share.
# onnxruntime-genai's builder puts the operator between a linear layer's name and its tensors'.
_MERGED = re.compile(r"_merged_\d+(?=_|$)|\.MatMul(?=\.weight$)|\.Add(?=\.bias$)")
_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"
# What TensorFlow puts between a layer's name and its operations and variables.
_TF_PLUMBING = ("ReadVariableOp", "resource", "Tensordot", "einsum")


def is_dotted(name: str) -> bool:
    """Whether the name is a parameter's path, such as `encoder.0.bias`."""
    return bool(_DOTTED.fullmatch(name))


def is_literal(name: str) -> bool:
    """Whether an exporter made the name up."""
    return bool(_NUMBERED.fullmatch(name) or (_LITERAL.search(name) and not is_dotted(name)))


def unmerged(name: str) -> str:
    return _MERGED.sub("", name)


def has_dynamo_scope(node: ir.Node) -> bool:
    return _DYNAMO_SCOPES in node.metadata_props


def _safe(parts: Iterable[str]) -> Path:
    cleaned = [
        re.sub(r"\W+", "_", part, flags=re.ASCII).lstrip("_")[:_MAX_LENGTH] for part in parts
    ]
    kept = [f"{part}_" if part in _RESERVED else part for part in cleaned if part]
    return tuple(kept[-_MAX_DEPTH:])


def _split(name: str) -> list[str]:
    """The parts of a name that has slashes."""
    parts: list[str] = []
    previous = ""
    for scope in re.sub(r":\d+$|_output_\d+$", "", name.split(";")[0]).split("/"):
        # The TorchScript exporter writes the path `blocks.0.1` as `blocks.0/blocks.0.1`.
        parts += scope.removeprefix(f"{previous}.").split(".")
        previous = scope
    return [part for part in parts if part not in _TF_PLUMBING]


def _scope(node: ir.Node) -> Path:
    """The module that the node was exported from."""
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get(_DYNAMO_SCOPES, "")):
        return _safe(scopes[-2].split(".")) if len(scopes) > 1 else ()
    # TensorFlow Lite joins the names of the operations that it fused.
    names = (node.name or "").split(";")
    name = next((name for name in names[::-1] if re.search("Conv2D|MatMul", name)), names[0])
    return _safe(_split(name.rpartition("/")[0]))


def enclosing_modules(node: ir.Node) -> tuple[Path, ...] | None:
    """The modules whose calls the node was exported from, outermost first. None if not known."""
    if has_dynamo_scope(node):
        *names, _ = re.findall(r"'([^']*)'", node.metadata_props[_DYNAMO_SCOPES]) or [""]
        if not names or names[0].startswith("_empty_nn_module_stack"):
            return None
        paths = [_safe(name.split(".")) for name in names[:_MAX_DEPTH]]
    else:
        parts = (node.name or "").split(";")[0].split("/")[:-1][:_MAX_DEPTH]
        if not parts:
            return None
        paths = [_safe(_split("/".join(parts[: end + 1]))) for end in range(len(parts))]
    return tuple(filter(None, dict.fromkeys(paths)))


def _owner(name: str) -> Path:
    """A tensor's name without the word for its role: `attn.in_proj_weight` gives `attn.in_proj`."""
    *parents, leaf = name.split(".")
    return _safe([*parents, _ROLE_IN_NAME.sub("", leaf, count=1)])


def _recurrent_owner(name: str) -> Path:
    """`rnn.weight_ih_l0` gives `rnn`, and `rnn.weight_ih_l1` gives `rnn_1`."""
    parent, _, leaf = name.rpartition(".")
    role = _RECURRENT_ROLE.fullmatch(leaf)
    if role is None:
        return _safe(parent.split("."))
    return _safe((parent if role[1] in (None, "0") else f"{parent}_{role[1]}").split("."))


def layer_path(kind: str, node: ir.Node, tensor_names: Sequence[str]) -> Path:
    owner = _recurrent_owner if kind in ("lstm", "gru", "rnn") else _owner
    for name in filter(is_dotted, tensor_names):
        if path := owner(name):
            return path
    if scope := _scope(node):
        return scope
    name = tensor_names[0] if tensor_names else ""
    if numbered := _NUMBERED.fullmatch(name) or _NUMBERED_ROLE.fullmatch(name):
        return (f"{kind}_{numbered[1]}",)
    *parents, leaf = _split(name) or [""]
    return _safe([*parents, _ROLE_IN_NAME.sub("", leaf, count=1)]) or (kind,)


def tensor_path(name: str, reader: ir.Node | None) -> Path:
    """The path of a tensor that no layer holds."""
    if numbered := _NUMBERED.fullmatch(name):
        return (*(_scope(reader) if reader else ()), f"weight_{numbered[1]}")
    return _safe(_split(name) if "/" in name or ":" in name else name.split(".")) or ("weight",)


class Paths:
    """Hands out paths, each once, so that no layer or tensor has anything below it."""

    def __init__(self, layers: Iterable[Path], tensor_names: Iterable[str]) -> None:
        """`tensor_names` are all that the file has, so that a cut changes no path."""
        owners = [_safe(name.split(".")[:-1]) for name in tensor_names if is_dotted(name)]
        self._containers = {path[:end] for path in [*layers, *owners] for end in range(len(path))}
        self._leaves: set[Path] = set()
        self._last_suffix: dict[Path, int] = {}

    @classmethod
    def beside(cls, taken: Iterable[str]) -> "Paths":
        """Hands out other paths than these."""
        paths = cls([], [])
        for path in taken:
            paths.take(tuple(path.split(".")))
        return paths

    def expect(self, layers: Iterable[Path]) -> None:
        """Keep the paths above these layers free."""
        self._containers.update(path[:end] for path in layers for end in range(len(path)))

    def for_layer(self, wanted: Path, kind: str) -> str:
        return self.take((*wanted, kind) if wanted in self._containers else wanted)

    def take(self, wanted: Path) -> str:
        parent: Path = ()
        name = wanted[0]
        for part in wanted[1:]:
            if (*parent, name) in self._leaves or name in _RESERVED:
                name = f"{name}_{part}"
            else:
                parent, name = (*parent, name), part
        base = path = (*parent, name)
        while path in self._leaves or path in self._containers or path[-1] in _RESERVED:
            self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            path = (*parent, f"{name}_{self._last_suffix[base]}")
        self._leaves.add(path)
        self._containers.update(path[:end] for end in range(len(path)))
        return ".".join(path)


class Namer:
    """Hands out paths, and notes in `former` those that release 0.1.0 gave otherwise."""

    def __init__(
        self, layers: Sequence[tuple[str, ir.Node, list[str]]], tensor_names: Sequence[str]
    ) -> None:
        """`layers` has each layer's kind, its node and the names of its tensors."""
        self.former: dict[str, str] = {}
        self._paths: list[Paths] = []
        given = []
        for spell in (unmerged, str):
            wanted = [layer_path(kind, node, [*map(spell, names)]) for kind, node, names in layers]
            paths = Paths(wanted, map(spell, tensor_names))
            given.append([paths.for_layer(path, kind) for path, (kind, *_) in zip(wanted, layers)])
            self._paths.append(paths)
        self.layers = list(map(self._noted, *given))

    def tensor(self, name: str, reader: ir.Node | None) -> str:
        now, before = self._paths
        path = now.take(tensor_path(unmerged(name), reader))
        return self._noted(path, before.take(tensor_path(name, reader)))

    def new_tensor(self, name: str, reader: ir.Node | None) -> str:
        """The path of a tensor that had no key. Ask for these last, so that they take none."""
        return self._paths[0].take(tensor_path(unmerged(name), reader))

    def _noted(self, path: str, former: str) -> str:
        if path != former:
            self.former[former] = path
        return path
