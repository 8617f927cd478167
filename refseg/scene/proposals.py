"""Mask proposals on one keyframe, from the detector's boxes and from a grid of point prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from refseg.plugins import Detection, Proposer
from refseg.scene.config import SCENE_CONFIG
from refseg.scene.scene import MaskProposal
from refseg.structures.geometry import Pixels, Region, Size
from refseg.structures.masks import SoftMask, compute_mask_iou

# Limits per keyframe. Each proposal costs a backbone pass, which dominates scene construction.
MAX_PROPOSAL_COUNT, MAX_DETECTION_COUNT, MAX_UNLABELED_COUNT = 18, 11, 10
_GRID_POINTS = 60
_NMS_CELL_COUNT = 160**2
_BORDER_WEIGHTS = 1.0, 0.8, 0.5, 0.3, 0.2  # By the number of frame borders that a box touches.


class MaskPredictor(Protocol):
    """A promptable segmenter for one image. Each mask is returned with its predicted IoU."""

    def predict_boxes(self, boxes: Sequence[Region]) -> list[tuple[SoftMask, float]]: ...

    def predict_points(
        self, points: Sequence[tuple[float, float]], min_predicted_iou: float
    ) -> list[tuple[SoftMask, float]]: ...


PredictorFactory = Callable[[Pixels, Region], MaskPredictor]
"""Creates a predictor for one crop window of a frame."""


def generate_proposals(
    detections: Sequence[Detection], predictor: MaskPredictor, size: Size
) -> list[MaskProposal]:
    """Return the proposals from `detections`, then the unlabeled ones from a point grid."""
    frame_region = Region.from_size(size)
    # In a crowded frame, large objects are more likely to be referred to.
    ranked = sorted(detections, key=lambda item: -item.confidence * item.box.area**0.25)
    top_detections = sorted(ranked[: MAX_DETECTION_COUNT + 4], key=lambda item: -item.confidence)
    detected = segment_detections(top_detections, predictor)
    detected.sort(key=lambda proposal: -proposal.confidence * proposal.mask.area**0.1)
    kept = apply_mask_nms(detected, MAX_DETECTION_COUNT, frame_region)

    unlabeled = segment_points(make_point_grid(frame_region, _GRID_POINTS), predictor)
    unlabeled.sort(key=lambda proposal: -_compute_objectness(proposal, frame_region))
    max_count = min(MAX_UNLABELED_COUNT, MAX_PROPOSAL_COUNT - len(kept))
    return kept + apply_mask_nms(unlabeled, max_count, frame_region, kept)


def detect_in_tile(proposer: Proposer, pixels: Pixels, tile: Region) -> list[Detection]:
    """The detections in one tile of a frame, in frame coordinates."""
    return [
        replace(detection, box=detection.box.translate(tile.x1, tile.y1))
        for detection in proposer(pixels[tile.slices])
    ]


def find_touched_borders(box: Region, region: Region) -> NDArray[np.bool_]:
    """(4,): whether `box` touches the left, top, right and bottom border of `region`."""
    distances = np.abs(np.subtract(box, region)) / np.tile((region.width, region.height), 2)
    return np.asarray(distances < SCENE_CONFIG.border_margin)


def segment_detections(
    detections: Sequence[Detection], predictor: MaskPredictor
) -> list[MaskProposal]:
    predictions = predictor.predict_boxes([detection.box for detection in detections])
    return [
        MaskProposal(mask, predicted_iou, detection.label, detection.confidence)
        for (mask, predicted_iou), detection in zip(predictions, detections, strict=True)
    ]


def segment_points(
    points: Sequence[tuple[float, float]], predictor: MaskPredictor
) -> list[MaskProposal]:
    predictions = predictor.predict_points(points, SCENE_CONFIG.min_predicted_iou)
    return [MaskProposal(mask, predicted_iou) for mask, predicted_iou in predictions if mask]


def make_point_grid(region: Region, point_count: int) -> list[tuple[float, float]]:
    """Return about `point_count` evenly spaced (x, y) points in `region`."""
    shape = region.compute_grid_shape(point_count)
    return [region.get_cell(row, column, shape).center for row, column in np.ndindex(shape)]


def apply_mask_nms(
    proposals: Sequence[MaskProposal],
    max_count: int,
    region: Region,
    existing: Sequence[MaskProposal] = (),
) -> list[MaskProposal]:
    """Greedy non-maximum suppression of ranked `proposals`, by mask IoU within `region`.

    Proposals that duplicate one of `existing` are also suppressed.
    """
    shape = region.compute_grid_shape(_NMS_CELL_COUNT)
    kept_masks = [proposal.mask.resample_logits(region, shape) > 0 for proposal in existing]
    kept: list[MaskProposal] = []
    for proposal in proposals:
        if len(kept) == max_count:
            break
        mask = proposal.mask.resample_logits(region, shape) > 0
        if mask.any() and all(
            compute_mask_iou(mask, other) < SCENE_CONFIG.nms_iou_threshold for other in kept_masks
        ):
            kept_masks.append(mask)
            kept.append(proposal)
    return kept


def _compute_objectness(proposal: MaskProposal, frame_region: Region) -> float:
    """High for a large mask with a high predicted IoU; low for sky and ground at the borders."""
    box = proposal.mask.bounds
    assert box is not None
    border_count = int(find_touched_borders(box, frame_region).sum())
    area_fraction = min(proposal.mask.area / frame_region.area, 0.03)
    return float(proposal.quality**2 * area_fraction**0.3 * _BORDER_WEIGHTS[border_count])
