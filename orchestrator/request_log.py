"""An entry for each request: kept a while for `/requests/{id}`, and written to a file if asked. It holds no text."""

import itertools
import logging
import time
from collections import OrderedDict
from logging.handlers import RotatingFileHandler
from pathlib import Path

import orjson

from baton.errors import ConfigError
from orchestrator.answer import Answer
from orchestrator.metrics import Metrics
from orchestrator.text.template import Json

REMEMBERED_ENTRIES = 10_000
FILE_BYTES, OLD_FILES = 100 << 20, 3
STAGES = "queue", "prefill", "hand_off"


class RequestLog:
    def __init__(self, path: Path | None, metrics: Metrics) -> None:
        self._metrics = metrics
        self._entries: OrderedDict[str, Json] = OrderedDict()
        try:
            self._file = RotatingFileHandler(path, "a", FILE_BYTES, OLD_FILES, "utf-8") if path else None
        except OSError as error:
            raise ConfigError(f"cannot write the request_log {path}: {error.strerror}") from None

    def add(self, response_id: str, request_id: str | None, outcome: str, answer: Answer) -> None:
        """A request with several choices or prompts is described by its first."""
        relay = answer.choices[0].relay
        ends_s = {"intake": answer.accepted_s} | {
            stage: relay.ends_s[stage] for stage in STAGES if stage in relay.ends_s
        }
        ends_s["decode" if "prefill" in ends_s else STAGES[len(ends_s) - 1]] = time.monotonic()
        starts_s = [answer.arrived_s, *ends_s.values()]
        entry: Json = {
            "id": response_id,
            "request_id": request_id,
            "arrived_s": round(relay.record.arrived_s, 3),
            "outcome": outcome,
            "workers": relay.workers,
            "resumes": relay.resumes,
            "stages_s": {
                stage: round(ends_s[stage] - start_s, 6) for stage, start_s in zip(ends_s, starts_s, strict=False)
            },
            **answer.usage._asdict(),
            "materialization": vars(answer.materializations[0]),
        }
        if outcome == "success":
            for stage, seconds in entry["stages_s"].items():
                self._metrics.stages.labels(stage).observe(seconds)
        for name in filter(None, [request_id, response_id]):
            self._entries.pop(name, None)
            self._entries[name] = entry
        while len(self._entries) > REMEMBERED_ENTRIES:
            self._entries.popitem(last=False)
        if self._file:
            self._file.handle(logging.makeLogRecord({"msg": orjson.dumps(entry).decode()}))

    def find(self, name: str) -> Json | None:
        return self._entries.get(name)

    def recent(self, count: int) -> list[Json]:
        """The last to end, the newest first."""
        entries = (entry for name, entry in reversed(self._entries.items()) if name == entry["id"])
        return list(itertools.islice(entries, count))

    def close(self) -> None:
        if self._file:
            self._file.close()
