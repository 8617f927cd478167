"""Per-object cut detection, by frame differencing with an adaptive threshold.

It compares only the object's box: at a jump cut with a static camera, the rest of the frame does
not change, and shot detection finds nothing.
"""

from dataclasses import dataclass, field

import cv2

from refseg.media import Frame
from refseg.structures.geometry import Pixels, Region, crop
from refseg.tracking.thresholds import CUT_THRESHOLDS

_PATCH_SHAPE = 32, 32


@dataclass
class CutDetector:
    recent_differences: list[float] = field(default_factory=list)
    last_cut_position: float | None = None
    """The mean of the frame indices on either side of the most recent cut."""
    is_steady: bool = False
    """Whether the latest difference was too small to be even a weak cut."""

    def update(self, previous_frame: Frame, frame: Frame, box: Region) -> None:
        region = box.clip_to_image(frame.pixels.shape[:2])
        patches: list[Pixels] = [
            crop(pixels, region, _PATCH_SHAPE) for pixels in (previous_frame.pixels, frame.pixels)
        ]
        difference, history = float(cv2.absdiff(*patches).mean()), self.recent_differences
        # The first difference has no baseline, and may be normal for a fast object.
        cut_threshold = max(
            CUT_THRESHOLDS.min_difference,
            CUT_THRESHOLDS.spike_ratio * max(history, default=difference),
        )
        if difference > cut_threshold:
            self.last_cut_position = (previous_frame.frame_index + frame.frame_index) / 2
        self.is_steady = difference <= max(
            CUT_THRESHOLDS.min_difference, CUT_THRESHOLDS.steady_ratio * max(history, default=0)
        )
        self.recent_differences = [
            *history[1 - CUT_THRESHOLDS.history_length :],
            min(difference, CUT_THRESHOLDS.history_cap_ratio * cut_threshold),
        ]

    def has_cut_between(self, first_index: int, second_index: int) -> bool:
        low, high = sorted((first_index, second_index))
        return self.last_cut_position is not None and low < self.last_cut_position < high
