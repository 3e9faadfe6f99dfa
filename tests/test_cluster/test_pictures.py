"""Pictures in chat, through the whole cluster, on a tiny random SmolVLM that transformers also runs."""

import base64
import http.server
import json
import threading

import numpy as np
import pytest
import transformers
from PIL import Image

from baton import pictures
from baton.checkpoint import Checkpoint
from tests import models
from tests.cluster import Cluster, at_once
from tests.media import file_of, logits_in, part_of, picture, poison

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.build_smolvlm(folder := tmp_path_factory.mktemp("smolvlm"))
    return folder


@pytest.fixture(scope="module")
def processor(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=tokenizer.chat_template)


@pytest.fixture(scope="module")
def _seeing(folder):
    settings = {"gather_generation_logits": True, "allowed_media_domains": ["127.0.0.1"]}
    with Cluster(folder, both={"kv_cache_config": {"max_tokens": 8192}}, **settings) as cluster:
        poison(cluster)
        yield cluster


@pytest.fixture
def seeing(_seeing):
    yield _seeing
    _seeing.audit()


def ask(api, *parts, **fields):
    fields = {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True} | fields
    return api.chat([{"role": "user", "content": list(parts)}], **fields)


def tokens_in(reply):
    return reply["choices"][0]["token_ids"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("sizes", [[], [(50, 40)], [(7, 200), (300, 31)]])
def test_the_prompt_and_the_logits_equal_transformers(seeing, folder, processor, sizes):
    images = [picture(*size) for size in sizes]
    words = {"type": "text", "text": "What is this?"}
    turn = {"role": "user", "content": [*({"type": "image"} for _ in images), words]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=images or None, return_tensors="pt", add_special_tokens=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    expected = model.generate(
        **inputs, max_new_tokens=12, eos_token_id=-1, output_logits=True, return_dict_in_generate=True
    )

    parts = [*map(part_of, images), words]
    assert seeing.ok("/tokenize", {"messages": [turn | {"content": parts}]})["tokens"] == inputs.input_ids[0].tolist()
    (choice,) = ask(seeing, *parts, return_generation_logits=True)["choices"]
    np.testing.assert_allclose(logits_in(choice), np.concatenate(expected.logits), atol=2e-4)


def test_pictures_of_any_shape_are_cut_as_transformers_cuts_them(folder, processor):
    tiling, chance = pictures.Tiling.of(Checkpoint(folder)), np.random.default_rng(0)
    for size in [(1, 1), (1, 500), (500, 1), (24, 24), (49, 25), *chance.integers(1, 120, (40, 2)).tolist()]:
        expected = processor.image_processor([picture(*size)], input_data_format="channels_first").pixel_values[0]
        tiles = [tiling.normalize(tile).transpose(2, 0, 1) for tile in tiling.cut(file_of(picture(*size)))]
        np.testing.assert_allclose(tiles, expected, atol=1e-6)


def test_another_picture_reuses_nothing_from_its_place_on_and_the_first_is_a_hit(seeing):
    before, first, second = "Some words that come first. " * 2, part_of(picture(seed=1)), part_of(picture(seed=2))
    a, b, again = (ask(seeing, before, part, "Well?") for part in (first, second, first))
    assert cached(b) == 64
    assert tokens_in(b) == tokens_in(ask(seeing, before, second, "Well?", cache_salt="cold")) != tokens_in(a)
    assert (cached(again), tokens_in(again)) == ((a["usage"]["prompt_tokens"] - 1) // 16 * 16, tokens_in(a))


def test_truncating_one_pictures_conversation_keeps_anothers(seeing):
    first, second = part_of(picture(seed=3)), part_of(picture(seed=4))
    ask(seeing, first), ask(seeing, second)
    seeing.ok(
        "/_control/kv_cache/truncate", {"messages": [{"role": "user", "content": [first]}], "messages_to_retain": []}
    )
    assert cached(ask(seeing, first)) == 0 < cached(ask(seeing, second))


@pytest.mark.parametrize("stripped", [False, True])
def test_a_picture_in_an_earlier_turn_gives_the_same_answer_after_a_preemption(seeing, folder, stripped):
    def converse(api, seed):
        turns = [[part_of(picture(seed=seed)), "Look."], "I see.", "And now?"]
        messages = [
            {"role": role, "content": turn} for role, turn in zip(["user", "assistant", "user"], turns, strict=True)
        ]
        return tokens_in(api.chat(messages, max_tokens=150, ignore_eos=True, return_token_ids=True))

    both = {"kv_cache_config": {"enable_block_reuse": False}, "max_num_tokens": 20}
    pool = {"kv_cache_config": {"max_tokens": 512}}
    with Cluster(folder, gen_strip_message_history=stripped, both=both, generation=pool) as cluster:
        poison(cluster)
        cluster.gather_before_decoding(4)
        assert at_once(lambda seed: converse(cluster, seed), range(4)) == [converse(seeing, seed) for seed in range(4)]
        assert cluster.metric("baton_preemptions_total")
        assert bool(cluster.metric("baton_resumes_total", reason="handed_back")) == stripped


def test_a_picture_as_people_save_it_is_seen_as_they_see_it():
    plain, exif = picture(), Image.Exif()
    exif[0x0112] = 6  # Turn a quarter to the right.
    grey = plain.convert("L")
    for file, expected in [
        (file_of(plain.rotate(90, expand=True), exif=exif), plain),
        (file_of(plain, "WEBP", lossless=True), plain),
        (file_of(plain, "BMP"), plain),
        (file_of(Image.new("RGBA", (3, 3))), Image.new("RGB", (3, 3), "white")),
        (file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        (file_of(grey, "GIF"), grey.convert("RGB")),
    ]:
        assert np.array_equal(pictures.open_picture(file), expected)


def test_every_api_takes_a_picture_and_its_token_in_text_stays_text(seeing):
    file, words = file_of(picture(seed=5)), "Is <image> a tag?"
    part, limit = part_of(file), {"temperature": 0, "ignore_eos": True}
    expected = ask(seeing, part, words)["choices"][0]["message"]["content"]
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    turn = {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": words}]}
    assert seeing.ok("/v1/messages", {"messages": [turn], "max_tokens": 12} | limit)["content"][0]["text"] == expected
    turn["content"][0] = {"type": "input_image", "image_url": part["image_url"]["url"]}
    reply = seeing.ok("/v1/responses", {"input": [turn], "max_output_tokens": 12} | limit)
    assert reply["output"][0]["content"][0]["text"] == expected


def test_a_picture_is_fetched_only_from_a_listed_host_and_by_no_redirect(seeing):
    file, paths = file_of(picture(seed=6)), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(file)

    def link(host, path):
        return {"type": "image_url", "image_url": {"url": f"http://{host}:{server.server_port}{path}"}}

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert tokens_in(ask(seeing, link("127.0.0.1", "/a.png"))) == tokens_in(ask(seeing, part_of(file)))
        for part, named in (
            (link("localhost", "/b.png"), "allowed_media_domains"),
            (link("127.0.0.1", "/moved"), "302"),
        ):
            status, reply = seeing.call(CHAT, {"messages": [{"role": "user", "content": [part]}]})
            assert status == 400 and named in reply["error"]["message"]
        server.shutdown()
    assert paths == ["/a.png", "/moved"]


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ([part_of(b"")], "PNG, JPEG"),
        (
            [part_of(picture()), part_of(file_of(picture())[:900])],
            "picture 2 of messages cannot be used: it is damaged",
        ),
        ([part_of(Image.new("1", (8000, 7000)))], "50,000,000 pixels"),
        ([part_of(picture(2, 2))] * 33, "the limit is 32"),
        ([{"type": "image_url", "image_url": {"url": "a.png"}}], "data: URL"),
        ([{"type": "image_url"}], "image_url with its url"),
    ],
)
def test_a_bad_picture_is_a_400_before_a_stream_starts(seeing, parts, named):
    status, reply = seeing.call(CHAT, {"messages": [{"role": "user", "content": parts}], "stream": True})
    assert status == 400 and named in json.dumps(reply)
