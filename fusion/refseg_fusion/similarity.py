"""The training-free baseline: cosine similarity between each object and the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from refseg.plugins import Fusion, ObjectTokens, PromptTokens, Verdict, meanings


@dataclass(frozen=True)
class SimilarityConfig:
    """Hand-set weights and thresholds. Learned fusions are trained on top of these values.

    A score is 100 times a SigLIP cosine similarity: about 9 for the right noun, 2 for a wrong one.
    """

    name_weight: float = 14.0
    """The score added when the detector's label equals the noun."""
    synonym_cosine: float = 0.82
    """The text cosine similarity above which two nouns are related. Any two come close to it."""
    area_weight: float = 0.9
    """The score per unit of log mask area."""
    reference_area: float = 0.05
    """The fraction of the frame at which the area term is zero."""
    quality_weight: float = 2.0
    """The score per unit of predicted mask IoU."""
    persistence_weight: float = 1.5
    """The score per unit of log observation count, relative to the longest tracklet's."""
    persistence_count: int = 3
    """The observation count at which the persistence term saturates."""
    score_threshold: float = 4.0
    """The score that maps to a logit of 0, below which the target counts as absent."""
    temperature: float = 3.0
    """The score per logit."""


DEFAULT_SIMILARITY_CONFIG = SimilarityConfig()


class Similarity(Fusion):
    """Scores each object by its similarity to the prompt: nouns and colors, but not relations."""

    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        sentence, head, noun, _ = meanings(prompts).unbind(dim=1)
        logits, scores = compute_similarity_logits(objects, (sentence + head) / 2, noun)
        return Verdict(logits, logits.new_zeros(len(logits)), scores)


def compute_similarity_logits(
    objects: ObjectTokens,
    description: Tensor,
    noun: Tensor,
    config: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG,
) -> tuple[Tensor, Tensor]:
    """Return (B, N) object logits and (B, N, T) observation scores.

    Appearance is compared with the (B, A) `description`, and labels with the (B, A) `noun`.
    """
    scores = (
        100 * torch.einsum("bnta,ba->bnt", objects.appearance, description)
        + config.name_weight * compute_name_similarity(objects.names, noun, config).relu()
        + config.area_weight * (objects.areas.clamp(min=1e-6) / config.reference_area).log()
        + config.quality_weight * (objects.quality - 1)
        + objects.confidence
    )

    counts = objects.valid.sum(dim=-1)
    mean_scores = (scores * objects.valid).sum(dim=-1) / counts.clamp(min=1)
    max_scores = scores.masked_fill(~objects.valid, -torch.inf).amax(dim=-1)
    # A single observation in a video is often a false positive; in an image, every count is 1.
    max_count = config.persistence_count
    persistence = counts.clamp(max=max_count) / counts.amax(-1, True).clamp(max=max_count)
    object_scores = (mean_scores + max_scores) / 2 + config.persistence_weight * persistence.log()
    logits = (object_scores - config.score_threshold) / config.temperature
    return logits.masked_fill(counts == 0, -torch.inf), scores


def compute_name_similarity(
    names: Tensor, noun: Tensor, config: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG
) -> Tensor:
    """(B, N, T): 1 where the (B, N, T, A) `names` equal the (B, A) `noun`; below 0 if unrelated."""
    cosines = torch.einsum("bnta,ba->bnt", names, noun)
    return (cosines - config.synonym_cosine) / (1 - config.synonym_cosine)
