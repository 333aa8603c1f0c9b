"""Textures as storage."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.programs import buffer, program, threads

import fusewright as fw
from fusewright.core.dtypes import F16, F32, I8, I16, I32, U8, U16, U32
from fusewright.core.program import Buffer, Texture
from fusewright.dialects import print_kernel, typical_target
from fusewright.lang.textures import texture_bytes, texture_for
from fusewright.lang.values import iota

SIZES = {"2d": (10, 6, 1), "2d_array": (5, 4, 3), "3d": (3, 4, 5), "buffer": (60, 1, 1)}
COUNT = 240


def textured(k, name, dtype, space, texture):
    array = k.buffer(name, dtype, COUNT, space)
    array.memory.texture = texture
    return array


def texture_buffer(name, texture, array=None):
    role, data = ("scratch", None) if array is None else ("constant", array.view(U8))
    return Buffer(name, role, texture_bytes(texture), data=data, texture=texture)


@pytest.fixture
def gpu(runtime):
    if not runtime.target.texture_limits:
        pytest.skip("the device has no textures")
    return runtime


@pytest.mark.parametrize("sampled", [False, True])
def test_every_kind_is_written_and_read(gpu, sampled):
    target = gpu.target
    dtypes = dict(zip(SIZES, (F16, F32, I8, U32), strict=True))
    textures = [Texture(kind, dtypes[kind], SIZES[kind]) for kind, _ in target.texture_limits]
    writer, i = threads(target, COUNT // 4)
    reader, j = threads(target, COUNT)
    lanes = 4 * i + iota(4)
    x = writer.buffer("x", F32, COUNT, "input").load(lanes, i < COUNT // 4)
    y = reader.buffer("y", F32, len(textures) * COUNT, "output")
    for row, texture in enumerate(textures):
        name, dtype = f"t{row}", texture.dtype
        textured(writer, name, dtype, "output", texture).store(lanes, x, i < COUNT // 4)
        source = textured(reader, name, dtype, "input", replace(texture, sampled=sampled))
        y.store(row * COUNT + j, source.load(j - 3, (j >= 3) & (j < COUNT), 9), j < COUNT)
    buffers = [buffer("x", "input", COUNT), buffer("y", "output", (len(textures), COUNT))]
    buffers += [texture_buffer(f"t{row}", texture) for row, texture in enumerate(textures)]
    executable = gpu.load(program(target, buffers, [writer.finish(), reader.finish()]), {})
    for seed in range(2):
        data = np.random.default_rng(seed).uniform(0, 127, COUNT).astype(F32)
        for texture, row in zip(textures, executable.run([data])[0], strict=True):
            assert_array_equal(row, [9, 9, 9, *data[:-3].astype(texture.dtype)], texture.kind)


def test_constants_of_every_format(gpu):
    target, rng = gpu.target, np.random.default_rng(0)
    kinds = [kind for kind, _ in target.texture_limits]
    formats = [(dtype, False) for dtype in (F32, F16, I32, U32, I16, U16, I8, U8)]
    formats += [(U8, True), (I8, True)]
    k, i = threads(target, COUNT // 4)
    lanes, inside = 4 * i + iota(4), i < COUNT // 4
    y = k.buffer("y", F32, len(formats) * COUNT, "output")
    buffers, expected = [buffer("y", "output", (len(formats), COUNT))], []
    for row, (dtype, normalized) in enumerate(formats):
        kind = kinds[row % len(kinds)]
        kind = "2d" if normalized else kind  # GL has no signed normalised buffer textures.
        texture = Texture(kind, dtype, SIZES[kind], sampled=True, normalized=normalized)
        data = rng.uniform(0 if dtype.kind == "u" else -127, 127, COUNT).astype(dtype)
        source = textured(k, f"t{row}", F32 if normalized else dtype, "constant", texture)
        y.store(row * COUNT + lanes, source.load(lanes, inside), inside)
        buffers.append(texture_buffer(f"t{row}", texture, data))
        expected.append(data / np.iinfo(dtype).max if normalized else data)
    [result] = gpu.load(program(target, buffers, [k.finish()]), {}).run([])
    assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["2d", "2d_array", "3d"])
def test_a_size_has_room_and_respects_the_limits(kind):
    target = typical_target("glsl")
    limits = dict(target.texture_limits)[kind]
    most = 4 * int(np.prod(limits))
    for elements in (0, 1, 5, 1025, 70_001, most // 2 + 1, most):
        size = texture_for(kind, F16, elements, target).size
        assert 4 * np.prod(size) >= elements and all(np.less_equal(size, limits))
    assert texture_for(kind, F16, most + 1, target) is None
    assert texture_for("buffer", F16, 4, target) is None


def test_part_of_a_texel_cannot_be_stored():
    k, i = threads(target := typical_target("wgsl"), COUNT)
    textured(k, "t", F32, "output", Texture("2d", F32, SIZES["2d"]))[i] = 1.0
    with pytest.raises(fw.Error, match="whole texels"):
        print_kernel(k.finish(), target)


def test_kernels_with_no_argument_but_image_buffers(gpu):
    if "buffer" not in dict(gpu.target.texture_limits):
        pytest.skip("the device has no image buffers")
    texture, kernels = Texture("buffer", F32, SIZES["buffer"]), []
    for source, result in ((None, "a"), ("a", "b"), ("b", "y")):
        k, i = threads(gpu.target, COUNT // 4)
        lanes, inside = 4 * i + iota(4), i < COUNT // 4
        value = textured(k, source, F32, "input", texture).load(lanes, inside) if source else lanes
        sink = textured(k, result, F32, "output", None if result == "y" else texture)
        sink.store(lanes, value + 1, inside)
        kernels.append(k.finish())
    buffers = [buffer("y", "output", COUNT), *(texture_buffer(name, texture) for name in "ab")]
    assert_array_equal(
        gpu.load(program(gpu.target, buffers, kernels), {}).run([])[0], np.arange(COUNT) + 3
    )
