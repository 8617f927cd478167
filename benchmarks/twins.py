"""Twin clips: a real clip next to a transformed copy, so that only one attribute differs."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

FRAME_COUNT = 40
# Held-out templates: a test asserts that training never generates them.
WORDINGS = {
    "left": ["whichever {} is on the left", "the {} you see on the left"],
    "right": ["whichever {} is on the right", "the {} you see on the right"],
    "top": ["whichever {} is at the top", "the {} shown higher up"],
    "bottom": ["whichever {} is at the bottom", "the {} shown lower down"],
    "larger": ["whichever {} is bigger", "the {} that appears larger"],
    "smaller": ["whichever {} is smaller", "the {} that appears small"],
    "moving": ["whichever {} is moving", "the {} that is actually in motion"],
    "still": ["whichever {} is not moving", "the {} that stays completely still"],
    "leftwards": ["whichever {} is going left", "the {} proceeding to the left"],
    "rightwards": ["whichever {} is going right", "the {} proceeding to the right"],
    "coming": ["whichever {} is coming closer", "the {} proceeding towards the camera"],
    "going": ["whichever {} is going away", "the {} proceeding away from the camera"],
}


class LabeledClip(NamedTuple):
    frames: np.ndarray
    """(T, H, W, 3)."""
    ground_truth: np.ndarray
    """(T, H, W)."""


class TwinPair(NamedTuple):
    test_name: str
    frames: np.ndarray
    ground_truth: dict[str, np.ndarray]
    """The (T, H, W) masks for each key of `WORDINGS` that applies."""


def iter_position_pairs(clip: LabeledClip, swap: bool) -> Iterator[TwinPair]:
    mirrored = LabeledClip(*(array[:, :, ::-1] for array in clip))
    first, second = (mirrored, clip) if swap else (clip, mirrored)
    yield _concatenate_clips("left/right", first, second, ["left"], ["right"])
    yield _concatenate_clips("top/bottom", first, second, ["top"], ["bottom"], axis=1)
    yield _concatenate_clips(
        "larger/smaller", clip, _scale_clip(clip), ["larger"], ["smaller"], swap
    )


def iter_motion_pairs(clip: LabeledClip, swap: bool) -> Iterator[TwinPair]:
    frozen = LabeledClip(*(array[[len(array) // 2] * len(array)] for array in clip))
    yield _concatenate_clips("moving/still", clip, frozen, ["moving"], ["still"], swap)
    displacement, log_scale_change = _measure_motion(clip)
    reversed_clip = LabeledClip(*(array[::-1] for array in clip))
    if abs(displacement) > 0.1:
        relations = ["rightwards", "leftwards"][:: 1 if displacement > 0 else -1]
        yield _concatenate_clips(
            "leftwards/rightwards", clip, reversed_clip, relations[:1], relations[1:], swap
        )
    if abs(log_scale_change) > 0.2:
        relations = ["coming", "going"][:: 1 if log_scale_change > 0 else -1]
        yield _concatenate_clips(
            "coming/going", clip, reversed_clip, relations[:1], relations[1:], swap
        )


def _concatenate_clips(
    test_name, first, second, first_relations, second_relations, swap=False, axis=2
) -> TwinPair:
    def concatenate_arrays(first_array, second_array):
        return np.concatenate(
            [second_array, first_array] if swap else [first_array, second_array], axis
        )

    empty_masks = np.zeros_like(first.ground_truth)
    masks = dict.fromkeys(first_relations, concatenate_arrays(first.ground_truth, empty_masks))
    masks |= dict.fromkeys(second_relations, concatenate_arrays(empty_masks, second.ground_truth))
    return TwinPair(test_name, concatenate_arrays(first.frames, second.frames), masks)


def _scale_clip(clip: LabeledClip, scale: float = 0.6) -> LabeledClip:
    height, width = clip.ground_truth.shape[1:]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 0, scale)
    frames, ground_truth = (
        np.stack([cv2.warpAffine(frame, matrix, (width, height)) for frame in array.view(np.uint8)])
        for array in clip
    )
    return LabeledClip(frames, ground_truth > 0)


def _measure_motion(clip: LabeledClip) -> tuple[float, float]:
    """Return the mask's rightward displacement in frame widths, and its log change in scale.

    Camera motion is compensated with Lucas-Kanade tracks of background corners, a method that is
    independent of refseg's own motion estimate.
    """
    gray_frames = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in clip.frames]
    displacement = log_scale_change = 0.0
    for index in range(len(gray_frames) - 1):
        current_mask, next_mask = clip.ground_truth[index], clip.ground_truth[index + 1]
        corners = cv2.goodFeaturesToTrack(
            gray_frames[index], 400, 0.01, 8, mask=(~current_mask).view(np.uint8)
        )
        tracked_corners, status, _ = cv2.calcOpticalFlowPyrLK(
            gray_frames[index], gray_frames[index + 1], corners, None
        )
        camera_transform, _ = cv2.estimateAffinePartial2D(
            corners[status > 0], tracked_corners[status > 0]
        )
        (y, x), (_, next_x) = (np.argwhere(mask).mean(axis=0) for mask in (current_mask, next_mask))
        displacement += (next_x - camera_transform[0] @ (x, y, 1)) / current_mask.shape[1]
        log_zoom = np.log(np.hypot(*camera_transform[0, :2]))
        log_scale_change += np.log(next_mask.sum() / current_mask.sum()) / 2 - log_zoom
    return displacement, log_scale_change
