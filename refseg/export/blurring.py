"""Blurs the background, or the objects with conservative margins in space and time."""

import math
from collections.abc import Sequence
from functools import reduce

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.export.context import ExportContext
from refseg.export.mattes import apply_edge_options
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import SoftMask

_BLUR_MARGIN_FRACTION = 0.015  # Of the frame diagonal.
_ANTIALIASING_FRACTION = 0.0008  # Of the frame diagonal.
_MAX_GAP_SECONDS = 1.0  # The longest run of empty masks that is still blurred.
_TEMPORAL_MARGIN_SECONDS = 0.1  # The blur includes the masks this long before and after a frame.
_MAX_BLUR_CELL_COUNT = 24**2  # The resolution to which a frame is downsampled for blurring.
_MAX_CELLS_PER_OBJECT = 5  # Across the blurred region, so that a close-up face is unrecognizable.


def blur_instances(pixels: Pixels, frame_index: int, context: ExportContext) -> Pixels:
    blur_mask = _compute_blur_mask(frame_index, context)
    _, _, width, height = cv2.boundingRect(blur_mask)
    return _apply_blur(pixels, blur_mask, min(width, height) / _MAX_CELLS_PER_OBJECT)


def blur_background(pixels: Pixels, frame_index: int, context: ExportContext) -> Pixels:
    """Uses the masks, because a matte can include background that has the object's colors."""
    alpha = np.zeros(context.video.size, np.uint8)
    for mask in context.get_instance_masks(frame_index):
        cv2.max(alpha, mask.binary() * np.uint8(255), alpha)
    side = 2 * math.ceil(_ANTIALIASING_FRACTION * math.hypot(*alpha.shape)) + 1
    softened = apply_edge_options(cv2.blur(alpha, (side, side)), context.edge_options)
    return _apply_blur(pixels, 255 - softened, 0)


def _apply_blur(pixels: Pixels, blur_mask: NDArray[np.uint8], min_cell_side: float) -> Pixels:
    """Blends in a blur of `pixels`, weighted by `blur_mask`.

    The image is downsampled to cells of at least `min_cell_side` pixels first, so that
    deconvolution cannot recover the detail.
    """
    region = Region.from_size(blur_mask.shape)
    row_count, column_count = region.compute_grid_shape(
        min(_MAX_BLUR_CELL_COUNT, region.area / max(min_cell_side, 1) ** 2)
    )
    cells = cv2.resize(pixels, (column_count, row_count), interpolation=cv2.INTER_AREA)
    blurred = cv2.resize(
        cv2.GaussianBlur(cells, (3, 3), 0), blur_mask.shape[::-1], interpolation=cv2.INTER_CUBIC
    )
    weight = blur_mask * np.float32(1 / 255)
    return cv2.blendLinear(blurred, pixels, weight, 1 - weight)


def _compute_blur_mask(frame_index: int, context: ExportContext) -> NDArray[np.uint8]:
    """Returns 255 on the instances, in a margin around them and over short gaps in their tracks."""
    size, fps, edge_options = context.video.size, context.video.fps, context.edge_options
    covered = np.zeros(size, np.uint8)
    for _, instance in context.indexed_instances:
        for mask in _list_neighboring_masks(
            instance.masks, frame_index, max(round(_TEMPORAL_MARGIN_SECONDS * fps), 1)
        ):
            covered |= mask.binary()
        if gap_region := _find_gap_region(
            instance.masks, frame_index, math.ceil(_MAX_GAP_SECONDS * fps)
        ):
            covered[gap_region.clip_to_image(size).slices] = 1
    margin = _BLUR_MARGIN_FRACTION * math.hypot(*size) + max(edge_options.grow, 0)
    distance = cv2.distanceTransform(1 - covered, cv2.DIST_L2, 3)
    fade_width = edge_options.feather + margin / 2
    return np.asarray(255 * ((margin + fade_width - distance) / fade_width).clip(0, 1), np.uint8)


def _list_neighboring_masks(
    masks: Sequence[SoftMask], frame_index: int, radius: int
) -> list[SoftMask]:
    return [mask for mask in masks[max(frame_index - radius, 0) : frame_index + radius + 1] if mask]


def _find_gap_region(
    masks: Sequence[SoftMask], frame_index: int, max_gap_length: int
) -> Region | None:
    """Returns the box that encloses the masks before and after the gap at `frame_index`.

    Returns None if that frame has a mask, or if the gap is open-ended or longer than
    `max_gap_length` frames.
    """
    search_ranges = (
        range(frame_index, max(frame_index - max_gap_length, 0) - 1, -1),
        range(frame_index, len(masks))[: max_gap_length + 1],
    )
    previous_index, next_index = (
        next((index for index in indices if masks[index]), None) for indices in search_ranges
    )
    if (
        previous_index is None
        or next_index is None
        or not 0 < next_index - previous_index <= max_gap_length + 1
    ):
        return None
    return reduce(
        Region.union, filter(None, (masks[previous_index].bounds, masks[next_index].bounds))
    )
