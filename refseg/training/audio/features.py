"""Caches the output of an audio encoder's frozen front end for the training recordings."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from refseg.plugins import AudioEncoder, PromptTokens
from refseg.storage.cache import CacheEntry
from refseg.training.examples import Arrays, Example, Recording
from refseg.training.shards import get_or_compute_features

_SHARD_SIZE = 512


class CachedAudioEncoder(nn.Module):
    """Runs the trainable layers on cached features, computing only those missing from `entry`."""

    def __init__(
        self, encoder: AudioEncoder, entry: CacheEntry, recordings: Iterable[Recording]
    ) -> None:
        super().__init__()
        self.encoder = encoder
        recordings_by_key = {recording.key: recording for recording in recordings}

        @torch.no_grad()
        def compute_features(keys: Sequence[str]) -> list[Arrays]:
            first, *rest = (recordings_by_key[key] for key in keys)
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                # Load one serially first, or every thread would fill the mixer's clip pools.
                features = encoder.features([first.load(), *pool.map(lambda r: r.load(), rest)])
            return [{"features": row.half().cpu().contiguous().numpy()} for row in features]

        stage, progress = "Extracting audio features", encoder.runtime.progress
        self._features = get_or_compute_features(
            entry, list(recordings_by_key), _SHARD_SIZE, compute_features, stage, progress
        )

    def forward(self, examples: Sequence[Example]) -> PromptTokens:
        keys = (example.recording.key for example in examples if example.recording)
        features = [torch.from_numpy(self._features[key]["features"]) for key in keys]
        return self.encoder.encode(*self.encoder.batch(features))
