import sys

import pytest

from fusewright.execution import building


@pytest.fixture
def compiles(monkeypatch):
    """The `fixed` extents of each compile."""
    calls, compile_traced = [], building.compile_traced

    def counting(traced, target, precision, fixed, *rest):
        calls.append(dict(fixed))
        return compile_traced(traced, target, precision, fixed, *rest)

    monkeypatch.setattr(building, "compile_traced", counting)
    return calls


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def python(request):
    """The command that runs a script in a new process, with the tests' stand-in for Metal."""
    tests = request.config.rootpath / "tests"
    setup = f"import sys; sys.path.append({str(tests)!r}); import support.metal as m; m.install()\n"
    return lambda script, device: [
        sys.executable,
        "-c",
        setup * ("metal" in device) + script,
        device,
    ]
