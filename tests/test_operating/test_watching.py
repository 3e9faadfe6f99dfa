import json
import os
import ssl
import subprocess
import urllib.request

import pytest

from baton.errors import ConfigError
from orchestrator import request_log
from orchestrator.pulse import Beat, quantile_s
from tests.cluster import Cluster, at_once, prompt_of, wait_until
from tests.test_baton_cli.launch import baton

HOSTILE = "[red]<b>\x9b2J</b>"


def test_totals_equal_usage_through_hand_offs_preemption_and_a_restart_and_no_label_is_a_clients(tiny):
    def ask(index):
        body = {"prompt": prompt_of(40, index % 3), "max_tokens": 100, "ignore_eos": True, "cache_salt": "client"}
        return cluster.call("/v1/completions", body, {"X-Request-Id": "client"})[1]["usage"]

    with Cluster(tiny, generation={"kv_cache_config": {"max_tokens": 256}}) as cluster:
        cluster.gather_before_decoding(6)
        usages = at_once(ask, range(6))
        counted = [cluster.metric(f"baton_{name}_total") for name in ("preemptions", "prefill_tokens")]
        for name in list(cluster.hosted):
            cluster.remove(name)
            cluster.add(name)
        cluster.wait_until_ready()
        assert all(counted) and counted == [
            cluster.metric(f"baton_{n}_total") for n in ("preemptions", "prefill_tokens")
        ]
        usages += at_once(ask, range(3))
        assert cluster.call("/v1/completions", {"prompt": "Hi", "model": "client"})[0] == 404

        assert [cluster.metric(f"baton_{name}_tokens_total") for name in ("prompt", "generation", "cached")] == [
            sum(usage["prompt_tokens"] for usage in usages),
            sum(usage["completion_tokens"] for usage in usages),
            sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
        ]
        assert cluster.metric("baton_worker_restarts_total") == 2
        assert cluster.metric("baton_request_stage_seconds_count", stage="hand_off") == len(usages)
        assert b"client" not in cluster.open("/metrics").read()


def test_quantiles_are_interpolated_within_their_bucket():
    beat = Beat({"ttft 0.2": 2, "ttft 1.0": 2})
    assert [quantile_s(beat, "ttft", share) for share in (0.25, 0.5, 1)] == pytest.approx([0.175, 0.2, 1])
    assert quantile_s(beat, "gap", 0.5) is None


def test_status_shows_the_cluster_and_keeps_text_as_text(tiny):
    with Cluster(tiny, served_model_name=HOSTILE) as cluster:
        reply = cluster.complete(prompt_of(40), max_tokens=7, ignore_eos=True)
        wait_until(lambda: sum(each["generation_tokens_per_s"] for each in cluster.ok("/status")["seconds"]) == 7)
        result = baton("status", "--url", cluster.url)
        assert (result.returncode, result.stdout.partition("\n")[0]) == (0, "[red]<b>2J</b>: healthy")
        assert all(
            word in result.stdout for word in ("context-0", "generation-0", "shared_memory", reply["id"], "40/7")
        )
        cluster.remove("generation-0")
        wait_until(lambda: not cluster.healthy())
        result = baton("status", "--url", cluster.url)
        assert (result.returncode, "generation-0: last exit: its stream was lost" in result.stdout) == (1, True)


def test_the_request_log_rotates(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(request_log, "FILE_BYTES", 1000)
    with Cluster(tiny, request_log=str(tmp_path / "log")) as cluster:
        at_once(lambda _: cluster.tokens("Hi", max_tokens=1), range(12))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2", "log.3"]


def test_with_a_certificate_the_port_speaks_only_tls(tiny, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=baton -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    cluster = Cluster(tiny, ssl_certfile=certificate, ssl_keyfile=key)
    try:
        url, trusting = cluster.url.replace("http", "https"), ssl.create_default_context(cafile=certificate)
        from_its_own_page = urllib.request.Request(f"{url}/v1/models", headers={"Origin": url})
        assert json.load(urllib.request.urlopen(from_its_own_page, context=trusting))["data"]
        assert (
            "no generation worker"
            in baton("status", "--url", url, env=os.environ | {"SSL_CERT_FILE": certificate}).stdout
        )
        with pytest.raises(OSError):
            cluster.open("/live")
    finally:
        cluster.close()
    for files, message in [({}, "its own key"), ({"ssl_keyfile": key + "x"}, "No such file")]:
        with pytest.raises(ConfigError, match=message):
            Cluster(tiny, ssl_certfile=certificate, **files)
