"""SmolVLM: a Llama, some of whose tokens are replaced by what a SigLIP encoder makes of a picture's tiles."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from baton.pictures import Tiling
from worker_engine.batch import Chunk
from worker_engine.models.classic import Dialect, Encoder, Layer, Parts
from worker_engine.models.model import TextModel, encoded, run_whole
from worker_engine.models.reader import Reader
from worker_engine.ops.interface import Ops
from worker_engine.ops.step import Step

SIGLIP = Dialect("layer_norm1", "layer_norm2", "mlp.", key_bias=True, activation="gelu_tanh")
TILED_PICTURES = 8
"""How many pictures' tiles are kept, since each is encoded over many steps."""


class SmolVlm(TextModel):
    def __init__(self, tiling: Tiling, weights: Reader, ops: Ops[Any, Any], encoder_ops: Ops[Any, Any]) -> None:
        super().__init__(weights, ops, "model.text_model")
        self._viewer = Viewer(tiling, weights.within("model"), encoder_ops, ops.spec.hidden_size)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        features: list[Tensor] = []
        stretches, rows = [], 0
        for chunk in chunks:
            tokens = chunk.tokens.copy()
            for medium in chunk.job.media(chunk.start, chunk.stop):
                features.append(encoded(chunk.job, medium, chunk.start, chunk.stop, self._viewer))
                first, count = max(0, medium.start - chunk.start), len(features[-1])
                tokens[first : first + count] = range(-1 - rows, -1 - rows - count, -1)
                rows += count
            stretches += chunk._replace(tokens=tokens).stretches
        step = Step.of(stretches, self._ops.sizes.block_size)
        return self._decode(step._replace(features=torch.cat(features)) if features else step)

    def rehearse_encoder(self) -> None:
        self._viewer.see(torch.zeros(side := self._viewer.tiling.tile_pixels, side, 3))


class Viewer:
    """From a tile of a picture to the embeddings of its tokens."""

    def __init__(self, tiling: Tiling, read: Reader, ops: Ops[Any, Any], text_size: int) -> None:
        spec, vision, patch = ops.spec, read.within("vision_model"), tiling.patch_pixels
        parts, merged_size = Parts(vision, ops, SIGLIP), spec.hidden_size * tiling.merged_patches**2
        encoder = Encoder(
            *(parts.linear("embeddings.patch_embedding", spec.hidden_size, 3, patch, patch), 3 * patch**2, None),
            vision("embeddings.position_embedding.weight", spec.max_seq_len, spec.hidden_size),
            [Layer(Parts(vision.within(f"encoder.layers.{index}"), ops, SIGLIP)) for index in range(spec.layers)],
            parts.norm("post_layernorm"),
        )
        projection = ops.matrix(read("connector.modality_projection.proj.weight", text_size, merged_size))
        self.tiling = tiling
        self._tiles = functools.lru_cache(TILED_PICTURES)(tiling.cut)
        self._encode = run_whole(ops, encoder)
        self._project = run_whole(ops, lambda step: ops.linear(ops.features(merged_size, step), projection))

    def __call__(self, file: bytes, part: int) -> Tensor:
        return self.see(torch.from_numpy(self.tiling.normalize(self._tiles(file)[part])))

    def see(self, pixels: Tensor) -> Tensor:
        tiling = self.tiling
        states = self._encode(_squares(pixels, tiling.patch_pixels).permute(0, 3, 1, 2).flatten(1))
        grid = states.unflatten(0, (-1, tiling.tile_pixels // tiling.patch_pixels))
        return self._project(_squares(grid, tiling.merged_patches).flatten(1).clone())


def _squares(grid: Tensor, side: int) -> Tensor:
    """`[height, width, channels]` as `[squares, side, side, channels]`, row by row."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(0, 1)
