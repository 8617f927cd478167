from dataclasses import replace

import numpy as np

from refseg.plugins import SimilarityThresholds
from refseg.scene.association import associate_observations
from refseg.scene.motion import Motion
from refseg.scene.scene import MaskProposal, Observation
from refseg.storage.spool import Spool
from refseg.structures.masks import SoftMask


def make_observation(frame_index, x, identity):
    mask = np.zeros((100, 400), bool)
    mask[40:60, x : x + 20] = True
    proposal = MaskProposal(SoftMask.from_binary(mask), 1)
    embedding = np.eye(3, dtype=np.float32)[identity]
    return Observation(proposal, frame_index, frame_index, embedding, embedding, Motion())


def associate_positions(keyframes, **thresholds):
    """Return each tracklet's x1 coordinates."""
    tracklets = associate_observations(keyframes, Spool(), SimilarityThresholds(**thresholds))
    return [[item.proposal.mask.bounds.x1 for item in tracklet] for tracklet in tracklets]


def test_association_prefers_appearance_to_position():
    keyframes = [
        [make_observation(0, 10, 0), make_observation(0, 300, 1)],
        [make_observation(1, 20, 1), make_observation(1, 290, 0)],
    ]
    assert associate_positions(keyframes) == [[10, 290], [300, 20]]


def test_association_separates_identical_objects_by_position():
    keyframes = [
        [make_observation(0, 10, 0), make_observation(0, 300, 0)],
        [make_observation(1, 280, 0), make_observation(1, 30, 0)],
    ]
    assert associate_positions(keyframes) == [[10, 30], [300, 280]]


def test_association_bridges_missed_keyframe_and_starts_tracklet_for_new_object():
    keyframes = [
        [make_observation(0, 10, 0)],
        [],
        [make_observation(2, 10, 1)],
        [make_observation(3, 40, 0)],
    ]
    assert associate_positions(keyframes) == [[10, 40], [10]]


def test_association_keeps_identities_when_identical_objects_swap_poses():
    def make_posed(frame_index, x, pose):
        embedding = np.array([0.93, 0.37 * pose, 0.37 * (1 - pose)], np.float32)
        observation = make_observation(frame_index, x, 0)
        return replace(observation, appearance=embedding, color_histogram=embedding)

    keyframes = [
        [make_posed(0, 90, 0), make_posed(0, 290, 1)],
        [make_posed(1, 90, 1), make_posed(1, 290, 0)],
    ]
    assert associate_positions(keyframes) == [[90, 90], [290, 290]]
