"""Clips a second through `/v1/audio/transcriptions`, beside faster-whisper on the same clips and the same cores.

    python -m benchmarks.speech FOLDER PYTHON

FOLDER holds recordings of speech, from which the clips are cut. PYTHON has faster-whisper and transformers.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from tests.cluster import Api, at_once
from tests.media import RATE, encode, read_samples, transcribe
from tests.models import WHISPER
from tests.test_baton_cli.launch import Launched

CLIPS, USERS, ROUNDS = 16, 8, 3

PEER = """
import json, sys, time
from concurrent.futures import ThreadPoolExecutor
import ctranslate2, faster_whisper

files = ["tokenizer.json", "preprocessor_config.json"]
folder = ctranslate2.converters.TransformersConverter(sys.argv[1], copy_files=files).convert(sys.argv[2])
model = faster_whisper.WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=1, num_workers=2)

def hear(clip):
    segments, _ = model.transcribe(clip[0], "en", beam_size=clip[1], temperature=0, without_timestamps=True)
    return "".join(segment.text for segment in segments).strip()

for line in sys.stdin:
    started_s = time.perf_counter()
    texts = list(ThreadPoolExecutor(int(sys.argv[3])).map(hear, json.loads(line)))
    print(json.dumps([time.perf_counter() - started_s, texts]), flush=True)
"""

Clip = tuple[str, int]


def cut_clips(speech: np.ndarray, folder: Path) -> list[Clip]:
    """Of 3 to 11 s, from anywhere, so that no two are alike; every other one for five beams."""
    clips = []
    for index, seconds in enumerate(random.sample(list(np.linspace(3, 11, CLIPS)), CLIPS)):
        start = random.randrange(len(speech) - int(seconds * RATE))
        (path := folder / f"{index}.wav").write_bytes(encode(speech[start : start + int(seconds * RATE)]))
        clips.append((str(path), 1 + index % 2 * 4))
    return clips


def time_baton(api: Api, clips: list[Clip]) -> tuple[float, list[str]]:
    def hear(clip: Clip) -> str:
        return transcribe(api, Path(clip[0]).read_bytes(), language="en", use_beam_search=True, best_of=clip[1])["text"]

    started_s = time.perf_counter()
    texts = at_once(hear, clips, USERS)
    return time.perf_counter() - started_s, texts


def main(recordings: Path, python: str, folder: Path) -> None:
    speech = np.concatenate([read_samples(path) for path in sorted(recordings.iterdir()) if path.suffix != ".txt"])
    model = Checkpoint.fetch(Config(model=WHISPER), weights=True).folder
    command = [python, "-c", PEER, str(model), str(folder / "converted"), str(USERS)]
    with (
        Launched(folder / "log", "serve", WHISPER, "--port", "0") as launch,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):
        for turn in range(ROUNDS + 1):
            print(json.dumps(clips := cut_clips(speech, folder)), file=peer.stdin, flush=True)
            (theirs_s, theirs), (ours_s, ours) = json.loads(peer.stdout.readline()), time_baton(launch.api(), clips)
            print(
                f"{f'round {turn}' if turn else 'warm-up'}: Baton {CLIPS / ours_s:.2f} clips/s, faster-whisper "
                f"{CLIPS / theirs_s:.2f}: {theirs_s / ours_s:.2f}x; {sum(map(str.__eq__, ours, theirs))} equal texts"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], Path(scratch))
