"""Which files a cluster serves. They are settled once, so that every process reads the same, whenever it starts."""

from pathlib import Path

from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config
from baton.errors import ConfigError
from orchestrator.text.template import ChatTemplate
from worker_engine.models.families import read_spec
from worker_engine.parallel.shard import check_parallel_size

PATH_KEYS = "chat_template", "request_log", "ssl_certfile", "ssl_keyfile"


def pinned(config: Config) -> Config:
    """With a commit for a branch, and whole paths. What cannot be served is refused before any weights are fetched."""
    checkpoint = Checkpoint.fetch(config, weights=False)
    for role in ROLES:
        check_parallel_size(read_spec(checkpoint.config), config.servers(role).tensor_parallel_size)
    paths = {key: str(Path(path).expanduser().absolute()) for key in PATH_KEYS if (path := getattr(config, key))}
    files = {"model": str(checkpoint.folder.resolve())} if _is_folder(config) else {"revision": checkpoint.folder.name}
    return config.model_copy(update=paths | files | {"served_model_name": config.model_names})


def successor(config: Config, model: str | None, revision: str | None) -> Config:
    """The same cluster on other weights. Its orchestrators stay, so all that they read of the model must too."""
    if not model and _is_folder(config):
        raise ConfigError(f"{config.model} is a folder, which has no revisions; name another folder")
    new = pinned(config.model_copy(update={"model": model or config.model, "revision": revision or "main"}))
    before, after = _as_orchestrators_see(config), _as_orchestrators_see(new)
    if changed := [part for part in before if before[part] != after[part]]:
        raise ConfigError(f"{describe(new)} has another {' and '.join(changed)}, which takes a new `baton serve`")
    return new


def describe(config: Config) -> str:
    return str(config.model) if _is_folder(config) else f"{config.model} at {config.revision[:12]}"


def _is_folder(config: Config) -> bool:
    return Path(str(config.model)).expanduser().is_dir()


def _as_orchestrators_see(config: Config) -> dict[str, object]:
    checkpoint = Checkpoint.fetch(config, weights=False)
    template = ChatTemplate.load(checkpoint, config.chat_template)
    return {
        "tokenizer": (checkpoint.tokenizer_digest, checkpoint.vocab_size, checkpoint.special_tokens),
        "chat template": template and template.source,
        "end token": checkpoint.eos_tokens,
        "generation_config.json": checkpoint.generation_config | {"transformers_version": None},
        "context length": read_spec(checkpoint.config, config.generation_servers.max_seq_len).max_seq_len,
    }
