"""The shipped cluster.yaml on two hosts. The tests are one story, told in order, as each step takes a while."""

import contextlib
import http.client
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from baton.build import build_id
from tests.cluster import Api, at_once, tokens_of, wait_until
from tests.test_baton_cli.launch import ROOT
from tests.test_cluster.test_survival import LONG
from tests.test_deploy import hub
from tests.test_deploy.hosts import LAUNCHER_IP, Host, bridge, sh

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

ADMIN_KEY = "the-admin-key-of-two-hosts"
HARMLESS_CALLS = [
    "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
    "/ray.rpc.ObjectManagerService/Pull",
    "/ray.rpc.RayletDriver/ClusterInfo",
    "/baton.Worker/Borrow",
]


class Site:
    def __init__(self, stack, folder, model):
        self.checkout, self._folder = folder / "checkout", folder
        shutil.copytree(ROOT, self.checkout, ignore=shutil.ignore_patterns(".*", "build", "secrets.env"))
        sh(f"ssh-keygen -q -t ed25519 -N '' -f {(key := folder / 'key')}")
        self.edit("cluster.yaml", auth={"ssh_user": "root", "ssh_private_key": str(key)})
        self.edit("deploy/configs/cluster.yaml", model=hub.NAME, device="cpu", num_orchestrators=2)
        (self.checkout / "deploy/secrets.env").write_text(f"HF_TOKEN={hub.TOKEN}\r\nBATON_ADMIN_KEY={ADMIN_KEY}\n")

        stack.enter_context(bridge())
        hub_url, self.downloaders = stack.enter_context(hub.gated_hub(model, LAUNCHER_IP))
        self.head = stack.enter_context(Host(folder, "head", "192.0.2.10", key, hub_url))
        self.node = stack.enter_context(Host(folder, "node", "192.0.2.11", key, hub_url))
        self.api, self.said = Api(f"http://{self.head.ip}:8000", ADMIN_KEY), ""
        self.other_api = Api(f"http://{self.node.ip}:8000", ADMIN_KEY)

    def edit(self, name, **settings):
        path = self.checkout / name
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))

    def ray(self, *arguments, succeeds=True):
        private = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(self._folder))
        began_s = time.monotonic()
        result = subprocess.run(
            [Path(sys.executable).with_name("ray"), arguments[0], "cluster.yaml", *arguments[1:]],
            cwd=self.checkout,
            env=os.environ | private | {"RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"ray {' '.join(arguments)} took {time.monotonic() - began_s:.0f} s")
        self.said += result.stdout
        assert (result.returncode == 0) == succeeds, result.stdout
        return result.stdout

    def column(self, field):
        return [worker[field] for worker in self.api.workers().values()]

    def answer(self):
        return tokens_of(self.api.events("/v1/completions", LONG))


def ask_without_token(address):
    """What a port says to HTTP, and to a harmless call of each gRPC service that it turns out to have."""
    answers = set()
    with contextlib.suppress(OSError, http.client.HTTPException):
        answers.add(Api(f"http://{address}").open("/").status)
    with grpc.insecure_channel(address) as channel:
        for method in HARMLESS_CALLS:
            answers.add(channel.unary_unary(method).future(b"", timeout=5).code().name)
    return answers - {"UNIMPLEMENTED", "UNAVAILABLE", "DEADLINE_EXCEEDED"}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny):
    if os.geteuid() or {name for name, card in psutil.net_if_stats().items() if card.isup} != {"lo"}:
        pytest.skip("needs root, and the network namespace of tests/sealed")
    with contextlib.ExitStack() as stack:
        yield Site(stack, tmp_path_factory.mktemp("site"), tiny)


@pytest.fixture
def expected(cluster):
    return tokens_of(cluster.events("/v1/completions", LONG))


def test_fresh_hosts_join_at_the_first_try_and_serve_across_the_network(site, expected):
    site.ray("up", "--yes")
    assert site.answer() == expected
    assert (site.column("host"), site.column("build")) == (["head", "node"], [build_id()] * 2)
    assert [address.partition(":")[0] for address in site.column("address")] == [site.head.ip, site.node.ip]
    (pair,) = site.api.ok("/cluster_info")["pairs"]
    assert (pair["from"], pair["to"], pair["transport"]) == ("context-0", "generation-0", "tcp")
    assert pair["bytes_per_s"] > 0
    assert tokens_of(site.other_api.events("/v1/completions", LONG)) == expected
    assert [api.metric("baton_requests_total") for api in (site.api, site.other_api)] == [2, 2]
    assert "generation-0" in site.ray("exec", "baton status")


def test_no_port_is_usable_without_its_key_or_token(site):
    assert Api(site.api.url).call("/v1/completions", LONG)[0] == 401
    assert "needs its token" in site.ray("exec", "RAY_AUTH_TOKEN=wrong baton stop", succeeds=False)
    addresses = [f"{host.ip}:{port}" for host in (site.head, site.node) for port in host.open_ports() - {22, 8000}]
    answers = dict(zip(addresses, at_once(ask_without_token, addresses), strict=True))
    assert answers[f"{site.head.ip}:6379"] == {"UNAUTHENTICATED"}
    assert set().union(*answers.values()) <= {"UNAUTHENTICATED", 401}, answers
    assert site.api.healthy()


def test_a_node_that_is_lost_is_taken_back_and_fetches_the_gated_model_again(site, expected):
    site.node.cut_power()
    wait_until(lambda: not site.api.healthy())
    waiting = site.api.start("/v1/completions", LONG)
    shutil.rmtree(site.node.home / "hub")
    site.node.boot()
    status, reply = waiting.result()
    assert (status, reply["choices"][0]["token_ids"]) == (200, expected)
    assert "node" in site.column("last_exit")[1]
    wait_until(site.other_api.healthy)
    assert sorted(site.downloaders) == [site.head.ip, site.node.ip, site.node.ip]


def test_a_node_with_a_stale_build_is_named_and_refused(site):
    with (site.node.home / "baton-checkout/gen_worker/role.py").open("a") as source:
        source.write("# Left from before.\n")
    status, reply = site.api.change("scale", role="generation", count=2)
    assert (status, f"node ({site.node.ip}) runs a stale build" in reply["error"]["message"]) == (409, True)


def test_after_the_head_is_lost_ray_up_brings_back_every_node_on_the_new_build(site, expected):
    site.head.cut_power()
    site.head.boot()
    source = site.checkout / "baton/__init__.py"
    source.write_text(source.read_text().replace('__version__ = "', '__version__ = "1!'))
    site.ray("up", "--yes")
    assert site.answer() == expected and site.api.ok("/version")["version"].startswith("1!")
    assert len(set(site.column("build")) - {build_id()}) == 1 == len(set(site.column("build")))
    assert sum("WorkerActor" in command for command in site.node.commands()) == 1


def test_no_secret_is_in_a_log_or_a_command_line(site):
    logs = [path for host in (site.head, site.node) for path in (host.folder / "ray").rglob("*") if path.is_file()]
    texts = [site.said, *site.head.commands(), *site.node.commands(), *(log.read_text("latin-1") for log in logs)]
    secrets = [hub.TOKEN, ADMIN_KEY, (site.head.home / ".ray/auth_token").read_text().strip()]
    assert any("generation-0 is ready" in text for text in texts)
    assert [secret for secret in secrets if any(secret in text for text in texts)] == []


def test_ray_down_leaves_no_process_on_any_node(site):
    assert site.head.commands() and site.node.commands()
    site.ray("down", "--yes")
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not site.head.commands() + site.node.commands(), timeout_s=120)
    assert site.head.commands() + site.node.commands() == []


def test_a_host_that_cannot_be_reached_is_named(site):
    site.node.cut_power()
    assert f"error: {site.node.ip} cannot be reached" in site.ray("up", "--yes", succeeds=False)
