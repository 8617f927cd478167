"""The in-memory audio format: mono float32 samples at a fixed sample rate."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 16_000  # Hz.
_TARGET_RMS = 0.1  # The RMS of the loudest window after normalization.
_SILENCE_RMS = 1e-4  # -80 dBFS: the level of dither and codec noise in a silent recording.
_RMS_WINDOW_LENGTH = RATE // 4  # Samples.

Samples = NDArray[np.float32]
AudioSource = str | PathLike[str] | NDArray[Any]
"""The path of an audio or video file, or an array of samples at any sample rate."""


@dataclass(frozen=True, eq=False)
class Audio:
    samples: Samples
    """(sample_count,) mono samples at `RATE`."""

    @property
    def duration(self) -> float:
        """In seconds."""
        return len(self.samples) / RATE

    def slice_seconds(self, start: float, end: float) -> "Audio":
        """The audio from `start` to `end`, zero-padded where that interval is out of range."""
        start_index, sample_count = round(start * RATE), max(round((end - start) * RATE), 1)
        overlap = self.samples[max(start_index, 0) : max(start_index + sample_count, 0)]
        left_padding = min(max(-start_index, 0), sample_count)
        return Audio(np.pad(overlap, (left_padding, sample_count - left_padding - len(overlap))))

    def normalize_loudness(self) -> "Audio":
        """Remove the DC offset, and scale the peak windowed RMS to 0.1. Silence becomes zeros."""
        centered = self.samples - self.samples.mean()
        windows = np.pad(centered, (0, -len(centered) % _RMS_WINDOW_LENGTH)).reshape(
            -1, _RMS_WINDOW_LENGTH
        )
        peak_rms = np.sqrt(np.einsum("ms,ms->m", windows, windows).max() / _RMS_WINDOW_LENGTH)
        gain = _TARGET_RMS / peak_rms if peak_rms > _SILENCE_RMS else 0
        return Audio(centered * np.float32(gain))
