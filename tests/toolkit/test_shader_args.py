"""The `args.` language, and the kernels that are exported for other people's host code."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import programs

import fusewright as fw
from fusewright.core.program import Binding, Dispatch, Program
from fusewright.dialects import typical_target
from fusewright.shader import Object, ShaderError

PROLOGUE = """MAIN_FUNCTION($0) {
  int X = GLOBAL_ID_0, Y = GLOBAL_ID_1, S = GLOBAL_ID_2;
  if (X >= args.dst.Width() || Y >= args.dst.Height() || S >= args.dst.Slices()) return;
"""
BATCHED = """MAIN_FUNCTION($0) {
  int B = GLOBAL_ID_0 % args.dst.Batch(), X = GLOBAL_ID_0 / args.dst.Batch();
  int Z = GLOBAL_ID_1 % args.dst.Depth(), Y = GLOBAL_ID_1 / args.dst.Depth(), S = GLOBAL_ID_2;
  args.dst.SetBatchRef(B);
  if (X >= args.dst.Width() || Y >= args.dst.Height()) return;
  args.src::type v = args.src.Read(args.src.Width() - 1 - X, Y, Z, S, B);
  ACCUM_FLT4 total = TO_ACCUM_TYPE(v) * args.gain + convert_float4(args.table.Read(X, Y, S));
  args.dst.Write(TO_FLT4(total + INIT_FLOAT4(B + args.shift)) + args.dst::zero_value, X, Y, Z, S);
}"""


@pytest.mark.parametrize(
    "storage, precision",
    [
        ("buffer", "F32"), ("texture_2d", "F32_F16"), ("texture_array", "F32"),
        ("texture_3d", "F16"), ("image_buffer", "F32"),
    ],
)  # fmt: skip
def test_every_storage_with_batch_and_depth(device, storage, precision):
    rng = np.random.default_rng(0)
    x, table = (rng.integers(-9, 9, shape) / 2 for shape in [(2, 3, 4, 5, 6), (2, 4, 5, 4)])
    shader = fw.Shader(
        BATCHED, parameters={"gain": np.float16(0.5), "shift": 3}, objects={"table": table},
        inputs=["src"], outputs=["dst"], storage=storage, precision=precision, device=device,
    )  # fmt: skip
    items = np.arange(2).reshape(2, 1, 1, 1, 1)
    expected = x[..., ::-1, :] / 2 + np.concatenate(table, -1)[..., :6] + items + 3
    assert_array_equal(shader(x), expected)


def test_selectors_pointers_and_subgroups(device, random):
    fifths = Object(np.array([51, 255], np.uint8), lanes=1, normalized=True)
    shader = fw.Shader(
        """FLT4 twice(__global FLT4* p) { return *p + p[0]; }
        MAIN_FUNCTION($0) {
          int X = GLOBAL_ID_0;
          __local float4 row[8];
          row[LOCAL_ID_0] = args.src.Read<float>(X, 0, 0);
          LOCAL_MEM_BARRIER;
          float first = SUB_GROUP_BROADCAST(row[GROUP_SIZE_0 - 1 - LOCAL_ID_0].x, 1);
          FLT4 smooth, near; float one;
          args.src.ReadBilinear(smooth, X + 0.25f, 0.5f, 0);
          args.src.ReadNearest(near, X * 2.0f + 0.9f, -3.0f, 0);
          args.src.ReadPerChannel(one, X, 1, X & 3);
          __global FLT4* w = args.weights.GetPtr(1);
          w += GROUP_ID_0;
          args.dst.Write(smooth, X, 0, 0);
          args.dst.Write(near, X, 1, 0);
          args.dst.WriteLinear(twice(w++) - *w, args.dst.GetAddress(X, 2, 0));
          args.dst.Write((FLT4)(first, one, SUB_GROUP_LOCAL_ID, args.scalars.Read(X / 8)), X, 3, 0);
          args.dst.Write(args.src.Read(X + args.src.SliceStride()), X, 4, 0);
        }""",
        objects={"weights": Object(), "scalars": fifths},
        outputs={"dst": (2, 5, 16, 4)}, workload=(16, 1, 1), workgroup=8, device=device,
    )  # fmt: skip
    x, w, i = random(2, 2, 16, 8), random(4, 4), np.arange(16)
    with pytest.raises(fw.Error, match="'weights' is not bound"):
        shader(x)
    result, low = shader.set(weights=w)(x)[1], x[1, ..., :4]
    middle = low.mean(0)
    assert_allclose(result[0], 0.75 * middle + 0.25 * middle[np.minimum(i + 1, 15)], 1e-5, 1e-6)
    assert_array_equal(result[1], low[0, np.minimum(2 * i, 15)])
    assert_allclose(result[2], 2 * w[1 + i // 8] - w[2 + i // 8], 1e-6)
    lanes = [low[0, i // 8 * 8 + 6, 0], low[1, i, i % 4], i % 8, np.where(i < 8, 0.2, 1)]
    assert_allclose(result[3].T, lanes, 1e-6)
    assert_array_equal(result[4], x[1, 0, :, 4:])


def test_fragments_broadcast_their_second_input(device, random):
    text = "out_value = in_value * in2_value + (float)(X_COORD + 10 * B_COORD);"
    shader, x = fw.Shader(text, device=device), random(2, 3, 4, 6)
    places = np.arange(4)[:, None] + 10 * np.arange(2).reshape(2, 1, 1, 1)
    for other in (random(1, 1, 4, 1), random(2, 3, 1, 6)):
        assert_allclose(shader(x, other), x * other + places, 1e-5, 1e-6)


def test_the_precision_modes_round_differently():
    text = (
        PROLOGUE
        + """ACCUM_FLT4 sum = INIT_ACCUM_FLT4(2048.0f);
        sum += args.src.Read(X, Y, S); args.dst.Write(sum - 2048.0f, X, Y, S); }"""
    )
    x = np.array([0.5001], np.float32)
    found = [fw.Shader(text, precision=p, device="numpy")(x)[0] for p in ("F32", "F32_F16", "F16")]
    assert found == [(x[0] + 2048) - 2048, 0.5, 0]


@pytest.mark.parametrize(
    "text, message",
    [
        ("int a = args.gian;", "unknown argument 'gian'; the nearest is 'gain'"),
        ("args.scr.Width();", "unknown object 'scr'; the nearest is 'src'"),
        ("args.src.Raed(X, Y, S);", "unknown selector 'Raed'; the nearest is 'Read'"),
        ("args.src.Read(X, Y);", r"takes \(x, y, s\), not 2"),
        ("args.src.Read(X, Y, S, 0);", r"takes \(x, y, s\), not 4"),
        ("args.src.Read(X);", "needs linear storage"),
        ("args.dst.WriteLinear(INIT_FLT4(0), X);", "needs linear storage"),
        ("args.src.Write(INIT_FLT4(0), X, Y, S);", "'src' is read-only"),
        ("args.dst.Write(1.0f, X, Y, S);", "wrong type"),
        ("float a = $gain$;", "other shader language"),
    ],
)
def test_errors(text, message):
    with pytest.raises(ShaderError, match=f"line 4, .*{message}"):
        fw.Shader(PROLOGUE + text + "}", parameters={"gain": 1.0}, storage="texture_2d")


def test_a_batch_needs_its_coordinate(random):
    text = PROLOGUE + "args.dst.Write(INIT_FLT4(args.src.Batch()), X, Y, S); }"
    shader = fw.Shader(text, device="numpy")
    assert_array_equal(shader(random(1, 1, 1, 4)), np.ones((1, 1, 1, 4)))
    with pytest.raises(ShaderError, match=r"takes \(x, y, s, b\), not 3"):
        shader(random(2, 1, 1, 4))


def test_metal_packs_scalars_at_the_specified_offsets():
    shader = fw.Shader(
        """MAIN_FUNCTION($0) { int unused = args.m; /* args.idle */
           args.dst.WriteLinear(INIT_FLT4(args.gain + args.bias + args.n), args.k); }""",
        parameters={"n": 7, "m": 6, "k": 5, "bias": np.float16(0.5), "gain": 2.0, "idle": 1.0},
    )
    vec4, fields = (shader.export("metal", scalars=layout) for layout in ("vec4", "fields"))
    assert [(s.name, s.offset) for s in vec4.scalars] == [
        ("gain", 0), ("bias", 4), ("k", 16), ("m", 20), ("n", 24)
    ]  # fmt: skip
    assert [s.offset for s in fields.scalars] == [0, 4, 8, 12, 16]
    assert "U.cmp_int4_1.z" in vec4.source and "int dummy2;" in fields.source
    shader.set(idle=3.0, k=9)
    assert vec4.pack() == struct.pack("<ff8xiii4x", 2, 0.5, 9, 6, 7)
    assert fields.pack() == struct.pack("<ffiii12x", 2, 0.5, 9, 6, 7)
    bare = fw.Shader("MAIN_FUNCTION($0) {}", parameters={"idle": 1}).export("metal")
    assert bare.scalar_bytes == 0 and "Uniforms" not in bare.source and ",)" not in bare.source


def test_metal_binds_in_the_specified_order():
    kinds = {
        "z": "texture_2d",
        "a": "image_buffer",
        "m": "texture_3d",
        "n": "texture_array",
        "b": "texture_2d",
    }
    objects = {name: Object(np.zeros((1, 1, 1, 4)), storage=kind) for name, kind in kinds.items()}
    objects["dst2"] = Object(np.zeros((1, 4)), address_space="constant")
    shader = fw.Shader(PROLOGUE + "}", objects=objects)
    names = [
        "dst2_buffer",
        "dst_buffer",
        "src_buffer",
        "b_image2d",
        "z_image2d",
        "n_image2d_array",
        "m_image3d",
        "a_image_buffer",
        "U",
    ]

    def table(**options):
        return [(slot.name, slot.index) for slot in shader.bindings("metal", **options)]

    assert table() == list(zip(names, [0, 1, 2, 0, 1, 2, 3, 4, 3], strict=True))
    assert [i for _, i in table(first_buffer=4, first_texture=1)] == [4, 5, 6, 1, 2, 3, 4, 5, 7]
    assert table(binding="argument_buffer") == list(zip(names, range(9), strict=True))
    source = shader.source("metal", binding="argument_buffer")
    assert "Uniforms U [[id(8)]]" in source and "kernel void ComputeFunction(" in source
    assert "constant uint* m_dst2_buffer" in source


def test_glsl_binds_textures_first_and_honours_precision():
    objects = {"w": np.zeros((1, 4)), "t": Object(np.zeros((1, 4)), storage="texture")}
    shader = fw.Shader("value_0 += $t[0]$;", objects=objects, precision="fp16")
    names = [slot.name for slot in shader.bindings("gles")]
    assert names == ["t_image2d", "input_data_0_buffer", "output_data_0_buffer", "w_buffer"]
    assert "precision mediump float" in shader.source("gles") and "rgba16f" in shader.source("gles")
    mali = replace(typical_target("glsl"), readonly_buffers=False)
    assert "readonly buffer" in shader.source("gles")
    assert "readonly buffer" not in shader.source(mali)
    assert "mediump" not in fw.Shader("value_0 += 1.0;").source("gles")


def sliced(x):
    """NHWC as the exported kernels lay it out: (slice, y, x, batch, 4)."""
    padded = np.pad(x, [(0, 0)] * 3 + [(0, -x.shape[-1] % 4)])
    return np.ascontiguousarray(padded.reshape(*x.shape[:3], -1, 4).transpose(3, 1, 2, 0, 4))


def test_exported_source_runs_under_foreign_host_code(runtime, random):
    api = runtime.name.partition(":")[0]
    options = (
        {"binding": "argument_buffer"} if runtime.target.architecture == "argument_buffer" else {}
    )
    options |= {"scalars": "fields"} if api == "metal" else {}
    shader = fw.Shader(
        """MAIN_FUNCTION($0) {
          int B = GLOBAL_ID_0 % args.dst.Batch(), X = GLOBAL_ID_0 / args.dst.Batch();
          if (X >= args.dst.Width() || GLOBAL_ID_1 >= args.dst.Height()) return;
          FLT4 v = args.src.Read(X, GLOBAL_ID_1, GLOBAL_ID_2, B);
          args.dst.Write(v * args.gain + (FLT4)(B), X, GLOBAL_ID_1, GLOBAL_ID_2, B); }""",
        parameters={"gain": 3.0}, precision="F16",
    )  # fmt: skip
    x = np.rint(random(2, 3, 5, 8) * 9).astype(np.float16)
    export, given = shader.export(api, **options), sliced(x)
    block = export.pack(x.shape)
    scalars = tuple(np.frombuffer(block, s.dtype, 1, s.offset).item() for s in export.scalars)
    roles = {"src_buffer": "input", "dst_buffer": "output"}
    slots = [slot.name for slot in export.bindings if slot.name in roles]
    buffers = tuple(programs.buffer(name, roles[name], given.shape, np.float16) for name in slots)
    bindings = tuple(Binding(i, 0, buffer.nbytes) for i, buffer in enumerate(buffers))
    program = Program(buffers, (Dispatch(export.kernel, (2, 1, 2), bindings, scalars),))
    [result] = runtime.load(program, {}).run([given])
    assert_array_equal(result, sliced(x * 3 + np.arange(2).reshape(2, 1, 1, 1)))
