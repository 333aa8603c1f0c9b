"""Models on Hugging Face, named as hf://owner/repo/file or hf://owner/repo@revision/file."""

from __future__ import annotations

import posixpath
from pathlib import Path

from fusewright.core.errors import ModelError
from fusewright.formats import has_external_data


def download(name: str) -> Path:
    parts = name.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{name} must have the form hf://owner/repo/file")
    from huggingface_hub import cached_assets_path, hf_hub_download

    project, _, revision = parts[1].partition("@")
    repo, file = f"{parts[0]}/{project}", parts[2]
    try:
        path = Path(hf_hub_download(repo, file, revision=revision or None))
        if others := _external_files(path):
            # The hub's cache is made of links, which external data may not be.
            folder = cached_assets_path("fusewright", repo, revision or "main")
            for member in (*(posixpath.join(posixpath.dirname(file), x) for x in others), file):
                path = Path(
                    hf_hub_download(repo, member, revision=revision or None, local_dir=folder)
                )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise ModelError(f"cannot fetch {name}: {error}") from error
    return path


def _external_files(path: Path) -> list[str]:
    if path.suffix != ".onnx" or not has_external_data(data := path.read_bytes()):
        return []
    import onnx

    tensors = onnx.load_model_from_string(data).graph.initializer
    found = {entry.value for t in tensors for entry in t.external_data if entry.key == "location"}
    if any(posixpath.isabs(name) or ".." in name or "\\" in name for name in found):
        raise ModelError("its external data lies outside its folder")
    return sorted(found)
