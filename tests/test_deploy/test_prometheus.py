"""The shipped Prometheus files and dashboard, with a real Prometheus."""

import contextlib
import json
import math
import shutil
import subprocess
import time
from urllib.parse import urlencode

import pytest
import yaml

from baton import keys
from tests.cluster import Api, Cluster, at_once, free_port, prompt_of, wait_until
from tests.test_baton_cli.launch import ROOT, Launched

pytestmark = pytest.mark.deploy

SHIPPED = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/baton.json").read_text())
CEILINGS = {"s": 60, "percentunit": 1, "Bps": 1e12, "short": 1000, "reqps": 1e4, "ops": 1e5, "suffix: tokens/s": 1e6}


def test_promtool_passes_the_config_the_rules_and_their_tests(cluster):
    for command in ("check config prometheus.yml", "test rules rules_test.yml"):
        subprocess.run(["promtool", *command.split()], cwd=SHIPPED, check=True)
    lint = subprocess.run(["promtool", "check", "metrics"], input=cluster.open("/metrics").read(), capture_output=True)
    assert [line for line in lint.stderr.splitlines() if not line.startswith(b"vllm:")] == []  # Those names are given.


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that evaluates a query. Only the target, its key and the pace are not as shipped."""
    shutil.copy(SHIPPED / "rules.yml", folder)
    shutil.copy(keys.key_file(keys.METRICS_KEY), folder)
    config = yaml.safe_load((SHIPPED / "prometheus.yml").read_text().replace("# authorization", "authorization"))
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    api = Api(f"http://{(address := f'127.0.0.1:{free_port()}')}")

    def evaluate(query):
        query = query.replace("$cluster", target).replace("$__rate_interval", f"{math.ceil(time.time() - began_s)}s")
        series = api.ok(f"/api/v1/query?{urlencode({'query': query})}")["data"]["result"]
        return [float(each["value"][1]) for each in series]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with Launched(folder / "log", *options, command=["prometheus"], cwd=folder) as launch:
        launch.wait_for("Server is ready")
        began_s = time.time()
        wait_until(lambda: evaluate("baton_healthy") == [1])
        yield evaluate


def test_under_load_every_panel_and_recording_rule_has_plausible_values(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(keys.API_KEY, "for clients")
    small = {"kv_cache_config": {"max_tokens": 256, "host_cache_size": "2MB"}}
    cluster = Cluster(tiny, both=small)
    cluster.use_key(keys.known_keys(keys.ADMIN_KEY)[0])
    with cluster, prometheus(tmp_path, cluster.url.removeprefix("http://")) as evaluate:
        cluster.gather_before_decoding(3)
        for _ in range(2):
            at_once(lambda index: cluster.tokens(prompt_of(40, index), max_tokens=100), range(12))
            cluster.remove("generation-0")
            cluster.add("generation-0")
        cluster.tokens(prompt_of(40, 0), max_tokens=100)
        wait_until(lambda: evaluate("sum(baton_requests_total)") == [25])
        assert evaluate("sum(baton_generation_tokens_total)") == [2500]
        assert evaluate("sum(baton_worker_restarts_total)") == [2]
        assert evaluate("sum(resets(baton_preemptions_total[1h]))") == [0]

        for panel in (each for each in DASHBOARD["panels"] if each["type"] != "row"):
            values = [evaluate(target["expr"]) for target in panel["targets"]]
            ceiling, flat = CEILINGS[panel["fieldConfig"]["defaults"]["unit"]], sum(values, [])  # noqa: RUF017
            assert all(values) and all(0 <= value <= ceiling for value in flat), (panel["title"], values)
            assert any(flat) == (panel["title"] != "Queues"), (panel["title"], values)

        for rule in yaml.safe_load((SHIPPED / "rules.yml").read_text())["groups"][0]["rules"]:
            wait_until(lambda rule=rule: [value for value in evaluate(rule["record"]) if value >= 0])
        assert evaluate('ALERTS{alertstate="firing"}') == []
