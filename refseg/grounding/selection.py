"""Converts a fusion's logits to ranked choices, and re-identifies each choice across shots."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax

from refseg.errors import ModelError
from refseg.grounding.config import TEXT_CONFIG
from refseg.plugins import (
    Backbone,
    Fusion,
    ObjectTokens,
    PromptTokens,
    SimilarityThresholds,
    Verdict,
)
from refseg.scene.association import compute_similarity
from refseg.scene.scene import Observation, Scene, Tracklet
from refseg.scene.tokens import (
    MAX_TRACKLET_COUNT,
    get_token_observation,
    iter_token_chunks,
    list_token_keyframes,
    sample_observations,
)
from refseg.structures.query import Anchor, Choice, Query

MAX_ALTERNATIVE_COUNT = 7


@dataclass(frozen=True, eq=False)
class ScoredTracklet:
    tracklet: Tracklet
    best_observation: Observation
    """The observation that matches the prompt best. It becomes the anchor."""
    logit: float
    margin: float
    """`logit` minus the no-object logit."""


class GroundingOutput(NamedTuple):
    """A fusion's result for one prompt."""

    ranked: list[ScoredTracklet]
    """By descending margin."""
    is_plural: bool = False
    is_part: bool = False
    thresholds: SimilarityThresholds = Backbone.similarity_thresholds
    """The `Scene.thresholds` of the tracklets' scene."""
    heat: Mapping[int, NDArray[np.float32]] = MappingProxyType({})
    """`Verdict.heat` as (G, G) probabilities, by keyframe index."""

    @property
    def margin(self) -> float:
        return self.ranked[0].margin if self.ranked else -torch.inf


class TrackletPool:
    """The ranked tracklets that belong to no query yet. Iteration skips those removed meanwhile."""

    def __init__(self, ranked: Iterable[ScoredTracklet], thresholds: SimilarityThresholds) -> None:
        self._remaining, self._thresholds = dict.fromkeys(ranked), thresholds

    def __iter__(self) -> Iterator[ScoredTracklet]:
        return (scored for scored in list(self._remaining) if scored in self._remaining)

    def pop_query(self, target: ScoredTracklet) -> tuple[Query, list[ScoredTracklet]]:
        """Remove all tracklets of the same object as `target`. Return its query, and them."""
        query, group = _build_query(target, list(self._remaining), self._thresholds)
        self.remove_all(group)
        return query, group

    def remove_all(self, group: Iterable[ScoredTracklet]) -> None:
        for scored in group:
            del self._remaining[scored]


@torch.inference_mode()
def score_tracklets(
    scene: Scene, fusion: Fusion, prompt: Sequence[PromptTokens]
) -> GroundingOutput:
    """Run `fusion` on each chunk of the scene, and rank the tracklets of all chunks together."""
    ranked, is_plural, is_part = [], False, False
    heat: dict[int, NDArray[np.float32]] = {}
    for tracklets, tokens in iter_token_chunks(scene, fusion.runtime.device):
        verdict = fusion(tokens, prompt)
        logits, no_object_logit = verdict.objects[0].tolist(), verdict.none.item()
        observations = select_best_observations(tracklets, tokens, verdict)
        ranked += [
            ScoredTracklet(tracklet, observation, logit, logit - no_object_logit)
            for tracklet, observation, logit in zip(tracklets, observations, logits, strict=True)
        ]
        is_plural, is_part = (
            logit is not None and bool(logit > 0) for logit in (verdict.several, verdict.part)
        )
        if verdict.heat is not None:
            heat_maps = verdict.heat[0].sigmoid().cpu().numpy()
            heat.update(zip(list_token_keyframes(tracklets), heat_maps, strict=True))
        ranked.sort(key=lambda scored: -scored.margin)
        # In a long video, only the highest-ranked negatives can become alternatives.
        ranked[MAX_TRACKLET_COUNT:] = [
            scored for scored in ranked[MAX_TRACKLET_COUNT:] if scored.margin > 0
        ]
    return GroundingOutput(ranked, is_plural, is_part, scene.thresholds, heat)


def select_best_observations(
    tracklets: Iterable[Tracklet], tokens: ObjectTokens, verdict: Verdict
) -> list[Observation]:
    """Return each tracklet's observation with the highest logit.

    Raises `ModelError` for a NaN logit, which would otherwise be reported as "not found".
    """
    outputs = {"objects or none": verdict.objects - verdict.none, "active": verdict.active}
    for field_name, logits in outputs.items():
        if logits is not None and logits.isnan().any():
            raise ModelError(f"The fusion gave NaN in its Verdict's {field_name} logits.")
    token_indices = verdict.sightings.masked_fill(~tokens.valid, -torch.inf)[0].argmax(dim=1)
    pairs = zip(tracklets, token_indices.tolist(), strict=True)
    return [get_token_observation(*pair) for pair in pairs]


def select_choices(output: GroundingOutput) -> list[Choice]:
    """Return the chosen objects, then the alternatives. A chosen object has a positive margin."""
    return [choice for _, choice in select_choice_groups(output)]


def get_tracklet_score(tracklet: Tracklet, output: GroundingOutput) -> float:
    """Return the score of the choice that includes `tracklet`, or 0 if none does."""
    for group, choice in select_choice_groups(output):
        if any(scored.tracklet is tracklet for scored in group):
            return choice.score
    return 0.0


def select_choice_groups(output: GroundingOutput) -> list[tuple[list[ScoredTracklet], Choice]]:
    """Return each choice with its object's tracklets. The first of them determines its score."""
    chosen: list[tuple[list[ScoredTracklet], Query]] = []
    alternatives: list[tuple[list[ScoredTracklet], Query]] = []
    for scored in (pool := TrackletPool(output.ranked, output.thresholds)):
        is_chosen = scored.margin > 0 and (
            not chosen
            or (
                output.is_plural
                and scored.logit > 0
                and not any(is_nested(scored, group[0]) for group, _ in chosen)
            )
        )
        if is_chosen or len(alternatives) < MAX_ALTERNATIVE_COUNT:
            query, group = pool.pop_query(scored)
            (chosen if is_chosen else alternatives).append((group, query))
    if not (kept := chosen + alternatives):
        return []

    # score = P(the target is present) * P(this object is the target)
    logits = [group[0].logit if output.is_plural else group[0].margin for group, _ in kept]
    scores = expit(output.margin) * (expit if output.is_plural else softmax)(logits)
    return [
        (group, Choice(replace(query, score=float(score)), chosen=index < len(chosen)))
        for index, ((group, query), score) in enumerate(zip(kept, scores, strict=True))
    ]


def _build_query(
    target: ScoredTracklet, ranked: Sequence[ScoredTracklet], thresholds: SimilarityThresholds
) -> tuple[Query, list[ScoredTracklet]]:
    """Return the query for `target`, and the tracklets that are re-identified as its object.

    The query has an anchor in each shot with such a tracklet. A shot with only a weaker match is
    added to the span of the nearest anchor, so that the tracker's re-identification decides.
    """
    reference, group = target.best_observation, [target]
    anchor_observations, observed_frames = {target.tracklet.shot: reference}, set[int]()
    search_shots, group_frames = {target.tracklet.shot}, set(target.tracklet.frame_indices)
    search_threshold, reid_threshold = _adapt_thresholds(target.tracklet, thresholds)
    for other in ranked:
        tracklet = other.tracklet
        if other is target:
            observed_frames.update(
                observation.frame_index
                for observation in tracklet.observations
                if compute_similarity(reference, observation) >= thresholds.min_tracklet_similarity
            )
        # A tracklet that shares a keyframe with the object is another instance, however similar.
        elif other.margin > 0 and group_frames.isdisjoint(tracklet.frame_indices):
            similarities = np.array(
                [compute_similarity(reference, item) for item in tracklet.observations]
            )
            if similarities.max() >= search_threshold:
                matched_frames = np.array(tracklet.frame_indices)[similarities >= search_threshold]
                observed_frames.update(matched_frames.tolist())
                search_shots.add(tracklet.shot)
            if similarities.max() >= reid_threshold:
                observation = other.best_observation
                if compute_similarity(reference, observation) < reid_threshold:
                    observation = tracklet.observations[int(similarities.argmax())]
                anchor_observations.setdefault(tracklet.shot, observation)
                group_frames.update(tracklet.frame_indices)
                group.append(other)

    spans = _assign_spans(list(anchor_observations), search_shots)
    sorted_frames = tuple(sorted(observed_frames))
    anchors = (
        Anchor(observation.frame_index, observation.proposal.mask, spans[shot], True, sorted_frames)
        for shot, observation in anchor_observations.items()
    )
    return Query(tuple(anchors), label=reference.proposal.label), group


def _adapt_thresholds(tracklet: Tracklet, thresholds: SimilarityThresholds) -> tuple[float, float]:
    """Return the search and re-identification thresholds. Both rise if `tracklet` is static."""
    step_similarities = [
        compute_similarity(*pair) for pair in pairwise(sample_observations(tracklet))
    ]
    search_threshold, reid_threshold = (
        np.interp(
            np.median(step_similarities or 0),
            thresholds.static_similarity_range,
            (base_threshold, thresholds.min_static_similarity),
        )
        for base_threshold in (thresholds.min_search_similarity, thresholds.min_reid_similarity)
    )
    return float(search_threshold), float(reid_threshold)


def _assign_spans(anchor_shots: Sequence[range], search_shots: set[range]) -> dict[range, range]:
    """Map each anchor's shot to a frame range that covers the `search_shots` nearest to it."""
    spans = {shot: shot for shot in anchor_shots}
    for shot in search_shots - spans.keys():
        nearest = min(
            anchor_shots,
            key=lambda other: (max(other.start - shot.stop, shot.start - other.stop), other.start),
        )
        span = spans[nearest]
        spans[nearest] = range(min(span.start, shot.start), max(span.stop, shot.stop))
    return spans


def is_nested(
    first: ScoredTracklet,
    second: ScoredTracklet,
    min_containment: float = TEXT_CONFIG.min_nested_containment,
) -> bool:
    """Whether the mean mask containment on their common keyframes exceeds `min_containment`."""
    if set(first.tracklet.frame_indices).isdisjoint(second.tracklet.frame_indices):
        return False
    containments = [
        observation.proposal.mask.compute_containment(other.proposal.mask)
        for observation in sample_observations(first.tracklet)
        if (other := second.tracklet.get_observation(observation.frame_index))
    ]
    return bool(containments) and sum(containments) / len(containments) > min_containment
