"""`fusewright devices`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from fusewright import discovery
from fusewright.cli.terminal import plain, say, table


def devices(
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List what can run here, and why the others cannot."""
    found = discovery.devices()
    if as_json:
        print(json.dumps(list(map(asdict, found)), indent=2))
        return

    def status(device: discovery.DeviceInfo) -> object:
        if not device.available:
            return plain("unavailable", "dim")
        return plain("software", "yellow") if device.software else plain("ready", "green")

    table(["device", "status", "details"], ([d.name, status(d), d.description] for d in found))
    say(f"\nauto chooses {discovery.choose_device().name}")
