"""The workers that an orchestrator knows: which can be used, which can be paired, and what they can hold.

An answer is pinned to the weights of the first worker that it meets. While weights are rolled out, the last worker with
the old ones finishes those answers, since they have nowhere else to go.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakSet

from baton import worker_pb2 as pb
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import Unavailable
from baton.protocol import PROTOCOL_VERSION, fingerprint_mismatch
from orchestrator.hindsight import Hindsight
from orchestrator.leg import Moved
from orchestrator.link import Link, Member
from orchestrator.metrics import Metrics
from orchestrator.routers import ROUTERS, Fare, Pin

MAX_LENDERS = 3
VACATING_POLL_S = 0.05
GATHERING_S = 20.0
"""For this long after its start, an orchestrator is not healthy until it has heard from every worker."""


class Capacity(NamedTuple):
    """In tokens, of the smallest worker."""

    prompt: int
    prompt_reason: str
    max_seq_len: int
    pool: int
    block_size: int
    longest: int
    """Of one sequence's KV. With sliding windows, it can be more than the pool."""


class Fleet:
    def __init__(self, config: Config, token: str, tokenizer_digest: str, metrics: Metrics) -> None:
        self.links: dict[str, Link] = {}
        self.hindsight = Hindsight()
        self.rolling = False
        """Whether workers are being replaced in turn, so that their weights may differ for a while."""
        self.stopping = False
        self._config = config
        self._token = token
        self._tokenizer_digest = tokenizer_digest
        self._metrics = metrics
        self._routers = {role: ROUTERS[config.servers(role).router.type]() for role in ROLES}
        self._joined = asyncio.Event()
        self._started_s = time.monotonic()
        self._outages_began_s: dict[str, float] = {}  # By the weights that are waited for; "" is any.
        self._pins: WeakSet[Pin] = WeakSet()
        self._given_up: Unavailable | None = None

    async def enrol(self, member: Member) -> None:
        """Adds a worker, or replaces the one of that name."""
        members = {name: link.member for name, link in self.links.items()} | {member.name: member}
        await self.muster(members.values())

    async def muster(self, members: Iterable[Member]) -> None:
        """Makes these the workers. One that is known by its address keeps its link, whatever its name is now."""
        before, self.links = self.links, {}
        unclaimed = {link.address: link for link in before.values()}
        for member in members:
            if not (link := unclaimed.pop(member.address, None)):
                link = Link(member, self._token, self._metrics, self)
                if member.name in before:
                    link.hello.CopyFrom(before[member.name].hello)  # Its limits stand until it states its own.
            link.member = member
            self.links[member.name] = link
        addresses = {link.address for link in self.links.values()}
        for link in self.links.values():
            link.pulls.keep_only(addresses)
        await asyncio.gather(*(link.close() for link in unclaimed.values()))

    def give_up(self, error: Unavailable) -> None:
        """Ends every sequence, under way or waiting, with this error."""
        self._given_up = error
        self._joined.set()
        for link in self.links.values():
            link.interrupt(error)

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self.links.values()))

    def ready(self, role: RoleName) -> list[Link]:
        return [link for link in self.links.values() if link.state == "ready" and link.role == role]

    def connected(self) -> list[Link]:
        """Those that are draining too."""
        return [link for link in self.links.values() if link.connected]

    def problem(self) -> str:
        """Why the cluster is not healthy; empty if it is."""
        if self.stopping:
            return "the server is stopping"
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
            longest=min(hello.longest_tokens for hello in generations),
        )

    @property
    def reuses_blocks(self) -> bool:
        return all(link.hello.reuses_blocks for link in self.links.values() if link.state == "ready")

    def most_held(self, fare: Fare) -> int:
        """The most leading tokens that any worker holds."""
        return max((link.held_tokens(fare.keys) for link in self._with_weights(fare.pin)), default=0)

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
        return [link.truncate(cuts) for link in self.connected()]

    async def choose_context(self, fare: Fare, known: int) -> Link | None:
        """None if there is no context worker for it, and a generation worker must prefill."""
        partners = [link.hello.fingerprint for link in await self._generations(fare.pin, None)]
        links = [
            link
            for link in self.ready("context")
            if link.hello.fingerprint in partners and known <= _longest_prompt(link.hello)
        ]
        return self._choose("context", links, fare) if links else None

    async def choose_generation(self, fare: Fare, partner: Link | None) -> Link:
        return self._choose("generation", await self._generations(fare.pin, partner), fare)

    def admit(self, link: Link) -> str:
        fingerprint = link.hello.fingerprint
        if fingerprint.protocol_version != PROTOCOL_VERSION:
            return (
                f"its protocol_version is {fingerprint.protocol_version}, and the orchestrator's is {PROTOCOL_VERSION}"
            )
        if fingerprint.tokenizer != self._tokenizer_digest:
            return "its model has another tokenizer than the orchestrator's"
        if link.hello.role != link.role:
            return f"it is a {link.hello.role} worker, but is listed under {link.role}_servers"
        if link.role == "generation" and not link.standing.draining:
            for weights in ("", link.weights_revision):
                self._outages_began_s.pop(weights, None)
            self._joined.set()
        return ""

    async def vacate(self, link: Link) -> None:
        weights = link.weights_revision
        while True:
            spare = link.role == "context" or any(each.weights_revision == weights for each in self.ready("generation"))
            if spare:
                link.interrupt(Moved("drained"))
            if not link.legs and (spare or not any(pin.needs(weights) for pin in self._pins)):
                return
            await asyncio.sleep(VACATING_POLL_S)

    def _choose(self, role: RoleName, links: list[Link], fare: Fare) -> Link:
        link = self._routers[role].choose(links, fare)
        fare.pin.weights_revision = link.weights_revision
        self._pins.add(fare.pin)
        return link

    def _with_weights(self, pin: Pin) -> list[Link]:
        return [link for link in self.links.values() if pin.weights_revision in ("", link.weights_revision)]

    async def _generations(self, pin: Pin, partner: Link | None) -> list[Link]:
        """Waits for at least one. The deadline is the outage's, so that queued requests do not each wait anew."""

        def usable(state: str) -> list[Link]:
            links = [link for link in self._with_weights(pin) if link.role == "generation" and link.state == state]
            return [link for link in links if not partner or link.hello.fingerprint == partner.hello.fingerprint]

        wait_s = self._config.worker_wait_s
        while not self._given_up:
            if links := usable("ready") or (usable("draining") if pin.weights_revision else []):
                return links
            began_s = self._outages_began_s.setdefault(pin.weights_revision, time.monotonic())
            self._joined.clear()
            try:
                await asyncio.wait_for(self._joined.wait(), began_s + wait_s - time.monotonic())
            except TimeoutError:
                problem = self.problem() or "none has the weights that this answer began with"
                raise Unavailable(f"waited {wait_s:g} s for a worker: {problem}") from None
        raise self._given_up

    def _mismatch(self) -> str:
        pairs = [(context, generation) for context in self.ready("context") for generation in self.ready("generation")]
        if self.rolling or not pairs or any(a.hello.fingerprint == b.hello.fingerprint for a, b in pairs):
            return ""
        a, b = pairs[0]
        difference = fingerprint_mismatch(a.hello.fingerprint, b.hello.fingerprint)
        return f"{a.name} and {b.name} cannot be paired: they differ in {difference}"


def _longest_prompt(hello: pb.Hello) -> int:
    return min(hello.max_seq_len - 1, hello.longest_tokens)
