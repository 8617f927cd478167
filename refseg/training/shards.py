"""Caches the features of many small items in shards, with one cache record per shard."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from refseg.runtime.progress import ProgressCallback, iterate_with_progress
from refseg.storage.cache import CacheEntry
from refseg.storage.fingerprints import compute_fingerprint
from refseg.training.examples import Arrays


def get_or_compute_features(
    entry: CacheEntry,
    keys: Sequence[str],
    shard_size: int,
    compute: Callable[[Sequence[str]], Sequence[Arrays]],
    stage: str,
    progress: ProgressCallback,
) -> dict[str, Arrays]:
    """The arrays of each key. `compute` gets the uncached keys in order, `shard_size` at a time."""
    required_keys = set(keys)
    features = {
        key: arrays
        for shard in entry.read_records()
        for key, arrays in shard
        if key in required_keys
    }
    missing_keys = [key for key in keys if key not in features]
    key_batches = [
        missing_keys[start : start + shard_size]
        for start in range(0, len(missing_keys), shard_size)
    ]
    for key_batch in iterate_with_progress(key_batches, stage, len(key_batches), progress):
        shard = list(zip(key_batch, compute(key_batch), strict=True))
        entry.write_record(compute_fingerprint(key_batch), shard)
        features.update(shard)
    return features


def get_or_compute_tensors(
    entry: CacheEntry, name: str, compute: Callable[[], Sequence[Tensor]], device: torch.device
) -> list[Tensor]:
    """The tensors of one shard, on `device`."""
    arrays = entry.get_or_compute(name, lambda: [values.cpu().numpy() for values in compute()])
    return [torch.from_numpy(array).to(device) for array in arrays]
