"""The tokenizer and text transformer of SigLIP and SigLIP 2."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import SiglipTextModel

from refseg.plugins import InputError, Pretrained, Runtime

_CONTEXT_LENGTH = 64  # SigLIP was trained at this padded length, and pools the last position.
_EOS_TOKEN_ID = 1  # SigLIP pads with it, and SigLIP 2 with the token of its `tokenizer.json`.
_EMBEDDING_WIDTH = 768
_BATCH_SIZE = 16  # Larger batches exceed a CPU's cache.


class TextTower(nn.Module):
    _instances: ClassVar["WeakValueDictionary[tuple[int, Pretrained], TextTower]"] = (
        WeakValueDictionary()
    )

    def __init__(self, runtime: Runtime, weights: Pretrained) -> None:
        super().__init__()
        self.runtime = runtime
        self.tokenizer = load_tokenizer(runtime, weights)
        self.network = runtime.load(SiglipTextModel, weights)
        self._name_embeddings: dict[str, NDArray[np.float32]] = {}

    @classmethod
    def get_shared(cls, runtime: Runtime, weights: Pretrained) -> "TextTower":
        """Return the instance that all plug-ins of `runtime` share."""
        key = id(runtime), weights
        return cls._instances.get(key) or cls._instances.setdefault(key, cls(runtime, weights))

    def forward(self, texts: Sequence[str]) -> tuple[Tensor, Tensor, Tensor]:
        ids, _ = self.encode_ids(texts)
        batches = ids.split(self.runtime.get_batch_size(_BATCH_SIZE))
        return self.collate_outputs(ids, map(self.network, batches))

    def encode_ids(self, texts: Sequence[str]) -> tuple[Tensor, list[Encoding]]:
        """Return (B, 64) token ids on the device, and the tokenizer's output."""
        encodings = tokenize_texts(self.tokenizer, texts)
        ids = np.array([encoding.ids for encoding in encodings])
        return torch.from_numpy(ids).to(self.runtime.device), encodings

    @staticmethod
    def collate_outputs(ids: Tensor, outputs: Iterable[Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Return (B, L, 768) tokens, their (B, L) validity mask, and (B, 768) unit vectors."""
        valid = ids > _EOS_TOKEN_ID
        max_length = int(valid.sum(dim=1).max())
        batches = (
            (output.last_hidden_state[:, :max_length].clone(), output.pooler_output)
            for output in outputs
        )
        tokens, pooled = map(torch.cat, zip(*batches, strict=True))
        return tokens, valid[:, :max_length], F.normalize(pooled.float(), dim=-1)

    def embed_names(self, names: Sequence[str]) -> Tensor:
        """(len(names), 768). Class vocabularies are small, so each embedding is memoized."""
        if missing := sorted(set(names) - self._name_embeddings.keys()):
            vectors = self([f"a {name}" for name in missing])[2].cpu().numpy()
            self._name_embeddings.update(zip(missing, vectors, strict=True))
        vectors = np.reshape(
            [self._name_embeddings[name] for name in names], (len(names), _EMBEDDING_WIDTH)
        )
        return torch.from_numpy(vectors).to(self.runtime.device, torch.float32)


def load_tokenizer(runtime: Runtime, weights: Pretrained) -> Tokenizer:
    return _read_tokenizer(runtime.fetch_weights(replace(weights, files=("tokenizer.json",))))


@cache  # SigLIP 2's file takes a second to parse.
def _read_tokenizer(directory: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    pad_id = tokenizer.padding["pad_id"] if tokenizer.padding else _EOS_TOKEN_ID
    tokenizer.enable_padding(length=_CONTEXT_LENGTH, pad_id=pad_id)
    tokenizer.no_truncation()
    return tokenizer


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Encoding]:
    # SigLIP's tokenizer drops punctuation, and would join "black-and-white" into one word.
    encodings = tokenizer.encode_batch([re.sub(r"[-_/<>]", " ", text).lower() for text in texts])
    for text, encoding in zip(texts, encodings, strict=True):
        if len(encoding) > _CONTEXT_LENGTH:
            raise InputError(
                f"The sentence has {len(encoding) - 1} tokens, and the text model's maximum is "
                f"{_CONTEXT_LENGTH - 1} (about 50 words): shorten it."
            )
        if not re.search("[A-Za-z0-9]", text):
            raise InputError(
                f"The text model reads English; {text!r} has no ASCII letter or digit."
            )
    return encodings
