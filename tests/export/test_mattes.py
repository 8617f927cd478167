"""Mattes of composites with known alpha."""

import cv2
import numpy as np
import pytest

from refseg.export.context import EdgeOptions
from refseg.export.mattes import MatteEstimator
from refseg.structures.masks import SoftMask

SIZE, FOREGROUND, BACKGROUND = (300, 300), (90, 50, 20), (235, 235, 225)


def draw_disk(radius=100, center=(150, 150)):
    return cv2.circle(np.zeros(SIZE, np.float32), center, radius, 1, -1)


def compose_frame(alpha, foreground=FOREGROUND):
    return np.uint8(alpha[..., None] * foreground + (1 - alpha[..., None]) * BACKGROUND + 0.5)


def estimate_matte(pixels, *masks, estimator=None):
    estimator = estimator or MatteEstimator(EdgeOptions())
    return estimator.estimate_matte(pixels, [SoftMask.from_binary(mask > 0.5) for mask in masks])


def test_soft_edge_has_no_pale_rim():
    alpha = cv2.GaussianBlur(draw_disk(), (0, 0), 1.5)
    matte = estimate_matte(compose_frame(alpha), alpha)
    assert abs(matte.alpha / 255 - alpha).sum() < 0.5 * abs((alpha > 0.5) - alpha).sum()
    is_visible_edge = (matte.alpha > 50) & (alpha < 0.95)
    assert matte.foreground[is_visible_edge].mean(axis=0) == pytest.approx(FOREGROUND, abs=12)


def test_strands_outside_the_mask_are_recovered():
    alpha = draw_disk()
    alpha[40:60, 130:171:10] = 1
    matte = estimate_matte(compose_frame(alpha), draw_disk())
    assert matte.alpha[44:49, 130:171:10].mean() > 150 and matte.alpha[44:49, 135:171:10].max() < 10


def test_interior_is_unchanged_and_distant_background_is_zero():
    pixels = np.random.default_rng(0).integers(0, 65536, (*SIZE, 3), np.uint16)
    cutout = estimate_matte(pixels, draw_disk()).render_cutout()
    interior = draw_disk(92) > 0
    assert (cutout[interior, :3] == pixels[interior]).all() and (cutout[interior, 3] == 65535).all()
    assert not cutout[draw_disk(112) == 0].any()


def test_touching_instances_have_no_seam():
    left, right = draw_disk(), draw_disk()
    left[:, 150:] = right[:, :150] = 0
    matte = estimate_matte(compose_frame(draw_disk()), left, right)
    assert (matte.alpha[draw_disk(95) > 0] == 255).all()


def test_mask_jitter_is_damped():
    pixels, estimator = compose_frame(draw_disk(), BACKGROUND), MatteEstimator(EdgeOptions())
    masks = draw_disk(100), draw_disk(101)
    first, second = (estimate_matte(pixels, mask, estimator=estimator).alpha for mask in masks)
    assert abs(second / 255 - first / 255).sum() < 0.7 * abs(masks[1] - masks[0]).sum()


def test_fast_motion_leaves_no_trail():
    estimator = MatteEstimator(EdgeOptions())
    for x in (80, 200):
        alpha = draw_disk(70, (x, 150))
        matte = estimate_matte(compose_frame(alpha), alpha, estimator=estimator)
    assert not matte.alpha[draw_disk(73, (200, 150)) == 0].any()
    assert (matte.alpha[draw_disk(67, (200, 150)) > 0] == 255).all()


@pytest.mark.parametrize("size", [(1, 1), (2, 50), (40, 3), (20, 20)])
def test_tiny_frames_and_masks(size):
    mask, estimator = np.zeros(size), MatteEstimator(EdgeOptions())
    mask[0, 0] = 1
    for _ in range(2):
        matte = estimate_matte(np.zeros((*size, 3), np.uint8), mask, estimator=estimator)
        assert matte.alpha[0, 0] > 127
