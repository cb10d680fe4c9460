"""Make a valid model read and write outside its tensors."""

import copy
import random

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

# By operator, the inputs that are positions or counts.
_POSITIONS = {"Gather": [1], "ScatterND": [1], "Slice": [1, 2], "SequenceAt": [1], "Loop": [0]}
_POSITIONS |= {"SequenceInsert": [2], "SequenceErase": [1]}
_SHIFTS = (1, -1, 3, -7, 2**31, -(2**31), 2**62, -(2**62), 2**63 - 20)
# Eager mode has to finish too.
_MORE_TRIPS = (1, 2, 25, -1, -(2**62))


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def with_hostile_indices(model, seed):
    """A copy in which a few positions and trip counts are shifted."""
    rng, model = random.Random(seed), copy.deepcopy(model)
    places = []
    for graph in _graphs(model.graph):
        shapes = {name for node in graph.node if node.op_type == "Shape" for name in node.output}
        narrow = {name for node in graph.node if node.op_type == "Cast" for name in node.output}
        for node in graph.node:
            given = [i for i in _POSITIONS.get(node.op_type, ()) if "".join(node.input[i : i + 1])]
            if shapes.isdisjoint(node.input):
                places += [(graph, node.output[0], i) for i in given if node.input[i] not in narrow]
    for number, (graph, made, i) in enumerate(rng.sample(places, min(2, len(places)))):
        position, node = next((p, n) for p, n in enumerate(graph.node) if n.output[0] == made)
        shift = np.array(rng.choice(_MORE_TRIPS if node.op_type == "Loop" else _SHIFTS))
        names = [node.input[i], f"shift_{number}", f"shifted_{number}"]
        node.input[i] = names[2]
        graph.node.insert(position, helper.make_node("Add", names[:2], names[2:]))
        constant = helper.make_node(
            "Constant", [], names[1:2], value=numpy_helper.from_array(shift)
        )
        graph.node.insert(position, constant)
    return model
