"""Where a model's tensors come from: safetensors files, or a seeded generator."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from baton.errors import ConfigError

SAMPLES_PER_TENSOR = 256
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}


class Weights(Protocol):
    revision: str
    """Tells these weights from others of the same shape, on any host."""
    origin: str
    """Tells them exactly, on this host."""

    def __contains__(self, name: str) -> bool: ...

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        """Without a shape, any will do."""


class Place(NamedTuple):
    path: Path
    start: int
    stop: int
    dtype: str
    shape: list[int]


class StoredWeights:
    """Each tensor is mapped by itself, for as long as it is referred to.

    So only the pages that a rank's slice touches are read, and they leave the process's memory again. The library maps
    a whole file for good, or else reads whole tensors.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._places = {name: place for path in paths for name, place in _read_header(path).items()}
        self.origin = repr([(path.resolve(), path.stat().st_mtime_ns) for path in paths])
        self.revision = self._digest()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        if not (place := self._places.get(name)):
            raise ConfigError(f"the checkpoint lacks the tensor {name}")
        if shape and place.shape != list(shape):
            raise ConfigError(f"{name} has shape {place.shape}, but config.json implies {list(shape)}")
        if place.dtype not in DTYPES:
            raise ConfigError(f"{name} is stored as {place.dtype}, which is not implemented")
        mapped = np.memmap(place.path, np.uint8, "c", place.start, place.stop - place.start)
        return torch.from_numpy(mapped).view(DTYPES[place.dtype]).view(place.shape)

    def _digest(self) -> str:
        """Samples each tensor twice: training moves nearly all values, and reading them all would take minutes."""
        digest = hashlib.sha256()
        for _, place in sorted(self._places.items()):
            with place.path.open("rb", buffering=0) as file:
                for start in (place.start, (place.start + place.stop) // 2):
                    file.seek(start)
                    digest.update(file.read(min(4 * SAMPLES_PER_TENSOR, place.stop - start)))
        return digest.hexdigest()[:16]


def _read_header(path: Path) -> dict[str, Place]:
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            places = {}
            for name in list(checked.keys()):
                start, stop = (file.tell() + offset for offset in header[name]["data_offsets"])
                places[name] = Place(path, start, stop, header[name]["dtype"], header[name]["shape"])
            return places
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read the weights in {path}: {error}") from None


class DummyWeights:
    """Random, and the same in every process: each tensor is seeded by its name."""

    revision = origin = "dummy"

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        """Where checkpoints come in several layouts, this has the one that needs no asking."""
        return False

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return 1 + 0.1 * noise if "norm" in name and name.endswith("weight") else noise.mul_(shape[-1] ** -0.5)
