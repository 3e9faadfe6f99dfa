"""A scheduler over a make-believe model whose KV is the token prefix that a slot stands for."""

import itertools
import zlib

from baton import worker_pb2 as pb
from baton.block_keys import count_shared
from baton.errors import ApiError
from baton.record import Record
from ctx_worker.role import ContextRole
from gen_worker.role import GenerationRole
from worker_engine.batch import Sample
from worker_engine.cache import Cache, Offload
from worker_engine.chunking import Limits
from worker_engine.drafts.speculation import Speculation
from worker_engine.drafts.text import NgramDrafter
from worker_engine.job import Job
from worker_engine.pool import BlockPool
from worker_engine.scheduler import Scheduler

BLOCK = 4
ROLES = [ContextRole(), GenerationRole("MAX_UTILIZATION"), GenerationRole("GUARANTEED_NO_EVICT")]


def next_token(prefix):
    return zlib.crc32(bytes(prefix)) % 2


def next_moves(prefixes, width):
    """Beams fork and die out at random, and are as likely as their tokens make them."""
    options = [
        (-zlib.crc32(bytes([*seen, token])), parent, token) for parent, seen in enumerate(prefixes) for token in (0, 1)
    ]
    logprobs, parents, tokens = zip(*sorted(options, reverse=True)[:width], strict=True)
    return pb.Moves(parents=parents, tokens=tokens, logprobs=logprobs)


def searched_alone(record):
    alone = Record(record.prompt, record.sampling)
    while not alone.sequences[0].finish_reason:
        alone.branch(next_moves([alone.prompt + beam.tokens for beam in alone.sequences], alone.beam_width))
    return alone


def copy_blocks(source, sources, target, targets):
    for (start, to), offset in itertools.product(zip(sources, targets, strict=False), range(BLOCK)):
        target[to, offset] = source[start, offset]


def contents_of(job):
    """What a lender would put in each of its slots."""
    return {
        (tables.rows[0][position // BLOCK], position % BLOCK): (group, job.tokens(0, position + 1))
        for group, tables in enumerate(job.groups)
        for position in range(tables.first * BLOCK, min(job.reusable + job.awaits_prefill, len(tables.rows[0]) * BLOCK))
    }


class Rig:
    def __init__(
        self,
        role=ROLES[1],
        blocks=16,
        reuse=True,
        max_batch_size=8,
        step_tokens=16,
        host_blocks=0,
        drafts=0,
        windows=(0,),
    ):
        self.windows, self.speculation = windows, Speculation([NgramDrafter])
        self.scheduler = Scheduler(
            Cache(BlockPool(blocks, reuse=reuse), host_blocks),
            role,
            Limits(max_batch_size, step_tokens, 10_000, drafts, 8),
        )
        self.slots, self.host_slots = {}, {}
        self.fetches = []
        self.clock = itertools.count()

    def add(self, prompt, max_tokens=1, priority=0, lent=0, salt="", reserve=False, width=0, media=()):
        record = Record(
            list(prompt),
            pb.Sampling(max_tokens=max_tokens, beams=pb.BeamSearch(width=width)),
            media=[pb.Medium(digest=b"file", start=start, stop=start + 2) for start in media],
            cache_salt=salt,
            priority=priority,
            arrived_s=next(self.clock),
        )
        job = Job(record, BLOCK, lenders=[pb.Lender(tokens=lent)] if lent else [], awaits_prefill=reserve)
        job.files, job.windows = {b"file": b""}, self.windows
        self.scheduler.add(job)
        return job

    def write(self, tokens, tables, start, stop):
        for (group, blocks), position in itertools.product(enumerate(tables), range(start, stop)):
            self.slots[blocks[position // BLOCK], position % BLOCK] = group, tokens[: position + 1]

    def begin(self):
        batch = self.scheduler.next_batch()
        batch = batch._replace(chunks=self.speculation.extend(batch.chunks, self.scheduler.limits))
        self.fetches += [each if isinstance(each, Offload) else (each, contents_of(each.job)) for each in batch.copies]
        rows = sum(len(stretch.tokens) for chunk in batch.chunks for stretch in chunk.stretches)
        media = [
            each
            for chunk in batch.chunks
            for each in chunk.job.media(chunk.start, chunk.stop)
            if each.start >= chunk.start
        ]
        assert rows <= self.scheduler.limits.step_tokens and len(media) <= 1
        return batch

    def compute(self, chunk):
        """Returns what each of its sequences has seen."""
        for (source, target), offset in itertools.product(chunk.clones, range(BLOCK)):
            self.slots[target, offset] = self.slots.get((source, offset))
        beams = list(zip(chunk.job.record.sequences, chunk.stretches, strict=False))
        prefixes = [chunk.job.tokens(0, chunk.start, beam) + stretch.tokens for beam, stretch in beams]
        for seen, stretch in zip(prefixes, chunk.stretches, strict=True):
            self.write(seen, stretch.tables, chunk.start, chunk.stop)
        for seen, stretch in zip(prefixes, chunk.stretches, strict=True):
            for group, (window, blocks) in enumerate(zip(self.windows, stretch.tables, strict=True)):
                for position in range(max(0, chunk.start - window + 1) if window else 0, chunk.stop):
                    assert self.slots[blocks[position // BLOCK], position % BLOCK] == (group, seen[: position + 1])
        return prefixes

    def finish(self, batch, failing=None):
        samples = []
        for chunk in batch.chunks:
            seen = (prefixes := self.compute(chunk))[0]
            if chunk.job.record.beam_width and chunk.picks and chunk.job is not failing:
                samples.append(Sample(moves=next_moves(prefixes, chunk.job.record.beam_width)))
                continue
            first = chunk.stop - chunk.drafted - chunk.start
            tokens = [next_token(seen[: chunk.start + first + index]) for index in range(chunk.picks)]
            tokens = tokens[: 1 + count_shared(tokens, chunk.tokens[first:])]
            samples.append(Sample(error=ApiError("injected")) if chunk.job is failing else Sample(tuple(tokens)))
        report = self.scheduler.commit(batch, samples)
        self.scheduler.audit()
        return report

    def step(self):
        return self.finish(self.begin())

    def land(self, blocks=10_000):
        """Ends the oldest copy, of which only so many blocks arrive."""
        if isinstance(copy := self.fetches.pop(0), Offload):
            copy_blocks(self.slots, copy.sources.blocks, self.host_slots, copy.targets.blocks)
            self.scheduler.cache.finish_offload(copy, copied=blocks > 0)
            return
        (fetch, contents), arrived = copy, copy[0].targets.blocks[:blocks]
        self.slots |= {slot: content for slot, content in contents.items() if slot[0] in arrived}
        copy_blocks(self.host_slots, fetch.on_host.blocks[:blocks], self.slots, arrived)
        self.scheduler.finish_fetch(fetch, [pb.Transfer(tokens=fetch.tokens_in(len(arrived)))])

    def drain(self):
        for _ in range(5000):
            if (report := self.step()).idle:
                return report.load
        raise AssertionError("it never ends")
