"""A frozen text encoder's output for many sentences, held on the device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from refseg.plugins import Encoder, PromptTokens, meanings
from refseg.runtime.progress import iterate_with_progress
from refseg.storage.cache import CacheEntry
from refseg.storage.fingerprints import compute_fingerprint
from refseg.training.shards import get_or_compute_tensors

_SHARD_SIZE = 4096
_MAX_TOKEN_COUNT = 28  # Batches have a fixed shape, and few sentences are truncated by this.


class TextTable:
    """Sentences of similar length should be adjacent in `texts`, to minimize padding."""

    @torch.no_grad()
    def __init__(self, encoder: Encoder[str], entry: CacheEntry, texts: Sequence[str]) -> None:
        device, progress = encoder.runtime.device, encoder.runtime.progress
        shards = [texts[start : start + _SHARD_SIZE] for start in range(0, len(texts), _SHARD_SIZE)]
        results = [
            get_or_compute_tensors(
                entry, compute_fingerprint(shard), partial(_encode_texts, encoder, shard), device
            )
            for shard in iterate_with_progress(shards, "Encoding sentences", len(shards), progress)
        ]
        self._tokens, self._lengths, *embeddings = map(torch.cat, zip(*results, strict=True))
        self._embeddings = embeddings[0] if embeddings else None
        self._starts = self._lengths.cumsum(dim=0) - self._lengths
        max_length = min(int(self._lengths.max()), _MAX_TOKEN_COUNT)
        self._positions = torch.arange(max_length, device=device)

    def get_tokens(self, indices: Tensor) -> PromptTokens:
        """The tokens of the (B,) `indices` into `texts`."""
        valid = self._positions < self._lengths[indices, None]
        tokens = self._tokens[self._starts[indices, None] + self._positions * valid].float()
        embeddings = None if self._embeddings is None else self._embeddings[indices].float()
        return PromptTokens(tokens, valid, embeddings)


def _encode_texts(encoder: Encoder[str], texts: Sequence[str]) -> list[Tensor]:
    """The concatenated valid tokens, each text's token count, and the embeddings if any."""
    batch = encoder(texts)
    embeddings = [] if batch.embeddings is None else [meanings([batch]).half()]
    return [batch.tokens[batch.valid].half(), batch.valid.sum(dim=1), *embeddings]
