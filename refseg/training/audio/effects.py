"""Procedural sound effects, for classes that have few recordings. Each clip lasts two seconds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from refseg.structures.audio import RATE, Samples
from refseg.training.audio.distortions import compute_rms, generate_noise
from refseg.training.examples import Rng

_SAMPLE_COUNT = 2 * RATE
_HARD_GROUND_PROBABILITY = 0.6


def _synthesize_impacts(
    rng: Rng, onset_seconds: NDArray[np.float64], hertz_range: tuple[int, int], decay_seconds: float
) -> Samples:
    """Modal synthesis of one object: at each onset, a noise burst through four resonators."""
    samples = np.zeros(_SAMPLE_COUNT)
    length = int(6 * decay_seconds * RATE)
    frequencies = np.exp(rng.uniform(np.log(hertz_range[0]), np.log(hertz_range[1]), 4))
    for start in (onset_seconds * RATE).astype(int):
        if 0 <= start < _SAMPLE_COUNT - length:
            burst = rng.normal(size=length) * np.exp(-np.arange(length) / (decay_seconds * RATE))
            impact = 0.1 * burst
            for frequency in frequencies * rng.lognormal(0, 0.1):
                radius = np.exp(-frequency * rng.uniform(0.1, 0.6) / RATE)
                denominator = [1, -2 * radius * np.cos(2 * np.pi * frequency / RATE), radius**2]
                resonance = lfilter([1], denominator, burst)
                impact += resonance / compute_rms(resonance) * 0.1
            samples[start : start + length] += impact * rng.lognormal(0, 0.5)
    return samples.astype(np.float32)


def synthesize_typing(rng: Rng) -> Samples:
    press_seconds = np.cumsum(rng.gamma(3, rng.uniform(0.02, 0.08), 30))
    release_seconds = press_seconds + rng.uniform(0.05, 0.11, 30)
    presses, releases = (
        _synthesize_impacts(rng, seconds, (350, 6500), rng.uniform(0.002, 0.015))
        for seconds in (press_seconds, release_seconds)
    )
    return presses + np.float32(rng.uniform(0.2, 0.9)) * releases


def synthesize_hoofbeats(rng: Rng) -> Samples:
    stride_seconds = rng.uniform(0.4, 1.1)
    gaits = [0, 0.25, 0.5, 0.75], [0, 0.04, 0.5, 0.54], [0, 0.2, 0.4], [0, 0.14, 0.3, 0.44]
    beats = np.add.outer(np.arange(5), gaits[rng.integers(len(gaits))]).ravel()
    onset_seconds = stride_seconds * (beats + rng.normal(0, 0.015, len(beats)))
    hertz_range = (450, 2400) if rng.random() < _HARD_GROUND_PROBABILITY else (70, 700)
    return _synthesize_impacts(rng, onset_seconds, hertz_range, rng.uniform(0.006, 0.025))


def synthesize_engine(rng: Rng) -> Samples:
    """A pulse train and noise, at firing rates from an idling bus's to a mower's or race car's."""
    hertz = np.exp(rng.uniform(3, 6.2) + np.linspace(0, rng.normal(0, 0.25), _SAMPLE_COUNT))
    cycles = np.cumsum(hertz * (1 + 0.02 * generate_noise(rng, _SAMPLE_COUNT))) / RATE
    pulses = np.exp(-rng.uniform(3, 25) * (cycles % 1)) * (1 + 0.3 * np.sin(np.pi * cycles))
    pulses = (pulses - pulses.mean()) / pulses.std()
    noise = generate_noise(rng, _SAMPLE_COUNT) * np.exp(rng.uniform(-1.2, 1.6)) * (1 + 0.3 * pulses)
    return np.asarray(pulses + noise, np.float32)


EFFECTS: dict[str, Callable[[Rng], Samples]] = {
    "computer keyboard": synthesize_typing,
    "horse": synthesize_hoofbeats,
    "engine": synthesize_engine,
}
