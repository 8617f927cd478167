"""Grounds a part, such as "her face", on the parent object that the fusion selected."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from heapq import nlargest

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from refseg.grounding.config import TEXT_CONFIG
from refseg.grounding.selection import (
    MAX_ALTERNATIVE_COUNT,
    GroundingOutput,
    ScoredTracklet,
    is_nested,
    select_choice_groups,
    select_choices,
)
from refseg.plugins import SimilarityThresholds
from refseg.scene.scene import Observation
from refseg.structures.query import Anchor, Choice, Query

_MAX_PARENT_OBSERVATION_COUNT = 2  # Searched for parts, per parent.


@dataclass(frozen=True, eq=False)
class PartGrounder:
    """Scores part proposals by text-image similarity to the part's name."""

    name_embedding: NDArray[np.float32]
    """(A,), in the backbone's embedding space."""
    propose_parts: Callable[[Observation], list[Observation]]
    thresholds: SimilarityThresholds

    def select_choices(self, output: GroundingOutput) -> list[Choice]:
        """Return parts of the chosen parents, or else a detached match: a helmet on a table."""
        parents = {
            group[0]: choice for group, choice in select_choice_groups(output) if choice.chosen
        }
        if parents and self._matches_name(next(iter(parents)).best_observation):
            return select_choices(output)
        choices = [part for item in parents.items() for part in self._select_parts(*item, output)]
        choices.sort(key=lambda choice: (not choice.chosen, -choice.score))

        has_unambiguous_parent = any(
            choice.score > TEXT_CONFIG.unambiguous_parent_score for choice in parents.values()
        )
        detached = self._score_detached(output, parents, has_unambiguous_parent)
        if not choices or expit(detached.margin) > max(choices[0].score, 0.5):
            return select_choices(detached)
        return choices[: sum(choice.chosen for choice in choices) + MAX_ALTERNATIVE_COUNT]

    def _matches_name(self, parent: Observation) -> bool:
        """Whether `parent` is itself the object that the prompt names."""
        similarity = self.thresholds.text_scale * parent.appearance @ self.name_embedding
        return bool(similarity > self.thresholds.min_whole_object_similarity)

    def _score_detached(
        self,
        output: GroundingOutput,
        parents: Collection[ScoredTracklet],
        has_unambiguous_parent: bool,
    ) -> GroundingOutput:
        """Score the tracklets that are neither parents nor detections as the part itself."""
        detected = [
            scored
            for scored in output.ranked
            if scored.best_observation.proposal.confidence > TEXT_CONFIG.min_detection_confidence
        ]
        detached = []
        for scored in output.ranked:
            if scored in parents or scored in detected:
                continue
            observation = max(scored.tracklet.observations, key=self._compute_logit)
            margin = self._compute_logit(observation) - TEXT_CONFIG.detached_part_penalty
            if (
                margin > 0
                and has_unambiguous_parent
                and any(is_nested(scored, other) for other in detected)
            ):
                continue
            detached.append(ScoredTracklet(scored.tracklet, observation, margin, margin))
        detached.sort(key=lambda scored: -scored.margin)
        return output._replace(ranked=detached, is_part=False)

    def _select_parts(
        self, parent: ScoredTracklet, parent_choice: Choice, output: GroundingOutput
    ) -> list[Choice]:
        """Return one parent's parts, best first. The best also has anchors in its other shots."""
        first_anchor, *other_anchors = parent_choice.query.anchors
        other_part_anchors = [
            _make_part_anchor(anchor, part)
            for anchor in other_anchors
            for scored in output.ranked
            if (observation := scored.tracklet.get_observation(anchor.frame))
            and observation.proposal.mask == anchor.mask
            for part in self._rank_parts([observation])[:1]
            if self._compute_logit(part) > 0
        ]

        choices: list[Choice] = []
        ranked = self._rank_parts(parent.tracklet.observations)
        for part in ranked:
            logit = self._compute_logit(part)
            chosen_masks = [choice.query.anchors[0].mask for choice in choices if choice.chosen]
            is_further_instance = (
                output.is_plural
                and logit > self._compute_logit(ranked[0]) - TEXT_CONFIG.plural_part_logit_gap
                and all(
                    part.proposal.mask.compute_containment(mask) < TEXT_CONFIG.max_part_containment
                    for mask in chosen_masks
                )
            )
            anchors = (
                _make_part_anchor(first_anchor, part),
                *([] if choices else other_part_anchors),
            )
            is_chosen = logit > 0 and (not choices or is_further_instance)
            choices.append(Choice(Query(anchors, float(expit(logit))), chosen=is_chosen))
        return choices

    def _rank_parts(self, observations: Sequence[Observation]) -> list[Observation]:
        """Rank the parts on the largest of `observations` in which the part is visible.

        The largest may not show it: a face may be turned away.
        """
        rankings = []
        for observation in nlargest(
            _MAX_PARENT_OBSERVATION_COUNT, observations, key=lambda item: item.proposal.mask.area
        ):
            parts = sorted(self.propose_parts(observation), key=self._compute_logit, reverse=True)
            if parts:
                rankings.append(parts)
                if self._compute_logit(parts[0]) > TEXT_CONFIG.confident_part_logit:
                    break
        return max(rankings, key=lambda parts: self._compute_logit(parts[0]), default=[])

    def _compute_logit(self, part: Observation) -> float:
        thresholds = self.thresholds
        similarity = thresholds.text_scale * float(part.appearance @ self.name_embedding)
        # An imprecise mask around a part has nearly the same embedding, so mask quality counts.
        quality = part.proposal.quality - TEXT_CONFIG.reference_part_quality
        score = similarity + thresholds.part_quality_weight * quality
        return (score - thresholds.min_part_similarity) / thresholds.part_temperature


def _make_part_anchor(parent_anchor: Anchor, part: Observation) -> Anchor:
    """The anchor is not coarse, because a part is already segmented in a close crop."""
    return Anchor(
        part.frame_index,
        part.proposal.mask,
        parent_anchor.span,
        observed_frames=parent_anchor.observed_frames,
    )
