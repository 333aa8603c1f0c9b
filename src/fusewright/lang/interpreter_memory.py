"""The checking interpreter's memory, which remembers who wrote and who read each element.

Threads run in lock step there, so a race would never show in the numbers. It is found instead from
the record: two threads touch one element, one of them writes, and no barrier lies between.
"""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import I32, DType, HostArray

# In place of a thread's number.
NOBODY, SEVERAL, ATOMICS = -1, -2, -3


class FaultError(Exception):
    """An access broke a rule. `which` marks the offending entries of its positions."""

    def __init__(self, template: str, which: HostArray) -> None:
        self.template, self.which = template, which


class CheckedMemory:
    """Flat bytes. Positions count elements of the accessed dtype; `threads` says whose each is.

    `written` has a flag for each byte, or is None where all are. Memory that is private to a
    thread, or never written, needs no record of races.
    """

    def __init__(self, data: HostArray, written: HostArray | None, races: bool) -> None:
        self.data, self.written, self.races = data, written, races
        self._unit = 4  # Bytes for each entry of the records; it shrinks to the narrowest access.
        self._writers = np.full(-(-data.size // 4) if races else 0, NOBODY, I32)
        self._readers = self._writers.copy()

    def read(self, dtype: DType, positions: HostArray, threads: HostArray) -> HostArray:
        self._check_written(dtype, positions)
        if self.races:
            units, who = self._units(dtype, positions, threads)
            _refuse(_is_other(self._writers[units], who), "reads {}, which another thread writes")
            _record(self._readers, units, who)
        return _typed(self.data, dtype)[positions]

    def write(self, positions: HostArray, values: HostArray, threads: HostArray) -> None:
        bits = values.view(f"u{values.itemsize}")
        cells = _typed(self.data, bits.dtype)
        if not self.races:
            cells[positions] = bits
        else:
            units, who = self._units(values.dtype, positions, threads)
            _refuse(_is_other(self._readers[units], who), "writes {}, which another thread reads")
            # Threads may write one element together if they agree on its value.
            conflict = "writes {}, to which another thread writes a different value"
            rivals = _is_other(self._writers[units], who)
            if rivals.any():
                _refuse(rivals & (cells[positions] != bits)[..., None], conflict)
            cells[positions] = bits
            _refuse((cells[positions] != bits)[..., None], conflict)
            _record(self._writers, units, who)
        self.mark(values.dtype, positions, True)

    def claim_atomically(self, dtype: DType, positions: HostArray, threads: HostArray) -> HostArray:
        """Check atomic updates, and return the elements for the caller to update in place."""
        self._check_written(dtype, positions)
        if self.races:
            units, who = self._units(dtype, positions, threads)
            writers = self._writers[units]
            plain = _is_other(writers, who) & (writers != ATOMICS)
            _refuse(
                plain | _is_other(self._readers[units], who),
                "updates {} atomically, while another thread uses it plainly",
            )
            self._writers[units] = ATOMICS
        return _typed(self.data, dtype)

    def mark(self, dtype: DType, positions: HostArray, written: bool) -> None:
        if self.written is not None:
            flags = _typed(self.written, np.dtype(f"u{dtype.itemsize}"))
            flags[positions] = _all_set(dtype) if written else 0

    def synchronize(self, workgroups: HostArray) -> None:
        """A barrier in the flagged workgroups, each of which owns an equal part of the memory."""
        for record in (self._writers, self._readers):
            record.reshape(len(workgroups), -1)[workgroups] = NOBODY

    def _check_written(self, dtype: DType, positions: HostArray) -> None:
        if self.written is not None:
            flags = _typed(self.written, np.dtype(f"u{dtype.itemsize}"))[positions]
            _refuse((flags != _all_set(dtype))[..., None], "reads {}, which nothing has written")

    def _units(
        self, dtype: DType, positions: HostArray, threads: HostArray
    ) -> tuple[HostArray, HostArray]:
        if dtype.itemsize < self._unit:
            self._writers = self._writers.repeat(self._unit // dtype.itemsize)
            self._readers = self._readers.repeat(self._unit // dtype.itemsize)
            self._unit = dtype.itemsize
        count = dtype.itemsize // self._unit
        units = positions[..., None]
        if count > 1:
            units = units * count + np.arange(count)
        return units, np.broadcast_to(threads[..., None], units.shape)


def _typed(data: HostArray, dtype: DType) -> HostArray:
    return data[: data.size // dtype.itemsize * dtype.itemsize].view(dtype)


def _all_set(dtype: DType) -> int:
    return int.from_bytes(b"\1" * dtype.itemsize)


def _is_other(recorded: HostArray, threads: HostArray) -> HostArray:
    return np.asarray((recorded != NOBODY) & (recorded != threads))


def _record(record: HostArray, units: HostArray, threads: HostArray) -> None:
    earlier = _is_other(record[units], threads)
    record[units] = threads
    record[units[earlier | (record[units] != threads)]] = SEVERAL


def _refuse(wrong: HostArray, template: str) -> None:
    if wrong.any():
        raise FaultError(template, np.asarray(wrong.any(axis=-1)))
