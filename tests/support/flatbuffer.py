"""Builds small .tflite files with LiteRT's own schema classes, and compares us with LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

import fusewright as fw

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = 0, 1

_OPTIONS = {
    "CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "CONV_3D": "Conv3D",
    "CONV_3D_TRANSPOSE": "Conv3D", "L2_NORMALIZATION": "L2Norm", "LSTM": "LSTM", "RNN": "RNN",
    "SVDF": "SVDF", "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN", "MULTINOMIAL": "Random",
    "RANDOM_UNIFORM": "Random", "RANDOM_STANDARD_NORMAL": "Random",
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    **dict.fromkeys(["REDUCE_ANY", "REDUCE_ALL"], "Reducer"),
}  # fmt: skip
_CLASSES = {name.lower(): name for name in dir(schema) if name.endswith("Options")}


def type_code(dtype):
    name = dtype if isinstance(dtype, str) and dtype.isupper() else np.dtype(dtype).name.upper()
    return getattr(schema.TensorType, name)


class Subgraph:
    """Tensors are their indices. `q` is (scale, zero point) or (scales, zero points, axis)."""

    def __init__(self, file):
        self.file, self.rng = file, file.rng
        self.table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(file.table.subgraphs)
        self.dtypes, self.feeds, self.tolerances = {}, [], []
        file.table.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", q=None, data=None, **fields):
        index = len(self.table.tensors)
        entry = schema.TensorT(shape=list(shape), type=type_code(dtype), name=f"t{index}", **fields)
        if q is not None:
            entry.quantization = schema.QuantizationParametersT(
                scale=np.ravel(q[0]).tolist(),
                zeroPoint=np.broadcast_to(q[1], np.size(q[0])).tolist(),
                quantizedDimension=q[2] if len(q) > 2 else 0,
            )
        if data is not None:
            entry.buffer = len(self.file.table.buffers)
            self.file.table.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        self.table.tensors.append(entry)
        self.dtypes[index] = dtype, q
        return index

    def random(self, shape, dtype="float32", low=None, high=None):
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return self.rng.random(shape) < 0.5
        if dtype.kind == "c":
            return (self.random(shape) + 1j * self.random(shape)).astype(dtype)
        if dtype.kind == "f":
            normal = low is None
            values = self.rng.normal(size=shape) if normal else self.rng.uniform(low, high, shape)
            return np.asarray(values, dtype)
        if low is None:
            limits = np.iinfo(dtype)
            low, high = max(limits.min, -40000), min(limits.max, 40000)
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def input(self, shape, dtype="float32", low=None, high=None, q=None, **fields):
        """New random values on each run."""
        return self.fed(lambda: self.random(shape, dtype, low, high), shape, dtype, q, **fields)

    def given(self, values, dtype=None, q=None):
        array = _array(values, dtype)
        return self.fed(lambda: array, array.shape, array.dtype, q)

    def fed(self, feed, shape, dtype, q=None, **fields):
        self.table.inputs.append(self.tensor(shape, dtype, q, **fields))
        self.feeds.append(feed)
        return self.table.inputs[-1]

    def constant(self, values, dtype=None, q=None):
        array = _array(values, dtype)
        return self.tensor(array.shape, array.dtype, q, array.tobytes())

    def weights(self, *shape, scale=0.5):
        return self.constant(self.random(shape) * np.float32(scale))

    def op(self, kind, *inputs, out=None, q=None, like=0, shape=(), custom=None, **options):
        """Inputs that are not tensors become constants: pass lists, tuples or arrays.

        `out` is the result's dtype, or a list of ready tensors. It defaults to input `like`'s.
        """
        operands = [-1 if x is None else x if type(x) is int else self.constant(x) for x in inputs]
        if isinstance(out, list):
            outputs = out
        elif out is None:
            dtype, inherited = self.dtypes[operands[like]]
            outputs = [self.tensor(shape, dtype, q or inherited)]
        else:
            outputs = [self.tensor(shape, out, q)]
        entry = schema.OperatorT(opcodeIndex=self.file.code(kind), inputs=operands, outputs=outputs)
        entry.intermediates = options.pop("intermediates", None)
        entry.customOptions = custom and list(custom)
        name = _CLASSES.get(f"{_OPTIONS.get(kind, kind.replace('_', ''))}Options".lower())
        if name and hasattr(schema.BuiltinOptions, name):
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            entry.builtinOptions = getattr(schema, name + "T")(**options)
        elif name:
            entry.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
            entry.builtinOptions2 = getattr(schema, name + "T")(**options)
        else:
            assert not options, f"{kind} has no options"
        self.table.operators.append(entry)
        return outputs if isinstance(out, list) else outputs[0]

    def output(self, *tensors, tolerance=None):
        """`tolerance` is a relative L2 error for floats, and a number of steps for integers."""
        self.table.outputs += tensors
        self.tolerances += [tolerance] * len(tensors)

    def check(self, kind, *inputs, tolerance=None, **options):
        """`op`, with its results made outputs."""
        result = self.op(kind, *inputs, **options)
        self.output(*(result if isinstance(result, list) else [result]), tolerance=tolerance)
        return result

    def producer(self, tensor):
        for entry in self.table.operators:
            if tensor in entry.outputs:
                return f"{self.file.kinds[entry.opcodeIndex]} #{self.table.operators.index(entry)}"
        return "an input"


def _array(values, dtype=None):
    array = np.asarray(values, dtype)
    plain = dtype is None and not isinstance(values, np.ndarray | np.generic)
    return (
        array.astype({"f": "float32", "i": "int32"}.get(array.dtype.kind, bool)) if plain else array
    )


class File:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.table = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()]
        )
        self.kinds = []
        self.main = Subgraph(self)

    def code(self, kind):
        if kind not in self.kinds:
            number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
            entry = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
            entry.version = 2 if kind == "BROADCAST_TO" else 1
            entry.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
            self.table.operatorCodes.append(entry)
            self.kinds.append(kind)
        return self.kinds.index(kind)

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def reference(kernels="BUILTIN_REF", **source):
    """LiteRT's interpreter. Some operators exist only among its default kernels."""
    resolver = getattr(litert.OpResolverType, kernels)
    interpreter = litert.Interpreter(**source, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def run(interpreter, arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def mismatch(ours, theirs, tolerance=None):
    """Why two results disagree, or None."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{ours.shape} should be {theirs.dtype}{theirs.shape}"
    if ours.dtype.kind in "iub":
        gaps = np.abs(ours.astype("int64") - theirs.astype("int64"))
        worst = np.max(gaps, initial=0)
        return (
            f"{np.count_nonzero(gaps)} differ, by up to {worst}"
            if worst > (tolerance or 0)
            else None
        )
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return "NaN or infinity is misplaced"
    ours, theirs = (x[finite].astype(complex) for x in (ours, theirs))
    error = np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), 1e-30)
    return (
        None if error <= (1e-4 if tolerance is None else tolerance) else f"the error is {error:.3g}"
    )


def compare(graph, device, kernels="BUILTIN_REF", runs=2, precision="fp32"):
    """Runs both on the same inputs, and returns our interpreter and its last outputs."""
    content = graph.file.bytes()
    theirs = reference(kernels, model_content=content)
    ours = fw.Interpreter(model_content=content, device=device, precision=precision)
    ours.allocate_tensors()
    for _ in range(runs):
        arrays = [feed() for feed in graph.feeds]
        results = run(ours, arrays)
        rows = zip(graph.table.outputs, results, run(theirs, arrays), graph.tolerances, strict=True)
        faults = [f"{graph.producer(t)}: {why}" for t, *pair in rows if (why := mismatch(*pair))]
        assert not faults, "\n".join(faults)
    return ours, results
