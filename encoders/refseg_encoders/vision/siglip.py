"""SigLIP (Zhai et al., 2023) as a text encoder and a backbone, with one embedding space."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import SiglipTextModel, SiglipVisionModel

from refseg.plugins import (
    Backbone,
    Encoder,
    Pixels,
    Pretrained,
    PromptTokens,
    Runtime,
    SimilarityThresholds,
    SoftMask,
    Trace,
    cut_out,
)
from refseg_encoders.text.phrase_parser import extract_landmark_phrase, extract_target_phrases
from refseg_encoders.text.text_normalization import strip_request
from refseg_encoders.vision.siglip_text_tower import TextTower, load_tokenizer, tokenize_texts

WEIGHTS = Pretrained("google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed")
_IMAGE_STATISTICS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)  # The per-channel mean and standard deviation.
_IMAGE_BATCH_SIZE = 4  # Larger batches exceed a CPU's cache.


class PhraseEncoder(Encoder[str]):
    """Embeds a sentence, its head phrase, head noun and landmark with the tower of `weights`."""

    modality = "text"
    weights: Pretrained

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.tower = TextTower.get_shared(runtime, self.weights)

    @classmethod
    def check_prompt(cls, runtime: Runtime, prompt: str, **options: Any) -> None:
        tokenize_texts(load_tokenizer(runtime, cls.weights), _index_phrases([prompt])[0])

    def forward(self, prompts: Sequence[str]) -> PromptTokens:
        texts, indices = _index_phrases(prompts)
        return _assemble_tokens(*self.tower.forward(texts), indices)


class SiglipText(PhraseEncoder):
    """Its tokens are those of the whole sentence."""

    weights = WEIGHTS

    def traced(self, prompt: str) -> Trace:
        texts, indices = _index_phrases([prompt])
        ids, encodings = self.tower.encode_ids(texts)
        output = self._traceable_network(ids, output_attentions=True)
        tokens = _assemble_tokens(*self.tower.collate_outputs(ids, [output]), indices)
        return Trace(tokens, output.attentions, texts, [encoding.offsets for encoding in encodings])

    @cached_property
    def _traceable_network(self) -> Any:
        return self.runtime.load_traceable(SiglipTextModel, WEIGHTS)


def _extract_phrases(prompt: str) -> tuple[str, ...]:
    """The texts of `meanings`. The last is empty if there is no landmark."""
    text = strip_request(prompt)
    return text, *extract_target_phrases(text), extract_landmark_phrase(text)


def _index_phrases(prompts: Sequence[str]) -> tuple[list[str], Tensor]:
    """Return the unique texts, and (B, 4) indices into them for `meanings`; -1 for no landmark."""
    phrases = list(map(_extract_phrases, prompts))
    rows = {text: row for row, text in enumerate(dict.fromkeys(filter(None, chain(*phrases))))}
    return list(rows), torch.tensor([[rows.get(text, -1) for text in group] for group in phrases])


def _assemble_tokens(
    tokens: Tensor, valid: Tensor, embeddings: Tensor, indices: Tensor
) -> PromptTokens:
    padded = F.pad(embeddings, (0, 0, 0, 1))  # Index -1 selects this zero row.
    return PromptTokens(tokens[indices[:, 0]].float(), valid[indices[:, 0]], padded[indices])


class SiglipAppearance(Backbone):
    """Embeds each object as a `side` x `side` cutout on a gray background."""

    similarity_thresholds = SimilarityThresholds(
        min_affinity=0.78,
        min_affinity_after_gap=0.88,
        min_tracklet_similarity=0.84,
        min_search_similarity=0.78,
        min_reid_similarity=0.91,
        min_static_similarity=0.95,  # Two people in the same clothes and pose reach 0.94.
        static_similarity_range=(0.95, 0.98),
        text_scale=100.0,
        min_part_similarity=5.0,
        min_whole_object_similarity=9.5,
        part_quality_weight=8.0,
        part_temperature=2.0,
    )

    weights = WEIGHTS

    def __init__(self, runtime: Runtime, side: int = 224) -> None:
        super().__init__(runtime)
        self.side = side
        self.network = runtime.load(SiglipVisionModel, self.weights)
        self.network.head.register_forward_pre_hook(_make_sequence_major)
        self.tower = TextTower.get_shared(runtime, self.weights)

    def forward(self, pixels: Pixels, masks: Sequence[SoftMask]) -> Tensor:
        crops = np.stack([cut_out(pixels, mask, self.side) for mask in masks])
        return self.embed_normalized(self.runtime.normalize_images(crops, _IMAGE_STATISTICS))

    def embed_normalized(self, images: Tensor) -> Tensor:
        """(B, A) unit vectors for (B, 3, `side`, `side`) images from -1 to 1."""
        pooled = [
            self.network(batch, interpolate_pos_encoding=True).pooler_output
            for batch in images.split(self.runtime.get_batch_size(_IMAGE_BATCH_SIZE))
        ]
        return F.normalize(torch.cat(pooled).float(), dim=-1)

    def embed_names(self, names: Sequence[str]) -> Tensor:
        return self.tower.embed_names(names)


def _make_sequence_major(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """In any other memory layout, `nn.MultiheadAttention` copies its weights for each token."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
