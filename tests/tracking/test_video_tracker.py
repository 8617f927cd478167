"""The pretrained network on synthetic scenes with ground-truth masks."""

from itertools import islice

import numpy as np
import pytest

from refseg import Box, Mask
from refseg.media import open_video
from refseg.structures.masks import SoftMask, compute_mask_iou
from refseg.structures.query import Anchor
from refseg.tracking import checkpoint
from refseg.tracking.config import get_preset
from refseg.tracking.video_tracker import VideoTracker

from .disc_scenes import BLUE, render_disc


def compute_track_ious(segmenter, frames, masks, anchor_index=0):
    track = segmenter.open(frames).segment(Mask(masks[anchor_index], anchor_index))
    return [compute_mask_iou(track.mask(index), mask) for index, mask in enumerate(masks)]


def test_tracker_propagates_in_both_directions_and_keeps_the_anchor_mask(segmenter):
    ious = compute_track_ious(
        segmenter, *render_disc([(100 + 5 * n, 100 + n) for n in range(30)]), anchor_index=17
    )
    assert ious[17] == 1
    assert min(ious) > 0.9


@pytest.mark.usefixtures("low_resolution")
def test_masks_are_empty_exactly_while_the_object_is_absent(segmenter):
    path = [(100 + n, 100) for n in range(13)] + [None] * 22 + [(380 - n, 180) for n in range(9)]
    assert min(compute_track_ious(segmenter, *render_disc(path))) > 0.85


@pytest.mark.parametrize("occluded_index", [13, 14, 15])
@pytest.mark.usefixtures("low_resolution")
def test_occlusion_on_a_skipped_frame_is_detected(segmenter, occluded_index):
    path = [None if n == occluded_index else (100 + n, 100) for n in range(22)]
    assert min(compute_track_ious(segmenter, *render_disc(path))) > 0.85


@pytest.mark.parametrize("jump_index", [13, 14])
@pytest.mark.usefixtures("low_resolution")
def test_position_jump_on_a_skipped_frame_is_detected(segmenter, jump_index):
    path = [(100 + n + 45 * (n == jump_index), 100) for n in range(22)]
    assert min(compute_track_ious(segmenter, *render_disc(path))) > 0.85


def test_small_object_is_tracked_through_sudden_acceleration(segmenter):
    path = [(40, 130)] * 10 + [(40 + 40 * n, 130) for n in range(1, 10)]
    assert min(compute_track_ious(segmenter, *render_disc(path, radius=7))) > 0.6


def test_lost_track_does_not_resume_on_a_distractor(segmenter):
    frames, masks = render_disc([(300 + 20 * n, 130) for n in range(12)] + [None] * 24)
    render_disc([None] * 18 + [(470 - 15 * n, 130) for n in range(18)], tint=BLUE, frames=frames)
    assert compute_track_ious(segmenter, frames, masks)[12:] == [1] * 24


def test_crossing_an_identical_object_causes_no_identity_switch(segmenter):
    frames, masks = render_disc([(110 + 7 * n, 130) for n in range(36)])
    render_disc([(370 - 7 * n, 126) for n in range(36)], frames=frames)
    assert min(compute_track_ious(segmenter, frames, masks)[-5:]) > 0.85


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_jump_cut_to_a_similarly_dressed_person_gives_empty_masks(
    segmenter, shared, monkeypatch, device_type
):
    monkeypatch.setattr(segmenter, "tracker_config", get_preset("balanced", device_type))
    video = open_video(shared / "videos/one-by-one-person-detection.mp4")
    shots = range(300, 316), range(800, 806), range(330, 340)
    frames = np.stack([pixels for shot in shots for _, pixels in video.read_frames(shot)])
    track = segmenter.open(frames, fps=10).segment(Box(340, 0, 520, 395))
    assert [track.mask(n).any() for n in range(32)] == [True] * 16 + [False] * 6 + [True] * 10


@pytest.mark.usefixtures("low_resolution")
def test_static_frames_without_the_object_are_not_searched_repeatedly(segmenter, monkeypatch):
    frames, masks = render_disc([(100, 100)] * 2 + [None] * 400 + [(300, 150)] * 12)
    calls, track_step = [], segmenter.network.track_step
    monkeypatch.setattr(
        segmenter.network, "track_step", lambda *a: calls.append(1) or track_step(*a)
    )
    track = segmenter.open(frames, fps=5).segment(Mask(masks[0]))
    assert min(compute_mask_iou(track.mask(n), mask) for n, mask in enumerate(masks)) > 0.85
    assert len(calls) < 400 / 8


@pytest.mark.usefixtures("low_resolution")
def test_interrupted_run_resumes_with_identical_masks(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    path = [(100 + 3 * n, 100) for n in range(14)] + [None] * 5 + [(170, 110)] * 7
    frames, masks = render_disc(path, radius=12)
    clip, prompts = segmenter.open(frames), [Mask(masks[9], 9)]
    expected = clip.segment_many(prompts)
    for result_count in (4, 12, 20):  # In the forward pass, the absence and the backward pass.
        stream = clip.stream(prompts, checkpoints=tmp_path)
        assert len(list(islice(stream, result_count))) == result_count
        stream.close()
    assert clip.segment_many(prompts, checkpoints=tmp_path) == expected

    monkeypatch.setattr(segmenter.network, "track_step", None)
    assert clip.segment_many(prompts, checkpoints=tmp_path) == expected


@pytest.mark.usefixtures("low_resolution")
def test_batched_masks_do_not_depend_on_prompt_order(segmenter):
    frames, first = render_disc([(150 + 3 * n, 100) for n in range(12)])
    _, second = render_disc([(220 + 3 * n, 150) for n in range(12)], 24, BLUE, frames)
    clip, prompts = segmenter.open(frames), [Mask(first[0]), Mask(second[5], 5)]
    tracks, swapped_tracks = clip.segment_many(prompts), clip.segment_many(prompts[::-1])[::-1]
    for track, swapped_track, masks in zip(tracks, swapped_tracks, (first, second), strict=True):
        assert all(np.array_equal(track.mask(n), swapped_track.mask(n)) for n in range(12))
        assert min(compute_mask_iou(track.mask(n), masks[n]) for n in range(12)) > 0.9


@pytest.mark.parametrize("quality", ["fast", "best"])
def test_each_frame_of_a_span_gets_one_result(segmenter, quality):
    frames, masks = render_disc([(100 + n, 100) for n in range(16)])
    spans = [(2, range(4)), (12, range(9, 14))]
    anchors = [Anchor(frame, SoftMask.from_binary(masks[frame]), span) for frame, span in spans]
    tracker = VideoTracker(segmenter.network, get_preset(quality, "cpu"))
    results = list(tracker.track(open_video(frames), anchors))
    assert sorted(result.frame_index for result in results) == [0, 1, 2, 3, 9, 10, 11, 12, 13]
    assert (
        min(compute_mask_iou(result.mask.binary(), masks[result.frame_index]) for result in results)
        > 0.9
    )
