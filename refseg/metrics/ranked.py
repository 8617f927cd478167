"""A2D-Sentences and JHMDB-Sentences metrics (mAP, IoU, precision) from scored mask candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refseg.structures.masks import BinaryMask

_MAX_CANDIDATE_COUNT = 100  # Per sample: COCO's maxDets.
_IOU_THRESHOLDS, _RECALL_THRESHOLDS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


class SampleMetrics(NamedTuple):
    intersection: int
    union: int
    """Pixel counts for the highest-scoring candidate, which is the last one on a tie."""
    scores: list[float]
    ious: list[float]
    """One per candidate, in descending order of score."""

    @property
    def iou(self) -> float:
        return (self.intersection + 1e-6) / (self.union + 1e-6) if self.scores else 0.0


def compute_sample_metrics(
    candidates: Sequence[tuple[float, BinaryMask]], ground_truth: BinaryMask
) -> SampleMetrics:
    """Compares (score, (H, W) mask) `candidates` with the ground truth of one sample."""
    counts = [
        (score, np.count_nonzero(mask & ground_truth), np.count_nonzero(mask | ground_truth))
        for score, mask in candidates
    ]
    _, best_intersection, best_union = max(
        reversed(counts), key=lambda item: item[0], default=(0, 0, ground_truth.sum())
    )
    ranked = sorted(counts, key=lambda item: -item[0])[:_MAX_CANDIDATE_COUNT]
    ious = [float(intersection / union) if union else 0.0 for _, intersection, union in ranked]
    return SampleMetrics(
        int(best_intersection), int(best_union), [score for score, *_ in ranked], ious
    )


def aggregate_metrics(samples: Sequence[SampleMetrics]) -> dict[str, float]:
    ious = np.array([sample.iou for sample in samples])
    overall_iou = sum(sample.intersection for sample in samples) / max(
        sum(sample.union for sample in samples), 1
    )
    means = {
        "mAP": compute_mean_average_precision(samples),
        "overall IoU": overall_iou,
        "mean IoU": ious.mean(),
    }
    precisions = {f"P@0.{k}": np.mean(ious > k / 10) for k in range(5, 10)}
    return {name: float(value) for name, value in (means | precisions).items()}


def compute_mean_average_precision(samples: Sequence[SampleMetrics]) -> float:
    """Returns COCO's mask AP at IoU 0.5:0.95, with one ground-truth object per sample."""
    scores = np.array([score for sample in samples for score in sample.scores])
    ious = np.array([iou for sample in samples for iou in sample.ious])
    sample_indices = np.repeat(np.arange(len(samples)), [len(sample.scores) for sample in samples])
    order, ap_sum = np.argsort(-scores, kind="stable"), 0.0
    for threshold in _IOU_THRESHOLDS:
        match_indices, is_true_positive = np.flatnonzero(ious >= threshold), np.zeros(len(ious))
        is_true_positive[
            match_indices[np.unique(sample_indices[match_indices], return_index=True)[1]]
        ] = 1
        true_positive_counts = is_true_positive[order].cumsum()
        precision = np.maximum.accumulate(
            (true_positive_counts / np.arange(1, len(true_positive_counts) + 1))[::-1]
        )[::-1]
        ap_sum += np.append(precision, 0)[
            np.searchsorted(true_positive_counts / len(samples), _RECALL_THRESHOLDS)
        ].mean()
    return float(ap_sum / len(_IOU_THRESHOLDS))
