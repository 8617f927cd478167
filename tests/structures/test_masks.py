import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask, compute_mask_iou


@given(arrays(np.bool_, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_from_binary_is_lossless(mask):
    soft_mask = SoftMask.from_binary(mask)
    assert np.array_equal(soft_mask.binary(), mask)
    assert np.array_equal(soft_mask.probability() > 0.5, mask)
    assert soft_mask.area == mask.sum()
    rows, columns = mask.nonzero()
    box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) if mask.any() else None
    assert soft_mask.box() == box


def test_binary_upsamples_coarse_disc_accurately_at_4k():
    extent, center, radius = Region(1000, 400, 2600, 1600), (1900, 950), 500
    y, x = np.ogrid[:60, :80]
    distance = np.hypot(1000 + 20 * (x + 0.5) - center[0], 400 + 20 * (y + 0.5) - center[1])
    soft_mask = SoftMask.from_logits(np.float32((radius - distance) / 4), extent, (2160, 3840))

    y, x = np.ogrid[:2160, :3840]
    signed_distance = np.hypot(x + 0.5 - center[0], y + 0.5 - center[1]) - radius
    # A grid cell is 20 pixels, and the boundary is within 2 pixels of the circle everywhere.
    assert np.abs(signed_distance[soft_mask.binary() != (signed_distance < 0)]).max() < 2
    assert soft_mask.area == pytest.approx(np.pi * radius**2, rel=0.01)


def test_resample_logits_is_negative_outside_extent():
    soft_mask = SoftMask.from_logits(np.full((4, 4), 9, np.float32), Region(0, 0, 8, 8), (100, 100))
    assert (soft_mask.resample_logits(Region(50, 50, 90, 90), (5, 5)) < 0).all()


def test_compute_mask_iou_handles_overlapping_and_empty_masks():
    first, second = np.array([[1, 1, 0]], bool), np.array([[0, 1, 1]], bool)
    assert compute_mask_iou(first, second) == pytest.approx(1 / 3)
    assert compute_mask_iou(first & False, second & False) == 1
