import pytest
import torch

from refseg_encoders.audio.audio_features import (
    compute_mfcc,
    compute_wavelet_energies,
    denoise_samples,
)
from refseg_encoders.audio.windowed_encoder import get_source_names


def create_tone(frequency, seconds=1.0):
    return torch.sin(2 * torch.pi * frequency * torch.arange(int(16000 * seconds)) / 16000)[None]


@pytest.mark.parametrize(
    ("frequency", "band"), [(190, 1), (1060, 8), (2120, 16), (4250, 24), (7750, 31)]
)
def test_wavelet_energy_peaks_in_band_of_tone(frequency, band):
    assert compute_wavelet_energies(create_tone(frequency))[0, :, :32].mean(dim=0).argmax() == band


def test_mfcc_has_39_values_per_10_ms_and_zero_deltas_for_steady_tone():
    values = compute_mfcc(create_tone(500))
    assert values.shape == (1, 101, 39) and values[0, 10:-10, 13:].abs().max() < 0.01


def test_denoise_samples_reduces_noise():
    clean = torch.cat([create_tone(0, 0.5), create_tone(300, 0.5), create_tone(0, 0.5)], dim=1)
    noisy = clean + 0.2 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    assert (denoise_samples(noisy) - clean).std() < 0.6 * (noisy - clean).std()


@pytest.mark.parametrize(
    ("name", "expected_sources"),
    [
        ("Bark", ["dog"]),
        ("Gunshot, gunfire", ["gun", "rifle", "pistol"]),
        ("Music", []),
        ("Tuba", ["tuba"]),
    ],
)
def test_get_source_names_maps_class_to_visible_sources(name, expected_sources):
    assert get_source_names(name) == expected_sources
