"""The workers that an orchestrator knows: which can be used, which can be paired, and what they can hold."""

import asyncio
import time
from typing import NamedTuple

from baton import worker_pb2 as pb
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import Unavailable
from baton.protocol import PROTOCOL_VERSION, fingerprint_mismatch
from orchestrator.hindsight import Hindsight
from orchestrator.link import Link, Member
from orchestrator.metrics import Metrics
from orchestrator.routers import ROUTERS, Fare

MAX_LENDERS = 3
GATHERING_S = 20.0
"""For this long after its start, an orchestrator is not healthy until it has heard from every worker."""


class Capacity(NamedTuple):
    """In tokens, of the smallest worker."""

    prompt: int
    prompt_reason: str
    max_seq_len: int
    pool: int
    block_size: int


class Fleet:
    def __init__(self, config: Config, token: str, tokenizer_digest: str, metrics: Metrics) -> None:
        self.links: dict[str, Link] = {}
        self.hindsight = Hindsight()
        self._config = config
        self._token = token
        self._tokenizer_digest = tokenizer_digest
        self._metrics = metrics
        self._routers = {role: ROUTERS[config.servers(role).router.type]() for role in ROLES}
        self._joined = asyncio.Event()
        self._started_s = time.monotonic()
        self._outage_began_s: float | None = None

    async def enrol(self, member: Member) -> None:
        """Adds a worker, or replaces the one of that name."""
        link, old = Link(member, self._token, self._metrics, self.hindsight, self._check), self.links.get(member.name)
        self.links[member.name] = link
        if old:
            link.hello.CopyFrom(old.hello)  # Its limits stand until the new one states its own.
            await old.close()

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self.links.values()))

    def ready(self, role: RoleName) -> list[Link]:
        return [link for link in self.links.values() if link.state == "ready" and link.role == role]

    def problem(self) -> str:
        """Why the cluster is not healthy; empty if it is."""
        if not self.ready("generation"):
            links = [link for link in self.links.values() if link.role == "generation" and link.problem]
            return "no generation worker is ready" + "".join(f"; {link.name}: {link.problem}" for link in links[:3])
        unheard = [link.name for link in self.links.values() if link.state == "connecting" and not link.hello.role]
        if unheard and time.monotonic() - self._started_s < GATHERING_S:
            return f"{unheard[0]} is still starting"
        return self._mismatch()

    def capacity(self) -> Capacity:
        """Counts lost workers too, since requests wait for their replacements."""
        hellos = [link.hello for link in self.links.values() if link.hello.role and link.state != "refused"]
        generations = [hello for hello in hellos if hello.role == "generation"]
        if not generations or self._mismatch():
            raise Unavailable(self._mismatch() or self.problem())
        tightest = min(hellos, key=_longest_prompt)
        return Capacity(
            prompt=_longest_prompt(tightest),
            prompt_reason=f"max_seq_len is {tightest.max_seq_len} and the KV pool holds {tightest.pool_tokens} tokens",
            max_seq_len=min(hello.max_seq_len for hello in generations),
            pool=min(hello.pool_tokens for hello in generations),
            block_size=generations[0].fingerprint.tokens_per_block,
        )

    @property
    def reuses_blocks(self) -> bool:
        return all(link.hello.reuses_blocks for link in self.links.values() if link.state == "ready")

    def most_held(self, fare: Fare) -> int:
        """The most leading tokens that any worker holds."""
        return max((link.held_tokens(fare.keys) for link in self.links.values()), default=0)

    def lenders(self, fare: Fare, borrower: Link) -> list[pb.Lender]:
        """The peers that hold more than the borrower does, the most first."""
        if not borrower.hello.reuses_blocks:
            return []
        peers = [link for link in self.links.values() if link.hello.fingerprint == borrower.hello.fingerprint]
        lenders = [pb.Lender(address=link.address, tokens=link.held_tokens(fare.keys)) for link in peers]
        own = lenders[peers.index(borrower)].tokens
        return sorted((each for each in lenders if each.tokens > own), key=lambda each: -each.tokens)[:MAX_LENDERS]

    async def truncate(self, cuts: list[pb.Cut]) -> int:
        return sum(await asyncio.gather(*self.start_truncating(cuts)))

    def start_truncating(self, cuts: list[pb.Cut]) -> list[asyncio.Future[int]]:
        return [link.truncate(cuts) for link in self.links.values() if link.state == "ready"]

    async def choose_context(self, fare: Fare, known: int) -> Link | None:
        """None if there is no context worker for it, and a generation worker must prefill."""
        partners = [link.hello.fingerprint for link in await self._generations(None)]
        links = [
            link
            for link in self.ready("context")
            if link.hello.fingerprint in partners and known <= _longest_prompt(link.hello)
        ]
        return self._routers["context"].choose(links, fare) if links else None

    async def choose_generation(self, fare: Fare, partner: Link | None) -> Link:
        return self._routers["generation"].choose(await self._generations(partner), fare)

    async def _generations(self, partner: Link | None) -> list[Link]:
        """Waits for at least one. The deadline is the outage's, so that queued requests do not each wait anew."""

        def usable() -> list[Link]:
            links = self.ready("generation")
            return [link for link in links if not partner or link.hello.fingerprint == partner.hello.fingerprint]

        wait_s = self._config.worker_wait_s
        while not (links := usable()):
            self._outage_began_s = self._outage_began_s or time.monotonic()
            self._joined.clear()
            try:
                await asyncio.wait_for(self._joined.wait(), self._outage_began_s + wait_s - time.monotonic())
            except TimeoutError:
                raise Unavailable(f"waited {wait_s:g} s for a worker: {self.problem()}") from None
        return links

    def _mismatch(self) -> str:
        pairs = [(context, generation) for context in self.ready("context") for generation in self.ready("generation")]
        if not pairs or any(a.hello.fingerprint == b.hello.fingerprint for a, b in pairs):
            return ""
        a, b = pairs[0]
        difference = fingerprint_mismatch(a.hello.fingerprint, b.hello.fingerprint)
        return f"{a.name} and {b.name} cannot be paired: they differ in {difference}"

    def _check(self, link: Link) -> str:
        fingerprint = link.hello.fingerprint
        if fingerprint.protocol_version != PROTOCOL_VERSION:
            return (
                f"its protocol_version is {fingerprint.protocol_version}, and the orchestrator's is {PROTOCOL_VERSION}"
            )
        if fingerprint.tokenizer != self._tokenizer_digest:
            return "its model has another tokenizer than the orchestrator's"
        if link.hello.role != link.role:
            return f"it is a {link.hello.role} worker, but is listed under {link.role}_servers"
        if link.role == "generation":
            self._outage_began_s = None
            self._joined.set()
        return ""


def _longest_prompt(hello: pb.Hello) -> int:
    return min(hello.max_seq_len - 1, hello.pool_tokens)
