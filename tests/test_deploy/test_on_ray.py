"""Starting and stopping on Ray, embedded or already running."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from baton.folders import cache_folder
from tests.cluster import Api, free_port, tokens_of, wait_until
from tests.test_baton_cli.launch import Launched, baton, serving
from tests.test_cluster.test_survival import LONG
from tests.test_deploy import hub

pytestmark = pytest.mark.deploy

GIB = 1 << 30


def last_words(result):
    assert result.returncode in (1, 2) and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["example", "conditional", "cache_aware_balance", "ctxtp2_gentp1"])
def test_a_config_written_for_tensorrt_llm_serves_with_only_the_model_changed(data, tiny, tmp_path, cluster, name):
    with Launched(tmp_path / "log", "serve", tiny, "-c", data / f"trtllm_configs/{name}.yaml") as launch:
        api = launch.api()
        assert api.tokens("Hello " * 30) == cluster.tokens("Hello " * 30)
        assert api.metric("baton_prefill_tokens_total", role="context") == 180


def test_sigterm_finishes_the_requests_in_flight(tiny, tmp_path, cluster):
    with serving(tmp_path, f"model: {tiny}") as launch:
        api = launch.api()
        generation = psutil.Process(api.workers()["generation-0"]["pid"])
        generation.suspend()
        first = next(stream := api.events("/v1/completions", LONG))
        os.killpg(launch.process.pid, signal.SIGTERM)
        wait_until(lambda: not api.healthy())
        generation.resume()
        assert tokens_of([first, *stream]) == tokens_of(cluster.events("/v1/completions", LONG))
        assert (launch.process.wait(30), "(raylet)" in launch.output) == (0, False)


def test_on_a_running_ray_it_outlives_its_launcher_and_its_supervisor_until_it_is_stopped(tiny, tmp_path, cluster):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    address, port = f"127.0.0.1:{free_port()}", free_port()
    env = {
        "RAY_AUTH_TOKEN": "0" * 64,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "SPT_NOENV": "1",
    }
    head = f"start --head --block --num-cpus 1 --include-dashboard false --port {address.rpartition(':')[2]}".split()

    def serve(*arguments, **settings):
        (config := tmp_path / "baton.yaml").write_text(yaml.safe_dump({"model": str(tiny), "port": port} | settings))
        return baton("serve", "-c", config, "--address", address, *arguments, env=os.environ | env)

    def actors(kind="Watchman|Supervisor|WorkerActor|OrchestratorActor"):
        return [each for each in ray.processes() if re.search(f"ray::({kind})", str(each.info["cmdline"]))]

    assert "no Ray cluster answers" in last_words(serve())
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(cache_folder().parent)}
    with Launched(tmp_path / "log", *head, command=[Path(sys.executable).with_name("ray")], env=env | home) as ray:
        ray.wait_for("Ray runtime started")
        assert "needs 64 of CPU" in last_words(serve(resources={"CPU": 64}, placement_wait_s=1))
        wait_until(lambda: not actors())

        assert serve("--detach").returncode == 0
        api = Api(f"http://localhost:{port}")
        assert api.tokens("Hello") == cluster.tokens("Hello")
        assert "already serving" in last_words(serve("--detach"))

        before = api.workers()["context-0"]["pid"]
        actors("Supervisor")[0].kill()
        wait_until(lambda: not psutil.pid_exists(before) and api.healthy(), timeout_s=120)
        assert api.tokens("Hello") == cluster.tokens("Hello")

        assert baton("stop", "--address", address, env=os.environ | env).returncode == 0
        wait_until(lambda: not actors())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("resources: {GPU: 1}\nnum_instances: 64", "the workers need 128 of GPU"),
        ("kv_cache_config: {host_cache_size: HALF_OF_MEMORY}", "generation-0 "),
    ],
)
def test_a_start_that_is_too_large_for_the_machine_is_refused_with_the_sizes(tiny, tmp_path, settings, message):
    (config := tmp_path / "baton.yaml").write_text(
        settings.replace("HALF_OF_MEMORY", str(psutil.virtual_memory().total // 2))
    )
    assert message in last_words(baton("serve", tiny, "-c", config, "--port", 0))


def test_a_kill_for_lack_of_memory_is_reported_as_that(tiny, tmp_path):
    """Ray's threshold is lowered to a little above what is in use, and the test then takes that little."""
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 4 * GIB) / memory.total
    env = {"RAY_memory_usage_threshold": str(threshold), "RAY_max_kill_memory_buffer_bytes": "1"}
    with serving(tmp_path, f"model: {tiny}", env=env) as launch:
        api, ballast = launch.api(), []
        while "replaced" not in launch.output and len(ballast) < 160:
            ballast.append(b"x" * (GIB // 20))
            time.sleep(0.1)  # As a pool fills. Ray answers a leap by killing all that it has.
        wait_until(lambda: "replaced" in launch.output, timeout_s=20)
        ballast.clear()
        wait_until(lambda: api.healthy() and "out of memory" in str(api.workers()))


def test_a_gated_model_without_a_token_is_one_clear_message(tiny, tmp_path):
    with hub.gated_hub(tiny) as (url, _):
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        assert "is gated; accept its terms on the hub and set HF_TOKEN" in last_words(baton("serve", hub.NAME, env=env))
