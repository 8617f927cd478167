"""Audio augmentations: speed, noise, reverberation, microphone response and lossy codecs."""

import io

import av
import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.signal import fftconvolve, resample_poly

from refseg.structures.audio import RATE, Samples
from refseg.training.examples import Rng, choose_item

_CODECS_AND_FORMATS = [("aac", "adts"), ("libmp3lame", "mp3")]
_CLIPPING_PROBABILITY = 0.12


def compute_rms(samples: Samples) -> float:
    """The RMS about the mean, plus an epsilon that makes it a safe divisor."""
    return float(samples.std()) + 1e-7


def perturb_speed(samples: Samples, rng: Rng, max_steps: int) -> Samples:
    """Resample, which changes speed and pitch together, by up to `max_steps` steps of 2.5%."""
    down_factor = 40 + int(rng.integers(-max_steps, max_steps + 1))
    return np.asarray(resample_poly(samples, 40, down_factor), np.float32)


def generate_noise(rng: Rng, sample_count: int) -> Samples:
    """Colored noise with an RMS of 1, and a random spectral slope from white to about brown."""
    fft_size = next_fast_len(sample_count, True)
    spectrum = rfft(rng.standard_normal(fft_size, np.float32))
    spectrum *= (np.linspace(0, RATE / 2, len(spectrum)) + 60) ** -rng.uniform(0, 1.1)
    samples: Samples = irfft(spectrum, fft_size)[:sample_count]
    return samples / np.float32(compute_rms(samples))


def add_noise(samples: Samples, rng: Rng, snr_db: float) -> Samples:
    noise_rms = np.float32(compute_rms(samples) * 10 ** (-snr_db / 20))
    return samples + noise_rms * generate_noise(rng, len(samples))


def add_reverb(samples: Samples, rng: Rng, max_rt60_seconds: float) -> Samples:
    """Convolve with a random impulse response that decays by 60 dB within `max_rt60_seconds`."""
    length = int(rng.uniform(0.08, max_rt60_seconds) * RATE)
    response = rng.standard_normal(length) * 10 ** (-3 * np.arange(length) / length)
    response *= rng.uniform(0.1, 1.2) / np.linalg.norm(response)
    response[0] = 1
    return np.asarray(fftconvolve(samples, response.astype(np.float32))[: len(samples)])


def simulate_microphone(samples: Samples, rng: Rng) -> Samples:
    """Apply a random equalizer, a band-pass filter and, sometimes, hard clipping."""
    fft_size = next_fast_len(len(samples), True)
    hertz = np.linspace(1, RATE / 2, fft_size // 2 + 1)
    gains_db = np.interp(np.log(hertz), np.linspace(4, 9, 7), rng.normal(0, 4, 7))
    low_hz, high_hz = rng.uniform(20, 250), rng.choice([3500, 5500, 20_000, 20_000, 20_000])
    gains = 10 ** (gains_db / 20) / (1 + (low_hz / hertz) ** 2) / (1 + (hertz / high_hz) ** 12)
    samples = irfft(rfft(samples, fft_size) * gains.astype(np.float32), fft_size)[: len(samples)]
    is_clipped = rng.random() < _CLIPPING_PROBABILITY
    limit = abs(samples).max() * (rng.uniform(0.15, 0.7) if is_clipped else 1)
    return samples.clip(-limit, limit).astype(np.float32)


def apply_lossy_codec(samples: Samples, rng: Rng) -> Samples:
    """Encode and decode as AAC or MP3 at a low bit rate."""
    (codec, container_format), file = choose_item(rng, _CODECS_AND_FORMATS), io.BytesIO()
    frame = av.AudioFrame.from_ndarray((samples / (abs(samples).max() + 1e-7))[None], "flt", "mono")
    frame.sample_rate = RATE
    with av.open(file, "w", container_format) as container:
        options = {"b": str(rng.choice([16_000, 24_000, 32_000]))}
        stream: av.AudioStream = container.add_stream(codec, RATE, options, layout="mono")  # type: ignore[assignment]
        container.mux([*stream.encode(frame), *stream.encode(None)])
    input_format = "aac" if codec == "aac" else container_format
    with av.open(io.BytesIO(file.getvalue()), "r", input_format) as container:
        decoded = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return decoded[-len(samples) :].astype(np.float32)
