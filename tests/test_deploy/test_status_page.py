"""`GET /` in headless Chromium."""

import contextlib
import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from baton import keys
from tests import models
from tests.cluster import Cluster, prompt_of, wait_until

pytestmark = pytest.mark.deploy

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@contextlib.contextmanager
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in QUIET.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def texts(browser, selector):
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.textContent)"
    )
    return browser.execute_script(script, selector)


def enter(browser, field, text):
    browser.find_element("id", field).clear()
    browser.find_element("id", field).send_keys(text + "\n")


def test_the_page_shows_the_cluster_as_it_changes(tiny, browser):
    with Cluster(tiny, both={"kv_cache_config": {"host_cache_size": "2MB"}}) as cluster:
        browser.get(cluster.url)
        wait_until(lambda: texts(browser, "#health") == ["healthy"])
        assert texts(browser, "#context b, #generation b") == ["context-0", "generation-0"]
        assert texts(browser, "#context .tier small:first-child") == ["device", "host"]

        reply = cluster.complete(prompt_of(100), max_tokens=50, ignore_eos=True)
        wait_until(lambda: texts(browser, "#throughput rect") and texts(browser, "#latency rect"))
        wait_until(lambda: texts(browser, "#requests td")[:4] == [reply["id"], "100", "0", "50"])
        assert len(texts(browser, "#requests .bar i")) == 5
        assert texts(browser, "#context .tier small:last-child")[0] == "96 tokens"
        assert "context-0 → generation-0shared_memory" in texts(browser, "#pairs")[0]

        cluster.remove("generation-0")
        wait_until(lambda: texts(browser, "#generation .badge") == ["lost"])
        assert "no generation worker" in texts(browser, "#health")[0]
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert (set(fetched), browser.get_log("browser")) == ({f"{cluster.url}/status"}, [])
    wait_until(lambda: texts(browser, "#health") == ["the server does not answer"])


def test_chat_works_behind_the_key_and_what_clients_and_models_write_stays_text(tmp_path, browser, monkeypatch):
    """The markup is one of the model's tokens, and its weights are set so that it says nothing else."""
    monkeypatch.setenv(keys.API_KEY, "for clients")
    model = models.build(
        tmp_path, tokenizer=(tokenizer := models.byte_tokenizer(added=[MARKUP])), max_position_embeddings=128
    )
    model.model.embed_tokens.weight.data[:, 0] = 1e4
    model.lm_head.weight.data[tokenizer.token_to_id(MARKUP), 0] = 1e3
    model.save_pretrained(tmp_path)
    cluster = Cluster(tmp_path, served_model_name=MARKUP)
    cluster.use_key(admin_key := keys.known_keys(keys.ADMIN_KEY)[0])
    with cluster:
        cluster.call("/v1/completions", {"prompt": "Hi"}, {"X-Request-Id": MARKUP, "x-api-key": admin_key})
        browser.get(cluster.url)
        wait_until(lambda: texts(browser, "#health") == ["locked"])
        enter(browser, "key", "a guess")
        wait_until(lambda: texts(browser, "#health") == ["wrong key"])
        assert texts(browser, "#main") == []
        enter(browser, "key", admin_key)
        wait_until(lambda: texts(browser, "#health") == ["healthy"])

        enter(browser, "question", "<i>Hi</i>")
        wait_until(lambda: texts(browser, "#send") == ["Send"])
        question, answer = texts(browser, "#turns p")
        assert (question, answer[: 2 * len(MARKUP)]) == ("<i>Hi</i>", 2 * MARKUP)
        assert texts(browser, "#model") == [MARKUP] and MARKUP in texts(browser, "#requests td")
        assert (browser.title, browser.find_elements("css selector", "img, #turns b, #turns i")) == ("Baton", [])

        enter(browser, "question", "More")  # With the history, it no longer fits.
        assert "at most 127 fit" in wait_until(lambda: texts(browser, "#turns .error"))[0]


def test_a_page_of_another_origin_cannot_drive_a_keyless_server(cluster, browser, tmp_path):
    before = cluster.metric("baton_requests_total")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        script = "return fetch(arguments[0], {method: 'POST', mode: 'no-cors', body: arguments[1]}).then(() => true)"
        for origin, served in ((f"http://127.0.0.1:{other.server_port}", 0), (cluster.url, 1)):
            browser.get(origin)
            assert browser.execute_script(script, f"{cluster.url}/v1/completions", '{"prompt": "Hi"}')
            assert cluster.metric("baton_requests_total") == before + served
        other.shutdown()
