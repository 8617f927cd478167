import cv2
import numpy as np
import pytest
from skimage import data

from refseg.scene.motion import estimate_motions
from refseg.structures.masks import SoftMask

BACKGROUND, PATCH = data.coffee(), data.astronaut()[60:160, 170:270]


def make_square_mask(top, left, side, size=(300, 400)):
    mask = np.zeros(size, bool)
    mask[top : top + side, left : left + side] = True
    return SoftMask.from_binary(mask)


def make_panned_frames():
    """The camera pans 8 pixels to the right. The patch follows it, and moves 6 pixels down."""
    before, after = BACKGROUND[:300, :400].copy(), BACKGROUND[:300, 8:408].copy()
    before[100:200, 100:200] = after[106:206, 100:200] = PATCH
    return before, after


def test_estimate_motions_compensates_for_camera_pan():
    moving, static = estimate_motions(
        *make_panned_frames(), 0.1, [make_square_mask(100, 100, 100), make_square_mask(20, 290, 60)]
    )
    assert moving[:2] == pytest.approx((8 / 400 / 0.1, 6 / 300 / 0.1), abs=0.03)
    assert static[:2] == pytest.approx((0, 0), abs=0.03)


def test_estimate_motions_fits_camera_per_half_of_split_screen():
    before, after = make_panned_frames()
    masks = [make_square_mask(100, left, 100, (300, 800)) for left in (100, 500)]
    moving, static = estimate_motions(
        np.hstack([before, before]), np.hstack([after, before]), 0.1, masks
    )
    assert (moving.x, static.x) == pytest.approx((8 / 800 / 0.1, 0), abs=0.02)


def test_estimate_motions_reports_scale_rate_of_approaching_object():
    before, after = BACKGROUND[:300, :400].copy(), BACKGROUND[:300, :400].copy()
    before[100:200, 100:200], after[95:205, 95:205] = PATCH, cv2.resize(PATCH, (110, 110))
    [motion] = estimate_motions(before, after, 0.5, [make_square_mask(100, 100, 100)])
    assert motion.scale_rate == pytest.approx(np.log(1.1) / 0.5, abs=0.04)
