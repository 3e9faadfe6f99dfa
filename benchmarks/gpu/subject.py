"""The model and the loads."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from baton.checkpoint import Checkpoint

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}
TINY = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
SHAPES = QWEN3_8B if ON_GPU else QWEN3_8B | TINY | {"num_attention_heads": 4, "num_key_value_heads": 2}
SHRINK = 1 if ON_GPU else 16


class Load(NamedTuple):
    users: int
    tokens_in: int
    tokens_out: int

    def figure(self, ttft_s: float, total_s: float) -> float:
        """Tokens a second for many users. For one, the milliseconds to its only token, or between its tokens."""
        if self.users > 1:
            return self.users * self.tokens_out / total_s
        return 1e3 * (ttft_s if self.tokens_out == 1 else (total_s - ttft_s) / (self.tokens_out - 1))


class Row(NamedTuple):
    name: str
    load: Load
    goal: float
    quantization: str | None = None


ROWS = [
    Row("1 user, ms per token", Load(1, 128, 256 // SHRINK), 6.0),
    Row("64 users, tokens/s", Load(64 // SHRINK, 128, 1024 // SHRINK), 7500),
    Row("256 users, tokens/s", Load(256 // SHRINK, 128, 1024 // SHRINK), 15_500),
    Row("TTFT at 8,192 tokens, ms", Load(1, 8192 // SHRINK, 1), 225),
    Row("1 user, FP8 weights, ms per token", Load(1, 128, 256 // SHRINK), 3.6, "fp8"),
]


def describe_model(folder: Path) -> None:
    """A token is a byte, and the template adds none, so prompts have the lengths that are asked for."""
    (folder / "config.json").write_text(json.dumps(SHAPES))
    (folder / "tokenizer.json").write_text(Checkpoint(folder, dummy=True).tokenizer_json, encoding="utf-8")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


def write_config(folder: Path, quantization: str | None, **more: object) -> Path:
    settings = {
        "model": str(folder),
        "device": DEVICE.type,
        "load_format": "dummy",
        "quantization": quantization,
        "max_seq_len": 16_384,
        "max_batch_size": 256,
        "speculative_config": {"max_draft_len": 0},
    }
    (path := folder / "baton.yaml").write_text(json.dumps(settings | more))
    return path


def finish() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
