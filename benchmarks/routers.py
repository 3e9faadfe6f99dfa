"""The routers on a trace, in `baton plan`'s simulation of H100s that serve Qwen3-8B's shapes.

The arguments are the trace, its requests a second for each worker, and the share of the workers that do context.
"""

import json
import sys
import tempfile
from pathlib import Path

from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config
from baton_cli.bench.arrivals import Demand, Targets, summarise
from baton_cli.plan.run import machine_for
from baton_cli.plan.simulation import Simulation
from benchmarks.gpu.subject import QWEN3_8B
from orchestrator.routers import ROUTERS

REQUESTS = {8: 1000, 64: 3000, 512: 6000}
TARGETS = Targets(ttft_s=2.0, gap_s=0.03)
BLOCK_TOKENS = 256
"""Larger than the default, which would take hours. Mooncake's prefixes are multiples of it."""


def main(checkpoint: Checkpoint, trace: Path, rate: float, context_share: float) -> None:
    print("| Workers | Router | Good | TTFT p50 | p90 | Gap p90 | Reused |\n|---|---|---|---|---|---|---|")
    for workers, requests in REQUESTS.items():
        arrivals = Demand(trace, rate * workers, requests).arrivals(seed=0)
        counts = {"context": round(workers * context_share), "generation": workers - round(workers * context_share)}
        for router in ROUTERS:
            both = {"router": {"type": router}, "kv_cache_config": {"tokens_per_block": BLOCK_TOKENS}}
            config = Config.model_validate(
                {f"{role}_servers": both | {"num_instances": counts[role]} for role in ROLES}
            )
            machines = {role: machine_for(config, role, checkpoint, None) for role in ROLES}
            found = summarise(Simulation(config, machines, shared_cores=False).run(arrivals), len(arrivals), TARGETS)
            times = f"{found['ttft_p50_s']:.2f} s | {found['ttft_p90_s']:.2f} s | {found['gap_p90_s'] * 1e3:.1f} ms"
            good, reused = f"{found['good_share']:.1%}", f"{found['reused_share']:.0%}"
            print(f"| {workers} | `{router}` | {good} | {times} | {reused} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_8B | {"max_position_embeddings": 131_072}))
        main(Checkpoint(Path(folder)), Path(sys.argv[1]), *map(float, sys.argv[2:]))
