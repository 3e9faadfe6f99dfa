"""Changes to a cluster on Ray, made with the commands while it serves."""

import os
import shutil
import signal

import psutil
import pytest

from tests import models
from tests.cluster import Cluster, at_once, free_port, prompt_of, wait_until
from tests.load import answers_of, steady_load
from tests.test_baton_cli.launch import baton, serving

pytestmark = pytest.mark.deploy


def run(api, *arguments):
    result = baton(*arguments, "--url", api.url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refused(api, *arguments):
    result = baton(*arguments, "--url", api.url)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def column(api, field):
    return {name: worker[field] for name, worker in api.workers().items()}


def test_a_scale_up_a_drain_a_switch_and_restarts_change_no_answer_and_fail_no_request(tiny, tmp_path, cluster):
    with serving(tmp_path, f"model: {tiny}\nnum_orchestrators: 2") as launch:
        api = launch.api()
        with steady_load(api, answers_of(cluster)) as answered:
            assert "last generation worker" in refused(api, "drain", "generation-0")
            assert "generation has 3" in run(api, "scale", "generation", 3)
            pids = column(api, "pid")

            run(api, "drain", "generation-0")
            wait_until(lambda: not psutil.pid_exists(pids["generation-0"]))
            del pids["generation-0"]
            run(api, "switch", "generation-1", "context")
            run(api, "switch", "context-0", "generation")
            roles = {"context-0": "generation", "generation-1": "context", "generation-2": "generation"}
            assert (column(api, "role"), column(api, "pid")) == (roles, pids)

            run(api, "restart")
            assert column(api, "role") == roles and not set(column(api, "pid").values()) & set(pids.values())
            assert set(column(api, "last_exit").values()) == {"it was restarted"}
            assert "context has 0" in run(api, "scale", "context", 0)
        api.wait_until_idle()
        assert api.metric("baton_requests_total") == api.metric("baton_requests_total", outcome="success")
        assert api.metric("baton_requests_total") == len(answered)
        assert api.metric("baton_resumes_total") == api.metric("baton_resumes_total", reason="drained") > 0
        assert api.metric("baton_worker_restarts_total") == 3
        assert "Traceback" not in launch.output


def test_weights_roll_out_and_back_and_no_answer_mixes_them(tiny, tmp_path, cluster):
    models.build(new := tmp_path / "new", seed=1)
    models.build(retokenized := tmp_path / "other", tokenizer=models.character_tokenizer())
    shutil.copytree(new, broken := tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    with Cluster(new) as reference:
        references = answers_of(cluster), answers_of(reference)
    # With its port fixed, the context worker must leave before its successor starts. The generation worker need not.
    with serving(tmp_path, f"model: {tiny}\ncontext_servers: {{urls: 'localhost:{free_port()}'}}") as launch:
        api = launch.api()

        def only_the_weights(which):
            since = len(answered) + 4  # Those under way may have begun before.
            wait_until(lambda: len(answered) > since + 20)
            assert set(answered[since:]) == {which} and len(set(column(api, "weights_revision").values())) == 1

        with steady_load(api, *references) as answered:
            assert "nothing to go back to" in refused(api, "rollout", "--back")
            assert "another tokenizer" in refused(api, "rollout", retokenized)
            assert "cannot read the weights" in refused(api, "rollout", broken)
            only_the_weights(0)
            run(api, "rollout", new)
            only_the_weights(1)
            run(api, "rollout", "--back")
            only_the_weights(0)
        assert list(api.workers()) == ["context-0", "generation-0"]


def test_orchestrators_share_a_port_and_each_answers_for_all(tiny, tmp_path):
    with serving(tmp_path, f"model: {tiny}\nnum_orchestrators: 3\nrequest_log: {tmp_path}/log.jsonl") as launch:
        api = launch.api()

        def ask(index):
            return api.complete(prompt_of(40, index), max_tokens=5, ignore_eos=True)["id"]

        def counted():
            return [api.metric(f"baton_{kind}_tokens_total") for kind in ("prompt", "prefill", "generation")]

        ids = at_once(ask, range(60), threads=4)
        assert [api.ok(f"/requests/{each}")["id"] for each in ids] == ids
        assert [counted() for _ in range(10)] == [[2400, 2400, 300]] * 10
        assert [pair["bytes"] for pair in api.ok("/cluster_info")["pairs"]] == [
            api.metric("baton_kv_transfer_bytes_total")
        ]
        shares = [api.metric("baton_requests_total", orchestrator=f"orchestrator-{index}") for index in range(3)]
        logs = [tmp_path / name for name in ("log.jsonl", "log-1.jsonl", "log-2.jsonl")]
        assert all(shares) and [len(log.read_text().splitlines()) for log in logs] == shares

        result = baton("serve", "-c", tmp_path / "baton.yaml", "--port", api.url.rpartition(":")[2])
        assert "cannot listen" in result.stderr.splitlines()[-1]

        # The first one's counts start again from nothing, and the others' stand: Prometheus sees one true reset.
        os.kill(pid := api.ok("/cluster_info")["orchestrators"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(pid))
        wait_until(lambda: all(api.healthy() and api.metric("baton_orchestrators") == 3 for _ in range(10)))
        assert counted() == [40 * sum(shares[1:]), 0, 5 * sum(shares[1:])]


def test_the_autoscaler_adds_workers_up_to_its_bound_and_takes_them_away_again(tiny, tmp_path, cluster):
    settings = "autoscaling: {max_workers: 3, inter_token_latency_s: 1e-6, time_to_first_token_s: 60, interval_s: 0.3}"
    with serving(tmp_path, f"model: {tiny}\n{settings}") as launch:
        api = launch.api()
        with steady_load(api, answers_of(cluster)):
            launch.wait_for("autoscaler, at")
            assert sorted(column(api, "role").values()) == ["context", "generation", "generation"]
        wait_until(lambda: launch.output.count("autoscaler, at") == 2)
        assert sorted(column(api, "role").values()) == ["context", "generation"]
