"""A model with loops as one kernel. Light work around them needs neither dynamo nor inductor."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

from torch import Tensor, fx, nn

from onnx_fx._torch.dynamo import is_inductor, wants_one_graph
from onnx_fx._torch.modules import has_hooks, hook_tables
from onnx_fx.common.frames import eager_frame
from onnx_fx.compiler.eager import HOOKS, run_eagerly
from onnx_fx.compiler.regions import Region
from onnx_fx.compiler.routes import MODEL, Recorder, Route, Suspect
from onnx_fx.compiler.sites import places_inside
from onnx_fx.fallbacks import Refused
from onnx_fx.loops import identity
from onnx_fx.loops.interpreting import BodyRunner, is_branch, is_loop
from onnx_fx.loops.operands import Layout, Packed, as_list, in_tensors
from onnx_fx.loops.purity import calls_in, drops_out, why_impure, why_node_is_impure
from onnx_fx.loops.spec import LoopCall, Values
from onnx_fx.ops import registry

# The C compiler would take longer on a larger model than inductor does on what surrounds its loops.
MAX_CALLS = 1000

NOT_TAKEN = object()


class _InPython(BodyRunner):
    def branch(self, first: Any, second: Any, condition: Any, captured: Values) -> Values:
        return first(*captured) if condition else second(*captured)

    def loop(self, body: fx.GraphModule, call: LoopCall) -> Values:
        return run_eagerly(body, call)


def _has_control_flow(root: fx.GraphModule, graph: fx.Graph) -> bool:
    """Whether it has a loop, a recurrent layer, or a branch on data."""
    recurrent = {f for name in ("LSTM", "GRU", "RNN") for f in registry.BUILT_IN["", name].values()}
    conditions = [
        node.args[0]
        for node in graph.find_nodes(op="call_module")
        if is_branch(root.get_submodule(node.target))
    ]
    return (
        any(is_loop(child) or getattr(child, "is_recurrent", False) for child in root.modules())
        or any(getattr(x, "meta", {}).get("python_type") is Tensor for x in conditions)
        or not recurrent.isdisjoint(calls_in(root))
    )


class _Model(Region):
    """Its arguments are the values at the paths, and then the model's inputs."""

    def __init__(self, root: fx.GraphModule, graph: fx.Graph, paths: list[str], *args: Any) -> None:
        super().__init__(*args)
        self._root, self._graph, self._paths = root, graph, paths
        self.has_one_result = not isinstance(graph.output_node().args[0], tuple)

    def _run(self, runner: BodyRunner, args: Any) -> Values:
        results = runner.run_graph(
            self._root, self._graph, dict(zip(self._paths, args[0])), args[1]
        )
        return (results,) if self.has_one_result else results

    def staged(self, stager: Any, args: Any) -> Values:
        return self._run(stager, args)

    def in_python(self, args: Any) -> Values:
        return self._run(_InPython(), (args[0], tuple(map(as_list, args[1]))))


class _Snapshot:
    """The weights and layers that a model's graph reads, and a quick test that they still are."""

    def __init__(self, root: fx.GraphModule, graph: fx.Graph) -> None:
        nodes = [node for node in graph.nodes if node.op in ("get_attr", "call_module")]
        held = {str(node.target): attrgetter(str(node.target))(root) for node in nodes}
        self.control = [x for x in held.values() if is_loop(x) or is_branch(x)]
        self.paths = [path for path, x in held.items() if not (is_loop(x) or is_branch(x))]
        self.packed = Packed(tuple(held[path] for path in self.paths))
        self._watch(root)

    def _watch(self, root: nn.Module) -> None:
        bodies = {inner for child in self.control for inner in child.modules()}
        tables: dict[int, Any] = {}
        self._tensor_tables, self._attributes = [], []
        for module in root.modules():
            found: list[Any] = [module._modules, *hook_tables(module)]
            if module in bodies or module is root:
                self._attributes.append(vars(module))
            else:
                own = [
                    x for k, x in vars(module).items() if isinstance(x, dict | list) and k[0] != "_"
                ]
                found += [vars(module), *own]
            tables |= {id(table): table for table in found}
            self._tensor_tables += [
                table for table in (module._parameters, module._buffers) if table
            ]
        self._tables = list(tables.values())
        self._copies = [table.copy() for table in self._tables]
        self._counts, self._held = self._marks(), [[*t.values()] for t in self._tensor_tables]
        self._ids = [id(x) for table in self._held for x in table]

    def _marks(self) -> tuple[int, int]:
        return identity.EDITS[0], sum(map(len, self._attributes))

    def is_current(self) -> bool:
        ids = [id(x) for table in self._tensor_tables for x in table.values()]
        try:
            return (
                ids == self._ids and self._counts == self._marks() and self._tables == self._copies
            )
        except (RuntimeError, ValueError):  # an attribute that is a tensor has been replaced
            return False


@lru_cache(8)
def may_skip_dynamo(callback: Any) -> bool:
    return is_inductor(callback) and not wants_one_graph(callback)


class WholeModel:
    """One for each version of a model's graph."""

    def __init__(self, root: fx.GraphModule, graph: fx.Graph) -> None:
        self._root, self._graph = root, graph
        self._applies: bool | None = None
        self._snapshot: _Snapshot | None = None
        self._recorder = Recorder(MODEL)
        self._refusal = ""
        self._digests: Any = None
        self._regions: dict[Layout, _Model] = {}
        self._for_tensors: _Model | None = None

    def _why_refused(self, snapshot: _Snapshot) -> str | None:
        if len(calls_in(self._root)) > MAX_CALLS:
            return f"it has more than {MAX_CALLS} nodes"
        if any(has_hooks(inner) for child in snapshot.control for inner in child.modules()):
            return HOOKS
        reasons = [
            why_node_is_impure(node, True) for node in self._graph.nodes if node.op != "get_attr"
        ]
        reasons += [why_impure(child, True) for child in snapshot.control]
        return next(filter(None, [*reasons, snapshot.packed.obstacle]), None)

    def _refresh(self) -> _Snapshot:
        snapshot = _Snapshot(self._root, self._graph)
        digests = list(map(identity.digests, snapshot.control))
        if digests != self._digests:
            self._recorder = Recorder(MODEL, places_inside(self._root))
            self._digests, self._regions = digests, {}
        self._refusal, self._for_tensors = self._why_refused(snapshot) or "", None
        self._snapshot = snapshot
        return snapshot

    def _region(self, snapshot: _Snapshot, inputs: Layout) -> _Model:
        layout = ("tuple", snapshot.packed.layout, inputs)
        if layout not in self._regions:
            has_seed = snapshot.packed.may_be_random or drops_out(self._root)
            self._regions[layout] = _Model(
                self._root, self._graph, snapshot.paths, self._recorder, layout, has_seed
            )
        return self._regions[layout]

    def _in_kernel(self, inputs: list[Any]) -> Any:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            snapshot = self._refresh()
        if self._refusal:
            raise Refused(self._refusal)
        region, tensors, numbers = self._for_tensors, inputs, snapshot.packed.numbers
        if region is None or not all(isinstance(x, Tensor) for x in inputs):
            packed = Packed(tuple(map(in_tensors, inputs)))
            if packed.obstacle:
                raise Refused(packed.obstacle)
            region, tensors = self._region(snapshot, packed.layout), packed.tensors
            numbers = numbers + packed.numbers
            self._for_tensors = region if all(isinstance(x, Tensor) for x in inputs) else None
        results = region.call(snapshot.packed.tensors + tensors, numbers)
        return as_list(results[0]) if region.has_one_result else tuple(map(as_list, results))

    @eager_frame
    def run(self, callback: Any, inputs: list[Any]) -> Any:
        """The model's results, or NOT_TAKEN if it should go through dynamo."""
        if self._applies is None:
            self._applies = _has_control_flow(self._root, self._graph)
        if not self._applies or not may_skip_dynamo(callback):
            return NOT_TAKEN
        try:
            results = self._in_kernel(inputs)
        except Refused as refusal:
            self._recorder.note(Route.COMPILED_GRAPH, [(Route.KERNEL, str(refusal))])
            return NOT_TAKEN
        except Suspect as suspect:
            error = suspect
        else:
            self._recorder.note(Route.KERNEL)
            return results
        return self._recorder.settle(Route.KERNEL, error, lambda: self._root.forward(*inputs))
