import time

from support.onnx_fuzz import attempt


def test_mutated_models_run_or_raise_our_error(request):
    end = time.monotonic() + request.config.getoption("--fuzz-seconds")
    seed = ran = 0
    while seed < 1500 or time.monotonic() < end:
        ran += attempt(seed) is not None
        seed += 1
    assert 0.1 < ran / seed < 0.9
