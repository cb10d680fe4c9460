"""Damage valid models and see that loading gives a module or an onnx_fx.Error.

For a long run: `python -m tests.support.damage --count 10000`. A seed always gives the same file.
"""

import argparse
import collections
import faulthandler
import functools
import logging
import random
import sys
import traceback

import onnx
from onnx import AttributeProto, TensorProto, helper

import onnx_fx
from tests.support.cases import CASES, model_path

_MAX_FILE_BYTES = 30_000
_MAX_SECONDS = 20
_INTEGERS = [0, 1, -1, 2, -2, 3, 7, 64, 999, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 1e30, float("inf"), float("nan")]
_TEXTS = ["", "x", "a.b", "self", "0", 'q"\n', "重み", "ai.onnx", "onnx_fx", "body", "value"]
_OPERATORS = sorted({(s.domain, s.name) for s in onnx.defs.get_all_schemas()})


@functools.cache
def _originals():
    files = [model_path(case).read_bytes() for case in CASES]
    return [data for data in files if len(data) <= _MAX_FILE_BYTES]


def _messages(message):
    found = [message]
    for current in found:
        for field, value in current.ListFields():
            if field.message_type:
                found.extend(value if hasattr(value, "extend") else [value])
    return found


def _pick(rng, model, kind):
    return rng.choice([m for m in _messages(model) if isinstance(m, kind)] or [kind()])


def _scalar(rng, model, field):
    if field.type == field.TYPE_STRING:
        return rng.choice([*_TEXTS, *_pick(rng, model, onnx.NodeProto).output])
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 8]))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(_FLOATS)
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    return rng.randrange(30) if field.type != field.TYPE_INT64 else rng.choice(_INTEGERS)


def _change_field(rng, model):
    message = rng.choice([m for m in _messages(model) if m.ListFields()])
    field, value = rng.choice(message.ListFields())
    if hasattr(value, "extend"):
        index, action = rng.randrange(len(value)), rng.randrange(3)
        if action == 0:
            del value[index]
        elif action == 1 or field.message_type:
            value.append(value[index])
        else:
            value[index] = _scalar(rng, model, field)
    elif field.message_type or rng.random() < 0.2:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _scalar(rng, model, field))


def _rewire(rng, model):
    graph = _pick(rng, model, onnx.GraphProto)
    names = [value.name for value in [*graph.input, *graph.initializer]]
    names += [name for node in graph.node for name in node.output]
    readers = [node.input for node in graph.node if node.input]
    if readers and rng.random() < 0.8:
        inputs = rng.choice(readers)
        inputs[rng.randrange(len(inputs))] = rng.choice(["", *names])
    elif graph.output:
        rng.choice(graph.output).name = rng.choice(["", *names])


def _change_operator(rng, model):
    node = _pick(rng, model, onnx.NodeProto)
    node.domain, node.op_type = rng.choice(_OPERATORS)
    node.ClearField("attribute")


def _set_attribute(rng, model):
    node = _pick(rng, model, onnx.NodeProto)
    if not onnx.defs.has(node.op_type, node.domain):
        return
    declared = onnx.defs.get_schema(node.op_type, node.domain).attributes
    name = rng.choice(sorted(declared) or ["axis"])
    pool = {
        AttributeProto.INTS: [rng.choices(_INTEGERS, k=rng.randrange(1, 5))],
        AttributeProto.FLOAT: _FLOATS,
        AttributeProto.FLOATS: [rng.choices(_FLOATS, k=2)],
        AttributeProto.STRING: _TEXTS,
        AttributeProto.STRINGS: [rng.choices(_TEXTS, k=2)],
    }.get(int(declared[name].type) if declared else None, _INTEGERS)
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, rng.choice(pool))])


def _change_tensor(rng, model):
    """The tensor stays well formed, so that it reaches the later stages."""
    tensor = _pick(rng, model, TensorProto)
    dims = rng.choice([[], [0], [1], [2], [3], [1, 1], [2, 3], [2, 0], [1, 2, 2]])
    dtype = rng.choice([tensor.data_type] * 4 + [TensorProto.STRING, TensorProto.BOOL])
    pools = {TensorProto.INT64: _INTEGERS, TensorProto.FLOAT: _FLOATS, TensorProto.STRING: _TEXTS}
    dtype = dtype if dtype in pools else TensorProto.BOOL
    values = rng.choices(pools.get(dtype, [0, 1]), k=functools.reduce(int.__mul__, dims, 1))
    tensor.CopyFrom(helper.make_tensor(tensor.name, dtype, dims, values))


def _change_opset(rng, model):
    _pick(rng, model, onnx.OperatorSetIdProto).version = rng.randrange(1, 30)


def _change_bytes(rng, data):
    start, action = rng.randrange(len(data)), rng.random()
    if action < 0.7:
        return data[:start] + bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :]
    if action < 0.9:
        return data[:start] + rng.randbytes(4) + data[start + rng.choice([0, 4, 8]) :]
    return data[:start]


_CHANGES = [_change_field] * 3 + [_rewire, _set_attribute, _change_tensor] * 2
_CHANGES += [_change_operator, _change_opset]


def damaged(seed):
    rng = random.Random(seed)
    data = rng.choice(_originals())
    if rng.random() < 0.2:
        return _change_bytes(rng, data)
    model = onnx.ModelProto.FromString(data)
    for change in rng.choices(_CHANGES, k=rng.choice([1, 1, 2, 3])):
        change(rng, model)
    return model.SerializeToString()


def outcome(seed):
    """The name of the error, or "loaded". Any other exception is let through."""
    data = damaged(seed)
    try:
        onnx_fx.load(data)
    except onnx_fx.Error as error:
        return type(error).__name__
    return "loaded"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    faulthandler.enable()
    outcomes, faults = collections.Counter(), collections.Counter()
    for seed in range(options.first_seed, options.first_seed + options.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)  # names a crash or a hang
        faulthandler.dump_traceback_later(_MAX_SECONDS, exit=True)
        try:
            outcomes[outcome(seed)] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = [f for f in frames if "onnx_fx" in f.filename or f is frames[0]][-1]
            where = f"{frame.filename}:{frame.lineno}"
            faults[where] += 1
            if faults[where] == 1:
                print(f"seed {seed}: {where}: {error!r:.200}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(f"{dict(outcomes)}, faults: {faults.total()}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
