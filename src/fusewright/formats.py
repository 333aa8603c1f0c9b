"""Telling model files apart by their content, and naming the files that are mistaken for them."""

from __future__ import annotations

import io
import re
from typing import Literal

from fusewright.core.errors import ModelError

_CONVERT = "convert it to .onnx or .tflite"
_UNPACK = "an archive: unpack it and load the model inside"

_MISTAKES = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the model: run `git lfs pull`"),
    (rb"/annex/objects/|[./]*\.git/annex/", "a git-annex pointer: run `git annex get`"),
    (
        rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|\?xml|!--)",
        "a web page, not a model: download the raw file, or name it as hf://owner/repo/file",
    ),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", _UNPACK),
    (rb"\x89HDF", f"a Keras HDF5 file: {_CONVERT}"),
    (rb"GGUF", f"a GGUF file: {_CONVERT}"),
    (rb"\x80[\x02-\x05]", f"a Python pickle, such as a PyTorch checkpoint: {_CONVERT}"),
    (rb".{4}\0{4}\{\"", f"a safetensors file, which has weights but no graph: {_CONVERT}"),
    (rb".{4}ORTM", "in ONNX Runtime's own .ort format: load the .onnx file that it came from"),
    (rb"LITERTLM", "a LiteRT-LM bundle: load the .tflite files that it was built from"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|\x93NUMPY", "an image, a sound or an array, not a model"),
    (rb"[\t\n\r -~]{300}|[\t\n\r -~]*\Z", "a text file, not a model"),
)


def identify(data: bytes, name: str) -> Literal["tflite", "onnx"]:
    if data[4:8] == b"TFL3":
        return "tflite"
    if not data:
        raise ModelError(f"{name} is empty: its download or copy may have failed")
    if b"PK\x03\x04" in data[:8]:  # MediaPipe pads the start of its bundles.
        raise ModelError(f"{name} is {_archive(data)}")
    # ONNX has no magic number, but begins with its `ir_version` field.
    if data[:1] == b"\x08" and data[2:3] != b"\0":
        return "onnx"
    for pattern, cause in _MISTAKES:
        if re.match(pattern, data[:300], re.DOTALL):
            raise ModelError(f"{name} is {cause}")
    if data[:1] in (b"\x12", b"\x1a", b"\x3a", b"\x42"):  # Another of ONNX's fields comes first.
        return "onnx"
    raise ModelError(f"{name} is neither a .tflite nor an .onnx model; it may be damaged")


def has_external_data(onnx: bytes) -> bool:
    """Looks for protobuf's spelling of the key that points a tensor at another file."""
    return b"\n\x08location" in onnx


def _archive(data: bytes) -> str:
    import zipfile

    try:
        members = zipfile.ZipFile(io.BytesIO(data)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "a damaged zip archive, not a model"
    if models := [member for member in members if member.endswith((".tflite", ".onnx", ".task"))]:
        listed = ", ".join(map(repr, models[:8]))
        return f"a zip or .task bundle: unzip it and load one of the models inside, {listed}"
    if any(member.endswith("data.pkl") for member in members):
        return f"a PyTorch checkpoint: {_CONVERT}"
    return f"a zip archive with no .tflite or .onnx model inside: {_CONVERT}"
