import numpy as np
import pytest

from fusewright.core.dtypes import F16, F32, I32, U8
from fusewright.core.errors import KernelError
from fusewright.core.target import Target
from fusewright.lang.atoms import ATOMS
from fusewright.lang.interpreter import interpret
from fusewright.lang.values import const, iota, join
from fusewright.lang.writer import Writer

TARGET = Target("test", subgroup_size=32, narrow_access=True)


def run(body, *inputs, out=(64, F32), workgroup=32, groups=2, target=TARGET, written=None):
    k = Writer("test", target, workgroup)
    arrays = [k.buffer("x", x.dtype, x.size, "input") for x in inputs]
    arrays.append(k.buffer("out", out[1], out[0], "output"))
    body(k, k.workgroups(groups) * workgroup + k.thread_id(), *arrays)
    hosts = [*inputs, np.zeros(*out)]
    memory = {a.memory: host.reshape(-1).view(U8) for a, host in zip(arrays, hosts, strict=True)}
    flags = {arrays[position].memory: marks for position, marks in (written or {}).items()}
    interpret(k.finish(), target, memory, written=flags)
    return hosts[-1]


def test_each_thread_follows_its_own_control_flow():
    def body(k, i, out):
        total = k.variable(0)
        with k.when(i == 5):
            out[i] = -1
            k.jump("return")
        with k.loop(i) as j:
            with k.when(j % 3 == 0):
                k.jump("continue")
            with k.when(j > 20):
                k.jump("break")
            total.value += j
        out[i] = total.value

    expected = [-1 if i == 5 else sum(j for j in range(min(i, 21)) if j % 3) for i in range(64)]
    assert run(body, out=(64, I32)).tolist() == expected


def test_shared_memory_shuffles_and_masked_garbage():
    def body(k, i, x, out):
        tile = k.shared("tile", F16, 32)
        tile[k.thread_id()] = x.load(i + (i // 60) * 10**6, mask=i < 60, fill=7)
        k.barrier()
        out[i] = k.shuffle(tile[31 - k.thread_id()], 1)

    x = np.arange(60, dtype=F32)
    expected = np.append(x, [7] * 4).reshape(2, 32)[:, ::-1].ravel()[np.arange(64) ^ 1]
    np.testing.assert_array_equal(run(body, x), expected)


def test_atomics_return_each_old_value_once():
    def body(k, i, out):
        out[1 + i] = out.atomic("add", 0, 1)

    result = run(body, out=(65, I32), written={0: np.ones(260, bool)})
    assert result[0] == 64 and sorted(result[1:]) == list(range(64))


@pytest.mark.parametrize("name", ["m16n8k16_f16", "m16n8k8_tf32", "m16n8k32_s8", "simdgroup_f32"])
def test_atoms_multiply_through_their_layouts(name):
    atom, rng = ATOMS[name], np.random.default_rng(0)
    a = rng.integers(-9, 9, (atom.m, atom.k)).astype(atom.operand)
    b = rng.integers(-9, 9, (atom.k, atom.n)).astype(atom.operand)
    expected = a.astype(float) @ b.astype(float) + 1
    if atom.mantissa_bits < 23:
        a = a * np.float32(1 + 2**-12)

    def body(k, lane, left, right, out):
        def places(layout, columns):
            pairs = [layout.at(lane, element) for element in range(layout.elements)]
            return join([row * columns + column for row, column in pairs])

        fragments = left[places(atom.a, atom.k)], right[places(atom.b, atom.n)]
        out[places(atom.c, atom.n)] = k.mma(atom, *fragments, const(1, atom.accumulator))

    result = run(body, a, b, out=(atom.m * atom.n, atom.accumulator), groups=1)
    np.testing.assert_array_equal(result.reshape(atom.m, atom.n), expected)


def out_of_range(k, i, out):
    out[i + 1] = 0


def misaligned(k, i, out):
    k.load(out, 4, i % 2, const(True), const(0.0))


def unwritten_output(k, i, out):
    out[i] = out[i] + 1


def unwritten_local(k, i, out):
    mine = k.buffer("mine", F32, 4, "local")
    mine[iota(2)] = 1
    out[i] = mine[i % 3]


def read_after_write(k, i, out):
    tile = k.shared("tile", F32, 32)
    tile[i % 32] = i
    out[i] = tile[31 - i % 32]


def write_after_read(k, i, out):
    tile = k.shared("tile", F32, 32)
    with k.loop(2):
        tile[i % 32] = i
        k.barrier()
        out[i] = tile[0]


def conflicting_writes(k, i, out):
    out[i % 32] = i


def divergent_barrier(k, i, out):
    with k.when(i < 40):
        k.barrier()


def divergent_shuffle(k, i, out):
    with k.when(i < 40):
        out[i] = k.shuffle(i, 1)


@pytest.mark.parametrize(
    "body, message",
    [
        (
            out_of_range,
            r"thread \(31, 0, 0\) of workgroup \(1, 0, 0\) is out of range at element 64",
        ),
        (misaligned, "misaligned"),
        (unwritten_output, "nothing has written"),
        (unwritten_local, r"thread \(2, 0, 0\) .* element 2 of 'mine', which nothing has written"),
        (read_after_write, "another thread writes.*race"),
        (write_after_read, "another thread reads.*race"),
        (conflicting_writes, "a different value"),
        (divergent_barrier, r"thread \(8, 0, 0\) of workgroup \(1, 0, 0\) misses a barrier"),
        (divergent_shuffle, "misses a shuffle"),
    ],
)
def test_faults_are_refused(body, message):
    with pytest.raises(KernelError, match=message):
        run(body)


def test_written_flags_carry_across_kernels():
    def copy(k, i, x, out):
        out.store(i, x[i], i < 63)

    flags = np.zeros(256, bool)
    run(copy, np.ones(64, F32), written={1: flags})
    with pytest.raises(KernelError, match="element 63 of 'x', which nothing has written"):
        run(copy, np.ones(64, F32), written={0: flags})


def test_only_constants_load_before_the_wait():
    target = Target("test", dependent_launch=True)
    k = Writer("early", target)
    x = k.buffer("x", F32, 1, "input")
    x.load(0)
    function = k.finish()
    function.body.reverse()
    with pytest.raises(KernelError, match="before the wait"):
        interpret(function, target, {x.memory: np.zeros(4, U8)})


def test_the_loop_cap_is_enforced():
    def body(k, i, out):
        with k.loop(i):
            pass

    with pytest.raises(KernelError, match="50 loop iterations"):
        run(body, target=Target("test", max_loop_iterations=50))
