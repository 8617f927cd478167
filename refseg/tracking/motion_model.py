"""A constant-velocity motion model, which detects identity switches at crossings.

Appearance cannot separate identical objects, so after a crossing a mask may cover the wrong one,
or both. Its box then lags behind the earlier trajectory, or grows, while the correct object is
still on that trajectory.

SORT (Bewley et al., 2016, "Simple Online and Realtime Tracking") has the same motion prior, in a
Kalman filter that associates every detection. Here the prior is used only after a deviation, and
is fitted by the Theil-Sen estimator (Theil, 1950; Sen, 1968) to boxes resampled at uniform times.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from refseg.media import Frame
from refseg.ops.flow import (
    Grid,
    compute_flow_map,
    compute_flow_shape,
    crop_for_flow,
    make_coordinate_grid,
)
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask
from refseg.tracking.flow_interpolation import MaskSample
from refseg.tracking.thresholds import MOTION_THRESHOLDS

_FIT_POINT_COUNT = 16
_FIT_POINT_PAIRS = np.triu_indices(_FIT_POINT_COUNT, 1)
_FLOW_MARGIN_PIXELS = 8
_COMPONENT_CELL_COUNT = 96**2  # The grid on which connected components are found.


class _Trajectory(NamedTuple):
    intercept: Grid
    """(4,) center x, center y, width and height at time 0."""
    slope: Grid
    """(4,) change per frame. The width and height are constant."""

    def is_violated_by(self, time: int, box: Region) -> bool:
        area, velocity = self.intercept[2:].prod(), self.slope[:2]
        offset = (self.intercept + time * self.slope)[:2] - box.center
        lag = float(offset @ velocity / np.hypot(*velocity) / np.sqrt(area))
        return bool(
            lag > MOTION_THRESHOLDS.max_lag or box.area > MOTION_THRESHOLDS.max_area_ratio * area
        )


class _Deviation(NamedTuple):
    start_time: int
    trajectory: _Trajectory
    """As fitted before the deviation."""


@dataclass
class ConstantVelocityModel:
    """`time` is the distance in frames from the anchor, in the direction of tracking."""

    horizon: float
    """In frames: the history that is fitted, and the maximum duration of a deviation."""
    boxes: list[list[float]] = field(default_factory=list)
    """Rows of time, center x, center y, width and height."""

    def __post_init__(self) -> None:
        self._deviation: _Deviation | None = None
        self._search_count = 0

    @property
    def has_deviation(self) -> bool:
        return self._deviation is not None

    @property
    def velocity(self) -> Grid:
        """(2,) pixels per frame before the current deviation."""
        assert self._deviation
        return self._deviation.trajectory.slope[:2]

    def update(self, time: int, box: Region | None) -> None:
        """Add a box, or None for a miss. This starts, continues or ends a deviation."""
        if self._deviation and (
            time - self._deviation.start_time > self.horizon
            or self._search_count == MOTION_THRESHOLDS.max_search_count
        ):
            self.boxes = []
            self.clear_deviation()
        if not self._deviation:
            self.boxes = [row for row in self.boxes if time - row[0] <= self.horizon]
        if box:
            trajectory = self._deviation.trajectory if self._deviation else self._fit_trajectory()
            if trajectory and trajectory.is_violated_by(time, box):
                self._deviation = self._deviation or _Deviation(time, trajectory)
            else:
                self.clear_deviation()
                self.boxes.append([time, *box.center, box.width, box.height])

    def clear_deviation(self) -> None:
        self._deviation, self._search_count = None, 0

    def predict_box(self, time: int) -> Region:
        """Extrapolate the trajectory from before the current deviation."""
        assert self._deviation
        intercept, slope = self._deviation.trajectory
        x, y, width, height = intercept + time * slope
        return Region(x, y, x, y).pad(width / 2, height / 2)

    def propose_search_box(self, time: int, mask: SoftMask) -> Region | None:
        """The predicted box, once it is clear of `mask` or `mask` has split. Counts a search."""
        if not (self._deviation and mask.bounds):
            return None
        predicted_box = self.predict_box(time)
        is_enlarged = mask.bounds.area > MOTION_THRESHOLDS.max_area_ratio * predicted_box.area
        has_split = is_enlarged and _has_two_components(mask)
        if predicted_box.iou(mask.bounds) > MOTION_THRESHOLDS.separation_iou and not has_split:
            return None
        self._search_count += 1
        return predicted_box

    def matches_velocity(self, sample: MaskSample, previous_frame: Frame) -> bool:
        """Whether the median optical flow in the mask since `previous_frame` follows `velocity`."""
        assert sample.mask.bounds
        expected = self.velocity * abs(sample.frame_index - previous_frame.frame_index)
        margin = float(np.hypot(*expected)) + _FLOW_MARGIN_PIXELS
        region = sample.mask.bounds.pad(margin, margin).clip_to_image(sample.mask.size)
        shape = compute_flow_shape(region)
        images = (crop_for_flow(frame.pixels, region) for frame in (sample.frame, previous_frame))
        foreground = sample.mask.resample_logits(region, shape) > 0
        flow = (make_coordinate_grid(shape) - compute_flow_map(*images))[foreground]
        measured = np.median(flow, axis=0) * region.width / shape[1] if len(flow) else 0 * expected
        min_projection = MOTION_THRESHOLDS.min_velocity_ratio * expected @ expected
        return bool(measured @ expected > min_projection)

    def _fit_trajectory(self) -> _Trajectory | None:
        """The Theil-Sen line, or None unless the object moves steadily.

        The estimator is robust to the outliers from a mask that covers two objects.
        """
        frame_count = self.boxes[-1][0] - self.boxes[0][0] if self.boxes else 0
        if frame_count < MOTION_THRESHOLDS.min_fit_frame_count:
            return None
        observed_times, *columns = np.transpose(self.boxes)
        times = np.linspace(observed_times[0], observed_times[-1], _FIT_POINT_COUNT)
        boxes = np.transpose([np.interp(times, observed_times, column) for column in columns])
        first, second = _FIT_POINT_PAIRS
        slopes = (boxes[second] - boxes[first]) / (times[second] - times[first])[:, None]
        slope = _compute_median(slopes) * (1, 1, 0, 0)
        intercepts = boxes - times[:, None] * slope
        intercept = _compute_median(intercepts)
        object_size = np.sqrt(intercept[2:].prod())
        residual = _compute_median(np.hypot(*(intercepts - intercept)[:, :2].T))
        is_steady = (
            frame_count * np.hypot(*slope[:2]) > MOTION_THRESHOLDS.min_displacement * object_size
            and residual < MOTION_THRESHOLDS.max_residual * object_size
        )
        return _Trajectory(intercept, slope) if is_steady else None


def is_distinct_object(candidate: SoftMask, tracked: SoftMask) -> bool:
    """Whether the masks are of different objects. A part of `tracked` counts if that has split."""
    if not candidate or candidate.compute_iou(tracked) >= MOTION_THRESHOLDS.same_object_iou:
        return False
    containment = candidate.compute_containment(tracked)
    return containment < MOTION_THRESHOLDS.part_containment or _has_two_components(tracked)


def _has_two_components(mask: SoftMask) -> bool:
    assert mask.bounds is not None
    shape = mask.bounds.compute_grid_shape(_COMPONENT_CELL_COUNT)
    foreground = (mask.resample_logits(mask.bounds, shape) > 0).view(np.uint8)
    areas = np.sort(cv2.connectedComponentsWithStats(foreground)[2][1:, cv2.CC_STAT_AREA])
    return len(areas) > 1 and bool(areas[-2] > MOTION_THRESHOLDS.min_component_ratio * areas[-1])


def _compute_median(values: Grid) -> Grid:
    """Along axis 0. `np.median` takes ten times as long on so few values, on every frame."""
    ordered = np.sort(values, axis=0)
    return np.asarray((ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2)
