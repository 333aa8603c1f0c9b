"""Well-known architectures with seeded random weights, as PyTorch modules and as ONNX files.

`python -m benchmarks.architectures FOLDER NAME...` exports some, each beside an `.npz` file with an
input, `x`, and PyTorch's float32 result for it, `y`.
"""

from __future__ import annotations

import fcntl
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Architecture:
    library: str
    name: str  # In that library.
    size: int = 224  # An image's side, or a number of tokens.
    options: dict[str, Any] = field(default_factory=dict)


def _bert(layers: int, width: int, tokens: int) -> Architecture:
    options = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return Architecture("transformers", "bert", tokens, options)


KNOWN = {
    "mobilenet_v2": Architecture("torchvision", "mobilenet_v2"),
    "mobilenet_v3_large": Architecture("torchvision", "mobilenet_v3_large"),
    "efficientnet_b0": Architecture("torchvision", "efficientnet_b0"),
    "shufflenet_v2": Architecture("torchvision", "shufflenet_v2_x1_0"),
    "resnet50": Architecture("torchvision", "resnet50"),
    "convnext_tiny": Architecture("torchvision", "convnext_tiny"),
    "vit_b_16": Architecture("torchvision", "vit_b_16"),
    "minilm_l6": _bert(6, 384, 128),
    "bert_base": _bert(12, 768, 128),
}
# Models and sizes that no heuristic was fitted to.
UNSEEN = {
    "resnet18_160": Architecture("timm", "resnet18", 160),
    "regnety_008": Architecture("timm", "regnety_008"),
    "densenet121": Architecture("timm", "densenet121"),
    "mobilenetv4_small_256": Architecture("timm", "mobilenetv4_conv_small", 256),
    "efficientnetv2_b0_192": Architecture("timm", "tf_efficientnetv2_b0", 192),
    "ghostnet_100": Architecture("timm", "ghostnet_100"),
    "mobilevit_xs_256": Architecture("timm", "mobilevit_xs", 256),
    "deit_tiny": Architecture("timm", "deit_tiny_patch16_224"),
    "distilbert_64": Architecture("transformers", "distilbert", 64),
    "electra_small_200": Architecture("transformers", "electra", 200),
}
ARCHITECTURES = KNOWN | UNSEEN


def example(name: str, batch: int, seed: int = 0) -> np.ndarray:
    architecture, rng = ARCHITECTURES[name], np.random.default_rng(seed)
    if architecture.library == "transformers":
        return rng.integers(1000, 30000, (batch, architecture.size))
    # Images differ in their colour and contrast too, or pooling would make them all alike.
    mean, spread = rng.normal(0, 0.5, (batch, 3, 1, 1)), rng.uniform(0.5, 1.5, (batch, 3, 1, 1))
    noise = rng.standard_normal((batch, 3, architecture.size, architecture.size))
    return (mean + spread * noise).astype(np.float32)


def build(name: str) -> Any:
    """A module in evaluation mode, from one tensor to one tensor."""
    import torch

    architecture = ARCHITECTURES[name]
    torch.manual_seed(0)
    if architecture.library == "torchvision":
        import torchvision

        module = torchvision.models.get_model(architecture.name)
    elif architecture.library == "timm":
        import timm

        module = timm.create_model(architecture.name, exportable=True)
    else:
        module = _encoder(architecture)
    with torch.no_grad():
        _rescale(module.eval(), torch.from_numpy(example(name, 8, seed=100)))
    return module.requires_grad_(False)


def _encoder(architecture: Architecture) -> Any:
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.AutoConfig.for_model(architecture.name, **architecture.options)
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, tokens: Any) -> Any:
            return self.model(input_ids=tokens).last_hidden_state

    return Encoder()


def _rescale(module: Any, batch: Any) -> None:
    """Default weights make activations vanish or explode, which would hide wrong results.

    Positive shifts keep most units active: otherwise a random network amplifies rounding errors far
    more than a trained one does.
    """
    import torch
    from torch import nn

    for label, parameter in module.named_parameters():
        if label.endswith(("layer_scale", "gamma")):
            parameter.uniform_(0.1, 0.3)
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    batch_norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in module.modules():
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm):
            layer.weight.uniform_(0.8, 1.2)
    for layer in batch_norms:
        layer.weight.uniform_(0.4, 0.8)
        layer.bias.uniform_(0.2, 0.8)
        layer.momentum = 1.0
        layer.train()
    if batch_norms:
        module(batch)
        for layer in batch_norms:
            torch.maximum(layer.running_var, 0.1 * layer.running_var.mean(), out=layer.running_var)
    module.eval()


def export(name: str, batch: int, path: Path, dynamo: bool = False) -> None:
    import torch

    torch.backends.mha.set_fastpath_enabled(False)  # The tracing exporter lacks it.
    module, x = build(name), example(name, batch)
    np.savez(path.with_suffix(".npz"), x=x, y=module(torch.from_numpy(x)).numpy())
    draft = path.with_suffix(".part")
    torch.onnx.export(
        module, (torch.from_numpy(x),), draft, input_names=["x"], output_names=["y"],
        opset_version=18, dynamo=dynamo, external_data=False, verbose=False,
    )  # fmt: skip
    draft.replace(path)


def _path(folder: Path, name: str, batch: int, dynamo: bool = False) -> Path:
    return folder / f"{name}_b{batch}{'_dynamo' * dynamo}.onnx"


def exported(folder: Path, name: str, batch: int) -> Path:
    """The ONNX file, made once however many ask, and in another process."""
    path = _path(folder, name, batch)
    folder.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [sys.executable, "-m", __name__, str(folder), name, f"--batch={batch}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the export failed: {done.stderr[-600:]}")
    return path


def main(folder: Path, names: list[str], batch: int = 1, dynamo: bool = False) -> None:
    """Export architectures to ONNX, by tracing or with torch.export."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        export(name, batch, _path(folder, name, batch, dynamo), dynamo)


if __name__ == "__main__":
    import typer

    typer.run(main)
