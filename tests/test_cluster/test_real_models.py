"""Published weights in float32, beside transformers. `make test-models` runs these."""

import functools
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from tests import models
from tests.cluster import Cluster, at_once
from tests.media import RATE, encode, logits_in, part_of, poison, read_samples, transcribe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

JFK = "And so my fellow Americans ask not what your country can do for you ask what you can do for your country"
ORDERS = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def folder_of(name):
    return Checkpoint.fetch(Config(model=name), weights=True).folder


def served(name):
    pool = {"kv_cache_config": {"max_tokens": 24_000 if name == models.WHISPER else 4096}}
    return Cluster(name, dtype="float32", gather_generation_logits=True, both=pool)


def beams(width):
    return {"use_beam_search": True, "best_of": width, "return_token_ids": True}


def test_smollm2s_beams_equal_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(models.SMOL), dtype=torch.float32)
    messages, found = [{"role": "user", "content": "Why is the sea salty? Be brief."}], []
    with served(models.SMOL) as cluster:
        prompt = cluster.ok("/tokenize", {"messages": messages})["tokens"]
        for width in (1, 2, 4, 5):
            expected = model.generate(
                torch.tensor([prompt]), num_beams=width, num_return_sequences=width, max_new_tokens=32, pad_token_id=-1
            )[:, len(prompt) :].tolist()
            choices = cluster.chat(messages, n=width, max_tokens=32, **beams(width))["choices"]
            assert [each["token_ids"] for each in choices] == [[t for t in tokens if t >= 0] for tokens in expected]
            found.append(str(expected[0]))
    assert len(set(found)) > 1


def test_smolvlms_greedy_answer_equals_transformers():
    image = Image.new("RGB", (640, 150), "white")
    ImageDraw.Draw(image).ellipse((40, 20, 150, 130), "red")
    ImageDraw.Draw(image).text((220, 30), "BATON", "blue", font_size=80)
    folder, words = folder_of(models.SMOL_VLM), {"type": "text", "text": "What does the picture show?"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
    turn = {"role": "user", "content": [{"type": "image"}, words]}
    text = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=30)[0, inputs.input_ids.shape[1] :].tolist()
    with served(models.SMOL_VLM) as cluster:
        reply = cluster.chat([turn | {"content": [part_of(image), words]}], max_tokens=30, return_token_ids=True)
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["token_ids"]) == (inputs.input_ids.shape[1], expected)


class Oracle:
    def __init__(self):
        folder = folder_of(models.WHISPER)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.orders = self.tokenizer.encode(ORDERS, add_special_tokens=False)
        self.extract = functools.partial(
            transformers.WhisperFeatureExtractor(), sampling_rate=RATE, return_tensors="pt"
        )

    def tokens(self, samples, width=1):
        long = (
            {"truncation": False, "padding": "longest", "return_attention_mask": True}
            if len(samples) > 30 * RATE
            else {}
        )
        inputs = self.extract(samples / 32768, **long)
        return self.model.generate(**inputs, language="en", num_beams=width, return_timestamps=bool(long))[0].tolist()

    def text(self, samples):
        return self.tokenizer.decode([token for token in self.tokens(samples) if token < self.orders[0] - 1])

    def logits(self, samples, tokens):
        inputs = self.extract(samples / 32768) | {"decoder_input_ids": torch.tensor([self.orders + tokens[:-1]])}
        return self.model(**inputs).logits[0, len(self.orders) - 1 :].detach()


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


@pytest.fixture(scope="module")
def whisper():
    with served(models.WHISPER) as cluster:
        poison(cluster)
        yield cluster


@pytest.fixture
def clips(data):
    """Each with what is said in it."""
    return [
        (read_samples(path), JFK if path.stem == "jfk" else path.with_suffix(".txt").read_text())
        for path in sorted((data / "speech").iterdir())
        if path.suffix != ".txt"
    ]


def with_noise(samples, level, seed=0):
    return (
        (samples + np.random.default_rng(seed).normal(0, level * samples.std(), len(samples)))
        .clip(-32768, 32767)
        .astype(np.int16)
    )


def words(text):
    return re.findall("[a-z']+", text.lower().replace("mr.", "mister"))


def count_errors(text, said):
    """Words that must be changed, added or dropped."""
    row = list(range(len(expected := words(said)) + 1))
    for word in words(text):
        before, row = row, [row[0] + 1]
        for index, other in enumerate(expected):
            row.append(min(before[index] + (word != other), before[index + 1] + 1, row[-1] + 1))
    return row[-1]


def test_whispers_beams_equal_transformers_where_the_widths_disagree(whisper, oracle, clips):
    disagreements = 0
    for samples in (with_noise(samples, 0.5) for samples, _ in clips):
        found = [transcribe(whisper, samples, language="en", **beams(width))["token_ids"] for width in (1, 2, 4, 5)]
        assert [tokens[:-1] for tokens in found] == [oracle.tokens(samples, width) for width in (1, 2, 4, 5)]
        disagreements += len(set(map(str, found))) > 1
    assert disagreements >= 2


def test_50_rounds_of_widths_1_and_5_with_logits_equal_each_alone(whisper, oracle, clips):
    requests = [(with_noise(samples, 0.3)[: 3 * RATE], width) for samples, _ in clips[:2] for width in (1, 5)]

    def hear(request, salt):
        fields = beams(request[1]) | {"language": "en", "cache_salt": salt}
        return transcribe(whisper, request[0], return_generation_logits=True, **fields)

    alone = [hear(request, f"alone {index}") for index, request in enumerate(requests)]
    for (samples, width), reply in zip(requests, alone, strict=True):
        np.testing.assert_allclose(logits_in(reply), oracle.logits(samples, reply["token_ids"]), atol=2e-3)
        assert reply["token_ids"] == transcribe(whisper, samples, language="en", **beams(width))["token_ids"]
    for turn in range(50):
        assert at_once(functools.partial(hear, salt=str(turn)), requests) == alone
    whisper.audit()


def test_every_format_has_no_more_errors_than_transformers_makes(whisper, oracle, clips):
    forms = [("wav", RATE, "mono"), ("wav", 44_100, "stereo"), ("wav", 48_000, "stereo"), ("flac", 22_050, "mono")]
    lossless = len(forms)
    forms += [
        ("mp3", 44_100, "stereo"),
        ("ipod", 44_100, "stereo"),
        ("webm", 48_000, "stereo"),
        ("ogg", 48_000, "mono"),
    ]
    heard = []
    for form in forms:
        files = [encode(samples, *form) for samples, _ in clips]
        heard.append([reply["text"] for reply in at_once(functools.partial(transcribe, whisper), files)])
        ours = sum(count_errors(text, said) for text, (_, said) in zip(heard[-1], clips, strict=True))
        theirs = sum(
            count_errors(oracle.text(read_samples(f)), said) for f, (_, said) in zip(files, clips, strict=True)
        )
        assert ours <= theirs
    assert all(list(map(words, texts)) == list(map(words, heard[0])) for texts in heard[:lossless])
    assert all(words(texts[-1]) == words(JFK) for texts in heard)


@pytest.mark.parametrize(
    ("gap_s", "noise"),
    [(0, 0), (4, 0), pytest.param(0.7, 0.05, marks=pytest.mark.xfail(reason="15 word errors to transformers' 13"))],
)
def test_minutes_of_speech_lose_nothing_at_the_seams_and_keep_time(whisper, oracle, clips, gap_s, noise):
    chance, gap = np.random.default_rng(1), np.zeros(int(gap_s * RATE), np.int16)
    order = [clips[index] for _ in range(7) for index in chance.permutation(len(clips))]
    samples = with_noise(np.concatenate([part for each, _ in order for part in (each, gap)]), noise)
    said = " ".join(text for _, text in order)
    reply = transcribe(whisper, encode(samples, "flac"), response_format="verbose_json")
    ours, theirs = count_errors(reply["text"], said), count_errors(oracle.text(samples), said)
    assert ours <= theirs and reply["language"] == "english"

    ends_s = np.cumsum([len(each) + len(gap) for each, _ in order]) / RATE
    spans = [
        (end_s - gap_s - len(each) / RATE, end_s - gap_s)
        for (each, text), end_s in zip(order, ends_s, strict=True)
        if text == JFK
    ]
    found = [segment for segment in reply["segments"] if "fellow" in segment["text"]]
    assert len(found) == len(spans)
    for segment, (start_s, end_s) in zip(found, spans, strict=True):
        assert segment["start"] < start_s + 2 < segment["end"] + 1 < end_s + gap_s + 3


def test_noise_alone_is_no_speech(whisper):
    hiss = np.random.default_rng(0).normal(0, 200, 10 * RATE).astype(np.int16)
    assert [transcribe(whisper, hiss, language=language)["text"] for language in ("", "en")] == ["", ""]
