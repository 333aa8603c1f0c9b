"""`fusewright tune`."""

import time
from functools import partial
from statistics import median

from fusewright.cli import options
from fusewright.cli.bench import time_calls
from fusewright.cli.inputs import Inputs, ModelFile
from fusewright.cli.terminal import say, table, working
from fusewright.core.errors import InputError

_ROUNDS, _ROUND_SECONDS = 5, 0.05


def tune(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = options.Precision.fp32,
    shape: options.ShapeOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Time candidate kernels on a device, and cache the fastest for --tune and tune=True.

    After Ctrl-C, running it again goes on from where it stopped.
    """
    file = ModelFile.named(model)
    if file.path.is_dir():
        raise InputError(f"{model} is a folder: tune needs the model file itself")
    with file.load(device, precision, threads=threads) as default:
        arrays = Inputs(file, default, inputs, shape).arrays()
        with working("Compiling"):
            default.run(arrays)
        if default.device == "numpy":
            raise InputError("the numpy device has no kernels to tune")
        with file.load(default.device, precision, threads=threads, tune=True) as tuned:
            start = time.perf_counter()
            with working(f"Tuning for {tuned.device}"):
                tuned.run(arrays)
            seconds = time.perf_counter() - start
            models = {"default": default, "tuned": tuned}
            times: dict[str, list[float]] = {name: [] for name in models}
            for name in [*models] * _ROUNDS:
                times[name] += time_calls(partial(models[name].run, arrays), _ROUND_SECONDS)
            table(
                ["", ">kernels", ">ms, host to host"],
                (
                    [name, len(loaded.plan(*arrays).kernels), f"{median(times[name]) * 1e3:.3f}"]
                    for name, loaded in models.items()
                ),
            )
    say(f"\nTuned for {tuned.device} in {seconds:.1f} s. Pass --tune, or tune=True, to use it.")
