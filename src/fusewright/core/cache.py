"""The disk cache: bytes under a key. It is disposable, so its failures cost only time."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("FUSEWRIGHT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("fusewright")


def key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is absent or damaged."""
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:32], stored[32:]
    return data if hashlib.sha256(data).digest() == checksum else None


def write(key: str, data: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(folder() / key)
