import math

import openai
import pytest

from baton import __version__
from orchestrator.api import inference
from tests import models
from tests.cluster import at_once, held

HELLO = [{"role": "user", "content": "Hello"}]


def forced(text):
    """Makes any model write exactly this."""
    return {"response_format": {"type": "regex", "regex": text}}


def both_ways(cluster, **fields):
    """The text and the finish reason, which must be the same streamed and not."""
    body = {"messages": HELLO, "max_tokens": 100} | fields
    (whole,) = cluster.ok("/v1/chat/completions", body)["choices"]
    pieces = [choice for chunk in cluster.events("/v1/chat/completions", body) for choice in chunk["choices"]]
    assert "".join(each["delta"].get("content", "") for each in pieces) == whole["message"]["content"]
    assert [each["finish_reason"] for each in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    return whole["message"]["content"], whole["finish_reason"]


def test_the_stock_client_streams_a_real_answer(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": "m", "messages": question, "temperature": 0, "max_tokens": 30}
    *chunks, last = smol.openai.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    whole = smol.openai.chat.completions.create(**options)
    assert (chunks[0].choices[0].delta.role, bool(chunks[0].choices[0].delta.content)) == ("assistant", True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert "Paris" in whole.choices[0].message.content
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_the_cluster_describes_itself(cluster):
    assert [model.id for model in cluster.openai.models.list()] == [cluster.openai.models.retrieve("m").id] == ["m"]
    assert (cluster.ok("/version"), cluster.ok("/health"), cluster.ok("/live")) == (
        {"version": __version__},
        *[{"status": "ok"}] * 2,
    )
    assert [(each["role"], each["state"]) for each in cluster.workers().values()] == [
        ("context", "ready"),
        ("generation", "ready"),
    ]


def test_characters_that_span_tokens_and_the_hand_off_arrive_whole(cluster):
    assert both_ways(cluster, **forced("🙂你好é")) == ("🙂你好é", "stop")
    assert both_ways(cluster, **forced("a🙂"), max_tokens=3) == ("a", "length")


def test_no_part_of_a_stop_string_is_sent_unless_it_is_never_completed(cluster):
    text = forced("one ENx two END three")
    assert both_ways(cluster, **text, stop=["three", "END"]) == ("one ENx two ", "stop")
    assert both_ways(cluster, **text, stop="END", max_tokens=14) == ("one ENx two EN", "length")
    assert both_ways(cluster, **text, stop="END", include_stop_str_in_output=True) == ("one ENx two END", "stop")
    assert both_ways(cluster, **text, stop="EN", min_tokens=8) == ("one ENx two ", "stop")
    assert cluster.chat("Hi", **text, stop="END")["usage"]["completion_tokens"] == len("one ENx two END")


def test_stop_tokens_end_an_answer_but_not_before_min_tokens(cluster):
    tokens = cluster.tokens("Hi")
    assert cluster.tokens("Hi", stop_token_ids=[tokens[3]]) == tokens[: tokens.index(tokens[3]) + 1]
    ending = cluster.tokens("Hi", logit_bias={models.EOS: 100}, min_tokens=5, ignore_eos=False)
    assert (len(ending), ending.index(models.EOS)) == (6, 5)


def test_a_seed_repeats_an_answer_and_its_absence_does_not(cluster):
    answers = [tuple(cluster.tokens("Hi", temperature=1.5, seed=seed)) for seed in (1, 1, 2, -1, None, None)]
    assert (answers[0], len(set(answers))) == (answers[1], 5)


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_sampling_is_greedy(cluster, extreme):
    assert cluster.tokens("Hi", **{"temperature": 1, "seed": 0} | extreme) == cluster.tokens("Hi")


@pytest.mark.parametrize("top_k", [-1, 0, 260, 2**31, 2**70])
def test_a_top_k_that_cuts_nothing_is_no_top_k(cluster, top_k):
    assert cluster.tokens("Hi", temperature=1, seed=0, top_k=top_k) == cluster.tokens("Hi", temperature=1, seed=0)


def test_concurrent_requests_each_get_their_n_choices_and_compute_the_prompt_once(cluster):
    before = cluster.metric("baton_prefill_tokens_total")
    replies = at_once(
        lambda seed: cluster.complete([10 + seed] * 161, n=3, temperature=1, seed=seed, ignore_eos=True), range(8)
    )
    assert cluster.metric("baton_prefill_tokens_total") - before == 8 * (161 + 2)
    for seed, reply in enumerate(replies):
        assert [(each["index"], each["finish_reason"]) for each in reply["choices"]] == [
            (i, "length") for i in range(3)
        ]
        assert len({tuple(each["token_ids"]) for each in reply["choices"]}) == 3
        assert reply["choices"][0]["token_ids"] == cluster.tokens([10 + seed] * 161, temperature=1, seed=seed)
        assert list(reply["usage"].values()) == [161, 48, 209, {"cached_tokens": 0}]


def test_a_batch_of_prompts_answers_each_as_if_alone(cluster):
    for prompts in (["one", "two"], [[5, 6], [7]]):
        choices = cluster.complete(prompts, n=2, ignore_eos=True)["choices"]
        assert [each["token_ids"] for each in choices] == [
            cluster.tokens(prompt) for prompt in prompts for _ in range(2)
        ]


def test_there_is_one_logprob_for_each_token_streamed_or_not(smol):
    options = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 5}
    whole = smol.openai.chat.completions.create(**options).choices[0]
    chunks = smol.openai.chat.completions.create(**options, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == whole.logprobs.content
    assert bytes(byte for entry in whole.logprobs.content for byte in entry.bytes).decode() == whole.message.content
    for entry in whole.logprobs.content:
        assert (len(entry.top_logprobs), entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (
            5,
            entry.token,
            entry.logprob,
        )
        assert sum(math.exp(each.logprob) for each in entry.top_logprobs) <= 1.0001


def test_echo_scores_a_prompt_as_evaluation_harnesses_ask_even_when_it_is_cached(smol):
    prompt = "The capital of France is Paris, and the capital of Germany is Berlin, and the capital of Italy is Rome"
    first, again = (
        smol.openai.completions.create(model="m", prompt=prompt, max_tokens=0, echo=True, logprobs=1) for _ in "12"
    )
    scores = first.choices[0].logprobs
    assert (first.choices, first.choices[0].text, first.usage.completion_tokens) == (again.choices, prompt, 0)
    assert ("".join(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (prompt, None, None)
    assert prompt[scores.text_offset[-1] :] == " Rome" == max(scores.top_logprobs[-1], key=scores.top_logprobs[-1].get)


def test_what_real_clients_send_is_accepted(cluster):
    nulls = dict.fromkeys(
        ["stop", "n", "seed", "top_p", "tools", "tool_choice", "response_format", "logprobs", "stream", "max_tokens"]
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "name": "ada", "content": parts}]
    reply = cluster.chat(messages, **nulls, max_completion_tokens=7, best_of=1, user="u", store=False, ignore_eos=True)
    plain = cluster.chat(
        [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a\nb"}], max_tokens=7, ignore_eos=True
    )
    assert reply["choices"] == plain["choices"]

    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = cluster.openai.completions.create(
        model="m", prompt="Hi", stream=True, stream_options=options, extra_body={"ignore_eos": True}
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 16)


def test_tokenize_and_detokenize_agree_with_what_is_served(cluster):
    tokens = cluster.ok("/tokenize", {"messages": HELLO})
    assert tokens["count"] == len(tokens["tokens"]) == cluster.chat(HELLO)["usage"]["prompt_tokens"]
    assert (
        cluster.ok("/detokenize", tokens)["prompt"]
        == "<|bos|><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_silent_stream_gets_comments(cluster, monkeypatch):
    monkeypatch.setattr(inference, "KEEP_ALIVE_S", 0.2)
    with held(cluster.hosted["context-0"].engine.runner, "forward"):
        stream = cluster.open("/v1/completions", {"prompt": "Hi", "stream": True})
        assert [stream.readline() for _ in range(4)] == [b": waiting\n", b"\n"] * 2
    with stream:
        assert stream.read().endswith(b"data: [DONE]\n\n")


def test_an_unknown_model_is_a_404(cluster):
    with pytest.raises(openai.NotFoundError, match="ask for 'm'"):
        cluster.openai.completions.create(model="other", prompt="Hi")
