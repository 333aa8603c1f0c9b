"""What is run: a model file and its inputs, the same in every process."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import architectures

CORPUS = Path(os.environ.get("FUSEWRIGHT_CORPUS", Path(__file__).parent.parent / ".corpus"))

# For the models whose files leave some extents open.
SHAPES = {
    "minilm_l6.onnx": [(1, 128)] * 3,
    "minilm_l6_quant.onnx": [(1, 128)] * 3,
    "ppocr_det.onnx": [(1, 3, 640, 640)],
    "ppocr_rec.onnx": [(1, 3, 48, 320)],
    "basic_pitch_onnx.onnx": [(1, 43844, 1)],
    "silero_vad.onnx": [(1, 576), (2, 1, 128), ()],
}


@dataclass(frozen=True)
class CorpusModel:
    name: str

    def __str__(self) -> str:
        return Path(self.name).stem

    @property
    def path(self) -> Path:
        if not (CORPUS / self.name).exists():
            raise FileNotFoundError(f"{self.name} is not in {CORPUS}: set FUSEWRIGHT_CORPUS")
        return CORPUS / self.name

    def inputs(self, seed: int = 0) -> list[np.ndarray]:
        import fusewright as fw

        specs, rng = fw.load(self.path, device="numpy").inputs, np.random.default_rng(seed)
        shapes = SHAPES.get(self.name) or [
            tuple(n if isinstance(n, int) else 1 for n in spec.shape) for spec in specs
        ]
        return [_input(s.name, shape, s.dtype, rng) for s, shape in zip(specs, shapes, strict=True)]


def _input(
    name: str, shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator
) -> np.ndarray:
    if len(shape) == 4 and 3 in (shape[1], shape[3]):
        pixels = _photo(shape[1:3] if shape[3] == 3 else shape[2:], rng)
        pixels = pixels if shape[3] == 3 else pixels.transpose(2, 0, 1)
        values = pixels / 255 if dtype.kind == "f" else pixels - 128 * (dtype == np.int8)
    elif dtype.kind == "f" or dtype.itemsize == 1:
        values = rng.uniform(-1, 1, shape) * (1 if dtype.kind == "f" else 127)
    elif name == "input_ids":
        values = rng.integers(1000, 30000, shape)
    else:
        values = np.array({"attention_mask": 1, "sr": 16000}.get(name, 0))
    return np.broadcast_to(values, shape).astype(dtype, order="C")


def _photo(size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    from PIL import Image

    pixels = np.asarray(Image.open(CORPUS / "astronaut.png").convert("RGB").resize(size[::-1]))
    return np.clip(pixels + rng.integers(-2, 3, pixels.shape), 0, 255)


@dataclass(frozen=True)
class Exported:
    name: str
    batch: int
    folder: Path

    def __str__(self) -> str:
        return self.name if self.batch == 1 else f"{self.name}, batch {self.batch}"

    @property
    def path(self) -> Path:
        return architectures.exported(self.folder, self.name, self.batch)

    def inputs(self, seed: int = 0) -> list[np.ndarray]:
        return [architectures.example(self.name, self.batch, seed)]


Workload = CorpusModel | Exported
