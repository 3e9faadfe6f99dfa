"""Answers through the whole cluster: equal to transformers', and the same however they were computed."""

import json
import random
import shutil

import pytest
import torch
import transformers

from tests import models
from tests.cluster import Cluster, at_once

CONVERSATIONS = [
    ["What is the capital of France?"],
    ["Write a Python function that reverses a string."],
    ["Repeat this exactly: 🙂🚀🎉 and 👨‍👩‍👧"],
    ["请用中文介绍一下你自己。"],
    ["日本の首都はどこですか？"],
    ["Réponds en français : où est Besançon ?"],
    ["  leading spaces,\ttabs\n\nand newlines  "],
    ["What is 17 * 23?"],
    ["My name is Ada.", "Nice to meet you, Ada!", "What is my name?"],
    ["List three fruits.", "Apple, pear, plum.", "And three more?", "Fig, lime, date.", "Which came first?"],
    ["Summarise: " + "The committee met again, and again decided nothing. " * 40],
]
BOUNDARY_LENGTHS = [1, 15, 16, 17, 31, 32, 33, 288, 289]
PROSE = "A relay race is won or lost at the exchange, where the baton passes from one runner to the next. " * 20


def greedy(model, prompt, count):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, pad_token_id=models.EOS)
    return output[0, len(prompt) :].tolist()


def test_a_real_model_gives_the_tokens_and_text_of_transformers():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL)
    chats = [
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(each)]
        for each in CONVERSATIONS
    ]
    prompts = [tokenizer.encode(PROSE)[-length:] for length in BOUNDARY_LENGTHS]
    with Cluster(models.SMOL, dtype="float32") as cluster:
        chat_replies = at_once(lambda chat: cluster.chat(chat, max_tokens=24, return_token_ids=True), chats)
        text_replies = at_once(lambda prompt: cluster.complete(prompt, max_tokens=24), prompts)
        assert cluster.metric("baton_prefill_tokens_total", role="generation") == 0
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats] + prompts
    assert len(prompts) == 20
    for prompt, reply in zip(prompts, chat_replies + text_replies, strict=True):
        (choice,), expected = reply["choices"], greedy(oracle, prompt, 24)
        assert (reply["usage"]["prompt_tokens"], choice["token_ids"]) == (len(prompt), expected)
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        assert text == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("Mistral", {"sliding_window": None, "head_dim": 32}),
        ("Qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("Qwen3", {"head_dim": 16, "num_key_value_heads": 6, "rms_norm_eps": 1e-3}),
    ],
)
def test_each_family_gives_the_tokens_and_logprobs_of_transformers(tmp_path, family, settings):
    oracle = models.build(tmp_path, family, **settings)
    (tmp_path / "model.safetensors").unlink()
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    with Cluster(tmp_path) as cluster:
        for length in (1, 16, 45, 300):
            prompt = random.Random(length).choices(range(3, 259), k=length)
            (choice,) = cluster.complete(prompt, max_tokens=24, echo=True, logprobs=0)["choices"]
            assert choice["token_ids"] == greedy(oracle, prompt, 24)
            tokens = torch.tensor(prompt + choice["token_ids"])
            expected = oracle(tokens[None]).logits[0].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected.tolist()], abs=1e-3)


REQUESTS = [
    {
        "prompt": random.Random(index).choices(range(3, 259), k=length),
        "max_tokens": 40,
        "ignore_eos": True,
        "logprobs": 2,
    }
    | sampling
    for index, length in enumerate([1, 15, 32, 33, 100, 170])
    for sampling in (
        {},
        {
            "temperature": 1.1,
            "top_k": 50,
            "top_p": 0.9,
            "seed": index,
            "frequency_penalty": 0.5,
            "repetition_penalty": 1.2,
        },
    )
]


def choices_of(cluster, requests, threads=None):
    return at_once(lambda request: cluster.complete(**request)["choices"], requests, threads)


@pytest.fixture(scope="module")
def alone(tiny):
    """From one worker that prefills for itself, a request at a time, with no cache and no drafts."""
    cold = {"kv_cache_config": {"enable_block_reuse": False}, "speculative_config": {"max_draft_len": 0}}
    with Cluster(tiny, dtype="bfloat16", context={"num_instances": 0}, generation=cold) as cluster:
        return choices_of(cluster, REQUESTS, threads=1)


@pytest.mark.parametrize(
    ("settings", "evidence"),
    [
        ({}, ("baton_kv_transfer_bytes_total", {"transport": "shared_memory"})),
        (
            {"both": {"cache_transceiver_config": {"backend": "TCP"}}},
            ("baton_kv_transfer_bytes_total", {"transport": "tcp"}),
        ),
        ({"both": {"max_num_tokens": 7, "max_batch_size": 5}}, ("baton_cached_tokens_total", {})),
        (
            {"both": {"num_instances": 2, "router": {"type": "round_robin"}}},
            ("baton_prefill_tokens_total", {"worker": "context-1"}),
        ),
        ({"both": {"kv_cache_config": {"max_tokens": 224}}}, ("baton_preemptions_total", {})),
        (
            {"both": {"kv_cache_config": {"max_tokens": 224, "host_cache_size": "1MB"}}},
            ("baton_cached_tokens_total", {"source": "host"}),
        ),
        (
            {
                "schedule_style": "generation_first",
                "both": {"max_num_tokens": 20, "kv_cache_config": {"max_tokens": 400}},
            },
            ("baton_preemptions_total", {}),
        ),
    ],
    ids=["shared memory", "tcp", "chunked", "two and two", "preempted", "host tier", "generation first"],
)
def test_tokens_and_logprobs_are_the_same_in_a_batch_and_from_cache(tiny, alone, settings, evidence):
    with Cluster(tiny, dtype="bfloat16", **settings) as cluster:
        for _ in range(2):
            assert choices_of(cluster, REQUESTS * 2) == alone * 2
        assert cluster.metric(evidence[0], **evidence[1]) > 0


def test_dummy_weights_need_only_config_json_and_are_the_same_in_every_worker(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    answers = []
    for contexts in (0, 1):
        with Cluster(tmp_path, load_format="dummy", context={"num_instances": contexts}) as cluster:
            answers.append(cluster.tokens("Any text at all", max_tokens=30))
            status, reply = cluster.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
            assert (status, "no chat template" in reply["error"]["message"]) == (400, True)
    assert answers[0] == answers[1]
    assert len(set(answers[0])) > 5


def test_the_models_own_generation_defaults_apply_unless_overridden(tiny, tmp_path, cluster):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    defaults = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.3}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with Cluster(tmp_path) as own:
        assert own.tokens("Hi", temperature=None, seed=1) == cluster.tokens("Hi", seed=1, **defaults)
        assert own.tokens("Hi", repetition_penalty=1) == cluster.tokens("Hi")
