"""The `onnx` package's node cases on plain numeric tensors.

`python -m support.onnx_cases DEVICE [PATTERN] [PART/PARTS]`, in `tests/`, runs them and reports.
"""

import re
import sys
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import fusewright as fw
from fusewright.frontends.onnx.files import DTYPES


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def kinds(self):
        return {node.op_type for node in self.model.graph.node}


def _is_plain(value):
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type in DTYPES


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return [
        Case(c.name, c.model, *(list(map(_array, x)) for x in c.data_sets[0]), c.rtol, c.atol)
        for c in found
        if "_expanded" not in c.name
        and all(map(_is_plain, [*c.model.graph.input, *c.model.graph.output]))
    ]


def check(case, device):
    """Raise unless the case passes at its own tolerance. Returns its plan."""
    with fw.load(case.model.SerializeToString(), device) as model:
        results = model.run(case.inputs)
        assert len(results) == len(case.outputs)
        for result, expected in zip(results, case.outputs, strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(result, expected)
        return model.plan(*case.inputs)


def failures(chosen, device, on_plan=lambda case, plan: None):
    for case in chosen:
        try:
            on_plan(case, check(case, device))
        except Exception as error:
            yield case.name, f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def main(device, pattern="", share="0/1"):
    def show_host_steps(case, plan):
        for step in plan.host_steps:
            print("HOST", case.name, step.reason, flush=True)

    part, parts = map(int, share.split("/"))
    chosen = [case for case in cases() if re.search(pattern, case.name)][part::parts]
    failed = 0
    for name, reason in failures(chosen, device, show_host_steps):
        print("FAIL", name, reason, flush=True)
        failed += 1
    print(f"{len(chosen) - failed} of {len(chosen)} pass on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
