"""`ObjectTracker` with ground-truth masks instead of network predictions."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from refseg.decoder.memory import ObjectMemory
from refseg.decoder.network import MaskPrediction
from refseg.storage.records import read_record, write_record
from refseg.structures.geometry import Region
from refseg.tracking.config import CUDA_PRESETS, PRESETS
from refseg.tracking.flow_interpolation import FlowInterpolator, MaskSample
from refseg.tracking.lifecycle import TrackState
from refseg.tracking.object_tracker import ObjectTracker, TrackSeed

from .disc_scenes import BLUE, FRAME_SIZE, make_sample, render_disc

FPS = 10  # The search timeout is 15 frames.
CENTER = 100, 100
PREDICTION = MaskPrediction(None, 0.9, 1.0, torch.ones(1), torch.ones(1))


def make_tracker(config=PRESETS["balanced"], observed_frames=None):
    anchor, memory = make_sample(0), ObjectMemory((torch.zeros(1),), (torch.zeros(1),))
    seed = TrackSeed(0, anchor.mask, memory, config, observed_frames, FPS, lambda _: np.ones(1))
    return ObjectTracker(0, seed, anchor.frame, end_index=999)


def step_tracker(tracker, center=CENTER, **disc_options):
    """Advance by one frame, and return the verified sample. `center` is None for a miss."""
    sample = make_sample(tracker.latest_sample.frame_index + 1, center, **disc_options)
    tracker.observe_frame(sample.frame)
    sample, flow_iou = tracker.verify_sample(sample)
    tracker.update(sample, PREDICTION, flow_iou)
    return sample


def get_stride(tracker):
    return next(index for index in range(1, 100) if tracker.is_due(index))


def test_tracker_passes_through_missing_and_lost_to_recovered():
    tracker, states = make_tracker(), []
    for center in [CENTER, None, CENTER, None, None, None, CENTER]:
        step_tracker(tracker, center)
        states.append(tracker.status.state.name)
    assert states == ["TRACKED", "MISSING", "TRACKED", "MISSING", "MISSING", "LOST", "RECOVERED"]


def test_mask_of_another_object_counts_as_a_miss():
    tracker = make_tracker()
    assert not step_tracker(tracker, (300, 100), tint=BLUE).mask
    assert tracker.status.state is TrackState.MISSING


def test_stride_grows_while_static_or_lost_and_resets_on_recovery():
    tracker, strides = make_tracker(), []
    for center in [CENTER] * 3 + [None] * 4 + [CENTER]:
        step_tracker(tracker, center)
        strides.append(get_stride(tracker))
    assert strides == [2, 4, 4, 4, 8, 8, 8, 1]


def test_search_alternates_between_the_last_position_and_the_full_frame():
    tracker, is_full_frame = make_tracker(), []
    for frame_index in range(2, 6):
        step_tracker(tracker, None)
        region = tracker.predict_window(frame_index).region
        is_full_frame.append(region == Region.from_size(FRAME_SIZE))
    assert is_full_frame == [False, True, False, True]


def test_memory_stores_neither_misses_nor_low_confidence_masks():
    tracker = make_tracker()
    assert step_tracker(tracker, confidence=0.2).mask
    step_tracker(tracker, None)
    assert len(tracker.memory.frames) == 1
    step_tracker(tracker)
    assert len(tracker.memory.frames) == 2


def test_search_after_the_timeout_needs_a_nearby_observation():
    tracker = make_tracker(observed_frames=(0, 100))
    step_tracker(tracker, None)
    searches = [tracker.should_search(make_sample(i, None).frame) for i in (15, 16, 84, 85, 116)]
    assert searches == [True, False, False, True, False]


def test_search_after_the_timeout_runs_twice_on_an_unchanged_image():
    tracker = make_tracker()
    step_tracker(tracker, None)
    searches = [tracker.should_search(make_sample(i, None).frame) for i in (20, 21, 22)]
    assert searches == [True, True, False]
    assert tracker.should_search(make_sample(23).frame)


def test_results_stay_pending_for_backfill_only_while_the_object_is_absent():
    tracker = make_tracker()
    assert tracker.count_final_results(40) == 40
    step_tracker(tracker, None)
    assert tracker.count_final_results(40) == 10


@pytest.mark.parametrize(("candidate_speed", "expected"), [(8, True), (0, False)])
def test_identity_switch_needs_a_candidate_with_the_earlier_velocity(candidate_speed, expected):
    tracker = make_tracker()
    for x in [*range(108, 181, 8), *[180] * 8]:  # The mask stays behind on a static object.
        step_tracker(tracker, (x, 100))
    assert tracker.count_final_results(5) == 0
    assert tracker.propose_switch_box().center == pytest.approx((244, 100), abs=2)

    frame_index = tracker.latest_sample.frame_index
    previous_frame = make_sample(frame_index - 1, (244 - candidate_speed, 100)).frame
    candidate = make_sample(frame_index, (244, 100))
    assert tracker.switch_to_candidate(candidate, PREDICTION, previous_frame) is expected
    assert (tracker.latest_sample is candidate) is expected
    assert len(tracker.memory.frames) == (2 if expected else 3)
    assert tracker.status.state is TrackState.TRACKED


def test_checkpoint_restores_a_lost_tracker(tmp_path):
    path = [CENTER, (104, 100), None, None, None]
    frames = [make_sample(index, center).frame for index, center in enumerate(path)]
    original, restored = make_tracker(), make_tracker()
    for center in path[1:]:
        step_tracker(original, center)
    write_record(tmp_path / "state", original.get_state())
    video = SimpleNamespace(read_frame=frames.__getitem__)
    restored.load_state(read_record(tmp_path / "state"), video)
    assert restored.status == original.status == (TrackState.LOST, 3)

    for name, tracker in (("original", original), ("restored", restored)):
        step_tracker(tracker)
        write_record(tmp_path / name, tracker.get_state())
    assert (tmp_path / "restored").read_bytes() == (tmp_path / "original").read_bytes()


class TestSteadyBoxIou:
    @pytest.fixture
    def flow_check(self, monkeypatch):
        spy = Mock(wraps=FlowInterpolator)
        monkeypatch.setattr("refseg.tracking.object_tracker.FlowInterpolator", spy)
        return spy

    @pytest.fixture
    def tracker(self, flow_check):
        tracker = make_tracker(CUDA_PRESETS["balanced"])
        for x in (101, 102, 103):
            assert step_tracker(tracker, (x, 100)).mask
        flow_check.assert_not_called()
        return tracker

    def test_cut_with_an_identical_box_is_checked(self, tracker, flow_check):
        assert not step_tracker(tracker, (103, 100), tint=BLUE).mask
        flow_check.assert_called_once()

    def test_jump_to_a_distractor_is_checked(self, tracker, flow_check):
        sample = make_sample(4, (300, 100), tint=BLUE)
        # The tracked object's own pixels are unchanged, so there is no cut.
        render_disc([(103, 100)], frames=sample.frame.pixels[None])
        tracker.observe_frame(sample.frame)
        assert not tracker.verify_sample(sample)[0].mask
        flow_check.assert_called_once()

    @pytest.mark.parametrize(("frame_index", "radius"), [(4, 33), (5, 30)], ids=["area", "time"])
    def test_jump_in_area_or_time_is_checked(self, tracker, flow_check, frame_index, radius):
        frame = make_sample(frame_index, (103, 100)).frame
        tracker.observe_frame(frame)
        tracker.verify_sample(MaskSample(frame, make_sample(0, (103, 100), radius).mask, 0.9))
        flow_check.assert_called_once()

    def test_infinite_threshold_checks_every_frame(self, flow_check):
        step_tracker(make_tracker(replace(CUDA_PRESETS["balanced"], steady_box_iou=np.inf)))
        flow_check.assert_called_once()
