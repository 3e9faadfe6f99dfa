"""Rotary positions, and how Llama 3 and YaRN stretch them.

Both slow down the dimensions that turn few times within the original context, leave those that turn many times, and
blend between. Llama 3 blends by the number of turns, and YaRN by its logarithm.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from baton.errors import ConfigError


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    original_len: int = 0
    few_turns: float = 1.0
    many_turns: float = 32.0
    whole_dimensions: bool = True
    """Whether YaRN's blend starts and ends at one."""
    amplitude: float = 1.0

    @classmethod
    def from_settings(cls, settings: dict[str, Any], positions: int) -> Self:
        theta, kind = settings["rope_theta"] or cls.theta, settings.get("rope_type") or settings.get("type")
        original_len = settings.get("original_max_position_embeddings") or positions
        if kind in (None, "default"):
            return cls(theta)
        if kind == "llama3":
            return cls(
                theta, kind, settings["factor"], original_len, settings["low_freq_factor"], settings["high_freq_factor"]
            )
        if kind != "yarn":
            raise ConfigError(f"the model's rope type is {kind!r}, which is not implemented; llama3 and yarn are")
        factor = settings.get("factor") or positions / original_len
        gain, own, shared = math.log(max(factor, 1)) / 10, settings.get("mscale"), settings.get("mscale_all_dim")
        amplitude = settings.get("attention_factor") or (
            (1 + gain * own) / (1 + gain * shared) if own and shared else 1 + gain
        )
        turns = settings.get("beta_slow") or cls.few_turns, settings.get("beta_fast") or cls.many_turns
        return cls(theta, kind, factor, original_len, *turns, settings.get("truncate", True), amplitude)

    @property
    def reach(self) -> int:
        """Models that leave YaRN for users to switch on keep their old `max_position_embeddings`."""
        return int(self.factor * self.original_len) if self.kind == "yarn" else 0

    def slowdowns(self, head_dim: int) -> list[float]:
        """What each pair of dimensions has its frequency multiplied by."""
        pairs = range(head_dim // 2)
        if self.kind == "llama3":
            turns = (self.original_len / math.tau / self.theta ** (2 * pair / head_dim) for pair in pairs)
            shares = [(self.many_turns - each) / (self.many_turns - self.few_turns) for each in turns]
        elif self.kind == "yarn":
            low, high = (
                head_dim / 2 * math.log(self.original_len / math.tau / turns, self.theta)
                for turns in (self.many_turns, self.few_turns)
            )
            low, high = (math.floor(low), math.ceil(high)) if self.whole_dimensions else (low, high)
            low, high = max(low, 0), min(high, head_dim - 1)
            shares = [(pair - low) / (high - low or 1e-3) for pair in pairs]
        else:
            shares = [0] * len(pairs)
        return [1 + min(max(share, 0), 1) * (1 / self.factor - 1) for share in shares]
