"""AVSBench mIoU and F-score: as the official script computes them, and independent of batching."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from refseg.structures.masks import BinaryMask, compute_mask_iou

_BATCH_SIZE = 4  # Videos, as in the official test.sh.
_BETA_SQUARED = 0.3
_THRESHOLD_COUNT = 255
# For each threshold i / 254, the smallest gray level k with k / 255 >= i / 254.
_THRESHOLD_LEVELS = -(-255 * np.arange(_THRESHOLD_COUNT) // (_THRESHOLD_COUNT - 1))


class AvsMetrics(NamedTuple):
    """The metrics of one frame."""

    official_iou: float
    """The IoU, or the fraction of predicted background if the ground truth is empty."""
    iou: float
    f_curve: NDArray[np.float64] | None
    """The F-score at each threshold; None if the ground truth is empty."""


def compute_frame_metrics(
    probabilities: NDArray[np.uint8] | None, ground_truth: BinaryMask
) -> AvsMetrics:
    """Scores (H, W) `probabilities`, scaled to 0-255. A missing prediction (None) scores 0."""
    if probabilities is None:
        return AvsMetrics(0.0, 0.0, np.zeros(_THRESHOLD_COUNT) if ground_truth.any() else None)
    mask = probabilities > 127
    if not ground_truth.any():
        return AvsMetrics(float(np.mean(~mask)), compute_mask_iou(mask, ground_truth), None)
    predicted_counts, true_positive_counts = (
        np.bincount(values.ravel(), minlength=256)[::-1].cumsum()[::-1][_THRESHOLD_LEVELS]
        for values in (probabilities, probabilities[ground_truth])
    )
    f_curve = (
        (1 + _BETA_SQUARED)
        * true_positive_counts
        / (_BETA_SQUARED * ground_truth.sum() + predicted_counts)
    )
    return AvsMetrics(
        compute_mask_iou(mask, ground_truth), compute_mask_iou(mask, ground_truth), f_curve
    )


def aggregate_metrics(videos: Sequence[Sequence[AvsMetrics]]) -> dict[str, float]:
    """Averages per-frame metrics. `videos` must be in the order of the dataset's CSV file."""
    batches = [
        [frame for video in videos[start : start + _BATCH_SIZE] for frame in video]
        for start in range(0, len(videos), _BATCH_SIZE)
    ]
    frames = [frame for batch in batches for frame in batch]
    return {
        "mIoU": float(
            np.mean([np.mean([frame.official_iou for frame in batch]) for batch in batches])
        ),
        "F": float(np.mean([_average_f_curves(batch).max() for batch in batches])),
        "plain IoU": float(np.mean([frame.iou for frame in frames])),
        "plain F": float(_average_f_curves(frames)[_THRESHOLD_COUNT // 2]),
    }


def _average_f_curves(frames: Sequence[AvsMetrics]) -> NDArray[np.float64]:
    curves = [frame.f_curve for frame in frames if frame.f_curve is not None]
    return np.asarray(np.mean(curves, axis=0) if curves else np.zeros(_THRESHOLD_COUNT))
