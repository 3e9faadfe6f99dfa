"""Moves, adds and removes workers to hold the latency targets.

Context workers answer for the time to the first token, and generation workers for the gap between tokens. Three rules
keep it from flapping: a change needs several looks that agree, growing is quicker than shrinking, and a role returns to
a size that once proved too small only when its load is well below what it was then.
"""

import asyncio
import logging
import math
from typing import NamedTuple

from baton.config.schema import ROLES, AutoscalingConfig, Config, RoleName
from baton.errors import ApiError
from orchestrator.changes import Changes
from orchestrator.fleet import Fleet
from orchestrator.overview import Overview
from orchestrator.pulse import quantile_s, total

log = logging.getLogger(__name__)

PERCENTILE = 0.9
LOOKS_TO_GROW = 3
LOOKS_TO_SHRINK = 30
HEADROOM = 0.7
"""A role gives up a worker only if, without it, latency and load would be within this share of their limits."""


class Look(NamedTuple):
    """At one role, over one interval."""

    workers: int
    latency_s: float
    tokens_per_s: float


class Step(NamedTuple):
    """With both, one worker changes its role."""

    grow: RoleName | None = None
    shrink: RoleName | None = None


class Policy:
    def __init__(self, config: AutoscalingConfig) -> None:
        self._max_workers = config.max_workers
        self._least = {"context": config.min_context_workers, "generation": config.min_generation_workers}
        self._targets_s = {"context": config.time_to_first_token_s, "generation": config.inter_token_latency_s}
        self._too_much: dict[tuple[RoleName, int], float] = {}  # The load at which so many workers missed the target.
        self._slow = dict.fromkeys(ROLES, 0)  # Looks in a row.
        self._roomy = dict.fromkeys(ROLES, 0)

    def decide(self, looks: dict[RoleName, Look]) -> Step | None:
        for role, look in looks.items():
            self._slow[role] = self._slow[role] + 1 if look.latency_s > self._targets_s[role] else 0
            self._roomy[role] = self._roomy[role] + 1 if self._can_spare(role, look) else 0
            if self._slow[role] >= LOOKS_TO_GROW and look.tokens_per_s:
                self._too_much[role, look.workers] = look.tokens_per_s
        if step := self._step(looks):
            self._slow, self._roomy = dict.fromkeys(ROLES, 0), dict.fromkeys(ROLES, 0)
        return step

    def _step(self, looks: dict[RoleName, Look]) -> Step | None:
        for role in sorted(ROLES, key=lambda role: -looks[role].latency_s / self._targets_s[role]):
            if self._slow[role] >= LOOKS_TO_GROW:
                if donor := next((other for other in ROLES if self._roomy[other] >= LOOKS_TO_GROW), None):
                    return Step(grow=role, shrink=donor)
                if sum(look.workers for look in looks.values()) < self._max_workers:
                    return Step(grow=role)
        return next((Step(shrink=role) for role in ROLES if self._roomy[role] >= LOOKS_TO_SHRINK), None)

    def _can_spare(self, role: RoleName, look: Look) -> bool:
        left = look.workers - 1
        return (
            left >= self._least[role]
            and look.latency_s * look.workers / left < HEADROOM * self._targets_s[role]
            and look.tokens_per_s < HEADROOM * self._too_much.get((role, left), math.inf)
        )


async def autoscale(config: Config, fleet: Fleet, overview: Overview, changes: Changes) -> None:
    """Returns at once unless the config asks for it."""
    if not config.autoscaling:
        return
    policy, interval_s = Policy(config.autoscaling), config.autoscaling.interval_s
    # Roles that were given different hardware keep it: there a move is a drain and a start.
    alike = len({repr((each.resources, each.max_seq_len)) for each in map(config.servers, ROLES)}) == 1
    while True:
        await asyncio.sleep(interval_s)
        beats = await overview.beats(math.ceil(interval_s))
        if fleet.rolling or fleet.problem() or any(link.state != "ready" for link in fleet.links.values()):
            continue  # The figures would tell of the disturbance, and not of the load.
        summed, looks = total(beats), {}
        for role, histogram, tokens in zip(ROLES, ("ttft", "gap"), ("prompt", "generation"), strict=True):
            links = fleet.ready(role)
            # Work that gave no token in the whole interval has taken at least that long.
            unmeasured_s = interval_s * any(link.load.running or link.load.waiting for link in links)
            latency_s = quantile_s(summed, histogram, PERCENTILE) or unmeasured_s
            looks[role] = Look(len(links), latency_s, summed[tokens] / (len(beats) or 1))
        if step := policy.decide(looks):
            figures = (
                f"{looks['context'].latency_s:.3f} s to the first token, {looks['generation'].latency_s:.3f} s gaps"
            )
            try:
                log.info("autoscaler, at %s: %s", figures, await _take(step, fleet, changes, switches=alike))
            except ApiError as error:
                log.warning("autoscaler, at %s: %s", figures, error)


async def _take(step: Step, fleet: Fleet, changes: Changes, *, switches: bool) -> str:
    done = []
    if step.shrink:
        idlest = min(reversed(fleet.ready(step.shrink)), key=lambda link: link.load.running + link.load.waiting)
        if step.grow and switches:
            return await changes.switch(idlest.name, step.grow)
        done.append(await changes.drain(idlest.name))
    if step.grow:
        done.append(await changes.scale(step.grow, len(fleet.ready(step.grow)) + 1))
    return "; ".join(done)
