"""A recording, cut at its pauses into windows that can each be transcribed alone.

Time is counted in ticks of 20 ms, which are also the steps of Whisper's timestamps.
"""

from collections.abc import Iterator

import numpy as np

from baton.sound import FRAME_SAMPLES, SAMPLE_RATE

TICK_SAMPLES = 2 * FRAME_SAMPLES
TICK_S = TICK_SAMPLES / SAMPLE_RATE
SILENCE = 8.0**2
"""Power under this, 72 dB below full scale, is no sound at all. Whisper would make up words for it."""
PAUSE_TICKS = 15
LEAD_TICKS = 10
"""How much of the silence before a sound is kept."""
SPEECH_POWER_SHARE = 1 / 50
STEADY_POWER_RATIO = 2
SLICE_TICKS = 4096


class Recording:
    def __init__(self, samples: np.ndarray) -> None:
        self._samples = samples
        self.duration_s = len(samples) / SAMPLE_RATE
        self.whole = range(-(-len(samples) // TICK_SAMPLES))
        step = SLICE_TICKS * TICK_SAMPLES
        self._power = np.concatenate([_power(samples[at : at + step]) for at in range(0, len(samples), step)])
        self._smoothed = np.convolve(self._power, np.ones(PAUSE_TICKS))[PAUSE_TICKS // 2 :][: len(self.whole)]

    def sound(self, ticks: range) -> memoryview:
        return self._samples[ticks.start * TICK_SAMPLES : ticks.stop * TICK_SAMPLES].data.cast("B")

    def is_silent(self, ticks: range) -> bool:
        return bool(self._power[ticks.start : ticks.stop].max() < SILENCE)

    def is_steady(self, ticks: range) -> bool:
        power = self._smoothed[ticks.start : ticks.stop][PAUSE_TICKS:-PAUSE_TICKS]
        return bool(len(power) and power.max() < STEADY_POWER_RATIO * power.min())

    def windows(self, longest: int) -> Iterator[range]:
        """Each starts just before a sound, and ends at the quietest moment of the latter half that it could have."""
        sounds, start = np.flatnonzero(self._power >= SILENCE), 0
        while (place := int(np.searchsorted(sounds, start))) < len(sounds):
            start = max(start, int(sounds[place]) - LEAD_TICKS)
            stop = len(self.whole)
            if stop - start > longest:
                stop = self.pause(start + longest // 2, min(start + longest, stop - longest // 10))
            yield range(start, stop)
            start = stop

    def pause(self, start: int, stop: int) -> int:
        """The middle of the quietest stretch."""
        quietness = self._smoothed[start:stop]
        quietest = np.flatnonzero(quietness == quietness.min())
        return start + int(quietest[len(quietest) // 2])

    def count_loud(self, ticks: range, beside: range) -> int:
        """How many ticks are loud enough to be speech, judging by those `beside` them."""
        usual = np.percentile(self._power[beside.start : beside.stop], 90)
        return int((self._power[ticks.start : ticks.stop] > max(SILENCE, usual * SPEECH_POWER_SHARE)).sum())


def _power(samples: np.ndarray) -> np.ndarray:
    """For each tick, without any constant offset."""
    return np.pad(samples, (0, -len(samples) % TICK_SAMPLES), "edge").reshape(-1, TICK_SAMPLES).var(1, np.float32)
