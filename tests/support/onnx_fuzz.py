"""Mutates small ONNX models. Loading and running one may raise nothing but `fw.Error`.

`python -m support.onnx_fuzz SECONDS [FIRST_SEED] [DEVICE]`, in `tests/`, runs a long session.
"""

import itertools
import random
import resource
import signal
import sys
import time
import traceback

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper
from support.onnx_cases import cases

import fusewright as fw

NUMBERS = [0, 1, 2, 3, 5, -1, -2, -7, 255, 1 << 16, 1 << 31, -(1 << 31), (1 << 63) - 1, -(1 << 63)]
SMALL = [0, 1, 1, 2, 2, 3, 4, 5, -1, -2]
REALS = [0.0, -1.0, 0.5, 2.0, 1e-30, 1e30, float("inf"), float("nan")]
DTYPES = ["f4", "f2", "f8", "i8", "i4", "i1", "u1", "u8", "?"]


def _number(rng):
    return rng.choice(rng.choice([NUMBERS, SMALL, SMALL]))


def _change_attribute(rng, model, inputs):
    node = rng.choice(model.graph.node)
    if onnx.defs.has(node.op_type) and rng.random() < 0.4:
        declared = onnx.defs.get_schema(node.op_type).attributes
        for name in rng.sample(sorted(declared), min(len(declared), 1)):
            if all(a.name != name for a in node.attribute):
                node.attribute.add(name=name, type=int(declared[name].type), ints=[])
    for attribute in rng.sample(list(node.attribute), min(len(node.attribute), 1)):
        if attribute.type == AttributeProto.INT:
            attribute.i = _number(rng)
        elif attribute.type == AttributeProto.FLOAT:
            attribute.f = rng.choice(REALS)
        elif attribute.type == AttributeProto.INTS and attribute.ints and rng.random() < 0.8:
            attribute.ints[rng.randrange(len(attribute.ints))] = _number(rng)
        elif attribute.type == AttributeProto.INTS:
            attribute.ints.extend(_number(rng) for _ in range(rng.choice([1, 2, 2, 4])))
        else:
            node.attribute.remove(attribute)


def _change_input(rng, model, inputs):
    for number in rng.sample(range(len(inputs)), min(len(inputs), 1)):
        x, choice = np.array(inputs[number]), rng.random()
        if choice < 0.35 and x.size:
            value = rng.choice(REALS) if x.dtype.kind == "f" else _number(rng)
            x.flat[rng.randrange(x.size)] = np.array(value).astype(x.dtype)
        elif choice < 0.75 and x.ndim:
            shape = list(x.shape)
            shape[rng.randrange(x.ndim)] = rng.choice([0, 1, 2, 3, 7])
            x = np.resize(x, shape)
        elif choice < 0.9:
            x = rng.choice([x[None], x.reshape(-1), np.resize(x, ())])
        else:
            x = x.astype(rng.choice(DTYPES))
        inputs[number] = x


def _change_node(rng, model, inputs):
    node, choice = rng.choice(model.graph.node), rng.random()
    if choice < 0.3:
        node.op_type = rng.choice(cases()).model.graph.node[0].op_type
    elif choice < 0.7:
        node.input.append("")
        node.input[rng.randrange(len(node.input))] = rng.choice([*node.input, *node.output])
    elif choice < 0.8:
        node.output.append("extra")
    else:
        model.opset_import[0].version = rng.randrange(6, 30)


def mutant(seed):
    """A model's bytes, and inputs that suited it before its bytes were changed."""
    rng = random.Random(seed)
    case = rng.choice(cases())
    model, inputs = onnx.ModelProto(), list(case.inputs)
    model.CopyFrom(case.model)
    with np.errstate(all="ignore"):
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice([_change_attribute, _change_input] * 2 + [_change_node])(rng, model, inputs)
    names, fed = [value.name for value in model.graph.input], []
    del model.graph.input[:]
    for name, x in zip(names, inputs, strict=True):
        if rng.random() < 0.3:
            model.graph.initializer.append(numpy_helper.from_array(x, name))
            continue
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
        fed.append(x)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    data = bytearray(model.SerializeToString())
    for _ in range(rng.choice([0, 0, 0, 1, 4])):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data), fed


def attempt(seed, device="numpy"):
    """The outputs, or None where the model is refused or its outputs are too large to try."""
    data, inputs = mutant(seed)
    try:
        with fw.load(data, device) as model:
            shapes = [spec.shape for spec in model.plan(*inputs).outputs]
            if sum(np.prod(shape, dtype=float) for shape in shapes) < 1e6:
                return model.run(inputs)
    except fw.Error:
        pass
    return None


def main(seconds, first="0", device="numpy"):
    def hang(*_):
        raise KeyboardInterrupt

    cases()
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    signal.signal(signal.SIGPROF, hang)
    end, ran = time.monotonic() + float(seconds), 0
    for count, seed in enumerate(itertools.count(int(first)), 1):
        signal.setitimer(signal.ITIMER_PROF, 8)
        try:
            ran += attempt(seed, device) is not None
        except (Exception, KeyboardInterrupt) as error:
            places = traceback.extract_tb(error.__traceback__)
            trail = " ".join(f"{f.filename.rpartition('/')[2]}:{f.lineno}" for f in places[-7:])
            print(seed, repr(error)[:120], trail, flush=True)
        if time.monotonic() > end:
            print(f"{count} mutants, of which {ran} ran")
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
