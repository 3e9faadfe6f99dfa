"""From a YAML file to a `Config`. Every refusal names the line, the key and the likely fix."""

import difflib
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from baton.config import foreign
from baton.config.schema import Config, GenerationServerConfig, Section, ServerConfig
from baton.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
SECTIONS: dict[str, type[Section]] = {"context_servers": ServerConfig, "generation_servers": GenerationServerConfig}
FRACTION = "free_gpu_memory_fraction"
PASTING_FAULTS = {
    b"\n\t": "indent with spaces, not tabs",
    b"```": "remove the Markdown fence",
    "\N{NO-BREAK SPACE}".encode(): "the file has no-break spaces, which YAML does not take for spaces",
}

Keys = tuple[Any, ...]


def read_config(path: Path | None, **overrides: Any) -> tuple[Config, list[str]]:
    """The config, and notes on keys that have no effect. Overrides that are not None replace top-level keys."""
    reader = _Reader(path)
    given = {key: value for key, value in overrides.items() if value is not None}
    keys = reader.sift(reader.parse() | given, Config, ())
    defaults = {key: keys.pop(key) for key in GenerationServerConfig.model_fields if key in keys}
    for name, section in SECTIONS.items():
        inherited = {key: value for key, value in defaults.items() if key in section.model_fields}
        keys[name] = overlay(inherited, keys.get(name, {}))
    try:
        return Config.model_validate(keys), reader.notes()
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        value = "" if isinstance(first["input"], dict) else f" (found {reprlib.repr(first['input'])})"
        raise reader.refusal(first["loc"], message + value) from None


def overlay(defaults: Any, own: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(own, dict):
        return defaults | {key: overlay(defaults.get(key), value) for key, value in own.items()}
    return own


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, where YAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"{key.value} is already set on line {lines[key.value]}; keep one of the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Keeps only the pair that wins, or merges of merges would grow exponentially."""
        super().flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._root: yaml.Node | None = None
        self._no_effect: dict[str, None] = {}
        self._backends: dict[str, None] = {}

    def parse(self) -> dict[Any, Any]:
        if self._path is None:
            return {}
        try:
            with self._path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ConfigError(f"{self._path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a config")
            loader = _Loader(data)
            self._root = loader.get_single_node()
            keys = self._root and loader.construct_document(self._root)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = "".join(f"; {fix}" for culprit, fix in PASTING_FAULTS.items() if culprit in data)
            raise ConfigError(f"{self._path}{line}: {error.problem}{hint}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise ConfigError(f"{self._path} is not readable as UTF-8 YAML: {error}") from None
        if not isinstance(keys or {}, dict):
            raise ConfigError(f"{self._path} should hold `key: value` lines, such as `model: NAME`")
        return keys or {}

    def sift(self, keys: dict[Any, Any], section: type[Section], place: Keys) -> dict[str, Any]:
        """Keeps Baton's keys, and notes or refuses the others. A key with no value counts as absent."""
        fields = section.model_fields | (GenerationServerConfig.model_fields if section is Config else {})
        holds_servers = section is Config or issubclass(section, ServerConfig)
        kept: dict[str, Any] = {}
        for key, value in keys.items():
            if key == "backend" and not holds_servers and str(value).upper() in foreign.OTHER_BACKENDS:
                self._backends[value.upper()] = None
                kept[key] = "DEFAULT"
            elif key in fields:
                inner = section_in(fields[key].annotation)
                if value is not None:
                    kept[key] = self.sift(value, inner, (*place, key)) if inner and isinstance(value, dict) else value
            elif key in foreign.NO_EFFECT.get("" if holds_servers else place[-1], ()):
                self._no_effect[key] = None
            elif key in foreign.ONLY_VALUE:
                if value is not None and str(value).lower() != str(only := foreign.ONLY_VALUE[key]).lower():
                    fix = "remove it" if only is None else f"set it to {str(only).lower()} or remove it"
                    raise self.refusal((*place, key), f"is not supported; {fix}")
            elif not (key == FRACTION and holds_servers):
                raise self.refusal((*place, key), _explain_unknown(str(key), list(fields)))
        if holds_servers and keys.get(FRACTION) is not None:
            return overlay({"kv_cache_config": {FRACTION: keys[FRACTION]}}, kept)
        return kept

    def notes(self) -> list[str]:
        notes = [
            f"transfer backend {backend} means DEFAULT: shared memory, CUDA IPC or TCP" for backend in self._backends
        ]
        if self._no_effect:
            notes.append(f"these keys tune another engine and have no effect: {', '.join(self._no_effect)}")
        return notes

    def refusal(self, keys: Keys, problem: str) -> ConfigError:
        # A section's key may have been written at the top level, and the fraction outside kv_cache_config.
        spellings = [keys, keys[1:], keys[:1] + keys[2:], keys[2:]] if keys and keys[0] in SECTIONS else [keys]
        written = next((keys for keys in spellings if keys and len(list(self._lines(keys))) == len(keys)), keys)
        lines = list(self._lines(written))
        where = [f"{self._path}, line {lines[-1]}"] if lines else [str(self._path)] * (self._path is not None)
        return ConfigError(": ".join([*where, *filter(None, [".".join(map(str, written))]), problem]))

    def _lines(self, keys: Keys) -> Iterator[int]:
        """The line of each key on the way down, for as far as the file has them."""
        node = self._root
        for key in keys:
            pairs = node.value if isinstance(node, yaml.MappingNode) else []
            if not (found := [pair for pair in pairs if pair[0].value == str(key)]):
                return
            name, node = found[-1]
            yield name.start_mark.line + 1


def section_in(annotation: Any) -> type[Section] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _explain_unknown(key: str, known: list[str]) -> str:
    name = key.lstrip("-").replace("-", "_").lower()
    if name in foreign.VLLM_NAMES:
        return f"is vLLM's name; Baton's is {foreign.VLLM_NAMES[name]}"
    if name in foreign.VLLM_ADVICE:
        return f"is vLLM's option; remove it, as {foreign.VLLM_ADVICE[name]}"
    if name in known:
        return f"is spelled {name} here"
    if name in Config.model_fields:
        return "belongs at the top level only"
    for parent, field in GenerationServerConfig.model_fields.items():
        if name == parent:
            return "belongs under generation_servers" if "urls" in known else "belongs directly under a server section"
        if (inner := section_in(field.annotation)) and name in inner.model_fields:
            return f"belongs under {parent}"
    return f"is not a known key; did you mean {difflib.get_close_matches(name, known, n=1, cutoff=0)[0]}?"
