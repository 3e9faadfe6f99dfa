"""Runs sequences through a decoder on any ops, cut into steps at random, in a pool of NaN with shuffled blocks."""

import random
from dataclasses import replace

import torch

from worker_engine.batch import Stretch
from worker_engine.models.decoder import Decoder
from worker_engine.models.reader import Reader
from worker_engine.models.spec import DecoderSpec, Experts
from worker_engine.models.weights import DummyWeights
from worker_engine.ops.interface import Sizes
from worker_engine.ops.reference import ReferenceOps
from worker_engine.ops.step import Step

CPU = torch.device("cpu")
BLOCKS = 160
PLAIN = DecoderSpec(
    vocab_size=128, layers=2, hidden_size=64, mlp_size=96, heads=4, kv_heads=2, head_dim=64, max_seq_len=256
)
RAGGED = DecoderSpec(
    vocab_size=101, layers=2, hidden_size=52, mlp_size=75, heads=7, kv_heads=1, head_dim=40, max_seq_len=256
)
RAGGED = replace(RAGGED, qkv_bias=True, output_bias=True, qk_norm=True, tied_embeddings=True)
NARROW = replace(PLAIN, heads=3, kv_heads=3, head_dim=6)
SLIDING = replace(RAGGED, window=21, sliding_layers=(0, 1), experts=Experts(5, 2, 37, (1,), renormalized=False))
GPT_OSS = replace(PLAIN, family="GptOss", sinks=True, window=7, sliding_layers=(0,), stored_as="mxfp4")
GPT_OSS = replace(GPT_OSS, experts=Experts(4, 3, 96, (0, 1), limit=0.7), head_dim=16)
INT8, FP8 = replace(RAGGED, stored_as="int8"), replace(SLIDING, stored_as="fp8")


def sizes_of(dtype=torch.float32, block_size=16, kv_dtype=None):
    return Sizes(dtype, kv_dtype or dtype, block_size, max_batch_size=8, max_num_tokens=256)


class Rounded(DummyWeights):
    def __init__(self, dtype):
        super().__init__(CPU)
        self.dtype = dtype

    def __call__(self, *tensor):
        return super().__call__(*tensor).to(self.dtype)


def load(ops, stored_as=None):
    quantization = None if ops.spec.stored_as == "mxfp4" else ops.spec.stored_as
    model = Decoder(ops.spec, Reader(Rounded(stored_as or ops.sizes.dtype), quantization=quantization), ops)
    ops.use_pool(torch.full([BLOCKS * ops.block_bytes], 0xFF, dtype=torch.uint8, device=ops.device))  # NaN.
    return model


def reference(spec, sizes):
    """Computes in float32, from weights and KV that are rounded as `sizes` says."""
    ops = ReferenceOps(spec, replace(sizes, dtype=torch.float32), CPU)
    return ops.compile(load(ops, sizes.dtype))


def sequences_of(*lengths):
    return [random.Random(length).choices(range(100), k=length) for length in lengths]


def logits_of(forward, sequences, block_size, seed=None, longest_chunk=60):
    """For every position. Without a seed, each sequence runs whole and alone."""
    chance, blocks = random.Random(seed), list(range(BLOCKS))
    chance.shuffle(blocks)
    tables = [[[blocks.pop() for _ in range(0, len(tokens), block_size)] for _ in "ab"] for tokens in sequences]
    rows = [[] for _ in sequences]
    while live := [index for index, tokens in enumerate(sequences) if len(rows[index]) < len(tokens)]:
        chunks, decoding = {}, chance.random() < 0.3
        for index in live[:1] if seed is None else chance.sample(live, chance.randint(1, len(live))):
            start, count = (
                len(rows[index]),
                256 if seed is None else 1 if decoding else chance.randint(1, longest_chunk),
            )
            tokens = sequences[index][start : start + count]
            chunks[index] = Stretch(tokens, start, tables[index], len(tokens))
        logits = forward(Step.of(list(chunks.values()), block_size)).cpu().clone()
        for index, part in zip(chunks, logits.split([chunk.picks for chunk in chunks.values()]), strict=True):
            rows[index] += part
    return torch.stack([row for each in rows for row in each])
