"""Selection on synthetic scenes with fixed logits. No network is loaded."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from refseg.errors import ModelError
from refseg.grounding.parts import PartGrounder
from refseg.grounding.selection import (
    MAX_ALTERNATIVE_COUNT,
    get_tracklet_score,
    score_tracklets,
    select_choices,
)
from refseg.plugins import SimilarityThresholds, Verdict
from refseg.scene.motion import Motion
from refseg.scene.scene import MaskProposal, Observation, Scene, Tracklet
from refseg.scene.tokens import MAX_TRACKLET_COUNT
from refseg.structures.masks import SoftMask

SHOTS = range(10), range(10, 20), range(20, 30), range(30, 40)


def make_observation(frame_index, x, similarity=1.0, side=10):
    """A square at `x`, with that `similarity` to an observation that has the default."""
    mask = np.zeros((20, 200), bool)
    mask[:side, x : x + side] = True
    embedding = np.float32([similarity, math.sqrt(1 - similarity**2)])
    proposal = MaskProposal(SoftMask.from_binary(mask), 0.75)
    return Observation(proposal, frame_index, frame_index, embedding, embedding, Motion())


def make_tracklet(x, frame_indices=(5,), **options):
    observations = [make_observation(index, x, **options) for index in frame_indices]
    return Tracklet(SHOTS[frame_indices[0] // 10], observations)


class FixedFusion:
    """Returns `logits` in order, over successive chunks. It prefers later observations."""

    runtime = SimpleNamespace(device=torch.device("cpu"))

    def __init__(self, logits, no_object_logit, is_plural):
        self.logits = iter(logits)
        self.no_object_logit, self.is_plural = no_object_logit, is_plural

    def __call__(self, objects, prompts):
        return Verdict(
            torch.tensor([[float(next(self.logits)) for _ in objects.valid[0]]]),
            torch.tensor([float(self.no_object_logit)]),
            objects.times + 100 * ~objects.valid,  # Padding has the highest logit.
            several=torch.tensor([1.0 if self.is_plural else -1.0]),
        )


def score_scene(tracklets, logits, no_object_logit=0, is_plural=False, **thresholds):
    scene = Scene({}, tuple(tracklets), {}, SimilarityThresholds(**thresholds))
    return score_tracklets(scene, FixedFusion(logits, no_object_logit, is_plural), [])


def summarize_choices(choices):
    """Return each choice's x1 coordinate, and whether it is chosen."""
    return [(choice.query.anchors[0].mask.bounds.x1, choice.chosen) for choice in choices]


def get_anchor_spans(choice):
    return [(anchor.frame, anchor.span) for anchor in choice.query.anchors]


def test_singular_prompt_chooses_highest_logit_and_ranks_alternatives():
    tracklets = [make_tracklet(x) for x in (0, 20, 40)]
    output = score_scene(tracklets, [2, 4, -1], no_object_logit=1)
    choices = select_choices(output)
    assert summarize_choices(choices) == [(20, True), (0, False), (40, False)]
    assert [choice.score for choice in choices] == pytest.approx(expit(3) * softmax([3, 1, -2]))
    assert get_tracklet_score(tracklets[0], output) == choices[1].score


def test_alternatives_are_limited_to_max_count():
    tracklets = [make_tracklet(15 * index) for index in range(12)]
    output = score_scene(tracklets, range(12, 0, -1))
    assert len(select_choices(output)) == 1 + MAX_ALTERNATIVE_COUNT
    assert get_tracklet_score(tracklets[-1], output) == 0


def test_ranking_spans_chunks_and_drops_only_surplus_negatives():
    tracklets = [make_tracklet(0) for _ in range(MAX_TRACKLET_COUNT + 2)]
    output = score_scene(tracklets, [-1] * (MAX_TRACKLET_COUNT + 1) + [3])
    assert output.ranked[0].tracklet is tracklets[-1] and len(output.ranked) == MAX_TRACKLET_COUNT
    assert len(score_scene(tracklets, [1] * len(tracklets)).ranked) == len(tracklets)


def test_anchor_is_best_valid_observation():
    tracklets = [make_tracklet(0, (1, 3)), make_tracklet(20, (1, 3, 5))]
    assert [choice.frame for choice in select_choices(score_scene(tracklets, [2, 1]))] == [3, 5]


@pytest.mark.parametrize("is_plural", [False, True])
@pytest.mark.parametrize("no_object_logit", [2, 5])
def test_target_is_absent_unless_logit_exceeds_no_object_logit(no_object_logit, is_plural):
    tracklets = [make_tracklet(0), make_tracklet(20)]
    choices = select_choices(score_scene(tracklets, [1, 2], no_object_logit, is_plural))
    assert summarize_choices(choices) == [(20, False), (0, False)]
    assert choices[0].score < 0.5


def test_empty_scene_has_no_choices():
    output = score_scene([], [])
    assert output.margin == -math.inf and select_choices(output) == []


@pytest.mark.parametrize(("logit", "no_object_logit"), [(math.nan, 0), (0, math.nan)])
def test_nan_logit_raises_model_error(logit, no_object_logit):
    with pytest.raises(ModelError, match="NaN"):
        score_scene([make_tracklet(0)], [logit], no_object_logit)


def test_plural_chooses_every_positive_logit_with_independent_scores():
    tracklets = [make_tracklet(x) for x in (0, 20, 40)]
    choices = select_choices(score_scene(tracklets, [1, 3, -1], no_object_logit=-2, is_plural=True))
    assert summarize_choices(choices) == [(20, True), (0, True), (40, False)]
    assert [choice.score for choice in choices] == pytest.approx(expit(5) * expit([3, 1, -1]))


def test_plural_excludes_mask_nested_in_chosen_mask():
    tracklets = [make_tracklet(0, side=20), make_tracklet(5), make_tracklet(40)]
    choices = select_choices(score_scene(tracklets, [3, 2, 1], is_plural=True))
    assert summarize_choices(choices) == [(0, True), (40, True), (5, False)]


def test_reidentified_tracklet_adds_anchor_in_its_shot():
    tracklets = [make_tracklet(0), make_tracklet(20, (25,), similarity=0.93)]
    output = score_scene(tracklets, [3, 1])
    [choice] = select_choices(output)
    assert get_anchor_spans(choice) == [(5, SHOTS[0]), (25, SHOTS[2])]
    assert choice.query.anchors[0].observed_frames == (5, 25)
    assert get_tracklet_score(tracklets[1], output) == choice.score


def test_weak_match_extends_span_of_nearest_anchor():
    tracklets = [
        make_tracklet(0),
        make_tracklet(0, (25,)),
        make_tracklet(20, (35,), similarity=0.8),
    ]
    chosen, alternative = select_choices(score_scene(tracklets, [3, 2, 1]))
    assert get_anchor_spans(chosen) == [(5, SHOTS[0]), (25, range(20, 40))]
    assert chosen.query.anchors[0].observed_frames == (5, 25, 35) and alternative.frame == 35


@pytest.mark.parametrize(
    ("frame_index", "similarity", "logit"),
    [(15, 0.5, 1), (15, 1.0, -1), (5, 1.0, 1)],
    ids=["dissimilar", "negative margin", "same keyframe"],
)
def test_other_instance_adds_no_anchor(frame_index, similarity, logit):
    tracklets = [make_tracklet(0), make_tracklet(20, (frame_index,), similarity=similarity)]
    chosen, alternative = select_choices(score_scene(tracklets, [3, logit]))
    assert get_anchor_spans(chosen) == [(5, SHOTS[0])] and not alternative.chosen


def test_static_object_needs_higher_reid_similarity():
    tracklets = [make_tracklet(0, (3, 5)), make_tracklet(20, (15,), similarity=0.93)]
    chosen, _ = select_choices(score_scene(tracklets, [3, 1]))
    assert get_anchor_spans(chosen) == [(5, SHOTS[0])]


def test_reid_uses_backbone_thresholds():
    tracklets = [make_tracklet(0), make_tracklet(20, (15,), similarity=0.5)]
    output = score_scene(tracklets, [3, 1], min_search_similarity=0.3, min_reid_similarity=0.4)
    [choice] = select_choices(output)
    assert get_anchor_spans(choice) == [(5, SHOTS[0]), (15, SHOTS[1])]


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ({}, [(5, True)]),
        ({"min_part_similarity": 12}, [(5, False)]),
        ({"min_whole_object_similarity": 1}, [(0, True)]),
    ],
)
def test_part_grounder_uses_backbone_thresholds(thresholds, expected):
    output = score_scene([make_tracklet(0, similarity=0.02, side=20)], [3], **thresholds)
    part = make_observation(5, 5, similarity=0.1)
    grounder = PartGrounder(np.float32([1, 0]), lambda _: [part], output.thresholds)
    assert summarize_choices(grounder.select_choices(output)) == expected
