"""Tries the ways to split some GPUs between the roles, and says which serves a demand best."""

import uvloop

from baton.checkpoint import Checkpoint
from baton.config.schema import ROLES, Config, RoleName
from baton.errors import BatonError
from baton_cli.bench.arrivals import Demand, Targets, summarise
from baton_cli.bench.report import Outputs, goodput_panels, goodput_table
from baton_cli.plan.fit import fit
from baton_cli.plan.simulation import Machine, Simulation
from baton_cli.terminal import say, stage
from worker_engine.chunking import Limits
from worker_engine.models.families import read_spec
from worker_engine.timing import Timing, block_bytes, pool_blocks

MOST_SPLITS = 9


def run_plan(
    config: Config, gpus: int | None, fit_url: str | None, demand: Demand, targets: Targets, outputs: Outputs, seed: int
) -> None:
    """Without a number of GPUs, the config's own split is the only one."""
    arrivals, checkpoint, summaries = demand.arrivals(seed), Checkpoint.fetch(config, weights=False), {}
    with stage(f"Timing {fit_url}" if fit_url else "Deriving the timing from the config's simulation"):
        fitted, template_tokens = uvloop.run(fit(fit_url)) if fit_url else (None, 0)
    machines = {role: machine_for(config, role, checkpoint, fitted) for role in ROLES}
    for counts in _splits(config, gpus):
        name = " + ".join(f"{count} {role}" for role, count in counts.items() if count)
        changes = {
            f"{role}_servers": config.servers(role).model_copy(update={"num_instances": counts[role]}) for role in ROLES
        }
        with stage(f"Simulating {name}"):
            simulation = Simulation(config.model_copy(update=changes), machines, shared_cores=config.device == "cpu")
            summaries[name] = summarise(simulation.run(arrivals, template_tokens), len(arrivals), targets)
    best = max(summaries, key=lambda name: (summaries[name]["good_share"], -summaries[name]["ttft_p90_s"]))
    table = goodput_table("Workers", summaries, "Simulated")
    outputs.write(
        {"simulated": True, "best": best, "results": summaries}, table, goodput_panels(summaries, " (simulated)")
    )
    verdict = "" if "context" in best else ", with no disaggregation"
    say(f"Best: {best}{verdict}. {summaries[best]['good_share']:.0%} of requests meet both targets.", "bold")


def machine_for(config: Config, role: RoleName, checkpoint: Checkpoint, fitted: Timing | None) -> Machine:
    servers = config.servers(role)
    spec = read_spec(checkpoint.config, servers.max_seq_len)
    budget = servers.max_num_tokens
    if config.device == "cpu":
        from worker_engine.ops.cpu.ops import step_tokens  # Numba is slow to load.

        budget = step_tokens(budget, servers.max_batch_size)
    return Machine(
        timing=fitted or Timing.of(spec, config, servers),
        pool_blocks=pool_blocks(spec, config, servers),
        limits=Limits(servers.max_batch_size, budget, spec.max_seq_len),
        block_transfer_s=block_bytes(spec, servers) / config.simulation.transfer_bytes_per_s,
        windows=spec.windows,
    )


def _splits(config: Config, gpus: int | None) -> list[dict[RoleName, int]]:
    if gpus is None:
        return [{role: config.servers(role).num_instances for role in ROLES}]
    context, generation = (config.servers(role).tensor_parallel_size for role in ROLES)
    if gpus < generation:
        raise BatonError(f"a generation worker takes {generation} GPUs, and there are {gpus}")
    most = (gpus - generation) // context
    counts = sorted({round(most * step / (MOST_SPLITS - 1)) for step in range(MOST_SPLITS)})
    return [{"context": count, "generation": (gpus - count * context) // generation} for count in counts]
