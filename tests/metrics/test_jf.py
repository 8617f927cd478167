import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from refseg.metrics.jf import compute_j_and_f


def compute_reference_j_and_f(predicted, ground_truth):
    evaluator = pytest.importorskip("vos_benchmark.evaluator").Evaluator()
    evaluator.objects_in_gt.add(1)
    evaluator.feed_frame(predicted.astype(np.uint8), ground_truth.astype(np.uint8))
    j, f = evaluator.conclude()
    return j[1] / 100, f[1] / 100


@given(st.integers(0, 2**32), st.integers(20, 500), st.integers(20, 500), st.floats(-0.2, 1.2))
def test_j_and_f_match_vos_benchmark_on_random_masks(seed, height, width, threshold):
    rng = np.random.default_rng(seed)
    field = rng.random((6, 7))
    predicted, ground_truth = (
        cv2.resize(field + rng.normal(0, 0.05, field.shape), (width, height)) > threshold
        for _ in range(2)
    )
    assert compute_j_and_f(predicted, ground_truth) == pytest.approx(
        compute_reference_j_and_f(predicted, ground_truth), abs=1e-12
    )


def test_j_and_f_match_vos_benchmark_on_davis_masks(shared):
    for directory in (shared / "ref-davis17/DAVIS/Annotations_unsupervised/480p").iterdir():
        first_mask, later_mask = (
            np.array(Image.open(directory / f"{index:05d}.png")) == 1 for index in (10, 12)
        )
        assert compute_j_and_f(first_mask, later_mask) == pytest.approx(
            compute_reference_j_and_f(first_mask, later_mask), abs=1e-12
        )


def test_j_and_f_match_analytic_values():
    empty, full = np.zeros((480, 854), bool), np.ones((480, 854), bool)
    assert compute_j_and_f(empty, empty) == (1, 1)
    assert compute_j_and_f(empty, full) == (0, 1)  # Neither has a boundary.
    columns = np.arange(854) + np.zeros((480, 1))
    # The tolerance at this size is 8 pixels.
    assert compute_j_and_f(columns < 108, columns < 100) == (pytest.approx(100 / 108), 1)
    assert compute_j_and_f(columns < 109, columns < 100) == (pytest.approx(100 / 109), 0)
    assert compute_j_and_f(empty, columns < 100) == (0, 0)
