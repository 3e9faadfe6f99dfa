"""Whisper through the whole cluster, on a tiny random model whose window is 2 s."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from orchestrator.api import audio
from orchestrator.audio import decoding
from tests import models
from tests.cluster import Cluster, at_once, held, wait_until
from tests.media import RATE, encode, form, logits_in, noise, poison, transcribe

ROUTE = "/v1/audio/transcriptions"
CROSS_BLOCKS = 7
SHORT = {"language": "en", "max_tokens": 20, "return_token_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.build_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture(scope="module")
def _whisper(folder):
    with Cluster(folder, gather_generation_logits=True, both={"kv_cache_config": {"max_tokens": 8192}}) as cluster:
        poison(cluster)
        yield cluster


@pytest.fixture
def whisper(_whisper):
    yield _whisper
    _whisper.audit()


def forced_logits(folder, samples, text, tokens):
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=2)
    features = extractor(samples / 32768, sampling_rate=RATE, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    return model(features, decoder_input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()


def beams(width):
    return {"use_beam_search": True, "best_of": width}


@pytest.mark.parametrize("seconds", [0.001, 0.7, 1.99, 2])
def test_every_returned_sequence_has_the_logits_that_transformers_gives_it(whisper, folder, seconds):
    samples = noise(seconds)
    fields = SHORT | beams(5) | {"n": 3, "language": "German", "prompt": "Names", "return_generation_logits": True}
    reply = transcribe(whisper, samples, **fields)
    text = "<|startofprev|> Names<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert len(reply["alternatives"]) == 2
    for each in (reply, *reply["alternatives"]):
        np.testing.assert_allclose(logits_in(each), forced_logits(folder, samples, text, each["token_ids"]), atol=2e-4)


def test_a_translation_is_asked_for_in_the_language_that_was_detected_and_encodes_once(whisper, folder):
    samples, before = noise(1, seed=1), whisper.metric("baton_prefill_tokens_total")
    fields = SHORT | {"language": "", "return_generation_logits": True}
    _, reply = whisper.call("/v1/audio/translations", *form(encode(samples), **fields))
    first = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("<|en|>")
    language = ["en", "de"][forced_logits(folder, samples, "<|startoftranscript|>", [0])[0, first : first + 2].argmax()]
    text = f"<|startoftranscript|><|{language}|><|translate|><|notimestamps|>"
    np.testing.assert_allclose(logits_in(reply), forced_logits(folder, samples, text, reply["token_ids"]), atol=2e-4)
    assert whisper.metric("baton_prefill_tokens_total") - before == CROSS_BLOCKS * 16 + 1 + 4


CLIPS = [(noise(0.5 + 0.2 * index, 10 + index), 1 + index % 2 * 4) for index in range(6)]


def hear(api, clip, **fields):
    reply = transcribe(api, clip[0], **SHORT | beams(clip[1]) | {"return_generation_logits": True} | fields)
    return reply["token_ids"], reply["generation_logits"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gen_strip_message_history": True, "both": {"max_num_tokens": 24}},
        {"schedule_style": "generation_first", "both": {"kv_cache_config": {"host_cache_size": "4MiB"}}},
    ],
)
def test_widths_1_and_5_together_in_a_small_pool_equal_each_alone(whisper, folder, settings):
    long = {"max_tokens": 100, "min_tokens": 100}
    pool = {"kv_cache_config": {"max_tokens": 700}}
    with Cluster(folder, gather_generation_logits=True, generation=pool, **settings) as cluster:
        poison(cluster)
        cluster.gather_before_decoding(len(CLIPS))
        assert at_once(lambda clip: hear(cluster, clip, **long), CLIPS) == [hear(whisper, c, **long) for c in CLIPS]
        assert cluster.metric("baton_preemptions_total")


def test_cross_attention_blocks_are_computed_moved_and_held_once_whatever_the_width(whisper, monkeypatch):
    engine, steps = whisper.hosted["generation-0"].engine, []
    forward, costs = engine.runner.forward, {}

    def watched(chunks):
        tables = [each.tables[0][:CROSS_BLOCKS] for chunk in chunks for each in chunk.stretches]
        steps.append((len(set().union(*tables)), engine._scheduler.pool.active))
        return forward(chunks)

    def totals():
        return np.array([whisper.metric(f"baton_{name}_total") for name in ("prefill_tokens", "kv_transfer_bytes")])

    monkeypatch.setattr(engine.runner, "forward", watched)
    for width in (1, 5):
        before = totals()
        hear(whisper, (noise(1, 20 + width), width), max_tokens=8, min_tokens=8)
        whisper.audit()
        costs[width] = (totals() - before).tolist()
        assert set(steps) == {(CROSS_BLOCKS, CROSS_BLOCKS + width)}
        steps.clear()
    assert costs[1] == costs[5] == [CROSS_BLOCKS * 16 + 4, (CROSS_BLOCKS + 1) * engine.runner.ops.block_bytes]


def test_two_clips_with_one_long_prompt_share_no_block_and_one_clip_twice_does(whisper):
    def reused(seed):
        before = whisper.metric("baton_cached_tokens_total")
        transcribe(whisper, noise(1, seed), **SHORT, prompt="A long prompt. " * 20)
        return whisper.metric("baton_cached_tokens_total") - before

    assert [reused(30), reused(31), reused(30)] == [0, 0, CROSS_BLOCKS * 16 + 64]


@pytest.mark.parametrize("language", ["", "en"])
@pytest.mark.parametrize("seconds", [1, 10])
def test_silence_is_empty_text(whisper, language, seconds):
    silence = np.zeros(seconds * RATE, np.int16)
    assert transcribe(whisper, silence, language=language)["text"] == ""
    assert transcribe(whisper, silence + 300, language=language, response_format="verbose_json")["segments"] == []


def test_every_format_tells_of_the_same_segments_and_usage_is_counted(whisper):
    before = [whisper.metric(f"baton_{name}_tokens_total") for name in ("prompt", "generation")]
    asking = {"model": "m", "file": encode(noise(7)), "extra_body": {"max_tokens": 30}}
    create = whisper.openai.audio.transcriptions.create
    plain = create(**asking)
    after = [whisper.metric(f"baton_{name}_tokens_total") for name in ("prompt", "generation")]
    assert np.subtract(after, before).tolist() == [plain.usage.input_tokens, plain.usage.output_tokens]

    verbose = create(**asking, response_format="verbose_json", timestamp_granularities=["segment"])
    times = [time for segment in verbose.segments for time in (segment.start, segment.end)]
    assert len(times) > 6 and min(times) >= 0 and max(times) <= verbose.duration == 7
    assert verbose.text == plain.text == create(**asking, response_format="text").removesuffix("\n")
    *deltas, done = create(**asking, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == plain.text
    for kind, point in (("srt", ","), ("vtt", ".")):
        subtitles = create(**asking, response_format=kind)
        cues = re.findall(rf"^00:00:(\d\d){point}(\d{{3}}) --> 00:00:(\d\d){point}(\d{{3}})$", subtitles, re.M)
        assert [float(f"{cue[at]}.{cue[at + 1]}") for cue in cues for at in (0, 2)] == times
        assert subtitles.startswith("1\n" if kind == "srt" else "WEBVTT\n\n")


def test_a_window_that_never_ends_is_tried_hotter_and_alike_each_time(whisper):
    asking = {"language": "en", "response_format": "verbose_json", "ignore_eos": True}
    reply = transcribe(whisper, noise(1), **asking)
    assert {segment["temperature"] for segment in reply["segments"]} == {1}
    assert reply == transcribe(whisper, noise(1), **asking)


def test_what_the_model_says_stays_text_in_subtitles():
    segments = [audio.Segment(0, 3599.9996, 3661.5, " a\n\n2\n0 ---> <b>&", [], 0, 0, 0, 0)]
    assert audio._subtitles(segments, "srt").text == "1\n01:00:00,000 --> 01:01:01,500\na 2 0 -> <b>&\n\n"
    assert audio._subtitles(segments, "vtt").text.endswith("a 2 0 ---&gt; &lt;b&gt;&amp;\n\n")


WAV, FLAC = encode(noise(1)), encode(noise(5), "flac")


@pytest.mark.parametrize(
    ("file", "fields", "named"),
    [
        (b"", {}, "missing or empty"),
        (b"not a sound" * 100, {}, "wav, mp3, m4a"),
        (b"ffconcat version 1.0\nfile other.wav\n", {}, "wav, mp3, m4a"),
        (encode(noise(1), "ipod")[:2000], {}, "damaged"),
        (WAV[: WAV.index(b"data") + 8], {}, "no sound"),
        (FLAC[:40_000] + bytes(60_000) + FLAC[100_000:], {}, "damaged"),
        (WAV, {"language": "Klingon"}, "de, en"),
        (WAV, {"response_format": "xml"}, "response_format"),
        (WAV, {"temperature": "hot"}, "temperature"),
        (WAV, {"timestamp_granularities[]": "word"}, "segment"),
        (WAV, {"stream": True, "response_format": "srt"}, "json or text"),
        (WAV, {"stream": True, "min_tokens": 500}, "min_tokens"),
        (FLAC, {"return_generation_logits": True}, "one window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(whisper, file, fields, named):
    status, reply = whisper.call(ROUTE, *form(file, **fields))
    assert status == 400 and named in reply["error"]["message"]


def test_bodies_that_are_no_form_and_routes_of_the_other_kind_of_model_are_refused(whisper, cluster):
    body, headers = form(WAV)
    for api, call, named in [
        (whisper, (ROUTE, {"file": "a.wav"}), "multipart"),
        (whisper, (ROUTE, body[:-100], headers), "form cannot be read"),
        (whisper, (ROUTE, body, {"Content-Type": "multipart/form-data"}), "form cannot be read"),
        (whisper, ("/v1/completions", {"prompt": "Hi"}), "only transcribes"),
        (cluster, (ROUTE, body, headers), "takes no audio"),
    ]:
        status, reply = api.call(*call)
        assert status == 400 and named in json.dumps(reply)
    with pytest.raises(openai.NotFoundError):
        whisper.openai.audio.transcriptions.create(model="another", file=WAV)


@pytest.mark.parametrize("container", ["wav", "mp3"])
def test_too_long_or_too_large_a_file_is_a_413(whisper, monkeypatch, container):
    for module, limit, value in ((decoding, "MAX_SECONDS", 2), (audio, "MAX_FILE_BYTES", 999)):
        monkeypatch.setattr(module, limit, value)
        status, reply = whisper.call(ROUTE, *form(encode(noise(3), container)))
        assert status == 413 and f"limit of {value} " in reply["error"]["message"]


@pytest.mark.parametrize(
    ("container", "rate", "layout", "codec"),
    [
        ("wav", 8000, "mono", "pcm_mulaw"),
        ("wav", 44_100, "stereo", "pcm_s24le"),
        ("wav", 96_000, "5.1", "pcm_f32le"),
        ("mp3", 44_100, "stereo", None),
        ("ipod", 48_000, "stereo", None),
        ("webm", 48_000, "stereo", None),
        ("ogg", 48_000, "mono", None),
        ("flac", 22_050, "stereo", None),
    ],
)
def test_any_file_decodes_to_the_same_sound(whisper, container, rate, layout, codec):
    tone = (8000 * np.sin(np.arange(2 * RATE) * 2 * np.pi * 440 / RATE)).astype(np.int16)
    samples = whisper.run(decoding.decode(io.BytesIO(encode(tone, container, rate, layout, codec))))
    assert abs(len(samples) - len(tone)) < RATE / 20
    assert np.abs(np.fft.rfft(samples[8000 : 8000 + RATE])).argmax() == 440


def test_mp3_files_that_were_joined_are_heard_whole(whisper):
    joined = encode(noise(2), "mp3", 44_100, "stereo") + encode(noise(3), "mp3", 22_050)
    assert len(whisper.run(decoding.decode(io.BytesIO(joined)))) / RATE == pytest.approx(5, abs=0.2)


def test_a_file_that_is_being_decoded_holds_up_no_other_request(whisper):
    with held(decoding, "_resample") as reached:
        stuck = ThreadPoolExecutor(1).submit(transcribe, whisper, WAV, **SHORT)
        wait_until(reached.is_set)
        assert whisper.healthy() and not stuck.done()
    assert stuck.result()["token_ids"]
