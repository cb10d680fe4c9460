"""onnxruntime's searches as a Loop, whose body calls the decoder and chooses the next tokens.

So a search needs nothing of its own in later stages. The graph that runs once, an encoder or a
first decoder, moves in front of the loop, followed by the choice of the first tokens.
"""

import onnx_ir as ir
from onnx_ir import DataType

from onnx_fx.common import graphs
from onnx_fx.common.identifiers import snake_case
from onnx_fx.errors import Error, ModelError
from onnx_fx.frontend.read.inference import infer
from onnx_fx.frontend.rewrite.editing import replace
from onnx_fx.frontend.rewrite.searches.choosing import chooser
from onnx_fx.frontend.rewrite.searches.decoders import decoder
from onnx_fx.frontend.rewrite.searches.node import Search, is_search
from onnx_fx.frontend.rewrite.searches.writing import SearchWriter, State, form_of


def _loop(
    search: Search, writer: SearchWriter, limits: list[ir.Value], state: State, body: ir.Graph
) -> ir.Node:
    inputs = [*limits, *state.values()]
    loop = writer.node("Loop", inputs, len(body.outputs) - 1, body=body)
    loop.name = search.node.name or snake_case(search.node.op_type)
    for output, name, result in zip(loop.outputs, [*state, "candidates"], body.outputs[1:]):
        output.name, output.type = name, result.type
        output.shape = state[name].shape if name in state else None
    return loop


def _spell_out(search: Search) -> State:
    """Write the search in front of its node, and return its outputs."""
    node, count = search.node, (DataType.INT64, 0)
    assert node.graph is not None
    writer = SearchWriter(node.graph, node, node)
    choice = chooser(search, writer)
    model = decoder(search, writer, choice)
    state = model.start()
    state |= choice.start(model.prompt)
    logits = state.pop("logits", None)

    def step(writer: SearchWriter, logits: ir.Value, state: State) -> State:
        chosen = choice.choose(writer, logits, state)
        return state | chosen | model.advance(writer, state, chosen)

    steps = writer.one("SearchSteps", [model.prompt, search.inputs["max_length"]], count)
    limits, first = [steps, writer.constant(True, DataType.BOOL)], {}
    if logits is not None:
        first = step(writer, logits, state)
        state = {name: first[name] for name in state}
        limits = [writer.standard("Sub", [steps, writer.constant(1)], count), first["go_on"]]

    carried = {name: ir.val(name, type=v.type, shape=v.shape) for name, v in state.items()}
    counters = [ir.val("step", DataType.INT64), ir.val("go_on", DataType.BOOL)]
    body = ir.Graph([*counters, *carried.values()], [], nodes=[], name="search")
    inner = SearchWriter(body, None, node)
    decoded = model.run(inner, carried)
    after = step(inner, decoded["logits"], carried | decoded)
    returned = ["go_on", *state, *["candidates"] * ("scores" in search.outputs)]
    body.outputs.extend(
        inner.standard("Identity", [after[name]], form_of(after[name])) for name in returned
    )
    finals = dict(zip(returned[1:], _loop(search, writer, limits, state, body).outputs))

    results = choice.finish(finals)
    if "scores" in search.outputs:
        inputs = [finals["candidates"], first.get("candidates"), steps]
        results["scores"] = writer.one("AllCandidates", inputs, (choice.floats, 4))
    if "non_speech_probs" in search.outputs:
        if model.first_logits is None:
            raise ModelError("non_speech_probs needs an encoder that returns logits")
        token = search.number("no_speech_token_id")
        results["non_speech_probs"] = writer.one(
            "TokenProbability", [model.first_logits], (choice.floats, 1), token=token
        )
    return results


def spell_out_searches(graph: ir.Graph) -> None:
    nodes = [node for node in graphs.all_nodes(graph) if is_search(node)]
    for node in reversed(nodes):
        try:
            results = _spell_out(search := Search(node))
        except Error as error:
            raise type(error)(f"{graphs.place(node)}: {error}") from error
        for name, output in search.outputs.items():
            results[name].name, output.type = output.name, output.type or results[name].type
            replace(output, results[name])
    if nodes:
        graphs.drop_dead_nodes(graph)
        infer(graph)
