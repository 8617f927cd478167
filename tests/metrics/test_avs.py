import numpy as np
import pytest

from refseg.metrics.avs import aggregate_metrics, compute_frame_metrics

GROUND_TRUTH, EMPTY_MASK = np.arange(10)[None] < 4, np.zeros((1, 10), bool)


def make_probabilities(*values):
    return np.uint8([[*values, *[0] * (10 - len(values))]])


def compute_f_score(precision, recall):
    return 1.3 * precision * recall / (0.3 * precision + recall)


def test_official_f_uses_best_threshold_and_plain_f_uses_midpoint():
    metrics = aggregate_metrics(
        [[compute_frame_metrics(make_probabilities(255, 255, 100, 100, 90), GROUND_TRUTH)]]
    )
    assert metrics == pytest.approx(
        {"mIoU": 0.5, "F": 1, "plain IoU": 0.5, "plain F": compute_f_score(1, 0.5)}
    )


def test_metrics_handle_empty_ground_truth_and_empty_or_missing_predictions():
    assert aggregate_metrics([[compute_frame_metrics(make_probabilities(255), EMPTY_MASK)]]) == {
        "mIoU": 0.9,
        "F": 0,
        "plain IoU": 0,
        "plain F": 0,
    }
    assert (
        aggregate_metrics([[compute_frame_metrics(make_probabilities(), EMPTY_MASK)]])["plain IoU"]
        == 1
    )
    # At the lowest threshold, every pixel is positive.
    assert aggregate_metrics([[compute_frame_metrics(make_probabilities(), GROUND_TRUTH)]])[
        "F"
    ] == pytest.approx(compute_f_score(0.4, 1))
    assert aggregate_metrics(
        [[compute_frame_metrics(None, GROUND_TRUTH), compute_frame_metrics(None, EMPTY_MASK)]]
    ) == dict.fromkeys(["mIoU", "F", "plain IoU", "plain F"], 0)


def test_only_official_metrics_depend_on_batching():
    correct_video = [compute_frame_metrics(255 * np.uint8(GROUND_TRUTH), GROUND_TRUTH)]
    missed_video = [compute_frame_metrics(make_probabilities(), GROUND_TRUTH)]
    metrics = aggregate_metrics([correct_video] * 4 + [missed_video])
    assert metrics == pytest.approx(
        {"mIoU": 0.5, "F": (1 + compute_f_score(0.4, 1)) / 2, "plain IoU": 0.8, "plain F": 0.8}
    )
