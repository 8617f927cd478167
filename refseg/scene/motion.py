"""Object motion from optical flow, compensated for camera motion."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from refseg.ops.flow import (
    Grid,
    compute_flow_map,
    compute_flow_shape,
    crop_for_flow,
    make_coordinate_grid,
)
from refseg.scene.config import SCENE_CONFIG
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import SoftMask

_MAX_FIT_POINT_COUNT = 300
_FLOW_BLEED_KERNEL = np.ones((9, 9), np.uint8)  # An object's flow bleeds this far past its mask.


class Motion(NamedTuple):
    """Rates per second, relative to the background around the object."""

    x: float = 0.0
    """In frame widths."""
    y: float = 0.0
    """In frame heights."""
    scale_rate: float = 0.0
    """The change of log scale; positive as the object approaches."""
    deformation: float = 0.0
    """The mean non-rigid residual of its flow, in frame sides."""


def estimate_motions(
    pixels: Pixels, later_pixels: Pixels, interval_seconds: float, masks: Sequence[SoftMask]
) -> list[Motion]:
    """Estimate each mask's motion from `pixels` to `later_pixels`."""
    if not interval_seconds:
        return [Motion()] * len(masks)
    frame_region = Region.from_size(pixels.shape[:2])
    shape = compute_flow_shape(frame_region)
    grid = make_coordinate_grid(shape)
    flow_map = compute_flow_map(
        crop_for_flow(pixels, frame_region), crop_for_flow(later_pixels, frame_region)
    )
    displacements = (
        _estimate_displacement(grid, flow_map, mask.resample_logits(frame_region, shape) > 0)
        for mask in masks
    )
    return [Motion(*(displacement / interval_seconds).tolist()) for displacement in displacements]


def _estimate_displacement(grid: Grid, flow_map: Grid, foreground: Grid) -> Grid:
    """(4,): the fields of `Motion`, before division by the time interval.

    Camera motion is fitted near the object: parallax and split screens make it differ elsewhere.
    """
    mask = foreground.view(np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    margin = 0.3 * max(width, height) + 12
    box = Region(x, y, x + width, y + height)
    window = box.pad(margin, margin).clip_to_image(mask.shape).slices
    background = cv2.dilate(mask[window], _FLOW_BLEED_KERNEL) == 0
    cell_count = min(np.count_nonzero(background), np.count_nonzero(mask))
    if cell_count < SCENE_CONFIG.min_motion_cell_count:
        return np.zeros(4)
    camera_transform = _fit_transform(grid[window][background], flow_map[window][background])
    source, target = grid[foreground], flow_map[foreground]
    object_transform = _fit_transform(source, target)

    def compute_residual(transform: Grid) -> Grid:
        return (target - cv2.transform(source[None], transform)[0]) / mask.shape[::-1]  # type: ignore[no-any-return]

    log_scale = np.log(np.hypot(*object_transform[0, :2]) / np.hypot(*camera_transform[0, :2]))
    deformation = np.hypot(*compute_residual(object_transform).T).mean()
    translation = np.median(compute_residual(camera_transform), axis=0)
    return np.array([*translation, log_scale, deformation])


def _fit_transform(source: Grid, target: Grid) -> Grid:
    """The least-median (2, 3) similarity transform between (K, 2) points; identity on failure."""
    stride = len(source) // _MAX_FIT_POINT_COUNT + 1
    source, target = (np.ascontiguousarray(points[::stride]) for points in (source, target))
    transform, _ = cv2.estimateAffinePartial2D(source, target, method=cv2.LMEDS)
    return np.eye(2, 3) if transform is None or not transform[0, :2].any() else transform
