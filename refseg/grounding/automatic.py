"""Grounding with no prompt: the primary moving object, or every object."""

from dataclasses import replace
from itertools import islice

import cv2
import numpy as np

from refseg.grounding.config import AUTOMATIC_CONFIG
from refseg.grounding.selection import (
    MAX_ALTERNATIVE_COUNT,
    ScoredTracklet,
    TrackletPool,
    is_nested,
)
from refseg.ops.flow import Grid
from refseg.scene.scene import Observation, Scene, Tracklet
from refseg.scene.tokens import MAX_TRACKLET_COUNT, sample_observations
from refseg.structures.geometry import Region
from refseg.structures.query import Choice, Query


def select_primary_object(scene: Scene) -> list[Choice]:
    """Return the most salient object and the companions that move with it, then alternatives."""
    ranked = _rank_by_saliency(scene)
    if not ranked:
        return []
    primary, pool = ranked[0], TrackletPool(ranked, scene.thresholds)
    chosen = {primary: pool.pop_query(primary)[0]}
    for scored in pool:
        if _is_companion(scored.tracklet, primary.tracklet) and not any(
            is_nested(scored, other, AUTOMATIC_CONFIG.max_companion_containment) for other in chosen
        ):
            chosen[scored] = pool.pop_query(scored)[0]
    remaining = (scored for scored in pool if not is_nested(scored, primary))
    alternatives = [
        (scored.logit, pool.pop_query(scored)[0])
        for scored in islice(remaining, MAX_ALTERNATIVE_COUNT)
    ]
    total = primary.logit + sum(saliency for saliency, _ in alternatives)
    return [
        *(Choice(replace(query, score=primary.logit / total), True) for query in chosen.values()),
        *(Choice(replace(query, score=value / total), False) for value, query in alternatives),
    ]


def select_all_objects(scene: Scene) -> list[Choice]:
    """Return every confident detection, and the primary object even if it has no label."""
    min_confidence = AUTOMATIC_CONFIG.min_object_confidence

    def is_confident(scored: ScoredTracklet) -> bool:
        support = len(scored.tracklet.frame_indices) / AUTOMATIC_CONFIG.reliable_observation_count
        return bool(scored.logit > min_confidence ** min(support, 1))

    detected = (
        _make_scored_tracklet(tracklet, _compute_mean_confidence(tracklet))
        for tracklet in scene.tracklets
    )
    ranked = sorted(filter(is_confident, detected), key=lambda scored: -scored.logit)
    ranked += [
        replace(primary, logit=min_confidence * primary.best_observation.proposal.quality)
        for primary in _rank_by_saliency(scene)[:1]
        if _compute_mean_confidence(primary.tracklet) <= min_confidence
    ]
    kept: dict[ScoredTracklet, Query] = {}
    for scored in (pool := TrackletPool(ranked, scene.thresholds)):
        label = scored.best_observation.proposal.label
        same_class = (
            other for other in kept if label in (None, other.best_observation.proposal.label)
        )
        if not any(is_nested(scored, other) for other in same_class):
            kept[scored] = pool.pop_query(scored)[0]
    return [Choice(replace(query, score=scored.logit), True) for scored, query in kept.items()]


def _rank_by_saliency(scene: Scene) -> list[ScoredTracklet]:
    saliencies = {
        tracklet: len(tracklet.observations)
        * float(np.mean([_compute_saliency(item) for item in sample_observations(tracklet)]))
        for tracklet in scene.tracklets
    }
    ranked = sorted(saliencies, key=lambda tracklet: -saliencies[tracklet])[:MAX_TRACKLET_COUNT]
    return [_make_scored_tracklet(tracklet, saliencies[tracklet]) for tracklet in ranked]


def _make_scored_tracklet(tracklet: Tracklet, score: float) -> ScoredTracklet:
    """The non-negative `score` stands in for both the logit and the margin."""

    def compute_anchor_quality(observation: Observation) -> float:
        proposal = observation.proposal
        return float(proposal.quality * (0.2 + proposal.confidence) * proposal.mask.area**0.2)

    best_observation = max(sample_observations(tracklet), key=compute_anchor_quality)
    return ScoredTracklet(tracklet, best_observation, score, score)


def _compute_mean_confidence(tracklet: Tracklet) -> float:
    return float(np.mean([item.proposal.confidence for item in sample_observations(tracklet)]))


def _compute_saliency(observation: Observation) -> float:
    """The product of size, centrality, detector confidence and speed terms."""
    proposal, (height, width) = observation.proposal, observation.proposal.mask.size
    assert proposal.mask.bounds is not None
    center_distance = np.hypot(*(np.divide(proposal.mask.bounds.center, (width, height)) - 0.5))
    speed = np.hypot(*observation.motion[:2]) + observation.motion.deformation
    size_term = min(proposal.mask.area / (width * height), 0.15) ** 0.5
    center_term = np.exp(-((center_distance / 0.4) ** 2))
    speed_term = 0.3 + np.log1p(speed / AUTOMATIC_CONFIG.flow_noise_speed)
    return float(size_term * center_term * (0.15 + proposal.confidence) * speed_term)


def _is_companion(tracklet: Tracklet, primary: Tracklet) -> bool:
    """Whether `tracklet` is a detected object that stays attached to `primary` as that moves."""
    config, observations = AUTOMATIC_CONFIG, sample_observations(tracklet)
    pairs = [
        (observation, other)
        for observation in observations
        if (other := primary.get_observation(observation.frame_index))
        and _is_attached(observation, other)
    ]
    is_undetected = _compute_mean_confidence(tracklet) < config.min_companion_confidence
    if is_undetected or 2 * len(pairs) <= len(observations):
        return False
    velocities, primary_velocities = (
        np.array([item.motion[:2] for item in sequence]) for sequence in zip(*pairs, strict=True)
    )
    speed = np.hypot(*primary_velocities.T).mean()
    is_traveling = speed > config.min_travel_speed
    if len(pairs) == 1:
        difference = np.hypot(*(velocities - primary_velocities)[0])
        has_same_velocity = difference < config.max_companion_velocity_difference * speed
        return bool(is_traveling and has_same_velocity and len(primary.frame_indices) == 1)
    # Optical flow misses thin objects such as bicycles, so the relative position decides.
    offset_range = np.ptp([_compute_offset(*pair) for pair in pairs], axis=0).max()
    return bool(is_traveling and offset_range < config.max_companion_offset)


def _is_attached(observation: Observation, primary: Observation) -> bool:
    """Whether the masks touch and are stacked vertically, as a rider and a vehicle are."""
    frame_region = Region.from_size(observation.proposal.mask.size)
    shape = frame_region.compute_grid_shape(200**2)
    first, second = (
        item.proposal.mask.resample_logits(frame_region, shape) for item in (observation, primary)
    )
    is_touching = ((cv2.dilate(first, np.ones((5, 5))) > 0) & (second > 0)).any()
    max_offset = AUTOMATIC_CONFIG.max_companion_offset
    return bool(is_touching and abs(_compute_offset(observation, primary)[0]) < max_offset)


def _compute_offset(observation: Observation, primary: Observation) -> Grid:
    """(2,): the difference of the box centers, in units of half the union box's longer side."""
    first, second = observation.proposal.mask.bounds, primary.proposal.mask.bounds
    assert first and second
    union = first.union(second)
    return np.asarray(2 * np.subtract(first.center, second.center) / max(union.width, union.height))
