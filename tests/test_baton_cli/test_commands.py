import json

from baton_cli.terminal import plain
from tests import models
from tests.cluster import Cluster, free_port
from tests.test_baton_cli.launch import baton


def test_check_prints_the_resolved_config_and_loads_nothing_heavy(tmp_path):
    (config := tmp_path / "baton.yaml").write_text("model: not/downloaded\nbackend: pytorch\nmax_batch_size: 4")
    for heavy in ("torch", "ray", "numba", "huggingface_hub"):
        (tmp_path / f"{heavy}.py").write_text("raise ImportError")
    result = baton("check", config, cwd=tmp_path)
    assert json.loads(result.stdout)["generation_servers"]["max_batch_size"] == 4
    assert (result.returncode, "no effect: backend" in result.stderr) == (0, True)


def test_check_exits_2_on_a_bad_or_missing_file(tmp_path):
    (config := tmp_path / "baton.yaml").write_text("model: a\nprot: 1")
    assert (baton("check", config).returncode, baton("check", tmp_path / "missing").returncode) == (2, 2)
    assert baton("check", config).stderr == f"error: {config}, line 2: prot: is not a known key; did you mean port?\n"


def test_chat_keeps_the_conversation(smol):
    result = baton(
        "chat", "--url", smol.url, "--temperature", 0, "--max-tokens", 12, input="My name is Ada.\n\nWhat is my name?\n"
    )
    turns = [{"role": "user", "content": "My name is Ada."}]
    turns += [smol.chat(turns, max_tokens=12)["choices"][0]["message"], {"role": "user", "content": "What is my name?"}]
    assert (
        result.stdout
        == f"{turns[1]['content']}\n{smol.chat(turns, max_tokens=12)['choices'][0]['message']['content']}\n"
    )


def test_text_cannot_drive_the_terminal():
    assert plain("a\x1b]0;title\x07\r\x9b[bold]\n\tb") == "a]0;title[bold]\n\tb"


def test_a_server_that_is_not_there_is_one_line():
    for command in ("chat", "bench"):
        result = baton(command, "--url", f"127.0.0.1:{free_port()}", input="")
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def test_bench_sends_each_workload_to_each_server(tmp_path):
    models.build(tmp_path, max_position_embeddings=4096)
    with Cluster(tmp_path) as cluster:
        result = baton(
            "bench", "--url", cluster.url, "--url", f"{cluster.url}/v1", "--tokenizer", tmp_path, "--json", "-"
        )
    rows = json.loads(result.stdout)["results"]
    counts = {
        row["workload"]: (row["requests"], row["prompt_tokens"] // row["requests"], row["completion_tokens"])
        for row in rows
    }
    assert len(rows) == 12 and all(row["value"] > 0 for row in rows)
    assert [counts[name] for name in ("solo", "batch", "long")] == [(3, 130, 384), (32, 130, 4096), (2, 2000, 16)]
    assert [counts[name][0] for name in ("mixed", "agents", "guided")] == [7, 24, 24]
    assert "Lead" in result.stderr
