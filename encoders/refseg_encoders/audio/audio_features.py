"""MFCC and wavelet features with a 10 ms hop, computed on the CPU from (B, samples) waveforms."""

from functools import cache

import numpy as np
import pywt
import torch
from torch import Tensor
from torch.nn import functional as F
from torchaudio.functional import compute_deltas, create_dct
from torchaudio.transforms import MelSpectrogram

from refseg.plugins import RATE

MFCC_WIDTH, WAVELET_WIDTH = 39, 35
_WINDOW_LENGTH, _HOP_LENGTH = RATE // 40, RATE // 100
_WAVELET = "db8"
# The wavelet packets that are kept, as (level, start, stop): 125, 250 and 500 Hz wide.
_PACKET_RANGES = (6, 0, 16), (5, 8, 16), (4, 8, 16)
# Relative to the strongest band. Energy 40 dB below it varies with the room.
_ENERGY_FLOOR = 1e-4


def compute_mfcc(samples: Tensor) -> Tensor:
    """(B, T, 39): 13 cepstral coefficients, with their deltas and delta-deltas."""
    energies = _get_mel_transform()(F.pad(samples, (0, max(_WINDOW_LENGTH - samples.shape[1], 0))))
    cepstra = (_log_compress(energies).mT @ create_dct(13, 40, "ortho")).mT
    deltas = compute_deltas(cepstra)
    return torch.cat([cepstra, deltas, compute_deltas(deltas)], dim=1).mT


def compute_wavelet_energies(samples: Tensor) -> Tensor:
    """(B, T, 35): log energies of 32 wavelet packets on 3 scales, and of each scale's mean."""
    frame_count = max(samples.shape[1] // _HOP_LENGTH, 1)
    nodes = F.pad(samples, (0, -samples.shape[1] % 64)).numpy()[:, None]
    levels = {}
    for level in range(1, 7):
        nodes = nodes[:, :8]  # Only the lower part of the spectrum is split further.
        low, high = pywt.dwt(nodes, _WAVELET, mode="periodization")
        # Decimation mirrors the spectrum of an upper band, so its two halves are swapped.
        low[:, 1::2], high[:, 1::2] = high[:, 1::2], low[:, 1::2].copy()
        nodes = levels[level] = np.stack([low, high], axis=2).reshape(len(low), -1, low.shape[-1])
    scales = [
        F.adaptive_avg_pool1d(torch.from_numpy(levels[level][:, start:stop]) ** 2, frame_count)
        for level, start, stop in _PACKET_RANGES
    ]
    energies = torch.cat([*scales, *(scale.mean(dim=1, keepdim=True) for scale in scales)], dim=1)
    return _log_compress(F.avg_pool1d(energies, 3, 1, 1)).mT


def denoise_samples(samples: Tensor) -> Tensor:
    """Soft-threshold each wavelet band at the standard deviation of its quietest segments."""
    bands = pywt.wavedec(F.pad(samples, (0, _WINDOW_LENGTH * 2)).numpy(), _WAVELET, level=5)
    for band in bands:
        segments = band[:, : band.shape[1] // 25 * 25].reshape(len(band), 25, -1)
        noise_level = np.quantile(segments.std(axis=-1), 0.15, axis=1, keepdims=True)
        band[:] = np.sign(band) * np.maximum(abs(band) - noise_level, 0)
    return torch.from_numpy(pywt.waverec(bands, _WAVELET)[:, : samples.shape[1]]).float()


def _log_compress(energies: Tensor) -> Tensor:
    return (energies + _ENERGY_FLOOR * energies.amax(dim=(1, 2), keepdim=True) + 1e-10).log()


@cache
def _get_mel_transform() -> MelSpectrogram:
    return MelSpectrogram(RATE, _WINDOW_LENGTH, hop_length=_HOP_LENGTH, f_min=60, n_mels=40)
