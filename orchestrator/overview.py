"""The cluster as its operator sees it, put together from every orchestrator. It holds no prompt or answer."""

import itertools
import os
import socket
from collections import defaultdict
from typing import Any

from baton.errors import NotFound
from orchestrator import metrics
from orchestrator.link import Link
from orchestrator.peers import Peers
from orchestrator.pulls import Pulled
from orchestrator.pulse import Beat, Pulse, quantile_s, total
from orchestrator.relay import Track
from orchestrator.request_log import REMEMBERED_ENTRIES, RequestLog
from orchestrator.text.template import Json

CHART_S = 120
SUMMARY_S = 10
RECENT_REQUESTS = 12


class Overview:
    def __init__(self, track: Track, request_log: RequestLog, peers: Peers) -> None:
        self.pulse = Pulse(track.metrics)
        self.exits: dict[str, str] = {}
        """Why each worker's last process ended, where a supervisor knows."""
        self._track, self._fleet, self._peers = track, track.fleet, peers
        peers.topics = {
            "metrics": lambda _: {"counts": track.metrics.counts(), "sequences": len(track.relays)},
            "itself": lambda _: self._itself(),
            "request": request_log.find,
            "recent": lambda _: request_log.recent(RECENT_REQUESTS),
            "pulse": lambda seconds: self.pulse.latest(int(seconds)),
        }

    async def metrics(self) -> bytes:
        found = await self._peers.ask("metrics")
        levels = [
            metrics.Level(link.name, link.role, link.state, link.load if link.connected else None)
            for link in self._fleet.links.values()
        ]
        counts = {name: each["counts"] for name, each in found.items()}
        sequences = sum(each["sequences"] for each in found.values())
        return metrics.render(counts, levels, sequences, healthy=not self._fleet.problem())

    async def cluster_info(self) -> Json:
        found = (await self._peers.ask("itself")).values()
        pairs: defaultdict[tuple[str, str], Pulled] = defaultdict(Pulled)
        for lender, borrower, pulled in (pull for each in found for pull in each["pulls"]):
            pairs[lender, borrower].add(*pulled)
        return {
            "workers": [self._describe(link) for link in self._fleet.links.values()],
            "orchestrators": [each["process"] for each in found],
            "pairs": [
                {
                    "from": lender,
                    "to": borrower,
                    "transport": pulled.transport,
                    "bytes": pulled.bytes,
                    "bytes_per_s": round(pulled.bytes / pulled.seconds) if pulled.seconds else None,
                }
                for (lender, borrower), pulled in sorted(pairs.items())
            ],
        }

    def slots(self) -> Json:
        def tier(free: int, cached: int, active: int) -> Json:
            return {"free_blocks": free, "cached_blocks": cached, "active_blocks": active}

        workers = [
            {
                "id": link.name,
                "role": link.role,
                "tokens_per_block": link.hello.fingerprint.tokens_per_block,
                "reusable_tokens": len(link.keys) * link.hello.fingerprint.tokens_per_block,
                "device": tier(link.load.free_blocks, link.load.cached_blocks, link.load.active_blocks),
                "host": tier(link.load.host_free_blocks, link.load.host_cached_blocks, link.load.host_active_blocks),
            }
            for link in self._fleet.connected()
        ]
        return {"workers": workers}

    async def request(self, name: str) -> Json:
        if not (entries := list(filter(None, (await self._peers.ask("request", name)).values()))):
            raise NotFound(
                f"no request with the id {name[:200]!r} is known; the last {REMEMBERED_ENTRIES:,} to end are kept"
            )
        return dict(max(entries, key=_arrival_s))

    async def beats(self, seconds: int) -> list[Beat]:
        """The whole cluster's, the newest first."""
        found = await self._peers.ask("pulse", str(seconds))
        return [total(each) for each in itertools.zip_longest(*found.values(), fillvalue=Beat())]

    async def status(self) -> Json:
        """All that the status page and `baton status` show."""
        beats = await self.beats(CHART_S)
        recent = [entry for entries in (await self._peers.ask("recent")).values() for entry in entries]
        return {
            "model": self._track.config.model_names[0],
            "problem": self._fleet.problem() or None,
            **await self.cluster_info(),
            "slots": self.slots()["workers"],
            "now": _figures(beats[:SUMMARY_S]),
            "seconds": [_figures([beat]) for beat in reversed(beats)],
            "requests": sorted(recent, key=_arrival_s, reverse=True)[:RECENT_REQUESTS],
        }

    def _itself(self) -> Json:
        names = {link.address: link.name for link in self._fleet.links.values()}
        return {
            "process": {"id": self._peers.name or "orchestrator-0", "host": socket.gethostname(), "pid": os.getpid()},
            "pulls": [
                (names[address], link.name, (pulled.transport, pulled.bytes, pulled.seconds))
                for link in self._fleet.links.values()
                for address, pulled in link.pulls.by_address.items()
                if address in names
            ],
        }

    def _describe(self, link: Link) -> Json:
        return {
            "id": link.name,
            "role": link.role,
            "host": link.hello.host or None,
            "pid": link.hello.pid or None,
            "state": link.state,
            "problem": link.problem or None,
            "last_exit": self.exits.get(link.name) or link.last_loss or None,
            "address": link.address,
            "incarnation": link.hello.incarnation or None,
            "build": link.standing.build or None,
            "weights_revision": link.weights_revision or None,
            "device": link.hello.device or None,
            "ranks": link.hello.ranks or None,
            "pool_tokens": link.hello.pool_tokens or None,
            "running": link.load.running if link.connected else 0,
            "waiting": link.load.waiting if link.connected else 0,
        }


def _arrival_s(entry: Json) -> Any:
    return entry["arrived_s"]


def _figures(beats: list[Beat]) -> Json:
    summed, seconds = total(beats), len(beats) or 1
    return {
        "prompt_tokens_per_s": summed["prompt"] / seconds,
        "generation_tokens_per_s": summed["generation"] / seconds,
        "ttft_p50_s": quantile_s(summed, "ttft", 0.5),
        "ttft_p90_s": quantile_s(summed, "ttft", 0.9),
        "inter_token_p50_s": quantile_s(summed, "gap", 0.5),
    }
