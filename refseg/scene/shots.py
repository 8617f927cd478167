"""Shot boundary detection and keyframe selection, in one pass over frame thumbnails."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from refseg.media import Video
from refseg.ops.thumbnails import MIN_CHANGED_PIXEL_COUNT, count_changed_pixels, make_thumbnail
from refseg.runtime.progress import ProgressCallback, iterate_with_progress
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.scene import Shots
from refseg.storage.cache import CacheEntry
from refseg.storage.spool import Spool, SpooledList
from refseg.structures.geometry import Pixels


def detect_shots(
    video: Video, progress: ProgressCallback, cache: CacheEntry | None = None
) -> Shots:
    """Split the video at its cuts, and select about one keyframe per second.

    Static intervals get no further keyframes, and an object that appears briefly gets its own.
    """
    shots = (cache or CacheEntry()).get_or_compute("shots", lambda: _scan_video(video, progress))
    return {range(start, stop): keyframes for start, stop, keyframes in shots}


def _scan_video(video: Video, progress: ProgressCallback) -> list[tuple[int, int, list[int]]]:
    """Return each shot's start, stop and keyframe indices."""
    frame_range = video.frame_range
    stride = max(round(SCENE_CONFIG.transient_stride_seconds * video.fps), 1)
    history_length = SCENE_CONFIG.max_flash_frame_count + 1
    history: deque[Pixels] = deque(maxlen=history_length)
    # differences[t, k] compares frame t of the range with its frame t - 1 - k.
    differences = np.full((len(frame_range), history_length), np.inf)
    content_ids = np.zeros(len(video), np.int64)  # Equal within a run of unchanged frames.
    reference, thumbnails = None, SpooledList[Pixels](Spool())
    for frame_index, pixels in iterate_with_progress(
        video.read_frames(frame_range), "Finding shots", len(frame_range), progress
    ):
        thumbnail, row = make_thumbnail(pixels), frame_index - frame_range.start
        differences[row, : len(history)] = [cv2.absdiff(thumbnail, old).mean() for old in history]
        history.appendleft(thumbnail)
        has_changed = (
            reference is None
            or count_changed_pixels(thumbnail, reference) >= MIN_CHANGED_PIXEL_COUNT
        )
        content_ids[frame_index] = content_ids[max(frame_index - 1, 0)] + has_changed
        reference = thumbnail if has_changed else reference
        if not row % stride:
            thumbnails.append(thumbnail)

    shots = []
    cut_indices = [frame_range[row] for row in _find_cuts(differences)]
    for start, stop in pairwise([frame_range.start, *cut_indices, frame_range.stop]):
        rows = slice(*(math.ceil((index - frame_range.start) / stride) for index in (start, stop)))
        uniform = _select_uniform_keyframes(range(start, stop), video)
        transient = _find_transient_frames(uniform, frame_range[::stride][rows], thumbnails[rows])
        indices = np.union1d(uniform, transient)
        _, unique_positions = np.unique(content_ids[indices.astype(int)], return_index=True)
        shots.append((start, stop, [int(index) for index in indices[unique_positions]]))
    return shots


def _find_cuts(differences: NDArray[np.float64]) -> list[int]:
    """Return the rows of `differences` at which a new shot starts."""
    config, steps = SCENE_CONFIG, differences[1:, 0]
    # Frame rate conversion repeats frames, which would make every other step a spike above the
    # median. The baseline therefore also uses the median of the nearby non-repeated steps.
    nonrepeated = np.flatnonzero(steps > config.repeated_frame_fraction * config.min_cut_difference)
    baseline = median_filter(steps, size=9, mode="mirror")
    for position, index in enumerate(nonrepeated):
        neighbors = nonrepeated[max(position - 3, 0) : position + 4]
        neighbors = neighbors[(neighbors != index) & (abs(neighbors - index) <= 9)]
        if len(neighbors) >= 3:
            baseline[index] = max(baseline[index], np.median(steps[neighbors]))
    is_spike = (steps > config.min_cut_difference) & (steps > config.min_cut_ratio * baseline)

    def is_flash(row: int) -> bool:
        spanning_differences = (
            differences[row + offset, offset:]
            for offset in range(config.max_flash_frame_count + 1)
            if row + offset < len(differences)
        )
        return bool(min(map(min, spanning_differences)) < differences[row, 0] / 2)

    return [row for row in (np.flatnonzero(is_spike) + 1).tolist() if not is_flash(row)]


def _select_uniform_keyframes(shot: range, video: Video) -> list[int]:
    times = video.times[shot.start : shot.stop]
    duration = times[-1] - times[0]
    keyframe_count = max(math.ceil(duration / SCENE_CONFIG.keyframe_interval_seconds), 1)
    if keyframe_count > len(shot):
        return list(shot)
    midpoints = times[0] + (np.arange(keyframe_count) + 0.5) * duration / keyframe_count
    return [shot[min(index, len(shot) - 1)] for index in np.searchsorted(times, midpoints)]


def _find_transient_frames(
    keyframes: list[int], frames: range, thumbnails: Sequence[Pixels]
) -> list[int]:
    """Return those of `frames` that show an object absent from both of the nearest keyframes."""
    if len(keyframes) < 2 or not frames:
        return []
    positions = [min(bisect_left(frames, index), len(frames) - 1) for index in keyframes]
    pairs, transient_frames = list(pairwise(positions)), []
    intervals = pairwise([0, *positions, len(frames)])
    for (start, stop), pair in zip(intervals, [pairs[0], *pairs, pairs[-1]], strict=True):
        before, after = (thumbnails[position] for position in pair)
        changed_counts = [
            min(count_changed_pixels(thumbnail, before), count_changed_pixels(thumbnail, after))
            for thumbnail in thumbnails[start:stop]
        ]
        baseline = count_changed_pixels(before, after) + MIN_CHANGED_PIXEL_COUNT
        visible = np.flatnonzero(
            np.array(changed_counts) > SCENE_CONFIG.min_transient_ratio * baseline
        )
        if len(visible) > 1:
            transient_frames.append(frames[start + visible[len(visible) // 2]])
    return transient_frames
