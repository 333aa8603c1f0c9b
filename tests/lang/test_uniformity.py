import numpy as np
import pytest

from fusewright.core.dtypes import I32, U8
from fusewright.core.errors import KernelError
from fusewright.core.target import Target
from fusewright.lang.interpreter import interpret
from fusewright.lang.uniformity import make_uniform
from fusewright.lang.writer import Writer


def run(body):
    k = Writer("test", Target("test"), 8)
    x, out = k.buffer("x", I32, 6, "input"), k.buffer("out", I32, 8, "output")
    body(k, k.thread_id(), x, out)
    result = np.full(8, -1, I32)
    memory = {x.memory: np.arange(3, 9, dtype=I32).view(U8), out.memory: result.view(U8)}
    interpret(make_uniform(k.finish()), k.target, memory)
    return result.tolist()


def test_threads_that_return_early_reach_the_barriers_and_touch_nothing():
    def body(k, i, x, out):
        tile = k.shared("tile", I32, 6)
        with k.when(i >= 6):
            k.jump("return")
        value = k.variable(x[i])
        with k.loop(x[0]):
            tile[i] = value.value
            k.barrier()
            value.value = tile[(i + 1) % 6]
            k.barrier()
        out[i] = value.value

    assert run(body) == [6, 7, 8, 3, 4, 5, -1, -1]


def test_a_return_leaves_nested_loops():
    def body(k, i, x, out):
        with k.loop(3) as a:
            with k.forever():
                with k.when(i == a):
                    k.jump("return")
                k.jump("break")
            out[i] = a
        k.barrier()
        out[i] = 9

    assert run(body) == [-1, 0, 1, 9, 9, 9, 9, 9]


def under_condition(k, i, x, out):
    with k.when(i < 3):
        k.barrier()


def after_break(k, i, x, out):
    with k.loop(4) as j:
        k.barrier()
        with k.when(j == i):
            k.jump("break")


def through_variable(k, i, x, out):
    count = k.variable(1)
    with k.loop(2):
        with k.loop(count.value):
            k.barrier()
        with k.when(i == 0):
            count.value = 2


def only_exit_is_a_return(k, i, x, out):
    with k.forever():
        k.barrier()
        with k.when(i < 4):
            k.jump("return")


@pytest.mark.parametrize(
    "body", [under_condition, after_break, through_variable, only_exit_is_a_return]
)
def test_other_divergent_barriers_are_refused(body):
    with pytest.raises(KernelError, match="every thread must reach a barrier"):
        run(body)


def test_threads_that_have_returned_do_not_loop_on_unwritten_memory():
    def body(k, i, x, out):
        count = k.shared("count", I32, 1)
        with k.when(x[0] + i > 0):
            k.jump("return")
        count[0] = 2
        k.barrier()
        with k.loop(count[0]) as j:
            out[i] = j
        k.barrier()

    assert run(body) == [-1] * 8
