"""Sounds and pictures for tests, and the calls that send them."""

import base64
import io
import json
import secrets

import av
import numpy as np
from PIL import Image

RATE = 16_000
CODECS = {"wav": "pcm_s16le", "mp3": "libmp3lame", "ipod": "aac", "webm": "libopus", "ogg": "libopus", "flac": "flac"}


def noise(seconds, seed=0):
    """It swells and fades, so that no two stretches are alike."""
    chance, count = np.random.default_rng(seed), int(seconds * RATE)
    swell = np.interp(np.arange(count), np.linspace(0, count, 20), chance.random(20))
    return (chance.normal(0, 3000, count) * swell).astype(np.int16)


def encode(samples, container="wav", rate=RATE, layout="mono", codec=None):
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate, file = RATE, io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec or CODECS[container], rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def read_samples(file):
    with av.open(io.BytesIO(file) if isinstance(file, bytes) else str(file)) as container:
        resampler = av.AudioResampler("s16", "mono", RATE)
        frames = [each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def form(file, **fields):
    """A multipart body, and its headers."""
    boundary = secrets.token_hex(16)
    values = {name: (value if isinstance(value, str) else json.dumps(value)).encode() for name, value in fields.items()}
    head = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'.format
    body = b"".join(
        head(boundary, name).encode() + value + b"\r\n" for name, value in (values | {"file": file}).items()
    )
    return body + f"--{boundary}--\r\n".encode(), {"Content-Type": f"multipart/form-data; boundary={boundary}"}


def transcribe(api, sound, **fields):
    status, reply = api.call(
        "/v1/audio/transcriptions", *form(sound if isinstance(sound, bytes) else encode(sound), **fields)
    )
    assert status == 200, reply
    return reply


def logits_in(reply):
    field = reply["generation_logits"]
    return np.frombuffer(base64.b64decode(field["data"]), field["dtype"]).reshape(field["shape"])


def picture(width=50, height=40, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part_of(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def poison(cluster):
    """Fills every pool with NaN, so that a read of an unwritten slot shows."""
    for worker in cluster.hosted.values():
        for memory in worker.engine.runner.device_tier.memories:
            memory.bytes.fill_(0xFF)
