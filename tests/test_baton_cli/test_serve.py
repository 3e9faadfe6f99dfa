import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from baton.config.schema import Config
from baton.errors import ConfigError
from tests import models
from tests.cluster import free_port, tokens_of, wait_until
from tests.test_baton_cli.launch import BATON, ROOT, Launched, baton
from tests.test_cluster.test_survival import LONG


def listening_on(port):
    return [each for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port]


def test_the_start_attempts_no_outside_connection_and_listens_only_on_loopback(tiny, tmp_path):
    if {name for name, card in psutil.net_if_stats().items() if card.isup} != {"lo"} or not shutil.which("strace"):
        pytest.skip("needs strace, and the network namespace of tests/sealed")
    trace = tmp_path / "trace"
    traced = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-s0",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
        *BATON,
    ]
    with Launched(tmp_path / "log", "serve", tiny, "--port", 0, command=traced, env={"HF_HUB_OFFLINE": "0"}) as launch:
        assert launch.api().tokens("Hi")
        listening = [
            each.laddr.ip
            for process in launch.processes()
            for each in process.net_connections()
            if each.status == "LISTEN"
        ]
        psutil.Process(launch.process.pid).children()[0].terminate()
        launch.process.wait(60)
    # In its output strace shortens strings to nothing, but not addresses.
    contacted = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', trace.read_text())
    addresses = {ipaddress.ip_address(each.removeprefix("::ffff:")) for each in [*listening, *map("".join, contacted)]}
    assert contacted and listening
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in trace.read_text()


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "curl"),
        (signal.SIGTERM, "curl"),
        (signal.SIGKILL, "curl"),
        (signal.SIGTERM, "Loading"),
        (signal.SIGKILL, "Loading"),
    ],
)
def test_no_process_or_shared_memory_outlives_the_launcher(tiny, tmp_path, number, moment):
    before, port = set(Path("/dev/shm").iterdir()), free_port()
    with Launched(tmp_path / "log", "serve", tiny, "--port", port) as launch:
        launch.wait_for(moment)
        wait_until(lambda: sum("WorkerActor" in str(each.info["cmdline"]) for each in launch.processes()) == 2)
        if moment == "curl":
            launch.api().chat("Hi", response_format={"type": "regex", "regex": "a"})
        (os.killpg if number == signal.SIGINT else os.kill)(launch.process.pid, number)
        assert launch.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        # A dying process loses its environment, by which it is found, a moment before it closes its sockets.
        wait_until(lambda: not launch.processes() and not listening_on(port), timeout_s=10)
        assert set(Path("/dev/shm").iterdir()) == before
        assert "Traceback" not in launch.output
        socket.create_server(("127.0.0.1", port)).close()


def test_on_ray_dead_and_frozen_processes_are_replaced(tiny, tmp_path):
    (config := tmp_path / "baton.yaml").write_text(f"model: {tiny}\nport: 0\nnum_instances: 2")
    with Launched(tmp_path / "log", "serve", "-c", config) as launch:
        api = launch.api()
        before, expected = api.workers(), tokens_of(api.events("/v1/completions", LONG))
        assert len({worker["pid"] for worker in before.values()}) == 4

        os.kill(before["generation-0"]["pid"], signal.SIGKILL)
        os.kill(before["generation-1"]["pid"], signal.SIGSTOP)
        assert tokens_of(api.events("/v1/completions", LONG)) == expected
        for name in ("generation-0", "generation-1"):
            wait_until(
                lambda name=name: (
                    api.workers()[name]["state"] == "ready" and api.workers()[name]["pid"] != before[name]["pid"]
                )
            )
            wait_until(lambda name=name: not psutil.pid_exists(before[name]["pid"]))

        pids = {name: worker["pid"] for name, worker in api.workers().items()}
        os.kill(api.ok("/cluster_info")["orchestrators"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: api.healthy() and {name: worker["pid"] for name, worker in api.workers().items()} == pids)
        assert tokens_of(api.events("/v1/completions", LONG)) == expected
        api.wait_until_idle()


def test_the_same_parts_run_without_ray(tiny, tmp_path, cluster):
    ports = {"context": free_port(), "generation": free_port()}
    sections = "".join(f"{role}_servers: {{urls: ['localhost:{port}']}}\n" for role, port in ports.items())
    (config := tmp_path / "baton.yaml").write_text(f"model: {tiny}\nport: 0\n{sections}")
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray here')")
    env = {"BATON_CLUSTER_TOKEN": "shared", "PYTHONPATH": str(tmp_path)}
    with contextlib.ExitStack() as stack:
        launches = [
            stack.enter_context(Launched(tmp_path / role, "worker", role, "-c", config, "--port", port, env=env))
            for role, port in ports.items()
        ]
        launches.append(stack.enter_context(Launched(tmp_path / "front", "orchestrator", "-c", config, env=env)))
        api = launches[-1].api()
        wait_until(lambda: all(worker["state"] == "ready" for worker in api.workers().values()))
        assert api.tokens("Hello") == cluster.tokens("Hello")
        assert [api.metric("baton_prefill_tokens_total", role=role) for role in ports] == [5, 0]

        stranger = stack.enter_context(
            Launched(tmp_path / "other", "orchestrator", "-c", config, env={"BATON_CLUSTER_TOKEN": "other"})
        )
        stranger.wait_for("wrong cluster token")
        assert not stranger.api().healthy()

        launches[1].process.send_signal(signal.SIGSTOP)  # So that the stream is in flight when all get SIGTERM.
        first = next(stream := api.events("/v1/completions", LONG))
        for launch in launches:
            launch.process.terminate()
        launches[1].process.send_signal(signal.SIGCONT)
        assert tokens_of([first, *stream]) == tokens_of(cluster.events("/v1/completions", LONG))
        assert [launch.process.wait(30) for launch in launches] == [0, 0, 0]


def test_a_wheel_installed_elsewhere_serves_the_real_model(tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    shutil.rmtree(source)
    venv.create(home)
    subprocess.run(
        [*pip, "--python", home / "bin/python", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")],
        check=True,
    )
    # The dependencies are borrowed. A folder that a .pth file adds does not bring its editable installs along.
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    with Launched(
        tmp_path / "log", "serve", models.SMOL, "--port", 0, command=[home / "bin/baton"], cwd=home
    ) as launch:
        api = launch.api()
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = api.openai.chat.completions.create(model=models.SMOL, messages=question, temperature=0, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert api.metric("baton_kv_transfer_bytes_total", transport="shared_memory") > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: {taken}", "cannot listen on localhost:"),
        ("model: /no/such/model", "neither a folder nor on the hub"),
        ("model: no-such/model", "could not be downloaded"),
        ("kv_cache_config: {{max_tokens: 1e12}}", "lower kv_cache_config.max_tokens"),
        ("tensor_parallel_size: 7", "only 6 attention heads"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_clear_message(tiny, tmp_path, text, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (config := tmp_path / "baton.yaml").write_text(text.format(taken=taken.getsockname()[1]))
        result = baton(
            "serve",
            *[tiny] * ("model" not in text),
            "-c",
            config,
            *["--port", 0] * ("port" not in text),
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
    assert result.returncode in (1, 2)
    assert message in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


def test_workers_get_a_gpu_each_or_equal_shares():
    from baton_cli.on_ray.placement import gpu_share

    assert [gpu_share(Config(), workers, gpus) for workers, gpus in [(2, 0), (2, 1), (2, 8), (3, 1), (3, 2)]] == [
        0,
        0.5,
        1,
        0.3333,
        0.5,
    ]
    assert gpu_share(Config(device="cpu"), 2, 8) == 0
    with pytest.raises(ConfigError, match="no GPU"):
        gpu_share(Config(device="cuda"), 2, 0)


def test_a_worker_with_several_ranks_gets_a_whole_gpu_for_each():
    from baton_cli.on_ray.placement import demand, shortfall

    config = Config.model_validate({"context_servers": {"tensor_parallel_size": 4}})
    assert [demand(config, role, {"GPU": 8}) for role in ("context", "generation")] == [{"GPU": 4}, {"GPU": 1}]
    assert demand(config, "context", {}) == {}
    assert "there is 2" in shortfall(config, {"GPU": 2})
