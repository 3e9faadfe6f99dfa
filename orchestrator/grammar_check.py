"""Compiles each new grammar once, before any worker sees it.

That happens in a child process, since only a process can be stopped in mid-compile, and can overflow its stack
without taking the orchestrator along. Run as a module, this file is that child.
"""

import asyncio
import contextlib
import hashlib
import json
import signal
import sys
import threading
from asyncio.subprocess import PIPE, Process
from pathlib import Path
from weakref import WeakValueDictionary

from baton.checkpoint import Checkpoint
from baton.errors import ApiError, BadRequest
from baton.grammar import GrammarCompiler, GrammarError

BUDGET_S = 3.0
CHILDREN = 2
REMEMBERED_VERDICTS = 4096
STACK_BYTES = 2 << 20
"""Less than a worker's threads have, so that what passes here cannot overflow there."""


class GrammarCheck:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._verdicts: dict[bytes, str] = {}
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()  # So that twins compile once.
        self._children = asyncio.Semaphore(CHILDREN)
        self._idle: list[Process] = []

    async def __call__(self, source: str, param: str) -> None:
        """Raises unless the grammar is good. `param` is the request field that it came from."""
        digest = hashlib.sha256(source.encode()).digest()
        async with self._turns.setdefault(digest, asyncio.Lock()):
            if (verdict := self._verdicts.get(digest)) is None:
                async with self._children:
                    verdict = self._verdicts[digest] = await self._ask(source, param)
        if len(self._verdicts) > REMEMBERED_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        if verdict:
            raise BadRequest(f"{param} cannot be enforced: {verdict}", param=param)

    async def close(self) -> None:
        for child in self._idle:
            await _kill(child)

    async def _ask(self, source: str, param: str) -> str:
        self._idle = [child for child in self._idle if child.returncode is None]
        warm, command = bool(self._idle), (sys.executable, "-P", "-m", __name__, str(self._folder))
        child = self._idle.pop() if warm else await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        assert child.stdin and child.stdout
        try:
            if not warm and not await child.stdout.readline():
                raise ApiError("the process that checks grammars could not start; the orchestrator's log says why")
            child.stdin.write(json.dumps(source).encode() + b"\n")
            line = await asyncio.wait_for(child.stdout.readline(), BUDGET_S)
        except BaseException as error:
            await _kill(child)
            if isinstance(error, TimeoutError):  # Not remembered: the machine may just have been busy.
                raise BadRequest(
                    f"{param} takes longer than {BUDGET_S:g} s to compile; simplify it", param=param
                ) from None
            raise
        if not line:
            return "it is nested too deeply to compile"
        self._idle.append(child)
        return str(json.loads(line))


async def _kill(child: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        child.kill()
    await child.wait()


def _judge_lines(folder: Path) -> None:
    """Answers each line with what is wrong with it. The first, empty, is there to say when the child is ready."""
    compiler = GrammarCompiler(Checkpoint(folder, dummy=True))
    compiler.warm_up()
    print(flush=True)
    for line in sys.stdin:
        try:
            compiler.compile(json.loads(line))
            print('""', flush=True)
        except GrammarError as error:
            print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_judge_lines, args=(Path(sys.argv[1]),)).start()
