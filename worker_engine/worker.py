"""A whole worker: an engine, its gRPC and transfer ports, and a watchdog."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton import garbage
from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.control_pb2_grpc import add_ControlServicer_to_server
from baton.errors import BatonError
from baton.grammar import GrammarCompiler
from baton.protocol import GRPC_OPTIONS, HEARTBEAT_S, join_address
from baton.worker_pb2_grpc import add_WorkerServicer_to_server
from kvtransfer.transports import Transports
from worker_engine.cache import Cache
from worker_engine.copier import Copier
from worker_engine.device import Device
from worker_engine.drafts.model import DraftModel, ModelDrafter
from worker_engine.drafts.speculation import Speculation
from worker_engine.drafts.text import BETTER_THAN_A_MODEL, GrammarDrafter, NgramDrafter
from worker_engine.engine import Engine
from worker_engine.loans import Loans
from worker_engine.pool import BlockPool
from worker_engine.role import Role
from worker_engine.runner import Runner
from worker_engine.scheduler import Scheduler
from worker_engine.service import WorkerService
from worker_engine.simulated import SimulatedRunner
from worker_engine.standing import Standing

log = logging.getLogger(__name__)

MAX_CALLS = 1024
BLOCKED_S = 5.0
"""A step that has used no CPU time for this long is stuck. A slow one keeps using some."""
LONGEST_STEP_S = 300.0
"""So is one that has run for this long: waiting on a hung GPU spins."""


class Worker:
    """Serves from when it is constructed until it is closed."""

    def __init__(
        self,
        config: Config,
        role: Role,
        roles: Mapping[str, Role],
        *,
        host: str,
        port: int,
        token: str,
        gpu_share: float,
    ) -> None:
        """It starts in `role`, whose section of the config sizes it for good, and can be switched to any of `roles`."""
        self._config, self._roles = config, roles
        servers = config.servers(role.name)
        self._server = grpc.server(ThreadPoolExecutor(MAX_CALLS, "grpc"), options=GRPC_OPTIONS)
        try:
            self.address = join_address(host, self._server.add_insecure_port(join_address(host, port)))
        except RuntimeError:
            raise BatonError(f"cannot listen on {join_address(host, port)}; is the port taken?") from None

        checkpoint = Checkpoint.fetch(config, weights=True)
        runner: Device = (
            SimulatedRunner(config, servers, checkpoint)
            if config.device == "simulated"
            else Runner(config, servers, checkpoint, gpu_share)
        )
        grammars = GrammarCompiler(checkpoint)
        grammars.warm_up()
        pool = BlockPool(runner.blocks, reuse=servers.kv_cache_config.enable_block_reuse)
        limits = runner.limits(self._drafts(role))
        self.engine = Engine(
            Scheduler(Cache(pool, runner.host_blocks), role, limits), runner, self._speculation(runner, role)
        )
        self._transports = Transports(host, token, tcp_only=servers.cache_transceiver_config.backend == "TCP")
        self._loans = Loans(self.engine, self._transports, token)
        self._hello = hello = pb.Hello(
            incarnation=secrets.token_hex(8),
            role=role.name,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=runner.device,
            fingerprint=runner.fingerprint,
            max_seq_len=limits.max_seq_len,
            pool_tokens=pool.size // len(runner.fingerprint.windows) * runner.fingerprint.tokens_per_block,
            longest_tokens=runner.longest_tokens,
            ranks=servers.tensor_parallel_size,
            reuses_blocks=pool.reuse,
        )
        self._service = WorkerService(self.engine, self._loans, grammars, hello, token)
        add_WorkerServicer_to_server(self._service, self._server)
        self.standing = Standing(self.engine, hello, token, self._take_role)
        add_ControlServicer_to_server(self.standing, self._server)

        self._closed = threading.Event()
        self._loop = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._loop.start()
        self._watchdog = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._watchdog.start()
        self._server.start()
        garbage.settle()

    @property
    def pool_bytes_on_host(self) -> int:
        """What the pools will take of the host's memory once they have filled."""
        pools = self.engine.runner.device_tier.memories + self.engine.runner.host_tier.memories
        return sum(pool.bytes.nbytes for pool in pools if pool.bytes.is_cpu)

    def close(self) -> None:
        self._closed.set()
        self._watchdog.join()
        self._server.stop(grace=None).wait()
        self.engine.stop()
        self._loop.join(timeout=BLOCKED_S)
        self._loans.close()
        self._transports.port.close()
        self.engine.runner.close()

    def _speculation(self, runner: Device, role: Role) -> Speculation:
        name = self._config.generation_servers.speculative_config.speculative_model
        if not (name and self._drafts(role) and isinstance(runner, Runner)):
            return Speculation([GrammarDrafter, NgramDrafter])
        model = DraftModel(self._config, name, runner)
        return Speculation([GrammarDrafter, lambda: NgramDrafter(BETTER_THAN_A_MODEL), lambda: ModelDrafter(model)])

    def _drafts(self, role: Role) -> int:
        return 0 if role.hands_off else self._config.generation_servers.speculative_config.max_draft_len

    def _take_role(self, name: str) -> None:
        """The weights and the cache stay: a role is only a policy."""
        with self.engine.scheduling() as scheduler:
            scheduler.role = self._roles[name]
            scheduler.limits = self.engine.runner.limits(self._drafts(scheduler.role))
        self._hello.role = name

    def _run_engine(self) -> None:
        try:
            self.engine.run(Copier(self.engine, self._loans).start, self._service.publish)
        except BaseException:
            log.exception("the step loop died, so the worker exits")
            os._exit(1)

    def _watch(self) -> None:
        clock = time.pthread_getcpuclockid(self._loop.ident or 0)
        used_s, blocked_s = 0.0, 0.0
        while not self._closed.wait(HEARTBEAT_S):
            before_s, used_s, started_s = used_s, time.clock_gettime(clock), self.engine.step_started_s
            blocked_s = blocked_s + HEARTBEAT_S if started_s and used_s == before_s else 0.0
            overdue = started_s is not None and time.monotonic() - started_s > LONGEST_STEP_S
            self._service.stuck = blocked_s >= BLOCKED_S or overdue
            self._service.drop_silent_sessions()
            self._transports.unmap_dead_peers()
