"""Inference-time penalties for cases that synthetic scenes with sampled appearance cannot teach.

In every function, `weights` is the (B, N, T) `ObjectFeatures.weights`, and `embeddings` is the
(B, 4, A) result of `refseg.plugins.meanings`. Penalties are non-negative and in logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from refseg.plugins import HEAD, LANDMARK, NOUN, ObjectTokens
from refseg_fusion.similarity import compute_name_similarity


@dataclass(frozen=True)
class RescoringConfig:
    """Hand-set weights and thresholds. A score is 100 times a SigLIP cosine similarity."""

    name_penalty: float = 2.0
    """Logits for an object without the noun as its label, when another has it with confidence 1."""
    color_tolerance: float = 1.5
    """How far the head phrase's score may fall below the bare noun's without a penalty."""
    color_penalty: float = 2.0
    """Logits per unit of score beyond `color_tolerance`."""
    distance_penalty: float = 6.0
    """Logits per frame side of distance between an object's box and the nearest landmark's."""
    landmark_threshold: float = 12.0
    """The score above which an object is the landmark: a matching label or a very close image."""
    landmark_name_weight: float = 14.0
    """The score that a matching detector label adds to a landmark."""
    same_category_cosine: float = 0.9
    """The cosine similarity from which the landmark and the noun count as one category."""


DEFAULT_RESCORING_CONFIG = RescoringConfig()


def compute_name_penalty(
    objects: ObjectTokens,
    weights: Tensor,
    embeddings: Tensor,
    config: RescoringConfig = DEFAULT_RESCORING_CONFIG,
) -> Tensor:
    """(B, N) penalty for objects whose detector label matches the noun less than the best does.

    Training drops labels far more often than the detector misses them, to keep the vocabulary open.
    """
    label_match = _compute_label_match(objects, weights, embeddings[:, NOUN])
    return config.name_penalty * (label_match.amax(dim=1, keepdim=True) - label_match)


def compute_landmark_penalty(
    objects: ObjectTokens,
    weights: Tensor,
    embeddings: Tensor,
    config: RescoringConfig = DEFAULT_RESCORING_CONFIG,
) -> Tensor:
    """(B, N) penalty for the box distance to the nearest landmark; zero if the scene has none."""
    landmark = embeddings[:, LANDMARK]
    scores = (100 * torch.einsum("bnta,ba->bnt", objects.appearance, landmark) * weights).sum(-1)
    scores = scores + config.landmark_name_weight * _compute_label_match(objects, weights, landmark)
    # "The dog behind the other dog" gives no information about distance.
    noun_cosine = torch.linalg.vecdot(landmark, embeddings[:, NOUN])
    is_other_category = noun_cosine < config.same_category_cosine
    is_landmark = (scores > config.landmark_threshold) & is_other_category[:, None]
    low, high = (weights[:, :, None] @ objects.boxes).chunk(2, dim=-1)
    gaps = (low.maximum(low.transpose(1, 2)) - high.minimum(high.transpose(1, 2))).relu()
    distances = gaps.norm(dim=-1).masked_fill(~is_landmark[:, None], torch.inf).amin(dim=-1)
    return config.distance_penalty * distances.nan_to_num(posinf=0)  # type: ignore[no-any-return]


def compute_color_penalty(
    objects: ObjectTokens,
    weights: Tensor,
    logits: Tensor,
    embeddings: Tensor,
    config: RescoringConfig = DEFAULT_RESCORING_CONFIG,
) -> Tensor:
    """(B,) presence penalty when the top object matches "a car" better than "a red car".

    The softmax of the (B, N) `logits` selects the top object.
    """
    direction = embeddings[:, NOUN] - embeddings[:, HEAD]
    score_drops = 100 * torch.einsum("bnta,ba->bnt", objects.appearance, direction)
    score_drop = (score_drops * weights * logits.softmax(dim=1)[..., None]).sum(dim=(1, 2))
    return config.color_penalty * (score_drop - config.color_tolerance).relu()


def _compute_label_match(objects: ObjectTokens, weights: Tensor, noun: Tensor) -> Tensor:
    """(B, N) from 0 to 1: the label's similarity to `noun`, times the detector's confidence."""
    similarity = compute_name_similarity(objects.names, noun).relu()
    return (similarity * objects.confidence * weights).sum(dim=-1)
