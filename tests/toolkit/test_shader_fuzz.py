"""Mutated shaders raise `fw.Error`, or else give the same result alone and fused.

For a long run: `python THIS_FILE SECONDS [SEED]`.
"""

import ast
import random
import re
import sys
import time
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright.shader import Object

OPTIONS = {
    "parameters": {
        "gain": 2.0,
        "k": 3,
        "shift": 1,
        "turns": 2,
        "pad": (1, 2),
        "taps": [(1, 2), (3, 4)],
    },
    "objects": {
        **dict.fromkeys(["bias", "w", "a", "weights"], np.ones((3, 4))),
        **dict.fromkeys(["c", "table"], np.ones((2, 2, 3, 4))),
        "b": np.ones((2, 3, 4)),
        "scalars": Object(np.ones(3, np.uint8), lanes=1, normalized=True),
    },
    "shared": {},
}
WRITABLE = {
    "most": Object(np.zeros(3, np.int32), "read_write", lanes=1),
    "kept": Object(np.ones((2, 2, 3, 4)), "write"),
}
MAIN = """MAIN_FUNCTION($0) { int X = GLOBAL_ID_0, Y = GLOBAL_ID_1, S = GLOBAL_ID_2;
    if (X >= args.dst.Width()) return; FLT4 v = args.src.Read(X, Y, S) * args.w.Read(S);
    args.dst.Write(v.x > 0 ? v : v.wzyx * args.gain, X, Y, S); {"""
TARGETS = ["metal", "gles", "webgpu", "opencl", "cuda", "cpu"]
ODDITIES = [
    "0",
    "-1",
    "4294967295u",
    "2147483647",
    "1e39",
    "\n#define ",
    "\0",
    "é",
    "void",
    "()",
    "[]",
    "true",
    "&",
    "*",
]


def shader_for(text, **options):
    objects = OPTIONS["objects"] | {name: it for name, it in WRITABLE.items() if name in text}
    shared = {"row": np.zeros((0, 4))} if "row" in text and "__local" not in text else {}
    return fw.Shader(text, **OPTIONS | {"objects": objects, "shared": shared} | options)


def seeds():
    """The valid shaders among the strings of the neighbouring tests, as tokens."""
    texts = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts |= {node.value, f"vec4 x = value_0; value_0 = {node.value};"}
                texts.add(f"{MAIN} {node.value} }} }}")
    valid = [text for text in sorted(texts) if ";" in text and is_valid(text)]
    return [re.findall(r"[\w.]*\d[\w.]*|\w+|\s+|[-+*/<>=!&|]+|.", text) for text in valid]


def is_valid(text):
    try:
        shader_for(text)
    except fw.Error:
        return False
    return True


def mutated(rng, corpus):
    tokens, donor = list(rng.choice(corpus)), rng.choice(corpus)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, start = rng.randrange(len(tokens) + 1), rng.randrange(len(donor))
        like = [
            t
            for t in donor
            if tokens[at:] and t[0].isalnum() == tokens[at][0].isalnum() and t.strip()
        ]
        new = rng.choice(
            [
                [],
                [rng.choice(ODDITIES)],
                donor[start : start + rng.randrange(30)],
                *[rng.sample(like, min(len(like), 1))] * 4,
            ]
        )
        tokens[at : at + rng.choice([0, 1, 1, 1, 1, 3])] = new
    return "".join(tokens)


def compare(alone, fused, arrays):
    try:
        np.testing.assert_allclose(fused(*arrays), alone, 1e-4, 1e-5)
    except fw.Error as error:
        raise AssertionError("it runs only on its own") from error


def exercise(rng, text):
    """Whether the text was accepted."""
    options = {
        "device": "numpy",
        "inline": rng.random() < 0.5,
        "precision": rng.choice(["F32", "F32", "F32_F16", "F16"]),
        "storage": rng.choice(["buffer"] * 4 + ["texture", "image_buffer"]),
    }
    try:
        shader = shader_for(text, **options)
        shader.source(rng.choice(TARGETS))
        count = sum(slot.name.startswith(("input", "src")) for slot in shader.bindings("cpu"))
        if not re.search(r"\b(for|while)\b", text):  # The loop may have become endless.
            shape = rng.choice([(1, 2, 3, 4), (2, 2, 3, 5), (3, 1), (2, 1, 10)])
            arrays = np.random.default_rng(0).standard_normal((count, *shape), np.float32)
            alone = shader(*arrays)
            if not any(name in text for name in WRITABLE):
                compare(alone, fw.fuse(shader, "numpy"), arrays)
    except fw.Error:
        return False
    except Exception as error:
        error.add_note(f"{options}\n{text}")
        raise
    return True


def test_mutated_shaders_never_crash():
    rng, corpus = random.Random(0), seeds()
    accepted = sum(exercise(rng, mutated(rng, corpus)) for _ in range(300))
    assert len(corpus) > 30 and 20 < accepted < 280


if __name__ == "__main__":
    import traceback

    rng, corpus, end = random.Random(*sys.argv[2:]), seeds(), time.monotonic() + float(sys.argv[1])
    outcomes, places = [], set()
    while (start := time.monotonic()) < end:
        text = mutated(rng, corpus)
        try:
            outcomes.append(exercise(rng, text))
        except Exception as error:
            if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in places:
                places.add(place)
                traceback.print_exception(error, limit=-2, file=sys.stdout)
        if time.monotonic() - start > 5:
            print("Slow:", text)
    print(f"{len(outcomes)} texts, {sum(outcomes)} accepted, {len(places)} kinds of crash")
    sys.exit(bool(places))
