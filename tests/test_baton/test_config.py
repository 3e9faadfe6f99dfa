import json

import pytest

from baton.config.reader import read_config
from baton.errors import ConfigError

FULL = """\
model: some/model
served_model_name: [smol]
device: cpu
gen_strip_message_history: false
schedule_style: generation_first
conditional_disagg_config:
  max_local_prefill_length: 100
request_log: requests.jsonl
simulation: {speedup: 1.0}
max_batch_size: 8
kv_cache_config: {max_tokens: 1000000000, enable_block_reuse: false}
context_servers:
  urls: ["localhost:8001", "localhost:8002"]
  router: {type: round_robin}
  kv_cache_config: {host_cache_size: 8GiB}
  cache_transceiver_config: {backend: TCP}
generation_servers:
  max_batch_size: 64
  scheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT}
  speculative_config: {decoding_type: NGram, max_draft_len: 4}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **overrides):
        path = tmp_path / "baton.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(path, **overrides)

    return read


def test_top_level_server_keys_are_defaults_for_both_sections(read):
    config, notes = read(FULL)
    context, generation = config.context_servers, config.generation_servers
    assert (context.max_batch_size, generation.max_batch_size) == (8, 64)
    assert context.kv_cache_config.max_tokens == generation.kv_cache_config.max_tokens == 10**9
    assert (context.kv_cache_config.host_cache_size, generation.kv_cache_config.host_cache_size) == (8 << 30, 0)
    assert (context.num_instances, generation.num_instances, notes) == (2, 1, [])


def test_the_printed_config_reads_back_the_same(read):
    config, _ = read(FULL)
    assert read(json.dumps(config.model_dump(mode="json")))[0] == config


def test_the_command_line_outranks_the_file(read):
    config, _ = read("model: a\nport: 1", model="b", port=None)
    assert (config.model, config.port, config.model_names) == ("b", 1, ["b"])


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + FULL.encode(),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        FULL.replace("false", "False"),
        FULL.replace("false", '"false"'),
        FULL.replace(": 64", ': "64"'),
        FULL.replace("1000000000", "1e9"),
        FULL.replace("TCP", "tcp").replace("GUARANTEED_NO_EVICT", "guaranteed_no_evict").replace("cpu", "CPU"),
        FULL.replace("[smol]", "smol").replace('"localhost:8001"', "http://localhost:8001/"),
        FULL.replace("max_batch_size: 64", "<<: {max_batch_size: 1}\n  max_batch_size: 64"),
        FULL.replace("reuse: false", "reuse: *no").replace("history: false", "history: &no false"),
        "---\n" + FULL + "chat_template:\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_config(read, text):
    assert read(text) == read(FULL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\ncontext_servers:\n  max_bach_size: 4", "line 3: context_servers.max_bach_size: .* max_batch_size"),
        ("model: a\nport: 1\nmodel: b", "line 3: model is already set on line 1"),
        ("model: a\nmax_batch_size: 0", "line 2: max_batch_size: .* greater than or equal to 1"),
        ("model: a\nmax_batch_size: yes", "line 2: max_batch_size: should be a number"),
        ("model: a\n\nfree_gpu_memory_fraction: 90", "line 3: free_gpu_memory_fraction: .* less than or equal to 1"),
        ("device: gpu", "line 1: device: .*'cuda'"),
        ("generation_servers:\n  gen_strip_message_history: true", "line 2: .* top level only"),
        ("context_servers:\n  speculative_config: {}", "line 2: .* under generation_servers"),
        ("tokens_per_block: 32", "belongs under kv_cache_config"),
        ("max-model-len: 4096", "Baton's is max_seq_len"),
        ("api-key: secret", "line 1: api-key: .* BATON_API_KEY$"),
        ("tensor-parallel-size: 2", "is spelled tensor_parallel_size"),
        ("ssl_keyfile: key.pem", "ssl_certfile is not"),
        ("resources: {GPU: 2}", "a worker uses 1"),
        ("autoscaling: {interval_s: 1}", "line 1: autoscaling.max_workers: .*required"),
        ("autoscaling: {max_workers: 3}\nnum_instances: 2", "at most 3 in all"),
        ("context_servers:\n  pipeline_parallel_size: 2", "line 2: .*pipeline_parallel_size: is not supported"),
        ("context_servers:\n  num_instances: 2\n  urls: [a:1]", "num_instances is 2, but urls lists 1"),
        ("context_servers:\n  urls: [localhost]", "line 2: .* should be host:port"),
        ("context_servers:\n  kv_cache_config: {tokens_per_block: 32}", "tokens_per_block is 32 for context_servers"),
        ("context_servers: 3", "line 1: context_servers"),
        ("context_servers:\n\tnum_instances: 1", "line 2: .* not tabs"),
        ("model:\xa0a\nport: 1", "no-break spaces"),
        ("```yaml\nmodel: a\n```", "Markdown fence"),
        ("- model", "key: value"),
        ("model: !!python/object/apply:os.getcwd []", "line 1: .* constructor"),
        ("model: " + "[" * 5000, "not readable"),
        (b"model: caf\xe9", "UTF-8"),
        (b"#" * (2 << 20), "larger than"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_line_the_key_and_the_fix(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_keys_of_another_engine_are_named_once(read):
    section = "{disable_overlap_scheduler: true, cache_transceiver_config: {backend: nixl}}"
    config, notes = read(f"backend: pytorch\ncontext_servers: {section}\ngeneration_servers: {section}")
    assert config.context_servers.cache_transceiver_config.backend == "DEFAULT"
    assert [" ".join(notes).count(word) for word in ("NIXL", "disable_overlap_scheduler")] == [1, 1]


def test_configs_written_for_tensorrt_llm_are_accepted(data):
    configs = {path.stem: read_config(path)[0] for path in (data / "trtllm_configs").glob("*.yaml")}
    assert configs["ctxtp2_gentp1"].context_servers.tensor_parallel_size == 2
    example = configs["example"]
    assert example.context_servers.kv_cache_config.free_gpu_memory_fraction == 0.2
    assert example.generation_servers.kv_cache_config.free_gpu_memory_fraction == 0.25
