"""Adapts text encoders to training examples. A frozen encoder's features are cached."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from refseg.plugins import Encoder, PromptTokens, meanings
from refseg.storage.cache import CacheEntry
from refseg.training.examples import Arrays, Example
from refseg.training.shards import get_or_compute_features

_SHARD_SIZE = 2048


class TrainableTextEncoder(nn.Module):
    """Runs the encoder at every step, since its weights change."""

    def __init__(self, encoder: Encoder[str]) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, examples: Sequence[Example]) -> PromptTokens:
        return self.encoder.forward([example.sentence for example in examples])


class CachedTextEncoder:
    """Replaces a frozen encoder with a lookup. Only sentences missing from `entry` are encoded."""

    def __init__(self, encoder: Encoder[str], entry: CacheEntry, sentences: Iterable[str]) -> None:
        self._device, progress = encoder.runtime.device, encoder.runtime.progress
        # Sorting by length minimizes padding, and equal prefixes share their head phrases.
        ordered = sorted(set(sentences), key=lambda s: (s.count(" ") // 2, s))
        encode = partial(_encode_sentences, encoder)
        self._features = get_or_compute_features(
            entry, ordered, _SHARD_SIZE, encode, "Encoding sentences", progress
        )
        self.has_embeddings = any("embeddings" in arrays for arrays in self._features.values())

    def __call__(self, examples: Sequence[Example]) -> PromptTokens:
        features = [self._features[example.sentence] for example in examples]
        sequences = [torch.from_numpy(arrays["tokens"]) for arrays in features]
        tokens = pad_sequence(sequences, batch_first=True).to(self._device).float()
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        valid = torch.arange(tokens.shape[1]) < lengths[:, None]
        embeddings = None
        if self.has_embeddings:
            stacked = np.stack([arrays["embeddings"] for arrays in features])
            embeddings = torch.from_numpy(stacked).float().to(self._device)
        return PromptTokens(tokens, valid.to(self._device), embeddings)

    def get_embeddings(self, sentence: str) -> NDArray[np.float32]:
        """The (4, A) embeddings of `sentence`."""
        return self._features[sentence]["embeddings"].astype(np.float32)


@torch.no_grad()
def _encode_sentences(encoder: Encoder[str], texts: Sequence[str]) -> list[Arrays]:
    """Each text's (L, D) tokens and, if the encoder has them, (4, A) embeddings, in float16."""
    batch = encoder(texts)
    rows = zip(batch.tokens.half().cpu().numpy(), batch.valid.cpu().numpy(), strict=True)
    features = [{"tokens": tokens[valid]} for tokens, valid in rows]
    if batch.embeddings is not None:
        for arrays, row in zip(features, meanings([batch]).half().cpu().numpy(), strict=True):
            arrays["embeddings"] = row
    return features
