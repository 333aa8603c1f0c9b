from support.onnx_fuzz import attempt


def test_mutated_models_run_or_raise_our_error():
    ran = sum(attempt(seed) is not None for seed in range(1500))
    assert 200 < ran < 1300
