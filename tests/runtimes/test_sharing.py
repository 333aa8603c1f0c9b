"""Compiles are shared, cached and survive failures."""

import threading
import uuid

import pytest

from fusewright.runtimes.sharing import anticipate, compile_all


def test_an_anticipated_source_is_compiled_once():
    identity, compiled, release = uuid.uuid4().hex, [], threading.Event()

    def compile_one(source):
        compiled.append(source)
        if source == "late":
            release.set()
        release.wait(0.5)
        return source.upper().encode()

    anticipate("early", identity, compile_one)
    for _ in range(2):
        binaries = compile_all(["early", "late", "early"], identity, compile_one)
        assert binaries == [b"EARLY", b"LATE", b"EARLY"]
    assert sorted(compiled) == ["early", "late"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failed_compile_is_tried_again(failure):
    identity = uuid.uuid4().hex

    def fail(source):
        raise failure

    with pytest.raises(failure):
        compile_all(["source"], identity, fail)
    assert compile_all(["source"], identity, str.encode) == [b"source"]
