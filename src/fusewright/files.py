"""Writing files and folders whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusewright.core.errors import Error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft's path. If the block ends well, the draft takes the place of `path`."""
    place = path.resolve()
    try:
        if place.exists() and not (place.is_file() or place.is_dir()):
            raise Error(f"cannot write {path}: it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".fusewright-", dir=place.parent) as scratch:
            draft, old = Path(scratch, f"draft{place.suffix}"), Path(scratch, "old")
            yield draft
            if draft.is_dir() and place.is_dir():
                place.rename(old)
            try:
                os.replace(draft, place)
            except BaseException:
                if old.exists():
                    old.rename(place)
                raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
