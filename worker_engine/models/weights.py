"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import hashlib
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from baton.errors import ConfigError

SAMPLES_PER_TENSOR = 256


class Reader(Protocol):
    def __call__(self, name: str, *shape: int) -> torch.Tensor: ...


def within(read: Reader, prefix: str) -> Reader:
    return lambda name, *shape: read(f"{prefix}.{name}", *shape)


class Weights(Reader, Protocol):
    revision: str
    """Tells these weights from others of the same shape, on any host."""
    origin: str
    """Tells them exactly, on this host."""


class StoredWeights:
    def __init__(self, paths: list[Path]) -> None:
        self._files = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read the weights in {path}: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))
        self.origin = repr([(path.resolve(), path.stat().st_mtime_ns) for path in paths])
        self.revision = self._digest()

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def _digest(self) -> str:
        """Samples every tensor evenly: training moves nearly all values, and reading them all would take minutes."""
        digest = hashlib.sha256()
        for name, file in sorted(self._files.items()):
            values = file.get_tensor(name).flatten()
            digest.update(values[:: len(values) // SAMPLES_PER_TENSOR + 1].float().numpy().tobytes())
        return digest.hexdigest()[:16]


class DummyWeights:
    """Random, and the same in every process: each tensor is seeded by its name."""

    revision = origin = "dummy"

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return 1 + 0.1 * noise if "norm" in name and name.endswith("weight") else noise.mul_(shape[-1] ** -0.5)
