"""The pipelined product, over each kind of operand and a sample of its tilings."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest
from support.graphs import CUDA, PORTABLE, run_checked, run_on

from fusewright.compiler import compile_graph, stems
from fusewright.core.dtypes import F16, F32, I8, I32
from fusewright.core.errors import DeviceError, KernelError
from fusewright.core.extent import hint, symbol
from fusewright.core.nvidia import nvidia_target
from fusewright.graph import ops
from fusewright.graph.evaluate import evaluate
from fusewright.graph.tensor import Graph, placeholder
from fusewright.kernels.pipelined import template
from fusewright.runtimes import open_device


def numbers(shape, dtype):
    rng = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    shape = [hint(extent) for extent in shape]
    return (rng.normal(size=shape) if dtype.kind == "f" else rng.integers(-128, 128, shape)).astype(
        dtype
    )


def convolution(shape, filters, dtype=F16, before=lambda x: x, **options):
    x = placeholder("x", shape, dtype)
    y = ops.conv(before(x), numbers(filters, I8 if dtype == I8 else F32), **options)
    side = placeholder("side", y.shape, y.dtype)
    return [x, side], y + numbers(filters[:1], y.dtype) + side


def product(left, right, dtype=F16, constant=True, view=lambda b: b):
    a, b = placeholder("a", left, dtype), placeholder("b", right, dtype)
    if constant:
        return [a], ops.matmul(a, numbers(right, I8 if dtype == I8 else F32))
    return [a, b], ops.matmul(a, view(b))


def channels_last(x):
    return ops.transpose(x, (0, 2, 3, 1))


CASES = {
    "long": lambda: product((70, 1096), (1096, 72)),
    "wide": lambda: product((2, 131, 96), (96, 250)),
    "short": lambda: product((700, 16), (16, 96)),
    "ragged": lambda: product((67, 203), (203, 45)),
    "float": lambda: product((50, 600), (600, 40), F32),
    "bytes": lambda: product((70, 1040), (1040, 48), I8),
    "batched": lambda: product((3, 40, 136), (3, 136, 50), constant=False),
    "transposed": lambda: product(
        (2, 80, 72), (2, 64, 72), constant=False, view=lambda b: ops.transpose(b, (0, 2, 1))
    ),
    "symbolic": lambda n=symbol: product(
        (n("m", 70), n("k", 200)), (n("k", 200), n("n", 40)), constant=False
    ),
    "padded": lambda: convolution((2, 7, 6, 64), (40, 3, 3, 64), padding="same"),
    "strided": lambda: convolution(
        (1, 19, 17, 24), (64, 3, 2, 24), stride=2, dilation=(1, 2), padding=1
    ),
    "stem": lambda: convolution(
        (1, 3, 30, 30), (32, 7, 7, 3), F32, channels_last, stride=2, padding=3
    ),
    "grouped": lambda: convolution((1, 9, 9, 48), (72, 3, 3, 16), groups=3, padding="same"),
    "prologue": lambda: convolution(
        (1, 9, 9, 40), (32, 3, 3, 40), before=lambda x: x + 1, padding=1
    ),
    "zero_point": lambda: convolution((1, 9, 9, 48), (32, 3, 3, 48), I8, padding=1, fill=-7),
    "volume": lambda n=symbol: convolution(
        (n("batch", 2), 4, 5, 5, 16), (24, 2, 3, 3, 16), padding="same"
    ),
}
EXTENTS = {"m": 70, "k": 200, "n": 40, "batch": 2}


def chooser(seed):
    def choose(choice):
        ours = [s for s in choice.schedules if s.name.startswith("pipelined")]
        return random.Random(seed).choice(sorted(ours, key=lambda s: s.name))

    return choose


def check(run, case, precision, seed):
    inputs, y = CASES[case]()
    arrays = [numbers(x.shape, x.dtype) for x in inputs]
    [found] = run(
        Graph(inputs, {"y": y}), arrays, precision, EXTENTS, choose=chooser(f"{case}{seed}")
    )
    if case in ("symbolic", "volume"):
        inputs, y = CASES[case](lambda name, size: size)
    [expected] = evaluate([y], dict(zip(inputs, arrays, strict=True)))
    error = np.linalg.norm(found - expected.astype(float)) / np.linalg.norm(expected)
    assert error <= (0 if y.dtype == I32 else 1e-3 if precision == "fp16" else 5e-6)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("target", "precision"),
    [(CUDA, "fp16"), (CUDA, "fp32"), (nvidia_target(80), "fp16"), (PORTABLE, "fp32")],
    ids=["tiles", "split-floats", "atoms", "threads"],
)
def test_in_the_interpreter(target, precision, case):
    for seed in range(2 if target is CUDA and precision == "fp16" else 1):
        check(lambda *args, **options: run_checked(target, *args, **options), case, precision, seed)


def on(runtime, target=None):
    return lambda *args, **options: run_on(runtime, *args, target=target, **options)


@pytest.mark.parametrize("case", ["strided", "zero_point"])
def test_on_every_gpu(runtime, case):
    if runtime.target.is_serial:
        with pytest.raises(IndexError):  # A CPU is offered no pipelined schedule.
            check(on(runtime), case, "fp32", 0)
    else:
        check(on(runtime), case, "fp32", 0)


@pytest.mark.parametrize("case", CASES)
def test_on_a_card_with_and_without_tile_products(case):
    try:
        card = open_device("cuda")
    except DeviceError as error:
        pytest.skip(str(error))
    for seed in range(3):
        check(on(card), case, "fp16", seed)
    check(on(card), case, "fp32", 0)
    check(on(card, replace(card.target, tile_products=False)), case, "fp16", 0)


@pytest.mark.parametrize("ending", ["split 3", "split 6"])
def test_a_cluster_sums_uneven_shares_of_rows(ending):
    inputs, y = CASES["long"]()
    a = numbers(inputs[0].shape, F16)

    def choose(choice):
        return next(schedule for schedule in choice.schedules if schedule.name.endswith(ending))

    [found] = run_checked(CUDA, Graph(inputs, {"y": y}), [a], "fp16", choose=choose)
    assert np.abs(found - evaluate([y], {inputs[0]: a})[0]).max() < 1e-3 * np.abs(found).max()


@pytest.mark.parametrize(("size", "stride", "padding"), [(7, 2, 3), (8, 8, 0), (6, 3, "same")])
def test_a_regrouped_stem_reads_just_its_windows(monkeypatch, size, stride, padding):
    monkeypatch.setattr(stems, "_FEWEST_PRODUCTS", 0)
    x = placeholder("x", (2, 3, 24, 25), F32)
    y = ops.conv(channels_last(x), numbers((16, size, size, 3), F32), stride, padding)
    image = numbers(x.shape, F32)
    image[0, 1, 9, 10] = np.nan
    graph = Graph([x], {"y": y})
    assert stems.regroup_stems(graph).outputs["y"].inputs[0].shape[-1] % 8 == 0
    [found], [expected] = run_checked(CUDA, graph, [image], "fp16"), evaluate([y], {x: image})
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.nanmax(expected))


def test_split_floats_keep_infinities():
    inputs, y = CASES["float"]()
    a = numbers(inputs[0].shape, F32)
    a[3, 5], a[4, 6] = np.inf, np.nan
    [found] = run_checked(CUDA, Graph(inputs, {"y": y}), [a], choose=chooser(0))
    assert np.isinf(found[3]).all() and np.isnan(found[4]).all() and np.isfinite(found[5:]).all()


def test_the_interpreter_catches_a_tile_that_is_overwritten_while_it_is_multiplied(monkeypatch):
    retire = template.Sums.retire
    monkeypatch.setattr(template.Sums, "retire", lambda self, pending: retire(self, pending + 1))
    inputs, y = CASES["long"]()

    def choose(choice):
        return next(s for s in choice.schedules if "stages 4 lag 1 split 1" in s.name)

    with pytest.raises(KernelError, match=r"nothing has written|race"):
        run_checked(
            CUDA, Graph(inputs, {"y": y}), [numbers((70, 1096), F16)], "fp16", choose=choose
        )


@pytest.mark.parametrize("capability", [80, 90])
def test_nvrtc_accepts_the_asynchronous_statements(capability):
    pytest.importorskip("cuda.bindings")
    from fusewright.runtimes.cuda.nvrtc import cubins

    def choose(choice):
        ours = [s for s in choice.schedules if s.name.startswith("pipelined")]
        return next((s for s in ours if "split 1" not in s.name), ours[0])

    target, sources = nvidia_target(capability), []
    for inputs, y in (CASES["padded"](), CASES["bytes"]()):
        program = compile_graph(Graph(inputs, {"y": y}), target, "fp16", choose=choose)
        sources += [kernel.source for kernel in program.kernels]
    assert all(
        "cp.async" in s and ("wgmma" in s) == ("mapa" in s) == (capability == 90) for s in sources
    )
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins(sources, target.architecture))


def test_the_widest_tiles_get_the_registers_that_they_need():
    pytest.importorskip("cuda.bindings")
    from fusewright.runtimes.cuda.nvrtc import cubins

    x = placeholder("x", (12544, 512), F16)
    graph = Graph([x], {"y": (x @ numbers((512, 1024), F16)).astype(F16)})

    def choose(choice):
        return next(s for s in choice.schedules if "tiles 128x256x" in s.name)

    [kernel] = compile_graph(graph, CUDA, "fp16", choose=choose).kernels
    assert cubins([kernel.source], CUDA.architecture)[0].startswith(b"\x7fELF")
