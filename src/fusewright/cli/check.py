"""`fusewright check`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from fusewright.cli import options
from fusewright.cli.inputs import Inputs, ModelFile
from fusewright.cli.peers import PeerError, peer_for
from fusewright.cli.terminal import note, plain, say, table, working
from fusewright.core.accuracy import MODEL_TOLERANCE, relative_error
from fusewright.core.dtypes import HostArray
from fusewright.core.errors import InputError
from fusewright.model import Model

if TYPE_CHECKING:
    from fusewright.graph.network import Network, Operator

# The contents of the named tensors; with no names, the model's outputs.
Probe = Callable[[Sequence[str]], list[HostArray]]

_NEGLIGIBLE = 5e-7


def check(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    device: options.DeviceOption = "auto",
    precision: options.PrecisionOption = options.Precision.fp32,
    shape: options.ShapeOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Relative L2 error allowed. Default: 1e-3, or 2e-2 at fp16."),
    ] = None,
    tune: options.TuneOption = False,
) -> None:
    """Compare a device with NumPy, and with LiteRT or ONNX Runtime if installed.

    On a mismatch, name the first operator that diverges, and exit with 1.
    """
    file = ModelFile.named(model)
    if file.path.is_dir():
        raise InputError(f"{model} is a folder: check needs the model file itself")
    limit = MODEL_TOLERANCE[precision] if tolerance is None else tolerance
    with file.load(device, precision, tune=tune) as tested:
        arrays = Inputs(file, tested, inputs, shape).arrays()
        ours = _probe(tested, arrays)
        with working("Compiling"):
            results = ours(())
        references: dict[str, Probe] = {}
        peer = peer_for(file.path, tested.inputs, reference=True)
        if tested.device != "numpy":
            references["numpy"] = _probe(file.load("numpy", "fp32"), arrays)
        if peer and peer.installed:
            references[peer.name] = lambda names: peer.open(names)(arrays)
        elif peer:
            note(f"`pip install {peer.package}` adds {peer.name} as an independent reference")

        rows = []
        mismatches: dict[str, str] = {}
        for name, reference in references.items():
            try:
                with working(f"Running {name}"):
                    expected = reference(())
            except PeerError as error:
                note(f"{name} cannot run this model: {error}", "yellow")
                continue
            for spec, result, wanted in zip(tested.outputs, results, expected, strict=True):
                gap = relative_error(result, np.asarray(wanted))
                verdict = plain("ok", "green") if gap <= limit else plain("MISMATCH", "red")
                if gap > limit and name != "numpy" and _is_rounding(result, wanted):
                    verdict = plain(f"ok: no value is off by more than {_NEGLIGIBLE:g}", "green")
                elif gap > limit:
                    mismatches.setdefault(name, spec.name)
                rows.append([spec.name, name, f"{gap:.1e}" if gap else "exact", verdict])
        if not rows:
            raise InputError("there is nothing to compare with: choose a device other than numpy")
        table(["output", "reference", ">relative error", ""], rows)
        if not mismatches:
            say(f"\n{tested.device} at {precision} matches, within {limit:g}", "green")
            return
        for name, output in mismatches.items():
            _name_culprit(tested.source.network(), ours, references[name], name, output, limit)
        if "numpy" not in mismatches:
            note("A model that quantises activations while it runs needs a larger --tolerance.")
    raise typer.Exit(1)


def _is_rounding(result: HostArray, wanted: HostArray) -> bool:
    """The peers' fast sigmoids have a small absolute error, which is large beside scores near 0."""
    return result.shape == wanted.shape and np.allclose(result, wanted, 0, _NEGLIGIBLE)


def _probe(model: Model, arrays: Sequence[HostArray]) -> Probe:
    def probe(names: Sequence[str]) -> list[HostArray]:
        model.reset()
        if not names:
            return model.run(arrays)
        with model.with_outputs(names) as part:
            return part.run(arrays)

    return probe


def _name_culprit(
    network: Network, ours: Probe, reference: Probe, name: str, output: str, limit: float
) -> None:
    @cache
    def error(tensor: str) -> float:
        return relative_error(ours([tensor])[0], np.asarray(reference([tensor])[0]))

    try:
        with working(f"Finding where the model leaves {name}"):
            found = first_divergence(network, output, lambda tensor: error(tensor) > limit)
            gap = found and error(found[1])
    except PeerError as failure:
        note(f"{name} cannot show its inner tensors: {failure}", "yellow")
        return
    if found:
        say(f"\nThe first operator to diverge from {name} is {found[0].label}", "red")
        say(f"Its result '{found[1]}' is off by {gap:.1e}, and its inputs are within {limit:g}")


def first_divergence(
    network: Network, output: str, diverges: Callable[[str], bool]
) -> tuple[Operator, str] | None:
    """An operator whose inputs agree and whose result does not, and that result's name.

    It bisects, with one tensor exposed at a time: exposing all would undo the fusion under test.
    """
    makers = {
        name: operator
        for operator in network.operators
        for name in operator.outputs
        if name and name not in network.state
    }
    if output not in makers:
        return None
    right: set[str] = set()
    while True:
        behind = _behind(output, makers)
        suspects = [name for name in makers if name in behind and name not in right]
        operands = [name for name in makers[output].inputs if name in makers]
        # What lies behind a right tensor is presumed right, but the culprit's operands are tried.
        if suspects:
            middle = suspects[len(suspects) // 2]
        elif (middle := next(filter(diverges, operands), "")) == "":
            return makers[output], output
        if diverges(middle):
            output = middle
        else:
            right |= {middle, *_behind(middle, makers)}


def _behind(tensor: str, makers: Mapping[str, Operator]) -> set[str]:
    found: set[str] = set()
    stack = [tensor]
    while stack:
        fresh = {name for name in makers[stack.pop()].inputs if name in makers} - found
        found |= fresh
        stack += fresh
    return found
