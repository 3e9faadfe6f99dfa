"""A model's files, from a folder or the Hugging Face hub. Only data is read: no code is ever fetched or run."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.config.schema import Config
from baton.errors import ConfigError

DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "*.jinja",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


class Checkpoint:
    def __init__(self, folder: Path, *, dummy: bool = False) -> None:
        self.folder = folder
        self.dummy = dummy
        self.config = self.read_json("config.json")
        if not self.config:
            raise ConfigError(f"{folder} holds no config.json, so it is not a model")
        self.generation_config = self.read_json("generation_config.json")

    @classmethod
    def fetch(cls, config: Config, *, weights: bool) -> Self:
        """Downloads only what is missing. A cached revision is used without asking the hub whether it has moved."""
        dummy = config.load_format == "dummy" or config.device == "simulated"
        if not config.model:
            raise ConfigError("no model is named; give one on the command line, or set `model` in the config")
        if (folder := Path(config.model).expanduser()).is_dir():
            return cls(folder, dummy=dummy)
        needs_weights = weights and not dummy
        try:
            cached = cls(_snapshot(config, DESCRIPTION_FILES, local_files_only=True), dummy=dummy)
            _ = cached.tokenizer_digest, needs_weights and cached.weight_files()
            return cached
        except ConfigError:
            return cls(_snapshot(config, DESCRIPTION_FILES + WEIGHT_FILES * needs_weights), dummy=dummy)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None

    def weight_files(self) -> list[Path]:
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        paths = [self.folder / name for name in sorted(set(shards)) or ["model.safetensors"]]
        if missing := [path.name for path in paths if not path.exists()]:
            raise ConfigError(f"{self.folder} lacks {missing[0]}; Baton reads weights from safetensors only")
        return paths

    @property
    def vocab_size(self) -> int:
        return int(self.config.get("text_config", self.config)["vocab_size"])

    @property
    def is_whisper(self) -> bool:
        return self.config.get("model_type") == "whisper"

    @property
    def is_gpt_oss(self) -> bool:
        return self.config.get("model_type") == "gpt_oss"

    @cached_property
    def eos_tokens(self) -> list[int]:
        """gpt-oss also stops at a tool call, which not all its checkpoints say."""
        added = json.loads(self.tokenizer_json)["added_tokens"] if self.is_gpt_oss else []
        endings = [token["id"] for token in added if token["content"] in ("<|return|>", "<|call|>")]
        return list(dict.fromkeys(self._stated_eos_tokens() + endings))

    def _stated_eos_tokens(self) -> list[int]:
        """From the first of the model's files that names any."""
        for settings in (self.generation_config, self.config):
            if (tokens := settings.get("eos_token_id")) is not None:
                return [tokens] if isinstance(tokens, int) else list(tokens)
        text = self.special_tokens.get("eos_token")
        token = Tokenizer.from_str(self.tokenizer_json).token_to_id(text) if text else None
        return [] if token is None else [token]

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Their text, by names such as `bos_token`."""
        settings = self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")
        tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
        spelled = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
        return {name: text for name, text in spelled.items() if isinstance(text, str)}

    @cached_property
    def tokenizer_json(self) -> str:
        if (path := self.folder / "tokenizer.json").exists():
            return path.read_text(encoding="utf-8")
        if self.dummy:
            return _stand_in_tokenizer(self.vocab_size).to_str()
        raise ConfigError(f"{self.folder} holds no tokenizer.json")

    @property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256(self.tokenizer_json.encode()).hexdigest()[:16]


def _snapshot(config: Config, patterns: list[str], *, local_files_only: bool = False) -> Path:
    name = str(config.model)
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=config.revision, allow_patterns=patterns, local_files_only=local_files_only
        )
    except hub_errors.GatedRepoError:
        raise ConfigError(f"model {name} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except hub_errors.RevisionNotFoundError:
        raise ConfigError(f"model {name} has no revision {config.revision}") from None
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError):
        raise ConfigError(f"model {name} is neither a folder nor on the hub; a private one needs HF_TOKEN") from None
    except OSError as error:
        raise ConfigError(
            f"model {name} is not a folder, is not cached, and could not be downloaded: {error}"
        ) from None
    return Path(folder)


def _stand_in_tokenizer(vocab_size: int) -> Tokenizer:
    """For dummy weights that come with `config.json` alone: a token for each byte, and the rest spelled as numbers."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())[:vocab_size]
    pieces += [f"<{token}>" for token in range(len(pieces), vocab_size)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
