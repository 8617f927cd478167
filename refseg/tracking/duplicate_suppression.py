"""Per-frame non-maximum suppression (NMS) over the instance tracks of one plural prompt."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from refseg.storage.spool import SpooledList
from refseg.structures.masks import SoftMask
from refseg.structures.query import Choice
from refseg.tracking.thresholds import TRACKER_THRESHOLDS


def suppress_duplicates(tracks: Sequence[SpooledList[SoftMask]], choices: Sequence[Choice]) -> None:
    """Empty masks in place, so that on each frame an object is in only one of `tracks`.

    The scene may have two tracklets of one object, and a lost track may resume on a similar
    object. Tracks are ranked not by score, but by the fewest empty masks since their anchor.
    """
    if len(tracks) < 2:
        return
    is_visible = np.array([[bool(mask) for mask in masks] for masks in tracks])
    miss_counts = np.array([_count_misses(*pair) for pair in zip(is_visible, choices, strict=True)])
    for frame_index in np.flatnonzero(is_visible.sum(axis=0) > 1).tolist():
        kept_masks: list[SoftMask] = []
        visible_indices = np.flatnonzero(is_visible[:, frame_index]).tolist()
        for index in sorted(visible_indices, key=lambda i: miss_counts[i, frame_index]):
            mask = tracks[index][frame_index]
            if any(mask.compute_iou(m) > TRACKER_THRESHOLDS.duplicate_iou for m in kept_masks):
                tracks[index][frame_index] = SoftMask(mask.size)
            else:
                kept_masks.append(mask)


def _count_misses(is_visible: NDArray[np.bool_], choice: Choice) -> NDArray[np.int32]:
    """For each frame, the minimum number of empty masks between it and an anchor."""
    cumulative = np.cumsum(~is_visible, dtype=np.int32)
    counts = (abs(cumulative - cumulative[anchor.frame]) for anchor in choice.query.anchors)
    return np.asarray(reduce(np.minimum, counts))
