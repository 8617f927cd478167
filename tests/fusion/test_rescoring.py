"""The rescoring rules, on scenes whose embeddings are basis vectors."""

from dataclasses import replace

import pytest
import torch

from refseg.plugins import ObjectTokens
from refseg_fusion.rescoring import (
    RescoringConfig,
    compute_color_penalty,
    compute_landmark_penalty,
    compute_name_penalty,
)

CUP, LAPTOP, RED_CUP, UNRELATED = torch.eye(4)
ZERO = torch.zeros(4)


def create_object(x=0.0, y=0.0, label=ZERO, confidence=1.0, appearance=UNRELATED):
    """The fields of one observation, whose box has side 0.1 and its top-left corner at (x, y)."""
    return {
        "appearance": appearance,
        "names": label,
        "confidence": torch.tensor(confidence),
        "boxes": torch.tensor([x, y, x + 0.1, y + 0.1]),
    }


def create_scene(*objects):
    """Return `ObjectTokens` with one observation per object, and the observation weights."""
    fields = {key: torch.stack([row[key] for row in objects])[None, :, None] for key in objects[0]}
    ones = torch.ones(1, len(objects), 1)
    motion = torch.zeros(*ones.shape, 4)
    tokens = ObjectTokens(
        ones.bool(), **fields, quality=ones, areas=ones / 100, motion=motion, times=0 * ones
    )
    return tokens, ones


def create_embeddings(head=CUP, landmark=ZERO):
    return torch.stack([head, head, CUP, landmark])[None]


def assert_penalties(actual, expected):
    assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_name_penalty_is_relative_to_best_label_match():
    scene = create_scene(
        create_object(label=CUP),
        create_object(label=CUP, confidence=0.5),
        create_object(label=LAPTOP),
        create_object(confidence=0.0),
    )
    assert_penalties(compute_name_penalty(*scene, create_embeddings()), [0, 1, 2, 2])


def test_name_penalty_is_zero_when_no_label_matches():
    scene = create_scene(create_object(label=LAPTOP), create_object(confidence=0.0))
    assert_penalties(compute_name_penalty(*scene, create_embeddings()), [0, 0])


def test_name_penalty_averages_observations_by_weight():
    objects, _ = create_scene(create_object(label=CUP), create_object(label=LAPTOP))
    # Both objects are labeled once as a cup and once as a laptop.
    names = torch.cat([objects.names, objects.names.flip(1)], dim=2)
    objects = replace(objects, names=names, confidence=torch.ones(1, 2, 2))
    weights = torch.tensor([[[1.0, 0.0], [0.5, 0.5]]])
    assert_penalties(compute_name_penalty(objects, weights, create_embeddings()), [0, 1])


def test_landmark_penalty_grows_with_distance_to_nearest_landmark():
    scene = create_scene(
        create_object(label=LAPTOP),
        create_object(x=0.9, label=LAPTOP),
        create_object(x=0.05),  # Overlaps the first landmark.
        create_object(x=0.7),  # 0.1 from the second.
        create_object(x=0.4, y=0.5),  # (0.3, 0.4) from the first.
    )
    penalties = compute_landmark_penalty(*scene, create_embeddings(landmark=LAPTOP))
    assert_penalties(penalties, [0, 0, 0, 0.6, 3])


@pytest.mark.parametrize(
    ("fields", "landmark", "expected"),
    [
        pytest.param({"appearance": 0.13 * LAPTOP}, LAPTOP, 3, id="similar appearance"),
        pytest.param({"appearance": 0.11 * LAPTOP}, LAPTOP, 0, id="dissimilar appearance"),
        pytest.param({"label": LAPTOP, "confidence": 0.9}, LAPTOP, 3, id="confident label"),
        pytest.param({"label": LAPTOP, "confidence": 0.8}, LAPTOP, 0, id="unconfident label"),
        pytest.param({"label": CUP}, CUP, 0, id="same category as target"),
        pytest.param({"label": LAPTOP}, ZERO, 0, id="no landmark in sentence"),
    ],
)
def test_landmark_penalty_needs_confident_landmark_of_other_category(fields, landmark, expected):
    scene = create_scene(create_object(**fields), create_object(x=0.6))
    penalties = compute_landmark_penalty(*scene, create_embeddings(landmark=landmark))
    assert_penalties(penalties, [0, expected])


@pytest.mark.parametrize(("head_cosine", "expected"), [(0.12, 0), (0.09, 0), (0.06, 5)])
def test_color_penalty_starts_beyond_tolerance(head_cosine, expected):
    scene = create_scene(create_object(appearance=0.1 * CUP + head_cosine * RED_CUP))
    penalty = compute_color_penalty(*scene, torch.zeros(1, 1), create_embeddings(RED_CUP))
    assert_penalties(penalty, [expected])


@pytest.mark.parametrize(("logits", "expected"), [([50.0, 0.0], 17), ([0.0, 50.0], 0)])
def test_color_penalty_depends_on_top_object(logits, expected):
    scene = create_scene(create_object(appearance=0.1 * CUP), create_object(appearance=RED_CUP))
    penalty = compute_color_penalty(*scene, torch.tensor([logits]), create_embeddings(RED_CUP))
    assert_penalties(penalty, [expected])


def test_color_penalty_is_zero_without_color_word():
    scene = create_scene(create_object(appearance=CUP))
    assert_penalties(compute_color_penalty(*scene, torch.zeros(1, 1), create_embeddings()), [0])


def test_config_sets_penalty_weights():
    config = RescoringConfig(name_penalty=5, distance_penalty=2, color_penalty=1, color_tolerance=0)
    scene = create_scene(create_object(label=LAPTOP), create_object(0.6, 0, CUP, 1.0, 0.1 * CUP))
    embeddings, logits = create_embeddings(RED_CUP, LAPTOP), torch.tensor([[0.0, 50.0]])
    assert_penalties(compute_name_penalty(*scene, embeddings, config), [5, 0])
    assert_penalties(compute_landmark_penalty(*scene, embeddings, config), [0, 1])
    assert_penalties(compute_color_penalty(*scene, logits, embeddings, config), [10])
