import cv2
import numpy as np
import pytest
from skimage import data

from refseg.media import open_video
from refseg.runtime.progress import ignore_progress
from refseg.scene.shots import detect_shots


def make_pan_frames(image, frame_count, speed=1):
    panorama = cv2.resize(image, (800, 200))
    return np.stack(
        [panorama[:, speed * index : speed * index + 320] for index in range(frame_count)]
    )


def detect_array_shots(frames):
    return detect_shots(open_video(frames, fps=10), ignore_progress)


def test_detect_shots_splits_at_cuts_with_one_keyframe_per_second():
    frames = np.concatenate(
        [
            make_pan_frames(data.coffee(), 30, 4),
            make_pan_frames(data.chelsea(), 4),
            make_pan_frames(data.rocket(), 9),
        ]
    )
    shots = detect_array_shots(frames)
    assert list(shots) == [range(30), range(30, 34), range(34, 43)]
    assert [len(keyframes) for keyframes in shots.values()] == [3, 1, 1]
    assert all(keyframe in shot for shot, keyframes in shots.items() for keyframe in keyframes)


@pytest.mark.parametrize("repeat_count", [1, 2, 3])
def test_detect_shots_ignores_fast_pan_with_repeated_frames(repeat_count):
    assert (
        len(
            detect_array_shots(
                make_pan_frames(data.astronaut(), 16, speed=30).repeat(repeat_count, axis=0)
            )
        )
        == 1
    )


@pytest.mark.parametrize("flash_length", [1, 2])
def test_detect_shots_ignores_flash(flash_length):
    frames = make_pan_frames(data.coffee(), 20)
    frames[10 : 10 + flash_length] = 255
    assert list(detect_array_shots(frames)) == [range(20)]


@pytest.mark.parametrize("frame_count", [1, 2, 200])
def test_detect_shots_selects_one_keyframe_for_static_video(frame_count):
    assert [
        len(keyframes)
        for keyframes in detect_array_shots(
            make_pan_frames(data.coffee(), frame_count, speed=0)
        ).values()
    ] == [1]


@pytest.mark.parametrize("start", [2, 17, 36])
def test_detect_shots_adds_keyframe_for_transient_object(start):
    frames = make_pan_frames(data.coffee(), 40, speed=0)
    frames[start : start + 3, 60:100, 60:100] = 0, 90, 255
    assert set(detect_array_shots(frames)[range(40)]) & {start, start + 1, start + 2}


def test_detect_shots_finds_no_cut_in_unedited_footage(shared):
    directories = (shared / "ref-davis17/DAVIS/JPEGImages/480p").iterdir()
    for source in (*directories, shared / "videos/car-detection.mp4"):
        assert len(detect_shots(open_video(source), ignore_progress)) == 1, source
