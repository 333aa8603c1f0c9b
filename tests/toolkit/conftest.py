import numpy as np
import pytest


@pytest.fixture
def random():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)
