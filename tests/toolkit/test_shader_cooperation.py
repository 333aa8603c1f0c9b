"""Random shaders with barriers, returns and loops, against threads run as Python generators."""

import random

import numpy as np
import pytest

import fusewright as fw

THREADS, WIDTH, TURNS = 8, 21, 2
VARYING = ["x % 3 == 1", "v % 5 == 2", "i > 5", "x == 9", "v % 2 == 0"]
COMMON = ["g == 1", "g != 0", "turns > 1", "turns > 5"]


def block(rng, depth, common, in_loop):
    """Lines of (shader text, Python text). `common`: every thread of the workgroup is here."""
    lines = []
    for _ in range(rng.randint(2, 3)):
        kinds = ["step", "return"] + ["exchange", "exchange", "count"] * common
        kinds += ["if", "if", "loop"] * (depth < 3) + ["jump"] * in_loop
        kind, n = rng.choice(kinds), rng.randint(1, 7)
        if kind == "step":
            lines.append((f"v = (v * 3 + {n}) % 1000;", f"v = (v * 3 + {n}) % 1000"))
        elif kind == "return":
            test = f"v % 11 == {n}"
            lines.append((f"if ({test}) return;", f"if {test}: return -1"))
        elif kind == "exchange":
            read = f"v += board[(i + {n}) % {THREADS}]"
            text = f"board[i] = v; barrier(); {read}; barrier();"
            lines.append((text, f"board[i] = v; yield; {read}; yield"))
        elif kind == "count":
            text = f"atomicAdd(board[{THREADS}], 1); barrier(); v += board[{THREADS}]; barrier();"
            lines.append((text, f"board[{THREADS}] += 1; yield; v += board[{THREADS}]; yield"))
        elif kind == "jump":
            test = rng.choice(COMMON if in_loop == 2 else VARYING)
            jump = rng.choice(["break", "continue"])
            lines.append((f"if ({test}) {jump};", f"if {test}: {jump}"))
        else:
            stays = common and rng.random() < 0.7
            if kind == "if":
                test = rng.choice(COMMON if stays else VARYING)
                lines.append((f"if ({test}) {{", f"if {test}:"))
                inner = block(rng, depth + 1, stays, in_loop if stays or not common else 0)
            else:
                count = rng.choice(["turns", "g + 1"]) if stays else "x % 3"
                lines.append((f"for (int j = 0; j < {count}; j++) {{", f"for _ in range({count}):"))
                inner = block(rng, depth + 1, stays, 2 if stays else 1)
            lines += [(text, "  " + python) for text, python in inner] + [("}", "")]
    return lines


def case(seed):
    lines = block(random.Random(seed), 0, True, 0)
    text = f"""shared int board[{THREADS + 1}];
        int x = gid.x, i = int(gl_LocalInvocationID.x), g = int(gl_WorkGroupID.x), v = x;
        if (i == 0) for (int j = 0; j <= {THREADS}; j++) board[j] = 0;
        barrier(); {" ".join(text for text, _ in lines)} value_0 = vec4(v + 1);"""
    names = {"turns": TURNS}
    body = "".join(f"  {python}\n" for _, python in lines)
    exec(f"def thread(x, i, g, board):\n  v = x; yield\n{body}  return v", names)
    expected = np.zeros(WIDTH)
    for group, first in enumerate(range(0, WIDTH, THREADS)):
        board, places = [0] * (THREADS + 1), range(first, min(first + THREADS, WIDTH))
        running = {x: names["thread"](x, x - first, group, board) for x in places}
        while running:
            for x, thread in list(running.items()):
                try:
                    next(thread)
                except StopIteration as end:
                    expected[x] = end.value + 1
                    del running[x]
    return text, expected


def check(seed, device):
    text, expected = case(seed)
    shader = fw.Shader(text, parameters={"turns": TURNS}, workgroup=THREADS, device=device)
    np.testing.assert_array_equal(shader(np.zeros((WIDTH, 4), np.float32))[:, 0], expected, text)


@pytest.mark.parametrize("seed", [0, 1, 133])  # PoCL once miscompiled the last.
def test_devices_agree(device, seed):
    check(seed, device)


def test_many_in_the_interpreter():
    for seed in range(3, 40):
        check(seed, "numpy")
