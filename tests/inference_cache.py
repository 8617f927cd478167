"""Shares pretrained networks, and their outputs for identical inputs, among tests.

Every output is computed by the real network. A cache key covers the weights, the device, the
precision and every argument, so a cache hit can hide only nondeterminism or a loading side effect.
Tests of those two use the `uncached_inference` fixture.
"""

import hashlib
import io
import pickle
import threading
from collections import OrderedDict
from contextlib import nullcontext, suppress
from functools import partial, wraps

import numpy as np
import torch

from refseg.decoder.network import Sam2Network
from refseg.plugins import Runtime
from refseg.scene import proposals
from refseg.storage.files import write_atomically

MAX_MEMORY_BYTES = 2**29


def limit_grid_proposals(monkeypatch):
    monkeypatch.setattr(proposals, "MAX_UNLABELED_COUNT", 2)
    monkeypatch.setattr(proposals, "_GRID_POINTS", 8)


class KeyPickler(pickle.Pickler):
    """Serializes arrays and tensors by value, independently of their strides and addresses."""

    def persistent_id(self, value):
        if isinstance(value, torch.Tensor):
            buffer = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        elif isinstance(value, np.ndarray):
            buffer = np.ascontiguousarray(value)
        else:
            return None
        return f"{value.dtype} {value.shape} {hashlib.sha256(buffer).hexdigest()}"


def compute_key(*values):
    pickler = KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # Disables the memo table, which depends on object identity.
    pickler.dump(values)
    return hashlib.sha256(buffer.getvalue()).hexdigest()


class MemoryStore:
    """An LRU cache of at most `MAX_MEMORY_BYTES`, private to one xdist worker."""

    def __init__(self):
        self._entries, self._lock = OrderedDict(), threading.Lock()

    def read_entry(self, key):
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def write_entry(self, key, serialized):
        with self._lock:
            self._entries[key] = serialized
            while sum(map(len, self._entries.values())) > MAX_MEMORY_BYTES:
                self._entries.popitem(last=False)


class DiskStore:
    """One file per entry in `directory`, which the xdist workers share."""

    def __init__(self, directory):
        self._directory = directory

    def read_entry(self, key):
        with suppress(FileNotFoundError):
            return (self._directory / key).read_bytes()

    def write_entry(self, key, serialized):
        write_atomically(self._directory / key, serialized)


class InferenceCache:
    def __init__(self, directory):
        self.enabled = True
        self._models = {}
        # SAM 2 feature maps would take gigabytes on disk.
        self._sam_store, self._model_store = MemoryStore(), DiskStore(directory)

    def install_patches(self, monkeypatch):
        monkeypatch.setattr(Runtime, "load", self._share_models(Runtime.load))
        for name in ("encode_batch", "decode_points", "initialize_memory", "track_step"):
            monkeypatch.setattr(
                Sam2Network, name, self._memoize_sam_method(getattr(Sam2Network, name))
            )

    def _share_models(self, load):
        @wraps(load)
        def load_shared(runtime, architecture, weights, frozen=True, **config):
            # Trainable weights and weights without a pinned revision can change between tests.
            if not (self.enabled and frozen and weights.revision):
                return load(runtime, architecture, weights, frozen, **config)
            source = architecture.__name__, runtime.fetch_weights(weights), config
            key = compute_key(*source, runtime.device, runtime.dtype)
            if key not in self._models:
                with torch.inference_mode(False):
                    model = load(runtime, architecture, weights, frozen, **config)
                model.forward = partial(self._call_cached, self._model_store, key, model.forward)
                self._models[key] = model
            return self._models[key]

        return load_shared

    def _memoize_sam_method(self, method):
        @wraps(method)
        def call_method(network, *args, **kwargs):
            namespace = network.fingerprint, method.__name__
            # Only `decode_points` records gradients; the others enter inference mode themselves.
            with nullcontext() if method.__name__ == "decode_points" else torch.inference_mode():
                bound_method = partial(method, network)
                return self._call_cached(self._sam_store, namespace, bound_method, *args, **kwargs)

        return call_method

    def _call_cached(self, store, namespace, function, /, *args, **kwargs):
        if not self.enabled or torch.is_grad_enabled():
            return function(*args, **kwargs)
        key = compute_key(namespace, args, kwargs)
        if serialized := store.read_entry(key):
            return pickle.loads(serialized)
        output = function(*args, **kwargs)
        store.write_entry(key, pickle.dumps(output))
        return output
