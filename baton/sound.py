"""Sound as it passes from the orchestrator to a worker: one channel of 16-bit samples."""

SAMPLE_RATE = 16_000
FRAME_SAMPLES = 160
"""From one frame of the spectrogram to the next. Two frames make an encoder position, and a step of the timestamps."""
