"""Faults of the text-rewriting implementations of these languages, which a parser must not have."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fusewright as fw
from fusewright.shader import Object

MAIN = "MAIN_FUNCTION($0) {{ int X = GLOBAL_ID_0; {} }}"
ROW = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
TABLE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def run(text, *arrays, device="numpy", **options):
    return fw.Shader(text, device=device, **options)(*(arrays or [ROW]))


# Text handling.


def test_value_1_does_not_corrupt_value_10():
    shader = fw.Shader("value_0 = value_1 * 100.0 + value_10;", device="numpy")
    arrays = [np.full(4, n, np.float32) for n in range(11)]
    for call in (shader, fw.fuse(lambda *xs: shader(*xs), "numpy")):
        assert_array_equal(call(*arrays), [110] * 4)


def test_myargs_is_not_args_and_a_local_width_is_not_the_tensor_s():
    body = """int2 myargs = (int2)(5, 0); int width = 1;
              args.dst.Write(args.src.Read(width, 0, 0) + myargs.x, X, 0, 0);"""
    result = run(MAIN.format(body), parameters={"x": 99})
    assert_array_equal(result[0, 0], [ROW[0, 0, 1] + 5] * 3)


def test_indices_may_hold_commas_and_equals_signs():
    text = "int a = gid.x, b = 1; value_0 = $w[min(a,b)]$ + $w[a==b?0:1]$;"
    expected = TABLE[0, [0, 1, 1]] + TABLE[0, [1, 0, 1]]
    assert_array_equal(run(text, objects={"w": TABLE[0]})[0, 0], expected)


def test_indices_keep_their_precedence():
    result = run("value_0 = $w[gid.x & 1, true ? 1 : 0]$;", objects={"w": TABLE})
    assert_array_equal(result[0, 0], TABLE[1, [0, 1, 0]])
    x = np.arange(16, dtype=np.float32).reshape(2, 2, 1, 4)
    body = "args.dst.Write(args.src.Read(0, GLOBAL_ID_1 ^ 1, 0, X), 0, GLOBAL_ID_1 | 0, 0, X);"
    assert_array_equal(run(MAIN.format(body), x, axes="BHWC"), x[:, ::-1])


def test_inlined_literals_are_exact(device):
    numbers = {
        "tiny": 1e-12,
        "big": np.uint32(2**32 - 1),
        "inf": np.inf,
        "minus": -3,
        "nan": np.nan,
    }
    text = """value_0 = vec4($tiny$, $big$ >> 31u, gid.x -$minus$, $inf$);
              if (gid.x == 1) value_0.x = $nan$;"""
    result = run(text, device=device, parameters=numbers, inline=True)[0, 0]
    assert_array_equal(result[0], np.array([1e-12, 1, 3, np.inf], np.float32))
    assert np.isnan(result[1, 0])


def test_block_comments_end_only_at_their_end():
    assert_array_equal(run("/* a * b / c $ **/ value_0 *= 2.0; // $ /*"), 2 * ROW)


def test_a_metal_kernel_without_thread_ids_compiles(runtime):
    text = "MAIN_FUNCTION($0) { args.dst.WriteLinear(INIT_FLT4(1), 0); }"
    assert "[[buffer(1)]])\n{" in fw.Shader(text).source("metal")
    assert run(text, device=runtime).sum() == 4


# Silent errors.


@pytest.mark.parametrize(
    "text, options, message",
    [
        (MAIN.format("float a = args.gian;"), {"parameters": {"gain": 1.0}}, "unknown argument"),
        (MAIN.format(""), {"inputs": ["a"], "outputs": ["a"]}, "'a' already exists"),
        (MAIN.format(""), {"parameters": {"src": 1}}, "'src' already exists"),
        ("", {"objects": {"input_data_0": TABLE}}, "'input_data_0' already exists"),
        ("", {"parameters": {"s": 1}, "shared": {"s": 1}}, "'s' already exists"),
        ("", {"parameters": {"workload_x": 1}}, "'workload_x' already exists"),
        ("", {"parameters": {"w_w": 9}, "objects": {"w": TABLE}}, "'w_w' already exists"),
        (MAIN.format("args.src.Read(X, 0, 0, 0, 0);"), {}, "wrong number of coordinates"),
        (MAIN.format("args.w.Read(X);"), {"objects": {"w": Object()}}, "not bound"),
        ("", {"objects": {"w": Object(TABLE, normalized=True)}}, "can be normalised"),
        ("", {"objects": {"w": TABLE.astype(complex)}}, "cannot hold complex"),
    ],
)
def test_mistakes_are_errors(text, options, message):
    with pytest.raises(fw.Error, match=message):
        run(text, **options)


def test_floats_and_halves_stay_apart():
    numbers = {"a": np.float16(0), "b": 0.0}
    text = MAIN.format("args.dst.Write((FLT4)(args.a, args.b, 0, 0), X, 0, 0);")
    shader = fw.Shader(text, parameters=numbers, device="numpy").set(a=0.1, b=0.1)
    assert shader(ROW)[0, 0, 0, :2].tolist() == [np.float16(0.1).item(), np.float32(0.1).item()]
    assert [scalar.name for scalar in shader.export("metal").scalars][:2] == ["b", "a"]


def test_inlining_leaves_shared_scalars_alone():
    text = "if (gid.x == 0) $first$ = value_0.y; barrier(); value_0 = vec4($first$);"
    assert_array_equal(run(text, shared={"first": 7.0}, inline=True), np.ones_like(ROW))


def test_outputs_that_outnumber_inputs_have_values():
    _, second, third = run("value_1 += 2.0;", inputs=1, outputs=3)
    assert (second == 2).all() and not third.any()


def test_writable_textures_are_not_sampled(device):
    ones = Object(np.full((1, 4), 255, np.uint8), normalized=True)
    shader = fw.Shader(
        "vec4 v = $t[gid.x]$ + value_0; $t[gid.x] = v$; value_0 = v + $u[0]$;",
        objects={"t": Object(TABLE[0], "read_write"), "u": ones},
        storage="texture", sampler_textures=True, device=device,
    )  # fmt: skip
    assert_array_equal([shader(ROW), shader(ROW)], [2 * ROW + 1, 3 * ROW + 1])
    source = shader.source("metal", binding="argument_buffer")
    assert "<float, access::read_write> m_t" in source and "<float, access::sample> m_u" in source


# Wrong results.


def test_the_workload_guard_does_not_skip_barriers_or_the_batch(device):
    text = """shared vec4 row[4]; row[gid.x] = value_0; barrier(); value_0 = row[2 - gid.x];"""
    x = np.concatenate([ROW, -ROW])
    assert_array_equal(run(text, x, workgroup=4, device=device), x[:, :, ::-1])


def test_fusion_keeps_shared_variables_workgroups_and_outputs():
    mirror = fw.Shader(
        """$row[gid.x % 2] = value_0$; barrier();
           value_0 = $row[1 - gid.x % 2]$ * float(gl_WorkGroupSize.x);""",
        shared={"row": np.zeros((0, 4))}, workgroup=2,
    )  # fmt: skip
    plus = fw.Shader("value_0 += 1.0;")
    fused = fw.fuse(lambda x: (a := plus(x), b := mirror(a), plus(b)), "cpu")
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    assert_array_equal(fused(x), [x + 1, 2 * x[::-1] + 2, 2 * x[::-1] + 3])


@pytest.mark.parametrize(
    "write", ["Write(v + v, X, 0, 0)", "WriteLinear(v + v, X)", "Write2D(v + v, X, 0)"]
)
def test_linking_covers_every_write(write):
    text = MAIN.format(f"FLT4 v = args.src.Read(2 - X, 0, 0); args.dst.{write};")
    producer = fw.Shader(text, storage="texture_2d" if "2D" in write else "buffer")
    fused = fw.fuse(lambda x: fw.Shader("out_value = in_value + 1.0f;")(producer(x)), "cpu")
    assert_array_equal(fused(ROW), 2 * ROW[:, :, ::-1] + 1)
    assert len(fused.plan(ROW).kernels) == 1


def test_a_clamped_store_keeps_its_tile_and_views_keep_their_offset():
    @fw.kernel(outputs=[(1, 4), (2, 4)])
    def twice(k, x, short, whole):
        with k.threads(1):
            tile = k.tile(2, 4)
            k.sampler(x).load(tile, 0)
            k.sampler(short, y="clamp_to_border_max_only").store(tile, 0)
            k.sampler(whole).store(tile, 0)

    short, whole = fw.fuse(lambda x: twice(x[1:]), "cpu")(ROW[0, 0])
    assert_array_equal([*short, *whole], ROW[0, 0, [1, 1, 2]])


def test_similar_names_and_similar_shaders_do_not_collide():
    numbers = {"a_b": 1.0, "a__b": 2.0, "_a_b": 4.0, "a": (8.0, 16.0), "a_x": 32.0}
    text = "value_0 = vec4($a_b$ + $a__b$ + $_a_b$ + $a.x$ + $a_x$);"
    assert (run(text, device="cpu", parameters=numbers) == 47).all()
    shifts = [fw.Shader(f"value_0 = $input_data_0[gid.x + {n}, 0, 0]$;") for n in (1, -1)]
    left, right = fw.fuse(lambda x: [shift(x) for shift in shifts], "cpu")(ROW)
    assert left[0, 0, :, 0].tolist() == [4, 8, 0] and right[0, 0, :, 0].tolist() == [0, 0, 4]


def test_source_is_the_same_in_every_process():
    script = """if True:
        import numpy as np, fusewright as fw
        names = {"c", "a", "d", "b"}
        shader = fw.Shader(
            "value_0 = $a$ * $wb[1]$ + $c$ * $wd[gid.x]$; shared vec4 t[2]; t[0] = value_0;",
            parameters=dict.fromkeys(names, 1.0),
            objects={f"w{n}": np.ones((2, 4)) for n in names})
        print([shader.source(t) for t in ("metal", "opencl", "gles", "webgpu", "cuda")])"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


def test_thread_ids_are_signed_and_nan_survives(device):
    body = """bool nan = isnan(args.src.Read(X, 0, 0).x);
        args.dst.Write((FLT4)(GLOBAL_ID_0 - 1 < 0, (GLOBAL_ID_0 - 3) / 2, nan, 0), X, 0, 0);"""
    result = run(MAIN.format(body), np.full((1, 4), np.nan, np.float32), device=device)
    assert result.tolist() == [[1, -1, 1, 0]]
