"""Whisper: an encoder of 30 s of sound, and a decoder whose every layer attends to it.

A prompt starts with whole blocks of tokens that stand for the sound, and their KV is the cross attention's. So it is
keyed, cached, lent and shared among beams exactly as any prefix is.
"""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from torch.nn import functional

from worker_engine.batch import Chunk, Stretch
from worker_engine.models.classic import Dialect, Encoder, Layer, Parts
from worker_engine.models.families import Json
from worker_engine.models.mel import LogMel
from worker_engine.models.model import Model, encoded, run_whole
from worker_engine.models.reader import Reader
from worker_engine.ops.interface import Matrix, Ops, Rows
from worker_engine.ops.step import Sight, Step

WHISPER = Dialect("self_attn_layer_norm", "final_layer_norm", "", key_bias=False, activation="gelu")
WINDOW = 3
"""Of both convolutions. The second has a stride of 2."""


class Whisper(Model):
    def __init__(self, config: Json, weights: Reader, ops: Ops[Any, Any], encoder_ops: Ops[Any, Any]) -> None:
        self._ops = ops
        self._source_blocks = -(-ops.spec.source_len // ops.sizes.block_size)
        self.source_tokens = self._source_blocks * ops.sizes.block_size
        self._listener = Listener(config["num_mel_bins"], weights.within("model.encoder"), encoder_ops)
        self._decoder = Decoder(config["max_target_positions"], weights.within("model.decoder"), ops)

    def compile(self) -> None:
        self._store_source = self._ops.compile(self._decoder.store_source)
        self._decode = self._ops.compile_decoder(self._decoder)

    def __call__(self, chunks: Sequence[Chunk]) -> Tensor:
        block_size, source_len = self._ops.sizes.block_size, self._ops.spec.source_len
        stretches, runs = [], []
        for chunk in chunks:
            if chunk.start < source_len:
                self._hear(chunk)
            if (rows := chunk.stop - (first := max(chunk.start, self.source_tokens))) > 0:
                stretches += [
                    Stretch(
                        each.tokens[-rows:],
                        first - self.source_tokens,
                        [each.tables[0][self._source_blocks :]],
                        each.picks,
                    )
                    for each in chunk.stretches
                ]
                # All of a job's beams read its cross-attention blocks together.
                runs.append((rows * (1 + len(chunk.beams)), source_len, chunk.tables[0][: self._source_blocks]))
        if not stretches:
            return torch.empty(0, self._ops.spec.vocab_size)
        return self._decode(Step.of(stretches, block_size)._replace(across=Sight.of(runs)))

    def rehearse_encoder(self) -> None:
        self._listener(b"", 0)

    def _hear(self, chunk: Chunk) -> None:
        states = encoded(chunk.job, chunk.job.record.media[0], chunk.start, chunk.stop, self._listener)
        stretch = Stretch([-1 - row for row in range(len(states))], chunk.start, chunk.tables, 0)
        self._store_source(Step.of([stretch], self._ops.sizes.block_size)._replace(features=states))


class Listener:
    """From a window's samples to the encoder's outputs."""

    def __init__(self, mel_bins: int, read: Reader, ops: Ops[Any, Any]) -> None:
        spec, parts = ops.spec, Parts(read, ops, WHISPER)
        hidden, first = spec.hidden_size, parts.linear("conv1", spec.hidden_size, mel_bins, WINDOW)
        encoder = Encoder(
            *(parts.linear("conv2", hidden, hidden, WINDOW), hidden * WINDOW, "gelu"),
            read("embed_positions.weight", spec.max_seq_len, hidden),
            [Layer(Parts(read.within(f"layers.{index}"), ops, WHISPER)) for index in range(spec.layers)],
            parts.norm("layer_norm"),
        )
        self._log_mel = LogMel(mel_bins, 2 * spec.max_seq_len, ops.device)
        self._convolve = run_whole(ops, lambda step: ops.linear(ops.features(mel_bins * WINDOW, step), first, "gelu"))
        self._encode = run_whole(ops, encoder)

    def __call__(self, sound: bytes, part: int) -> Tensor:
        halves = _windows(self._log_mel(sound), stride=1).chunk(2)  # The ops take half as many rows.
        return self._encode(_windows(torch.cat([self._convolve(half).clone() for half in halves]), stride=2))


def _windows(frames: Tensor, stride: int) -> Tensor:
    """`[frames, channels]` as `[frames / stride, channels * WINDOW]`, which makes a convolution a linear layer."""
    return functional.pad(frames, (0, 0, 1, 1)).unfold(0, WINDOW, stride).flatten(1)


class Decoder(Generic[Rows, Matrix]):
    def __init__(self, positions: int, read: Reader, ops: Ops[Rows, Matrix]) -> None:
        spec = ops.spec
        self.ops = ops
        self.embedding = ops.matrix(read("embed_tokens.weight", spec.vocab_size, spec.hidden_size))
        self.positions = ops.constant(read("embed_positions.weight", positions, spec.hidden_size))
        self.layers = [
            DecoderLayer(Parts(read.within(f"layers.{index}"), ops, WHISPER), index) for index in range(spec.layers)
        ]
        self.norm = Parts(read, ops, WHISPER).norm("layer_norm")

    def store_source(self, step: Step) -> Rows:
        """The step's features are the encoder's outputs."""
        ops = self.ops
        states = ops.features(ops.spec.hidden_size, step)
        for layer in self.layers:
            ops.store(ops.linear(states, layer.cross_kv), layer.kv_layer, step)
        return states

    def __call__(self, step: Step) -> Rows:
        ops = self.ops
        x = ops.add_positions(ops.embed(self.embedding, step), self.positions, step)
        for layer in self.layers:
            x = layer(x, step)
        return ops.linear(ops.layer_norm(ops.pick(x, step), *self.norm), self.embedding)


class DecoderLayer(Layer[Rows, Matrix]):
    def __init__(self, parts: Parts[Rows, Matrix], index: int) -> None:
        super().__init__(parts, index)
        self.cross_norm = parts.norm("encoder_attn_layer_norm")
        self.cross_queries = parts.projections("encoder_attn", "q")
        self.cross_kv = parts.projections("encoder_attn", "k", "v")
        self.cross_output = parts.projections("encoder_attn", "out")

    def __call__(self, x: Rows, step: Step) -> Rows:
        ops, x = self.ops, self.attend(x, step)
        queries = ops.linear(ops.layer_norm(x, *self.cross_norm), self.cross_queries)
        x = ops.add_linear(x, ops.attend(queries, self.kv_layer, step, causal=False), self.cross_output)
        return self.feed_forward(x)
