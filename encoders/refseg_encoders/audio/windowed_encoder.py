"""The base class of sound track encoders, and the map from sound classes to visible sources."""

import re
import tomllib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.plugins import RATE, Audio, AudioEncoder, PromptTokens, Runtime, Sources
from refseg_encoders.vision.siglip import WEIGHTS
from refseg_encoders.vision.siglip_text_tower import TextTower

HOP_SECONDS = 0.5
_SOUND_SOURCES = tomllib.loads(Path(__file__).with_name("sound_sources.toml").read_text("utf-8"))
_SILENCE_THRESHOLD_DB = -58.0  # 38 dB below the peak level of a loudness-normalized recording.
_BATCH_SIZE = 16


class WindowedAudioEncoder(AudioEncoder):
    """Outputs a token and class logits every `HOP_SECONDS`, from a window centered on that time."""

    def __init__(self, runtime: Runtime, class_names: Sequence[str], window_seconds: float) -> None:
        super().__init__(runtime)
        self.class_names = tuple(class_names)
        self._window_length = round(window_seconds * RATE)
        self.tower = TextTower.get_shared(runtime, WEIGHTS)

    @abstractmethod
    def extract_window_features(self, windows: Tensor) -> Tensor:
        """Return frozen (W, F) features of (W, samples) loudness-normalized windows on the CPU."""

    @abstractmethod
    def classify_windows(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (W, D) tokens and (W, C) class logits for (W, F) features."""

    @torch.no_grad()
    def features(self, prompts: Sequence[Audio]) -> list[Tensor]:
        """(L, 1 + F) for each prompt: each token's level in dB, then its window's features."""
        hop_length, window_length = round(HOP_SECONDS * RATE), self._window_length
        window_indices, levels = [], []
        windows: list[Tensor] = []
        for prompt in prompts:
            samples = torch.from_numpy(prompt.samples)
            hops = F.pad(samples, (0, -len(samples) % hop_length)).view(-1, hop_length)
            samples = F.pad(samples, (0, max(window_length - len(samples), 0)))
            centers = hop_length * torch.arange(len(hops)) + hop_length // 2
            starts = (centers - window_length // 2).clamp(0, len(samples) - window_length)
            starts, inverse = starts.unique(return_inverse=True)
            window_indices.append(len(windows) + inverse)
            windows += [samples[start : start + window_length] for start in starts]
            levels.append(20 * (hops.std(dim=1, keepdim=True) + 1e-6).log10())
        batches = (
            torch.stack(windows[start : start + _BATCH_SIZE])
            for start in range(0, len(windows), _BATCH_SIZE)
        )
        normalized = (0.1 * batch / (batch.std(dim=1, keepdim=True) + 1e-5) for batch in batches)
        features = torch.cat([self.extract_window_features(batch).cpu() for batch in normalized])
        return [
            torch.cat([level, features[indices]], 1)
            for level, indices in zip(levels, window_indices, strict=True)
        ]

    def encode(self, features: Tensor, valid: Tensor) -> PromptTokens:
        tokens, logits = (
            output.new_zeros(*valid.shape, output.shape[1]).index_put((valid,), output)
            for output in self.classify_windows(features[valid][:, 1:])
        )
        indices = torch.arange(valid.shape[1], device=valid.device)
        times = HOP_SECONDS * (indices + 0.5).expand_as(valid)
        audibility = features[..., 0] - _SILENCE_THRESHOLD_DB
        audibility = audibility.masked_fill(~valid, _SILENCE_THRESHOLD_DB)
        sources = Sources(self.class_names, logits, self._embed_sources)
        return PromptTokens(tokens, valid, None, times, audibility, sources)

    def _embed_sources(self, class_name: str) -> Tensor:
        return self.tower.embed_names(get_source_names(class_name))


def get_source_names(class_name: str) -> list[str]:
    """The visible sources of a sound class. A class not in `sound_sources.toml` names its own."""
    name = re.sub(r" \(.*?\)", "", class_name.lower().replace("_", " ")).partition(",")[0].strip()
    for source_names, class_names in _SOUND_SOURCES.items():
        if name in class_names.split(", "):
            return source_names.split(", ") if source_names else []
    return [name]
