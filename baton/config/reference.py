"""Writes the config reference from the schema. Run as a module, it rewrites the tables of the page that it is given."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from baton.config import foreign
from baton.config.reader import SECTIONS, section_in
from baton.config.schema import Config, GenerationServerConfig, ServerConfig

MARK = "<!-- `make docs` writes the rest of this page from baton/config/schema.py. -->\n"
KEYS_HEADER = ["Key", "Default", "Values", "Meaning"]


def with_reference(page: str) -> str:
    top = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS}
    own = {
        name: each
        for name, each in GenerationServerConfig.model_fields.items()
        if name not in ServerConfig.model_fields
    }
    vllm = [[f"`{theirs}`", f"`{ours}`"] for theirs, ours in foreign.VLLM_NAMES.items()]
    vllm += [[f"`{theirs}`", f"None: {advice}"] for theirs, advice in foreign.VLLM_ADVICE.items()]
    tables = {
        "Top level": [KEYS_HEADER, *_rows(top)],
        "`context_servers` and `generation_servers`": [KEYS_HEADER, *_rows(ServerConfig.model_fields)],
        "`generation_servers` only": [KEYS_HEADER, *_rows(own)],
        "From vLLM": [["vLLM's option", "Baton's key"], *vllm],
    }
    return page.partition(MARK)[0] + MARK + "".join(f"\n## {title}\n\n{_table(rows)}" for title, rows in tables.items())


def _rows(fields: dict[str, FieldInfo], prefix: str = "") -> Iterator[list[str]]:
    for name, field in fields.items():
        if section := section_in(field.annotation):
            yield from _rows(section.model_fields, f"{prefix}{name}.")
        else:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            values = ", ".join(f"`{choice}`" for choice in choices)
            yield [f"`{prefix}{name}`", _default(field), values, field.description or ""]


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, [], {}):
        return "none"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default).removesuffix('.0')}`"


def _table(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text()))
