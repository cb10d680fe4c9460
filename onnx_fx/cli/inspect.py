"""`onnx-fx inspect`."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_fx.checking.generating import candidates
from onnx_fx.checking.user_inputs import data_sets
from onnx_fx.checking.verdicts import Verdict, graph_breaks, verdicts_of
from onnx_fx.cli.terminal import Exit, Report, one_line, progress, table
from onnx_fx.cli.verify import wishes
from onnx_fx.common import graphs
from onnx_fx.compiler.routes import MODEL, Route
from onnx_fx.errors import UnsupportedError
from onnx_fx.frontend.conversion.types import port
from onnx_fx.frontend.loading import load
from onnx_fx.frontend.read import read
from onnx_fx.frontend.read.external import stored_tensors
from onnx_fx.frontend.read.protos import to_ir
from onnx_fx.frontend.read.source import to_own_proto
from onnx_fx.runtime.module import OnnxModule

Data = dict[str, Any]

_SPEEDS = {True: "fast path", False: "no fast path", None: "fast path not known"}
_FOLDED = Verdict(None, "the module does not need it, so it was left out")
_IN_KERNEL = Verdict(Route.KERNEL, "one kernel, with the loop around it")


def _read(path: Path) -> tuple[ir.Model, ir.Graph]:
    """The file's model, and its graph with functions inlined, if reading gets that far."""
    try:
        original, model = read(path, None)
    except UnsupportedError:
        original = model = to_ir(to_own_proto(path)[0])
        model.graph.meta["declared_shapes"] = {}
    return original, model.graph


def _port(value: ir.Value) -> Data:
    found = port(value)
    fields = {name: getattr(found, name) for name in ("name", "kind", "optional", "shape")}
    return fields | {"dtype": found.dtype and found.dtype.lower()}


def _tree(
    graph: ir.Graph, verdicts: dict[str, Verdict] | None, breaks: dict[str, str], fast: bool = False
) -> list[Data]:
    """`verdicts` is None for a model that does not load. `fast` says that a kernel encloses it."""
    entries = []
    for node in (node for node in graph if any(graphs.bodies(node))):
        place = graphs.place(node)
        entry: Data = {"node": graphs.label(node), "place": place, "graph_break": breaks.get(place)}
        if verdicts is not None and node.op_type in graphs.CONTROL_FLOW - {"If"}:
            verdict = _IN_KERNEL if fast else verdicts.get(place, _FOLDED)
            route = verdict.route and verdict.route.value
            entry |= {"fast_path": verdict.is_fast, "route": route, "reason": verdict.reason}
        is_fast = fast or entry.get("route") == Route.KERNEL.value
        entry["bodies"] = {
            name: {"nodes": len(body), "control_flow": _tree(body, verdicts, breaks, is_fast)}
            for name, body in graphs.bodies(node)
        }
        entries.append(entry)
    return entries


def _routes(graph: ir.Graph, module: OnnxModule | None, options: Namespace) -> Data:
    if module is None:
        return {"route": None, "reason": "it does not load", "control_flow": _tree(graph, None, {})}
    feeds = data_sets(module, options.inputs) if options.inputs else None
    verdicts = verdicts_of(module, feeds or candidates(module, wishes(options)))
    (route, reason), tree = verdicts[MODEL], _tree(graph, verdicts, graph_breaks(module))
    return {"route": route and route.value, "reason": reason, "control_flow": tree}


def _survey(options: Namespace) -> Data:
    progress("Loading %s", options.model.name)
    original, graph = _read(options.model)
    module, unsupported = None, []
    try:
        module = load(options.model)
    except UnsupportedError as error:
        heading, *listed = str(error).split("\n  ")
        unsupported = listed or [heading]
    return {
        "model": options.model.name,
        "producer": f"{original.producer_name or ''} {original.producer_version or ''}".strip(),
        "opsets": {domain or "ai.onnx": n for domain, n in original.opset_imports.items()},
        "nodes": len(graphs.all_nodes(graph)),
        "inputs": [_port(value) for value in graph.inputs if value.const_value is None],
        "outputs": list(map(_port, graph.outputs)),
        "stored_elements": sum(tensor.size for tensor in stored_tensors(original)),
        "parameters": module and {name: list(x.shape) for name, x in module.named_parameters()},
        "parameter_elements": module and sum(x.numel() for x in module.parameters()),
        "guessed_parameters": module and vars(module)["_origin"]["guessed"],
        **_routes(graph, module, options),
        "unsupported": unsupported,
    }


def _type(port: Data) -> str:
    sizes = ["?" if size is None else str(size) for size in port["shape"] or ()]
    shape = "[...]" if port["shape"] is None else f"[{', '.join(sizes)}]"
    text = f"{port['dtype']}{shape}" if port["dtype"] else ""
    if port["kind"] != "tensor":
        text = f"{port['kind']} of {text}" if text else port["kind"]
    return f"{'optional ' * port['optional']}{text or 'not declared'}"


def _tree_lines(entries: list[Data], indent: str) -> Iterator[str]:
    for entry in entries:
        yield indent + entry["node"]
        if "fast_path" in entry:
            yield f"{indent}  {_SPEEDS[entry['fast_path']]}: {entry['reason']}"
        if entry["graph_break"]:
            yield f"{indent}  breaks the compiled graph: {entry['graph_break']}"
        for name, body in entry["bodies"].items():
            yield f"{indent}  {name} (nodes: {body['nodes']})"
            yield from _tree_lines(body["control_flow"], indent + "    ")


def _text(data: Data) -> str:
    facts = {
        "producer": data["producer"] or "not given",
        "opsets": ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items()),
        "nodes": f"{data['nodes']:,}",
        "stored elements": f"{data['stored_elements']:,}",
    }
    if data["parameters"] is not None:
        facts["parameters"] = f"{data['parameter_elements']:,} (tensors: {len(data['parameters'])})"
    sections = {
        data["model"]: table(facts.items()),
        "Inputs": table((port["name"], _type(port)) for port in data["inputs"]),
        "Outputs": table((port["name"], _type(port)) for port in data["outputs"]),
        "Parameters by guess (the file does not say that they were trained)": table(
            (name, str(data["parameters"][name])) for name in data["guessed_parameters"] or ()
        ),
        "Route under torch.compile": [f"  {'not known: ' * (not data['route'])}{data['reason']}"],
        "Control flow": list(_tree_lines(data["control_flow"], "  ")),
        "Unsupported": [f"  {line}" for line in data["unsupported"]],
    }
    lines = [line for title, body in sections.items() for line in [title, *(body or ["  none"])]]
    return "\n".join(map(one_line, lines))


def run(options: Namespace) -> Report:
    """Show the inputs, outputs, parameters, route and control flow, and what is unsupported."""
    data = _survey(options)
    return Report(Exit.UNSUPPORTED if data["unsupported"] else Exit.SUCCESS, _text(data), data)
