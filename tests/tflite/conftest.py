import pytest
from support.flatbuffer import File


@pytest.fixture
def graph():
    return File().main
