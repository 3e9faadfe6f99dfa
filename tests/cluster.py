"""Clusters for tests, without Ray: real ports and real transfers, with workers as threads or as processes."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
from prometheus_client.parser import text_string_to_metric_families

from baton import keys
from baton.config.reader import overlay
from baton.config.schema import ROLES, Config
from baton_cli.hosting import start_worker
from orchestrator.link import Member
from orchestrator.server import run_orchestrator

TOKEN = "the tests' cluster token"

# Workers fork from a process that has done the slow imports, so that replacing a killed one takes a moment.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.cluster", "worker_engine.worker", "worker_engine.ops.cpu.ops"])


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def at_once(function, items, threads=None):
    with ThreadPoolExecutor(threads or len(items)) as pool:
        return list(pool.map(function, items))


def prompt_of(length, seed=None):
    return random.Random(seed).choices(range(3, 259), k=length)


@contextlib.contextmanager
def sent(cluster, body):
    """A request whose connection is closed on leaving."""
    data = json.dumps({"ignore_eos": True} | body).encode()
    with socket.create_connection(cluster.url.removeprefix("http://").split(":")) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
        )
        yield connection


@contextlib.contextmanager
def held(owner, name):
    """Calls of a method wait until the block is left. Yields an event that is set once one is waiting."""
    reached, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*args):
        reached.set()
        released.wait()
        return original(*args)

    setattr(owner, name, waiting)
    try:
        yield reached
    finally:
        setattr(owner, name, original)
        released.set()


def tokens_of(events):
    return [token for event in events for choice in event["choices"] for token in choice["token_ids"]]


def on_call(owner, name, action):
    original = getattr(owner, name)

    def preceded(*args):
        action(*args)
        return original(*args)

    setattr(owner, name, preceded)


def make_config(model, *, both=None, context=None, generation=None, **settings):
    sections = {
        "context_servers": overlay(both or {}, context or {}),
        "generation_servers": overlay(both or {}, generation or {}),
    }
    return Config.model_validate(
        {"model": str(model), "served_model_name": "m", "port": 0, "hostname": "127.0.0.1", "device": "cpu"}
        | settings
        | sections
    )


class Api:
    """A client of a running cluster."""

    def __init__(self, url, key=None):
        self.url = url
        self.use_key(key)

    def use_key(self, key):
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        self._headers = {"x-api-key": key} if key else {}

    def open(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers or self._headers), timeout=200
            )
        except urllib.error.HTTPError as refusal:
            return refusal

    def call(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def start(self, path, body):
        """A call that goes on in the background."""
        return ThreadPoolExecutor(1).submit(self.call, path, body)

    def ok(self, path, body=None):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def complete(self, prompt, **fields):
        return self.ok("/v1/completions", {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields)

    def tokens(self, prompt, **fields):
        return self.complete(prompt, **{"ignore_eos": True} | fields)["choices"][0]["token_ids"]

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.ok("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 200} | fields)

    def events(self, path, body):
        with self.open(path, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            assert response.status == 200, response.read()
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            samples = [
                each for family in text_string_to_metric_families(response.read().decode()) for each in family.samples
            ]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def change(self, name, **order):
        return self.call(f"/_control/{name}", order, self._headers or {"x-api-key": keys.known_keys(keys.ADMIN_KEY)[0]})

    def healthy(self):
        with contextlib.suppress(OSError):
            return self.call("/health")[0] == 200

    def workers(self):
        return {worker["id"]: worker for worker in self.ok("/cluster_info")["workers"]}

    def wait_until_idle(self):
        gauges = [
            ("baton_kv_blocks", {"state": "active"}),
            ("vllm:num_requests_running", {}),
            ("vllm:num_requests_waiting", {}),
        ]
        wait_until(lambda: not any(self.metric(name, **labels) for name, labels in gauges), timeout_s=20)


class Cluster(Api):
    """Workers are threads here, so that a test can reach into them. On leaving, no block may be active."""

    def __init__(self, model, **settings):
        self.config = make_config(model, **settings)
        self.hosted = {}
        self.loop = asyncio.new_event_loop()
        self._stack = contextlib.AsyncExitStack()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.orchestrator = self.run(self._stack.enter_async_context(run_orchestrator(self.config, TOKEN)))
        self.fleet = self.orchestrator.fleet
        super().__init__(f"http://127.0.0.1:{self.orchestrator.port}")

    def __enter__(self):
        for role in ROLES:
            for index in range(self.config.servers(role).num_instances):
                self.add(f"{role}-{index}")
        self.wait_until_ready()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.audit()
        finally:
            self.close()

    def close(self):
        self.run(self._stack.aclose())
        self.loop.call_soon_threadsafe(self.loop.stop)
        for name in list(self.hosted):
            self.remove(name)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def add(self, name, config=None):
        role = name.partition("-")[0]
        self.hosted[name] = start_worker(config or self.config, role, "127.0.0.1", 0, TOKEN)
        self.run(self.fleet.enrol(Member(name, role, self.hosted[name].address)))

    def remove(self, name):
        self.hosted.pop(name).close()

    def gather_before_decoding(self, count):
        """Makes so many sequences overlap: the first decode step waits until the generation worker has them all."""
        engine = self.hosted["generation-0"].engine

        def forward(chunks):
            wait_until(lambda: engine._scheduler.load().waiting + engine._scheduler.load().running >= count)
            del engine.runner.forward
            return engine.runner.forward(chunks)

        engine.runner.forward = forward

    def wait_until_ready(self):
        """A first start compiles kernels."""
        wait_until(lambda: all(self.workers()[name]["state"] == "ready" for name in self.hosted), timeout_s=180)

    def audit(self):
        self.wait_until_idle()
        for worker in self.hosted.values():

            def is_clean(worker=worker):
                with worker.engine.scheduling() as scheduler:
                    scheduler.audit()
                    return (
                        not scheduler.pool.active and not scheduler.cache.host.active and not scheduler.load().waiting
                    )

            wait_until(is_clean, timeout_s=20)


def _serve(config, role, port, sabotage):
    worker = start_worker(config, role, "127.0.0.1", port, TOKEN)
    if sabotage:
        sabotage(worker)
    multiprocessing.parent_process().join()


class ProcessCluster(Cluster):
    """Workers are processes here, so that a test can kill them. A replacement takes the same address."""

    def __init__(self, model, sabotage=None, **settings):
        super().__init__(model, **settings)
        self._ports = {}
        self._sabotage = sabotage

    def add(self, name, config=None):
        role = name.partition("-")[0]
        if name not in self._ports:
            self._ports[name] = free_port()
            self.run(self.fleet.enrol(Member(name, role, f"127.0.0.1:{self._ports[name]}")))
        self.hosted[name] = FORKS.Process(
            target=_serve, args=(config or self.config, role, self._ports[name], self._sabotage)
        )
        self.hosted[name].start()

    def remove(self, name):
        process = self.hosted.pop(name)
        process.kill()
        process.join()

    def freeze(self, name):
        os.kill(self.hosted[name].pid, signal.SIGSTOP)

    @contextlib.contextmanager
    def supervised(self):
        """Replaces workers that die meanwhile. Yields the list of their names."""
        deaths, done = [], threading.Event()

        def supervise():
            while not done.wait(0.02):
                for name in [name for name, process in self.hosted.items() if not process.is_alive()]:
                    deaths.append(name)
                    self.add(name)

        supervisor = threading.Thread(target=supervise)
        supervisor.start()
        try:
            yield deaths
        finally:
            done.set()
            supervisor.join()

    def audit(self):
        self.wait_until_idle()
