"""The voice activity detector."""

import sys

import numpy as np
import pytest
import torch

from refseg.training.audio.distortions import add_noise, generate_noise
from refseg_encoders.audio.voice_activity import VoiceActivityDetector, compute_peak_average


def compute_peak_probability(samples):
    probabilities = VoiceActivityDetector().compute_probabilities(torch.from_numpy(samples))
    return compute_peak_average(probabilities, frame_count=4)


def test_detector_accepts_one_word_in_noise(synthesize_voice):
    samples = np.pad(add_noise(synthesize_voice("Dog."), np.random.default_rng(0), 10), 48000)
    assert compute_peak_probability(samples) > 0.9


@pytest.mark.parametrize("sample_count", [1, 512, 513, 48000])
def test_detector_rejects_noise_of_any_length(sample_count):
    samples = 0.1 * generate_noise(np.random.default_rng(0), 48000)[:sample_count]
    assert compute_peak_probability(samples) < 0.5


def test_detector_does_not_import_silero_vad():
    """Importing it would call `torch.set_num_threads(1)`."""
    compute_peak_probability(np.zeros(512))
    assert "silero_vad" not in sys.modules
