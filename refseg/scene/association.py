"""Data association: links one shot's observations into tracklets by Hungarian matching."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from refseg.ops.color_histogram import compare_histograms
from refseg.plugins import SimilarityThresholds
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.scene import Observation
from refseg.storage.spool import Spool, SpooledList


def associate_observations(
    keyframes: Iterable[Sequence[Observation]], spool: Spool, thresholds: SimilarityThresholds
) -> list[SpooledList[Observation]]:
    """Regroup per-keyframe observations by tracklet.

    Only the last observation of each active tracklet stays in memory; the rest are in `spool`.
    """
    tracklets: list[SpooledList[Observation]] = []
    # Tracklet index -> the keyframe step and value of its last observation.
    active: dict[int, tuple[int, Observation]] = {}
    for step, observations in enumerate(keyframes):
        active = {
            index: last
            for index, last in active.items()
            if step - last[0] <= SCENE_CONFIG.max_tracklet_age
        }
        active_indices, shape = list(active), (len(observations), len(active))
        min_affinities = [
            thresholds.min_affinity if last_step == step - 1 else thresholds.min_affinity_after_gap
            for last_step, _ in active.values()
        ]
        pairs = [(earlier, later) for later in observations for _, earlier in active.values()]
        margins = np.reshape([_compute_affinity(*pair) for pair in pairs], shape) - min_affinities
        distances = np.reshape([_compute_distance(*pair) for pair in pairs], shape)
        # Distance must break ties: two identical objects in the same pose are more similar to
        # each other than either is to its own earlier observation.
        weights = margins.clip(min=0) * np.exp(-distances / SCENE_CONFIG.distance_decay)
        assignment = zip(*linear_sum_assignment(weights, maximize=True), strict=True)
        matches = {
            row: active_indices[column] for row, column in assignment if margins[row, column] > 0
        }
        for row, observation in enumerate(observations):
            index = matches.get(row, len(tracklets))
            if index == len(tracklets):
                tracklets.append(SpooledList(spool))
            tracklets[index].append(observation)
            active[index] = step, observation
    return tracklets


def compute_similarity(first: Observation, second: Observation) -> float:
    """The weighted mean of embedding cosine and color histogram similarity; at most 1."""
    appearance_term = float(SCENE_CONFIG.appearance_weight * first.appearance @ second.appearance)
    color_similarity = compare_histograms(first.color_histogram, second.color_histogram)
    return appearance_term + SCENE_CONFIG.color_weight * color_similarity


def _compute_affinity(earlier: Observation, later: Observation) -> float:
    """Similarity minus penalties for displacement and change of area."""
    area_change = abs(math.log(later.proposal.mask.area / earlier.proposal.mask.area))
    return (
        compute_similarity(earlier, later)
        - SCENE_CONFIG.distance_penalty * _compute_distance(earlier, later)
        - SCENE_CONFIG.area_change_penalty * area_change
    )


def _compute_distance(earlier: Observation, later: Observation) -> float:
    """The distance between the box centers, as a fraction of the frame's diagonal."""
    before, after = earlier.proposal.mask, later.proposal.mask
    assert before.bounds is not None and after.bounds is not None
    return math.dist(before.bounds.center, after.bounds.center) / math.hypot(*before.size)
