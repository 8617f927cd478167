"""DAVIS's region similarity J and boundary accuracy F."""

import math
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Region
from refseg.structures.masks import BinaryMask, compute_mask_iou

_BOUNDARY_TOLERANCE_FRACTION = 0.008  # Of the frame diagonal.


def compute_j_and_f(predicted: BinaryMask, ground_truth: BinaryMask) -> tuple[float, float]:
    """Returns J and F, each from 0 to 1, for two (H, W) masks."""
    x, y, width, height = cv2.boundingRect((predicted | ground_truth).view(np.uint8))
    slices = Region(x, y, x + width, y + height).pad(1, 1).clip_to_image(ground_truth.shape).slices
    radius = math.ceil(_BOUNDARY_TOLERANCE_FRACTION * math.hypot(*ground_truth.shape))
    predicted, ground_truth = predicted[slices], ground_truth[slices]
    return compute_mask_iou(predicted, ground_truth), _compute_boundary_f(
        predicted, ground_truth, radius
    )


def _compute_boundary_f(predicted: BinaryMask, ground_truth: BinaryMask, radius: int) -> float:
    """Returns the F-measure of boundary pixels, matched within `radius` pixels."""
    predicted_boundary = _extract_boundary(predicted)
    true_boundary = _extract_boundary(ground_truth)
    if not (predicted_boundary.any() and true_boundary.any()):
        return float(predicted_boundary.any() == true_boundary.any())
    precision = _compute_matched_fraction(predicted_boundary, true_boundary, radius)
    recall = _compute_matched_fraction(true_boundary, predicted_boundary, radius)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _extract_boundary(mask: BinaryMask) -> BinaryMask:
    """Returns the pixels that differ from their right, lower or lower right neighbor."""
    padded = cv2.copyMakeBorder(mask.view(np.uint8), 0, 1, 0, 1, cv2.BORDER_REPLICATE).view(
        np.bool_
    )
    return (mask ^ padded[:-1, 1:]) | (mask ^ padded[1:, :-1]) | (mask ^ padded[1:, 1:])


def _compute_matched_fraction(
    boundary: BinaryMask, other_boundary: BinaryMask, radius: int
) -> float:
    dilated = cv2.dilate(other_boundary.view(np.uint8), _create_disk_kernel(radius)).view(np.bool_)
    return float(np.count_nonzero(dilated & boundary) / np.count_nonzero(boundary))


@cache
def _create_disk_kernel(radius: int) -> NDArray[np.uint8]:
    dy, dx = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return np.asarray(dx**2 + dy**2 <= radius**2, np.uint8)
