"""From a file as people have it to the samples that a worker takes."""

import asyncio
import io
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby

import av
import numpy as np

from baton.errors import BadRequest, TooLarge
from baton.sound import SAMPLE_RATE

MAX_SECONDS = 2 * 3600
FORMATS = "wav, mp3, m4a, mp4, aac, webm, mkv, ogg, opus, flac, aiff, caf, amr and wma"
# Playlists are left out, since they would have the decoder open other files and URLs.
DEMUXERS = "wav,w64,mp3,mov,aac,matroska,ogg,flac,aiff,caf,amr,asf,mpeg"
BAD_PACKETS_FORGIVEN = 3
"""Tags and cut-off frames at a file's ends are common, and players pass over them too."""
MISSING_SHARE_FORGIVEN = 0.02

_decoders = ThreadPoolExecutor(4, "audio")  # Of their own, so that no other request waits for a thread.


async def decode(file: io.BytesIO) -> np.ndarray:
    abandoned = threading.Event()
    try:
        return await asyncio.get_running_loop().run_in_executor(_decoders, _decode, file, abandoned)
    finally:
        abandoned.set()


def _decode(file: io.BytesIO, abandoned: threading.Event) -> np.ndarray:
    samples = bytearray()
    try:
        with av.open(
            file, "r", container_options={"format_whitelist": DEMUXERS}, metadata_errors="ignore"
        ) as container:
            for frame in _resample(_frames(container)):
                samples += memoryview(frame.planes[0])[: 2 * frame.samples]
                _check_length(len(samples) / 2 / SAMPLE_RATE)
                if abandoned.is_set():
                    break
    except (av.FFmpegError, ValueError):
        raise BadRequest(f"file is damaged, or is not audio; these can be read: {FORMATS}", param="file") from None
    if not samples:
        raise BadRequest("file holds no sound", param="file")
    return np.frombuffer(samples, np.int16)


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    stream, bad_packets, decoded_s = container.streams.best("audio"), 0, 0.0
    if not isinstance(stream, av.AudioStream):
        raise BadRequest("file has no audio track", param="file")
    is_guess = container.format.name in ("mp3", "aac", "mpeg")  # From the first frames' bit rate.
    stated_s = 0.0 if is_guess else float((stream.duration or 0) * (stream.time_base or 0))
    _check_length(stated_s)
    for packet in container.demux(stream):
        try:
            for frame in packet.decode():
                decoded_s += frame.samples / frame.sample_rate
                yield frame
        except av.InvalidDataError:
            if (bad_packets := bad_packets + 1) > BAD_PACKETS_FORGIVEN:
                raise
    if stated_s - decoded_s > max(1, stated_s * MISSING_SHARE_FORGIVEN):
        raise BadRequest(f"file is damaged: only {decoded_s:.1f} s of its {stated_s:.1f} s can be read", param="file")


def _resample(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Files that were joined may change their rate or channels midway."""
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise TooLarge(f"file is longer than the limit of {MAX_SECONDS:,} s; send it in parts", param="file")
