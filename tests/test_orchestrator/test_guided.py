import json
import os
import re

import jsonschema
import psutil
import pytest

from baton.checkpoint import Checkpoint
from baton.grammar import GrammarCompiler, GrammarError
from orchestrator import grammar_check
from orchestrator.text.grammars import GrammarWriter
from orchestrator.text.reasoning import Thinking
from orchestrator.text.tokenizer import Tokenizer
from tests import models
from tests.cluster import Cluster, at_once, sent, wait_until

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2, "uniqueItems": False},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "$defs": {"tag": {"enum": ["a", "b"]}},
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def answer(cluster, response_format, **fields):
    (choice,) = cluster.chat("Go", response_format=response_format, **fields)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def bias(cluster, text, amount=100):
    return dict.fromkeys(cluster.ok("/tokenize", {"prompt": text})["tokens"], amount)


@pytest.mark.parametrize("seed", range(5))
def test_each_kind_of_format_holds_from_the_first_token(cluster, seed):
    sampled = {"temperature": 1.5, "seed": seed}
    jsonschema.validate(json.loads(answer(cluster, as_schema(SCHEMA), **sampled)), SCHEMA)
    assert isinstance(
        json.loads(answer(cluster, {"type": "json_object"}, logit_bias=bias(cluster, '}"', 9), **sampled)), dict
    )
    assert re.fullmatch(
        r"[0-9]{3}/[a-cé]{2,4}", answer(cluster, {"type": "regex", "regex": r"[0-9]{3}/[a-cé]{2,4}"}, **sampled)
    )
    for grammar in ('root ::= word " " word\nword ::= "yes" | "no"', 'start: WORD " " WORD\nWORD: "yes" | "no"'):
        assert re.fullmatch("(yes|no) (yes|no)", answer(cluster, {"type": "ebnf", "ebnf": grammar}, **sampled))


@pytest.mark.parametrize("as_format", [False, True])
def test_a_structural_tag_constrains_only_what_follows_a_trigger(cluster, as_format):
    structures = [{"begin": f"<<{name}>", "schema": {"const": name}, "end": ";"} for name in "ab"]
    form = {"type": "structural_tag", "triggers": ["<<"], "structures": structures}
    if as_format:
        tags = [each | {"content": {"type": "json_schema", "json_schema": each["schema"]}} for each in structures]
        form = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<<"], "tags": tags}}
    reply = cluster.chat(
        "Go", response_format=form, logit_bias=bias(cluster, "<x", 30), temperature=2, seed=0, max_tokens=300
    )
    *tagged, _ = reply["choices"][0]["message"]["content"].split(";")
    assert len(tagged) > 3 and any("x" in text for text in tagged)
    assert all(re.fullmatch(r'(<?x)*<<([ab])>"\2"', text) for text in tagged)


def test_a_schema_with_thousands_of_optional_properties_is_followed_to_the_end(cluster):
    schema = {
        "type": "object",
        "properties": {f"k{index}": {"const": 1} for index in range(3000)},
        "additionalProperties": False,
    }
    reply = json.loads(answer(cluster, as_schema(schema), logit_bias=bias(cluster, '"') | bias(cluster, "}", 50)))
    assert reply and jsonschema.validate(reply, schema) is None


def test_whitespace_is_bounded(cluster):
    jsonschema.validate(json.loads(answer(cluster, as_schema(SCHEMA), logit_bias=bias(cluster, " \n\t"))), SCHEMA)


def test_a_finished_grammar_outranks_min_tokens_and_adds_no_text_under_ignore_eos(cluster):
    assert answer(cluster, {"type": "regex", "regex": "a{1,3}"}, min_tokens=9, logit_bias={models.EOS: 100}) == "aaa"
    reply = cluster.chat(
        "Go",
        response_format={"type": "regex", "regex": "ab?"},
        ignore_eos=True,
        logit_bias={models.EOS: 9},
        max_tokens=9,
    )
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("a", 9)


def test_a_real_model_fills_a_schema_through_the_stock_client(smol):
    import pydantic

    class City(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        is_capital: bool

    question = [{"role": "user", "content": "Describe Paris as JSON."}]
    reply = smol.openai.chat.completions.parse(model="m", messages=question, response_format=City, temperature=0)
    assert "Paris" in reply.choices[0].message.parsed.city


def chain_of_references(length):
    links = {f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}], "type": "array"} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("form", "named"),
    [
        (as_schema({"type": "strin"}), "strin"),
        (as_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (as_schema({"not": {}, "x-guidance": {"lenient": True}}), "not"),
        (as_schema({"oneOf": [{"type": "string"}, {"minLength": 2}]}), "oneOf"),
        (as_schema({"$ref": "other.json"}), "other.json"),
        (as_schema(False), "nsatisfiable"),
        (as_schema({"enum": ["x" * 300_000]}), "the limit is"),
        (as_schema(chain_of_references(3500)), "response_format"),
        ({"type": "regex", "regex": "(a"}, "unclosed group"),
        ({"type": "regex", "regex": r"(a)\1"}, "backreferences"),
        ({"type": "ebnf", "ebnf": "root ::= missing"}, "missing"),
        ({"type": "ebnf", "ebnf": "root ::= " + "(" * 5000}, "ebnf"),
        ({"type": "ebnf", "ebnf": "start: " + "(" * 50_000}, "response_format"),
        (
            {"type": "structural_tag", "triggers": ["a"], "structures": [{"begin": "b", "schema": {}, "end": ""}]},
            "trigger",
        ),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_grammar_is_a_400_with_the_reason_and_harms_no_other_stream(cluster, form, named):
    other = cluster.events("/v1/completions", {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True})
    next(other)
    status, reply = cluster.call("/v1/completions", {"prompt": "Hi", "response_format": form, "stream": True})
    assert (status, named in reply["error"]["message"]) == (400, True), reply
    assert list(other)[-1]["usage"]["completion_tokens"] == 300


def test_concurrent_requests_with_one_new_grammar_have_it_checked_once(cluster, monkeypatch):
    asked, ask = [], grammar_check.GrammarCheck._ask
    monkeypatch.setattr(grammar_check.GrammarCheck, "_ask", lambda *args: asked.append(args) or ask(*args))
    assert at_once(lambda _: answer(cluster, {"type": "regex", "regex": "twins"}), range(8)) == ["twins"] * 8
    assert len(asked) == 1


def test_a_slow_compile_blocks_nothing_and_ends_with_its_request_or_its_budget(cluster, monkeypatch):
    def children():
        own = [each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid()]
        return [each for each in own if "orchestrator.grammar_check" in str(each.info["cmdline"])]

    def frozen_children(pattern):
        """A child that is stopped stands for one that is compiling, however fast the machine."""
        answer(cluster, {"type": "regex", "regex": pattern})
        for child in (found := children()):
            child.suspend()
        return found

    slow = {"prompt": "Hi", "response_format": {"type": "regex", "regex": "slow"}}
    monkeypatch.setattr(grammar_check, "BUDGET_S", 600)
    frozen = frozen_children("first")
    with sent(cluster, slow):
        assert cluster.healthy() and cluster.tokens("Hi")
    wait_until(lambda: not all(child.is_running() for child in frozen))
    for child in children():
        child.resume()

    frozen_children("second")
    monkeypatch.setattr(grammar_check, "BUDGET_S", 0.2)
    status, reply = cluster.call("/v1/completions", slow)
    assert (status, "to compile" in reply["error"]["message"]) == (400, True)
    for child in children():
        child.resume()


@pytest.mark.parametrize(("pool_tokens", "preempts"), [(512, False), (128, True)])
def test_a_grammar_survives_preemption(tmp_path, pool_tokens, preempts):
    models.build(tmp_path, tokenizer=models.character_tokenizer(), num_hidden_layers=1)
    generation = {
        "kv_cache_config": {"max_tokens": pool_tokens},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
    }
    with Cluster(tmp_path, generation=generation) as cluster:
        cluster.gather_before_decoding(2)
        fields = {"max_tokens": 95, "response_format": {"type": "regex", "regex": "a{31}b{32}c{32}"}}
        replies = at_once(lambda prompt: cluster.complete(prompt, **fields), ["one", "two"])
        assert [reply["choices"][0]["text"] for reply in replies] == ["a" * 31 + "b" * 32 + "c" * 32] * 2
        assert (cluster.metric("baton_preemptions_total") > 0) == preempts


def test_every_schema_of_the_suite_is_refused_by_name_or_admits_no_invalid_instance(tiny, data):
    checkpoint = Checkpoint(tiny)
    compiler, tokenizer = GrammarCompiler(checkpoint), Tokenizer(checkpoint)

    def admits(source, instance):
        grammar, tokens = (
            compiler.compile(source),
            tokenizer.encode(json.dumps(instance, ensure_ascii=False), add_special_tokens=False),
        )
        return all(
            grammar.allowed(tokens[:at])[token // 8] >> token % 8 & 1 for at, token in enumerate([*tokens, models.EOS])
        )

    admitted, wrong, unnamed = 0, [], []
    for case in (
        case for path in sorted((data / "json_schema_suite").glob("*.json")) for case in json.loads(path.read_text())
    ):
        writer = GrammarWriter({})
        source = writer.finish(writer.json_schema(case["schema"]), Thinking.NEVER)
        try:
            verdicts = [(test, admits(source, test["data"])) for test in case["tests"]]
        except GrammarError as error:
            keywords = set(re.findall(r'"([$\w]+)":', json.dumps(case["schema"])))
            if not any(word in str(error) for word in [*keywords, "nsatisfiable", 'Unimplemented keys: ["']):
                unnamed.append((case["description"], str(error)))
            continue
        admitted += sum(verdict for _, verdict in verdicts)
        wrong += [
            (case["description"], test["description"]) for test, verdict in verdicts if verdict and not test["valid"]
        ]
    assert (wrong, unnamed) == ([], [])
    assert admitted > 150


def test_a_checker_that_cannot_start_is_not_blamed_on_the_grammar(tiny, monkeypatch):
    with Cluster(tiny, device="simulated") as cluster:
        body = {"prompt": "Hi", "response_format": {"type": "regex", "regex": "ab"}}
        with monkeypatch.context() as patch:
            patch.setattr("sys.executable", "false")
            status, reply = cluster.call("/v1/completions", body)
        assert (status, "could not start" in reply["error"]["message"]) == (500, True)
        assert cluster.ok("/v1/completions", body)["choices"][0]["text"] == "ab"
