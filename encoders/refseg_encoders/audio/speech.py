"""Transcript-free speech encoders on MFCCs or wavelet energies."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.plugins import LANDMARK, Audio, AudioEncoder, InputError, PromptTokens, Runtime
from refseg_encoders.audio.audio_features import (
    MFCC_WIDTH,
    WAVELET_WIDTH,
    compute_mfcc,
    compute_wavelet_energies,
    denoise_samples,
)

_MAX_DURATION_SECONDS = 60
_FRAME_STRIDE = 4  # In feature steps of 10 ms.
_KERNEL_SIZE = 7
_EMBEDDING_COUNT = LANDMARK  # All but the landmark's, since a wrong landmark misleads rescoring.


class _SpeechEncoder(AudioEncoder):
    """Outputs a token every 80 ms, and predicts SigLIP's embeddings of the spoken sentence."""

    FEATURE_WIDTH: ClassVar[int]

    def __init__(
        self, runtime: Runtime, width: int = 160, layers: int = 4, appearance: int = 768
    ) -> None:
        super().__init__(runtime)
        self.frame_projection = nn.Linear(2 * _FRAME_STRIDE * self.FEATURE_WIDTH, width)
        self.frame_blocks = nn.ModuleList(_ConvBlock(width) for _ in range(layers // 2))
        self.token_blocks = nn.ModuleList(_ConvBlock(width) for _ in range(layers - layers // 2))
        self.downsample = nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)
        self.pooling_head = nn.Linear(width, _EMBEDDING_COUNT)
        self.embedding_head = nn.Linear(width, appearance)
        self.embedding_biases = nn.Parameter(torch.zeros(_EMBEDDING_COUNT, appearance))
        self.voice_activity_head = nn.Linear(width, 1)

    @abstractmethod
    def extract_features(self, samples: Tensor) -> Tensor:
        """Return (B, T, `FEATURE_WIDTH`) features of (B, samples) waveforms."""

    @classmethod
    def check_prompt(cls, runtime: Runtime, prompt: Audio, **options: Any) -> None:
        if prompt.duration > _MAX_DURATION_SECONDS:
            raise InputError(
                f"The recording lasts {prompt.duration:g} seconds; "
                f"this speech model accepts {_MAX_DURATION_SECONDS} seconds at most."
            )

    def features(self, prompts: Sequence[Audio]) -> list[Tensor]:
        """Per-utterance mean and variance normalization removes the microphone's response."""
        for prompt in prompts:
            self.check_prompt(self.runtime, prompt)
        sequences = (
            self.extract_features(torch.from_numpy(prompt.samples)[None])[0] for prompt in prompts
        )
        return [
            (sequence - sequence.mean(dim=0)) / (sequence.std(dim=0, correction=0) + 0.3)
            for sequence in sequences
        ]

    def encode(self, features: Tensor, valid: Tensor) -> PromptTokens:
        if self.training:
            features = _augment_features(features) * valid[..., None]
        padding = -features.shape[1] % (2 * _FRAME_STRIDE)
        padded = F.pad(features, (0, 0, _FRAME_STRIDE // 2, _FRAME_STRIDE // 2 + padding))
        valid = F.pad(valid, (0, padding))[:, ::_FRAME_STRIDE]
        use_bfloat16 = self.runtime.dtype == torch.bfloat16
        with torch.autocast(features.device.type, torch.bfloat16, enabled=use_bfloat16):
            stacked = padded.unfold(1, 2 * _FRAME_STRIDE, _FRAME_STRIDE).flatten(2)
            frames = self.frame_projection(stacked)
            for block in self.frame_blocks:
                frames = block(frames, valid)
            tokens = self.downsample((frames * valid[..., None]).unflatten(1, (-1, 2)).flatten(2))
            valid = valid[:, ::2]
            for block in self.token_blocks:
                tokens = block(tokens, valid)
        tokens = self.norm(tokens.float())

        # Attention pooling, with one set of weights for each embedding.
        logits = self.pooling_head(tokens).masked_fill(~valid[..., None], -torch.inf)
        weights = logits.softmax(dim=1)
        embeddings = 0.1 * self.embedding_head(weights.mT @ tokens) + self.embedding_biases
        embeddings = F.normalize(embeddings, dim=-1)
        voice_logits = self.voice_activity_head(weights.mT[:, :1] @ tokens)[:, 0].expand_as(valid)
        return PromptTokens(tokens, valid, embeddings, heard=voice_logits)


class Mfcc(_SpeechEncoder):
    FEATURE_WIDTH = MFCC_WIDTH

    def extract_features(self, samples: Tensor) -> Tensor:
        return compute_mfcc(samples)


class Wavelet(_SpeechEncoder):
    FEATURE_WIDTH = WAVELET_WIDTH

    def __init__(self, runtime: Runtime, denoise: bool = True, **sizes: int) -> None:
        super().__init__(runtime, **sizes)
        self.denoise = denoise

    def extract_features(self, samples: Tensor) -> Tensor:
        return compute_wavelet_energies(denoise_samples(samples) if self.denoise else samples)


class _ConvBlock(nn.Module):
    """A residual block on (B, T, D) frames: a depthwise convolution over time, then an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.depthwise_conv = nn.Conv2d(
            width, width, (1, _KERNEL_SIZE), padding="same", groups=width
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        # A channels-last 2-D convolution of height 1 is much faster on a CPU than `Conv1d`.
        convolved = self.depthwise_conv((self.norm(frames) * valid[..., None]).mT[:, :, None])
        return frames + self.mlp(2 * convolved[:, :, 0].mT)  # type: ignore[no-any-return]


def _augment_features(features: Tensor) -> Tensor:
    """Simulate other voices in (B, T, F) features: mix channels, mask channels and times, shift."""
    batch_size, length, width = features.shape
    device = features.device
    identity = torch.eye(width, device=device)
    mixing = identity + 0.05 * torch.randn(batch_size, width, width, device=device)
    channel_kept = torch.rand(batch_size, 1, width, device=device) > 0.08
    span_dropped = torch.rand(batch_size, length // 4 + 1, 1, device=device) < 0.05
    step_dropped = span_dropped.repeat_interleave(4, dim=1)[:, :length]
    augmented = features @ mixing * channel_kept * ~step_dropped
    return augmented.roll(int(torch.randint(8, ())), dims=1)
