"""Traces, goodput and `baton plan`."""

import json
from dataclasses import astuple

import pytest

from baton.config.schema import Config
from baton.errors import BatonError
from baton_cli.bench.arrivals import Demand, Served, Targets, summarise
from baton_cli.bench.traces import Arrival
from baton_cli.plan.fit import CROWD, OUTPUT, Probe, solve
from baton_cli.plan.simulation import Machine, Simulation
from tests.test_baton_cli.launch import baton
from worker_engine.chunking import Limits
from worker_engine.timing import OVERHEAD_S, Timing

MOONCAKE = "".join(
    json.dumps({"timestamp": 100 * turn, "input_length": 1100, "output_length": 40, "hash_ids": [0, 1, 2 + turn]})
    + "\n"
    for turn in range(6)
)
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n2023-11-16 18:15:50.6805900,9,1\n"


def test_traces_are_read_as_people_save_them_and_scaled(tmp_path):
    (path := tmp_path / "trace").write_text(MOONCAKE)
    assert Demand(path, rate=2, requests=2, shrink=4).arrivals(0)[1] == Arrival(1, [(0, 128), (1, 128), (3, 19)], 10)
    spreadsheet = AZURE.lower().replace(",", ";").replace("374", "3.74E+02") + ";;\n"
    for text in (AZURE, spreadsheet, "\ufeff" + AZURE.replace("\n", "\r\n\r\n").replace(",", ", ")):
        path.write_bytes(text.encode())
        assert Demand(path).arrivals(0) == [Arrival(0, [(0, 374)], 44), Arrival(4, [(1, 9)], 1)]
    for text, named in [
        ("", "no requests"),
        ("a,b\n1,2\n", "TIMESTAMP"),
        ("{broken\n", "line 1: Invalid JSON"),
        (AZURE.replace(",9,", ",-9,"), "line 3: ContextTokens"),
        (MOONCAKE.replace('"timestamp": 100,', '"timestamp": NaN,'), "line 2: timestamp"),
        (MOONCAKE.replace("1100", "2100"), "hash_ids has 3 ids, and input_length needs 5"),
    ]:
        path.write_text(text)
        with pytest.raises(BatonError, match=named):
            Demand(path).arrivals(0)


def test_goodput_counts_what_met_both_targets():
    served = [Served(1, 0.5, 0.01, 10, 5), Served(2, 2, 0.01, 10, 0), Served(4, 0.5, 0.2, 30, 0)]
    summary = summarise(served, 4, Targets(1, 0.1))
    assert [summary[key] for key in ("goodput", "good_share", "failed", "reused_share")] == [0.25, 0.25, 1, 0.1]


@pytest.mark.parametrize(("shared_cores", "slowness"), [(False, 1), (True, 2)])
def test_a_simulated_request_takes_its_steps_and_its_transfer(shared_cores, slowness):
    machine = Machine(Timing(0.01 - OVERHEAD_S, 1e-3, 0, 0), 100, Limits(8, 500, 1000), 0.002, (0,))
    config = Config.model_validate({f"{role}_servers": {"num_instances": 2} for role in ("context", "generation")})
    simulation = Simulation(config, dict.fromkeys(["context", "generation"], machine), shared_cores=shared_cores)
    *twins, again, too_long = [(0, 1, 160), (0, 2, 160), (5, 1, 161), (9, 3, 5000)]
    served = simulation.run([Arrival(at_s, [(name, size)], 11) for at_s, name, size in (*twins, again, too_long)])
    assert [each.ttft_s for each in served] == pytest.approx([0.161 * slowness] * 2 + [0.01])
    assert served[0].gap_s == pytest.approx(0.01 * slowness + 10 * 0.002 / 10)
    assert [each.cached_tokens for each in served] == [0, 0, 160]


def test_a_simulated_decode_beside_a_prefill_is_slowed_less_and_a_template_is_cached():
    timing = Timing(0.02 - OVERHEAD_S, 1e-3, 0, 0, weights_relief=0.5)
    machines = dict.fromkeys(["context", "generation"], Machine(timing, 500, Limits(8, 4000, 5000), 0, (0,)))
    arrivals = [Arrival(0, [(1, 100)], 11), Arrival(0.1, [(2, 4000)], 1)]
    decoded, prefilled = Simulation(Config(), machines, shared_cores=True).run(arrivals, template_tokens=32)
    assert decoded.gap_s == pytest.approx(2 * (OVERHEAD_S + timing.weights_s / 2))
    assert prefilled.cached_tokens == 32


def test_a_fit_recovers_the_timing_that_its_probes_had():
    true = Timing(5e-3, 4e-4, 1e-6, 2e-7, 1e-4, 0.7)

    def alone(tokens):
        prefill_s = tokens * true.token_s + tokens**2 / 2 * true.pair_s
        return Probe(tokens, 16, prefill_s, OVERHEAD_S + true.weights_s + tokens * true.key_s)

    crowd_s = OVERHEAD_S + CROWD * (true.token_s + (16 + OUTPUT / 2) * true.key_s) + (CROWD - 1) * true.sequence_s
    beside_s = 2 * (OVERHEAD_S + true.weights_relief * true.weights_s + 240 * true.key_s)
    timing, template_tokens = solve(alone(240), alone(1520), Probe(16, 16, 0, crowd_s), Probe(240, 16, 0, beside_s))
    assert (*astuple(timing), template_tokens) == pytest.approx((*astuple(true), 16))


def test_a_plan_compares_every_split_and_draws_them(tiny, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(MOONCAKE)
    result = baton("plan", tiny, "--gpus", "3", "--trace", trace, "--json", "-", "--plot", tmp_path / "plan.svg")
    report = json.loads(result.stdout)
    assert list(report["results"]) == ["3 generation", "1 context + 2 generation", "2 context + 1 generation"]
    assert {round(each["reused_share"], 3) for each in report["results"].values()} == {round(5 * 1024 / 6600, 3)}
    assert "simulated" in (tmp_path / "plan.svg").read_text() and f"Best: {report['best']}" in result.stderr


def test_a_trace_is_replayed_with_its_shared_prefixes(cluster, tiny, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(MOONCAKE)
    options = "--trace", trace, "--shrink", "4", "--tokenizer", tiny, "--ttft", "60", "--gap", "60", "--json", "-"
    (summary,) = json.loads(baton("bench", "--url", cluster.url, *options).stdout)["results"].values()
    assert (summary["good_share"], summary["failed"]) == (1, 0) and summary["reused_share"] > 0.6
