"""Sound source localization on object tokens, after TPAVI's temporal audio-visual interaction.

Zhou et al., "Audio-Visual Segmentation", ECCV 2022.

Departures: the paper trains a non-local block between VGGish features and the pixels of five
frames. Here the main path is training-free: it matches the predicted sound classes to tracklets in
text space, and combines that with audio-visual synchrony. Only the optional residual learns an
interaction, by softmax attention from each tracklet to the sound tokens. No masks are decoded.

Shapes follow `refseg.plugins.contracts`. S is the number of probable sound classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from refseg.plugins import (
    Fusion,
    ModelError,
    ObjectTokens,
    PromptTokens,
    Runtime,
    Sources,
    Verdict,
)
from refseg_fusion.layers import Attention, create_mlp, normalize_tokens
from refseg_fusion.similarity import compute_name_similarity, compute_similarity_logits


@dataclass(frozen=True)
class TpaviConfig:
    """Hand-set weights and thresholds. Synchrony is in standard deviations above chance."""

    max_class_count: int = 12
    """The maximum number of sound classes that are matched to objects."""
    min_class_probability: float = 0.01
    """The peak probability above which a class is matched."""
    class_logit_scale: float = 0.7
    """Scales the classifier's logits, which are overconfident on real footage."""
    smoothing_seconds: float = 0.7
    """The width of the Gaussian that smooths class probabilities over time."""
    presence_margin_seconds: float = 3.0
    """How long an object counts as present before and after its observations."""
    synonym_threshold: float = 0.6
    """The name similarity above which a detector label counts as the source's name."""
    unrelated_threshold: float = 0.2
    """The name similarity below which a detector label contradicts the source's name."""
    label_mismatch_penalty: float = 1.2
    """Logits subtracted from an object with a confident label that contradicts."""
    match_threshold: float = 1.7
    """The similarity logit at which an object is a class's source with probability 0.5."""
    match_slope: float = 4.0
    """The slope of the sigmoid at `match_threshold`."""
    tie_break_weight: float = 0.05
    """The weight of the similarity logit when the sources of one class are ranked."""
    synchrony_rank_weight: float = 0.4
    """The weight of synchrony when the sources of one class are ranked."""
    synchrony_evidence_weight: float = 0.35
    """The log evidence per unit of synchrony, up to `max_synchrony`."""
    max_synchrony: float = 2.0
    """The synchrony at which its contribution to the evidence saturates."""
    fallback_synchrony: float = 4.0
    """The synchrony that alone makes an object the source of an unrecognized sound."""
    primary_threshold: float = 0.06
    """The evidence at which the most probable source is active."""
    secondary_threshold: float = 0.3
    """The evidence at which any other source is active."""


class Tpavi(Fusion):
    """Scores each object as the source of the sound at each sound token.

    A nonzero `width` adds a learned residual of that width. `widths` has the token width of each
    encoder, and `appearance` is the backbone's embedding width.
    """

    config = TpaviConfig()

    def __init__(
        self, runtime: Runtime, widths: Sequence[int] = (), appearance: int = 768, width: int = 0
    ) -> None:
        super().__init__(runtime)
        self.residual = _AudioVisualResidual(sum(widths), appearance, width) if width else None

    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        config, sound, object_valid = self.config, prompts[0], objects.valid[..., 0]
        if sound.times is None:
            raise ModelError("tpavi needs a first encoder whose tokens have times, such as sound.")
        audible = sound.valid if sound.heard is None else sound.valid & (sound.heard > 0)
        absence = _compute_absence_penalty(objects, sound.times, config)
        absence = absence.masked_fill(~object_valid[..., None], 1e4)
        synchrony = torch.zeros_like(absence) if objects.synchrony is None else objects.synchrony

        evidence, anchor_scores = torch.zeros_like(absence), objects.quality * objects.areas**0.2
        category_logits = None
        if sound.sources is not None and (
            classes := _select_classes(sound.sources, sound.times, audible, config)
        ):
            evidence, anchor_scores, category_logits = _compute_class_evidence(
                objects, *classes, absence, synchrony, config
            )

        # A sound that no visible object explains goes to the most synchronous object.
        sync_scores = synchrony + (objects.confidence.amax(dim=-1)[..., None] - 1) / 2 - absence
        unexplained = evidence.amax(dim=1, keepdim=True) < config.primary_threshold
        is_fallback = unexplained & (sync_scores == sync_scores.amax(dim=1, keepdim=True))
        sync_odds = (sync_scores - config.fallback_synchrony).clamp(-9, 1).exp()
        evidence = evidence.maximum(is_fallback * config.primary_threshold * sync_odds)

        is_primary = evidence == evidence.amax(dim=1, keepdim=True)
        thresholds = torch.where(is_primary, config.primary_threshold, config.secondary_threshold)
        # The synchrony term keeps the other objects in order, to be offered as alternatives.
        activity = torch.logit(
            evidence.clamp(max=0.99) + 1e-3 * sync_scores.sigmoid(), eps=1e-4
        ) - torch.logit(thresholds)
        if self.residual:
            activity = activity + self.residual(objects, prompts, synchrony)
        activity = activity.masked_fill(~(audible[:, None] & object_valid[..., None]), -20)
        return Verdict(
            activity.amax(dim=-1),
            activity.new_zeros(len(activity)),
            anchor_scores,
            kin=category_logits,
            active=activity,
        )


def _select_classes(
    sources: Sources, times: Tensor, audible: Tensor, config: TpaviConfig
) -> tuple[Tensor, list[Tensor]] | None:
    """Select the most probable sound classes that have a visible source; None if there are none.

    Returns their smoothed (B, L, S) probabilities, and each one's (K, A) source embeddings.
    """
    offsets = (times[:, :, None] - times[:, None]) / config.smoothing_seconds
    weights = (-(offsets**2)).exp() * audible[:, None]
    token_probabilities = (config.class_logit_scale * sources.logits).sigmoid()
    probabilities = F.normalize(weights, p=1, dim=-1) @ token_probabilities
    peaks, order = probabilities.flatten(0, 1).amax(dim=0).sort(descending=True)
    indices = order[peaks > config.min_class_probability][: config.max_class_count].tolist()
    embeddings = {
        index: vectors for index in indices if len(vectors := sources.looks(sources.names[index]))
    }
    return (probabilities[..., list(embeddings)], list(embeddings.values())) if embeddings else None


def _compute_class_evidence(
    objects: ObjectTokens,
    probabilities: Tensor,
    class_embeddings: list[Tensor],
    absence: Tensor,
    synchrony: Tensor,
    config: TpaviConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Assign each class's probability to its best source, at each sound token.

    Returns (B, N, L) evidence, (B, N, T) observation scores for each object's own class, and (B, N)
    logits of being a source of the dominant class.
    """
    matches = (_match_source(objects, embeddings, config) for embeddings in class_embeddings)
    logits, scores = (torch.stack(tensors, dim=-1) for tensors in zip(*matches, strict=True))
    log_match = F.logsigmoid(
        config.match_slope * (logits[:, :, None] - absence[..., None] - config.match_threshold)
    )
    # Synchrony decides among objects that clearly match a class; similarity only breaks ties.
    rank_scores = (
        log_match
        + config.synchrony_rank_weight * synchrony[..., None]
        + config.tie_break_weight * logits[:, :, None]
    )
    capped_synchrony = synchrony[..., None].clamp(max=config.max_synchrony)
    class_evidence = (
        probabilities[:, None]
        * (log_match + config.synchrony_evidence_weight * capped_synchrony).exp()
        * (rank_scores == rank_scores.amax(dim=1, keepdim=True))
    )
    object_classes = class_evidence.sum(dim=2).argmax(dim=-1)
    dominant_class = class_evidence.sum(dim=(1, 2)).argmax(dim=-1)
    return (
        class_evidence.sum(dim=-1),
        scores.take_along_dim(object_classes[..., None, None], dim=-1)[..., 0],
        logits.take_along_dim(dominant_class[:, None, None], dim=-1)[..., 0]
        - config.match_threshold,
    )


def _match_source(
    objects: ObjectTokens, embeddings: Tensor, config: TpaviConfig
) -> tuple[Tensor, Tensor]:
    """Return (B, N) logits and (B, N, T) scores of matching any of the (K, A) `embeddings`."""
    embeddings = embeddings[:, None].expand(-1, len(objects.valid), -1)
    name_similarity = torch.stack(
        [compute_name_similarity(objects.names, embedding) for embedding in embeddings]
    ).amax(dim=0)
    # Labels are matched strictly: "cow" is half similar to "horse", and a musician's crop
    # resembles the instrument.
    is_synonym = name_similarity > config.synonym_threshold
    filtered = replace(objects, names=objects.names * is_synonym[..., None])
    logits, scores = zip(
        *(compute_similarity_logits(filtered, embedding, embedding) for embedding in embeddings),
        strict=True,
    )
    mismatches = (name_similarity < config.unrelated_threshold) * objects.confidence**8
    mean_mismatch = mismatches.sum(dim=-1) / objects.valid.sum(dim=-1).clamp(min=1)
    best_logits = torch.stack(logits).amax(dim=0) - config.label_mismatch_penalty * mean_mismatch
    return best_logits.clamp(min=-1e4), torch.stack(scores).amax(dim=0)


def _compute_absence_penalty(objects: ObjectTokens, times: Tensor, config: TpaviConfig) -> Tensor:
    """(B, N, L) penalty for the seconds between each sound token and an object's observations.

    It is relative to the closest object's gap, since a static scene has few keyframes.
    """
    entry_times = objects.times[..., :1]
    exit_times = objects.times.masked_fill(~objects.valid, -torch.inf).amax(dim=-1, keepdim=True)
    gaps = (entry_times - times[:, None]).maximum(times[:, None] - exit_times).clamp(0, 1e4)
    return (gaps - gaps.amin(dim=1, keepdim=True) - config.presence_margin_seconds).relu()


class _AudioVisualResidual(nn.Module):
    """(B, N, L) logits from the product of each object token and sound token; initially zero."""

    def __init__(self, sound_width: int, appearance_width: int, width: int) -> None:
        super().__init__()
        self.sound_projection = nn.Linear(sound_width, width)
        self.object_mlp = create_mlp(appearance_width + 3, width, width)
        self.attention = Attention(width)
        self.activity_head = create_mlp(width + 1, width, 1)
        for parameter in self.activity_head[-1].parameters():
            nn.init.zeros_(parameter)
        # Training data may lack synchrony, which would leave its weights at their random values.
        nn.init.zeros_(self.activity_head.get_parameter("0.weight")[:, -1])

    def forward(
        self, objects: ObjectTokens, prompts: Sequence[PromptTokens], synchrony: Tensor
    ) -> Tensor:
        sound = torch.cat([normalize_tokens(prompt.tokens) for prompt in prompts], dim=-1)
        sound = self.sound_projection(sound)
        scalars = torch.stack([objects.confidence, objects.quality, objects.areas.sqrt()], dim=-1)
        weights = F.normalize(objects.valid.float(), p=1, dim=-1)[:, :, None]
        pooled = (weights @ torch.cat([10 * objects.appearance, scalars], dim=-1))[:, :, 0]
        tokens = self.object_mlp(pooled)
        tokens = normalize_tokens(tokens + self.attention(tokens, sound, prompts[0].valid))
        products = torch.cat([tokens[:, :, None] * sound[:, None], synchrony[..., None]], dim=-1)
        return self.activity_head(products)[..., 0]  # type: ignore[no-any-return]
