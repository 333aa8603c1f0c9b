"""A `Plan`: what a model runs for given inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusewright.core.program import Dispatch, Program
from fusewright.core.specs import TensorSpec


class HostStep(NamedTuple):
    operator: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """`programs` run in order, with the host steps between them. `numpy` has no kernels.

    `outputs` has the shapes for these inputs. `microseconds` has each kernel's time, if measured.
    """

    device: str
    precision: str
    programs: tuple[Program, ...]
    host_steps: tuple[HostStep, ...]
    outputs: tuple[TensorSpec, ...]
    microseconds: tuple[float, ...] = ()

    @property
    def kernels(self) -> list[Dispatch]:
        """Each has `source`, `operators`, `schedule` and `grid`."""
        return [dispatch for program in self.programs for dispatch in program.dispatches]

    @property
    def weight_bytes(self) -> int:
        buffers = (b for program in self.programs for b in program.buffers if b.data is not None)
        return sum({buffer.digest: int(buffer.nbytes) for buffer in buffers}.values())

    @property
    def scratch_bytes(self) -> int:
        return self._bytes("scratch")

    @property
    def memory_bytes(self) -> int:
        """Weights, scratch, state, inputs and outputs."""
        return self.weight_bytes + self._bytes("scratch", "state", "input", "output")

    def _bytes(self, *roles: str) -> int:
        return sum(int(b.nbytes) for p in self.programs for b in p.buffers if b.role in roles)

    def __repr__(self) -> str:
        return (
            f"Plan({self.device}, {self.precision}: {len(self.kernels)} kernels, "
            f"{len(self.host_steps)} host steps, {self.memory_bytes / 1e6:.1f} MB)"
        )
