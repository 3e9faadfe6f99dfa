"""Reads a trace: Mooncake's JSON lines, or Azure's CSV."""

import csv
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from baton.errors import BatonError

MOONCAKE_BLOCK_TOKENS = 512
MAX_TOKENS = 10_000_000
AZURE_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"

Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS), BeforeValidator(lambda cell: float(str(cell)))]
"""A spreadsheet may write 374 as 3.74E+02."""


class Arrival(NamedTuple):
    at_s: float
    blocks: list[tuple[int, int]]
    """Its prompt, as stretches that each have a name and so many tokens. Equal names mean equal text."""
    output_tokens: int


class MooncakeRow(BaseModel):
    timestamp: FiniteFloat
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]

    def arrival(self) -> Arrival:
        starts = range(0, max(1, self.input_length), MOONCAKE_BLOCK_TOKENS)
        if len(self.hash_ids) < len(starts):
            raise ValueError(f"hash_ids has {len(self.hash_ids)} ids, and input_length needs {len(starts)}")
        sizes = (min(MOONCAKE_BLOCK_TOKENS, self.input_length - start) for start in starts)
        return Arrival(self.timestamp / 1000, list(zip(self.hash_ids, sizes, strict=False)), self.output_length)


class AzureRow(BaseModel):
    TIMESTAMP: datetime
    ContextTokens: Tokens
    GeneratedTokens: Tokens

    def arrival(self, name: int) -> Arrival:
        return Arrival(self.TIMESTAMP.timestamp(), [(name, self.ContextTokens)], self.GeneratedTokens)


def read_trace(path: Path, limit: int) -> list[Arrival]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(" ,;\t\n"))
            arrivals = list(islice(_arrivals(path, lines), limit))
    except (OSError, UnicodeError) as error:
        raise BatonError(f"cannot read the trace {path}: {error}") from None
    if not arrivals:
        raise BatonError(f"{path} holds no requests")
    return arrivals


def _arrivals(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Arrival]:
    if not (first := next(lines, None)):
        return
    number, line = first
    try:
        if line.lstrip().startswith("{"):
            for number, line in chain([first], lines):  # noqa: B007
                yield MooncakeRow.model_validate_json(line).arrival()
            return
        delimiter, places = max(",;\t", key=line.count), _find_columns(line)
        for index, (number, line) in enumerate(lines):  # noqa: B007
            cells = dict(enumerate(*csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            yield AzureRow.model_validate({name: cells.get(at, "").strip() for name, at in places}).arrival(index)
    except ValidationError as error:
        problem = error.errors()[0]
        said = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise BatonError(f"{path}, line {number}: {said}") from None
    except (ValueError, csv.Error) as error:
        raise BatonError(f"{path}, line {number}: {error}") from None


def _find_columns(header: str) -> list[tuple[str, int]]:
    names = [re.sub("[^a-z]", "", name) for name in re.split("[,;\t]", header.lower())]
    if missing := [name for name in AZURE_COLUMNS if name.lower() not in names]:
        raise ValueError(f"it is neither Mooncake's JSON object nor Azure's header, since it lacks {missing[0]}")
    return [(name, names.index(name.lower())) for name in AZURE_COLUMNS]
