"""Software GPU drivers compile slowly, so without --thorough they skip the long tail."""

import pytest

_QUICK_DEVICES = ("numpy", "cpu", "cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "long_tail: runs on the other devices only with --thorough")
    config.addinivalue_line(
        "markers", "gpu_only: a long_tail test that numpy and cpu leave out too"
    )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        device = item.callspec.params["device_name"].partition(":")[0]
        quick = ("cuda",) if item.get_closest_marker("gpu_only") else _QUICK_DEVICES
        return device in quick or config.getoption("--thorough")

    dropped = [i for i in items if i.get_closest_marker("long_tail") and not is_wanted(i)]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def graph():
    from support.flatbuffer import File

    return File().main
