"""The default encoder of a video's sound track."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from refseg.plugins import Runtime
from refseg_encoders.audio.audio_features import (
    MFCC_WIDTH,
    WAVELET_WIDTH,
    compute_mfcc,
    compute_wavelet_energies,
)
from refseg_encoders.audio.whisper import WhisperFeatures
from refseg_encoders.audio.windowed_encoder import WindowedAudioEncoder

_FEATURE_WIDTH = 2 * (WhisperFeatures.WIDTH + MFCC_WIDTH + 2 * WAVELET_WIDTH)


class SoundSources(WindowedAudioEncoder):
    """An MLP classifier on statistics of Whisper states, MFCCs and wavelet energies.

    The statistics are the mean and standard deviation over a window of 1 second.
    """

    def __init__(
        self, runtime: Runtime, classes: Sequence[str] = ("sound",), width: int = 384
    ) -> None:
        super().__init__(runtime, classes, window_seconds=1.0)
        self.whisper = WhisperFeatures(runtime)
        self.hidden_layer = nn.Sequential(
            nn.BatchNorm1d(_FEATURE_WIDTH),
            nn.Dropout(0.25),
            nn.Linear(_FEATURE_WIDTH, width),
            nn.GELU(),
        )
        self.dropout = nn.Dropout(0.3)
        self.classifier = nn.Linear(width, len(classes))
        nn.init.constant_(self.classifier.bias, -4)

    def extract_window_features(self, windows: Tensor) -> Tensor:
        energies = compute_wavelet_energies(windows)
        sequences = (
            self.whisper(windows).cpu(),
            compute_mfcc(windows),
            energies,
            energies.diff(dim=1).relu(),
        )
        statistics = [value for sequence in sequences for value in torch.std_mean(sequence, dim=1)]
        return torch.cat(statistics, dim=1)

    def classify_windows(self, features: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.hidden_layer(features)
        return tokens, self.classifier(self.dropout(tokens))
