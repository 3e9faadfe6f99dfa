"""How SmolVLM sees a picture: scaled, and cut into square tiles. The orchestrator counts them; a worker cuts them."""

import io
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from baton.checkpoint import Checkpoint
from baton.errors import BadRequest

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
MAX_PIXELS = 50_000_000
LONGEST_SCALED_SIDE = 4096


def vision_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints leave out what equals transformers' default."""
    sizes = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    rest = {"image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    return sizes | rest | dict(config["vision_config"])


def open_picture(data: bytes) -> Image.Image:
    """As it is meant to be seen: upright, with 8 bits to a channel, and on white where it is transparent."""
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        ImageOps.exif_transpose(picture, in_place=True)
    except Image.DecompressionBombError:
        raise BadRequest(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadRequest(f"it is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRequest(f"it is damaged: {error}") from None
    if picture.mode.startswith("I"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


@dataclass(frozen=True)
class Tiling:
    tile_pixels: int
    patch_pixels: int
    merged_patches: int
    """A token stands for a square of patches with this many to a side."""
    longest_side: int | None
    """A picture is first scaled to this, up or down."""
    splits: bool
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self | None:
        """None for a model that takes no pictures."""
        if "vision_config" not in checkpoint.config:
            return None
        vision, nested = vision_settings(checkpoint.config), checkpoint.read_json("processor_config.json")
        settings = nested.get("image_processor") or checkpoint.read_json("preprocessor_config.json")
        longest_side = settings.get("size", {}).get("longest_edge", 4 * vision["image_size"])
        return cls(
            tile_pixels=vision["image_size"],
            patch_pixels=vision["patch_size"],
            merged_patches=checkpoint.config.get("scale_factor", 2),
            longest_side=min(longest_side, LONGEST_SCALED_SIDE) if settings.get("do_resize", True) else None,
            splits=settings.get("do_image_splitting", True),
            resample=settings.get("resample", Image.Resampling.LANCZOS),
            mean=tuple(settings.get("image_mean", [0.5] * 3)),
            deviation=tuple(settings.get("image_std", [0.5] * 3)),
        )

    @property
    def tile_tokens(self) -> int:
        return (self.tile_pixels // self.patch_pixels // self.merged_patches) ** 2

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """The columns and rows of close-up tiles. One more tile always follows them, with the whole picture."""
        size, side = self._scaled(size), self.tile_pixels
        if not self.splits or max(size) <= side:
            return 0, 0
        width, height = _with_longest_side(size, math.ceil(max(size) / side) * side)
        return math.ceil(width / side) or 1, math.ceil(height / side) or 1

    def cut(self, data: bytes) -> list[Image.Image]:
        picture, side = open_picture(data), self.tile_pixels
        columns, rows = self.grid(picture.size)
        picture = picture.resize(self._scaled(picture.size), self.resample)
        if columns:
            picture = picture.resize((columns * side, rows * side), self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        return [
            *(picture.crop((x, y, x + side, y + side)) for x, y in corners),
            picture.resize((side, side), self.resample),
        ]

    def normalize(self, tile: Image.Image) -> np.ndarray:
        """`[height, width, 3]`."""
        return (np.asarray(tile) / 255 - self.mean) / self.deviation

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        if not self.longest_side:
            return size
        side = self.longest_side
        width, height = (each if each == side else each + each % 2 or 1 for each in _with_longest_side(size, side))
        return width, height


def _with_longest_side(size: tuple[int, int], side: int) -> tuple[int, int]:
    aspect = size[0] / size[1]
    return (side, int(side / aspect)) if aspect >= 1 else (int(side * aspect), side)
