"""The log-mel spectrogram that Whisper was trained on."""

import math

import numpy as np
import torch
from torch import Tensor

from baton.sound import FRAME_SAMPLES, SAMPLE_RATE

FFT_SAMPLES = 400
DECADES_KEPT = 8


class LogMel:
    def __init__(self, bins: int, frames: int, device: torch.device) -> None:
        self._frames = frames
        self._window = torch.hann_window(FFT_SAMPLES, device=device)
        self._filters = _filters(bins).to(device, torch.float32)

    def __call__(self, sound: bytes) -> Tensor:
        """`[frames, bins]`, of 16-bit samples followed by silence."""
        samples = np.frombuffer(sound, np.int16)
        heard = min(self._frames, (len(samples) + FFT_SAMPLES) // FRAME_SAMPLES + 1)  # The other frames have no power.
        signal = np.zeros(heard * FRAME_SAMPLES, np.float32)
        signal[: len(samples)] = samples / 32768
        spectrum = (
            torch.from_numpy(signal)
            .to(self._window.device)
            .stft(FFT_SAMPLES, FRAME_SAMPLES, window=self._window, return_complex=True)
        )
        power = self._filters.new_zeros(self._frames, len(self._filters))
        power[:heard] = (spectrum.real.square() + spectrum.imag.square()).T[:heard] @ self._filters.T
        decades = power.clamp_(min=1e-10).log10_()
        return (decades.maximum(decades.max() - DECADES_KEPT) + 4) / 4


def _filters(bins: int) -> Tensor:
    """`[bins, frequencies]`: triangles of equal area, evenly spaced on Slaney's scale, which is linear below 1 kHz."""
    knee_mels, log_step = 15, math.log(6.4) / 27
    mels = torch.linspace(0, knee_mels + math.log(SAMPLE_RATE / 2000) / log_step, bins + 2, dtype=torch.float64)
    corners = 1000 * torch.where(mels < knee_mels, mels / knee_mels, ((mels - knee_mels) * log_step).exp())[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, SAMPLE_RATE / 2, FFT_SAMPLES // 2 + 1, dtype=torch.float64)
    return torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0) * 2 / (high - low)
