"""Single-frame segmentation from box and point prompts.

It follows SAM (Kirillov et al., 2023, "Segment Anything"), but can zoom in on the prompt, and
ranks a box's masks by box IoU and stability score as well as by predicted IoU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from refseg.decoder.crop_window import WindowConfig, make_window, make_window_around
from refseg.decoder.mask_head import PointLabel
from refseg.decoder.network import Sam2Network, copy_to_host
from refseg.structures.geometry import Pixels, Region
from refseg.structures.masks import Logits, SoftMask

BOX_CORNER_LABELS = [PointLabel.TOP_LEFT, PointLabel.BOTTOM_RIGHT]
_CPU_BATCH_SIZE = 4  # Prompts decoded at once; more overflow a CPU's cache.


@dataclass(frozen=True, kw_only=True)
class ImagePredictorConfig(WindowConfig):
    min_predicted_iou_ratio: float = 0.3
    """A mask is plausible with this fraction of the best predicted IoU. It is low because SAM
    scores a part far higher than an intricate whole."""
    min_refinement_zoom_gain: float = 1.4
    """A mask is refined only if a window around it has this multiple of the full frame's zoom."""
    min_refinement_iou: float = 0.5
    """A refined mask must exceed this IoU with the original, or it is of another object."""


# Without a memory, SAM needs far more context than it does when tracking.
_CONFIG = ImagePredictorConfig(side=576, margin=1.0, max_zoom=3)


class ImagePredictor:
    """Encodes a frame, or a region of it, once for any number of prompts in frame coordinates."""

    def __init__(self, network: Sam2Network, pixels: Pixels, region: Region | None = None) -> None:
        self._network, self._frame_size = network, pixels.shape[:2]
        self.crop_window = make_window(region or Region.from_size(self._frame_size), _CONFIG)
        self.features = network.encode_window(pixels, self.crop_window)

    @classmethod
    def from_box(cls, network: Sam2Network, pixels: Pixels, box: Region) -> "ImagePredictor":
        """A predictor that is zoomed in on `box`."""
        return cls(network, pixels, make_window_around(box, pixels.shape[:2], _CONFIG).region)

    def predict_boxes(self, boxes: Sequence[Region]) -> list[tuple[SoftMask, float]]:
        """One mask for each box, with its predicted IoU."""
        predictions = []
        outputs = self._decode_prompts(np.reshape(boxes, (-1, 2, 2)), BOX_CORNER_LABELS)
        for box, (logits, predicted_ious) in zip(boxes, outputs, strict=True):
            index = self.select_box_mask(box, logits, predicted_ious)
            predictions.append((self._make_mask(logits[index]), float(predicted_ious[index])))
        return predictions

    def predict_points(
        self, points: Sequence[tuple[float, float]], min_predicted_iou: float = 0.0
    ) -> list[tuple[SoftMask, float]]:
        """Up to three nested masks for each (x, y), with their predicted IoUs."""
        outputs = self._decode_prompts(np.reshape(points, (-1, 1, 2)), [PointLabel.POSITIVE])
        return [
            (self._make_mask(logits[index]), float(predicted_ious[index]))
            for logits, predicted_ious in outputs
            for index in (1, 2, 3)
            if predicted_ious[index] >= min_predicted_iou
        ]

    def predict_at_point(self, x: float, y: float) -> SoftMask:
        """Of the masks at a pixel, the one with the highest predicted IoU."""
        return max(self._predict_covering_masks(x, y), key=lambda pair: pair[1])[0]

    def predict_by_area(self, x: float, y: float, area: float) -> SoftMask:
        """Of the plausible masks at a pixel, the one whose area has the closest ratio to `area`."""
        predictions = self._predict_covering_masks(x, y)
        min_iou = _CONFIG.min_predicted_iou_ratio * max(iou for _, iou in predictions)
        plausible_masks = (mask for mask, iou in predictions if iou >= min_iou)
        return min(plausible_masks, key=lambda mask: abs(np.log((mask.area + 1) / area)))

    def predict_from_clicks(
        self,
        positive: Sequence[tuple[float, float]],
        negative: Sequence[tuple[float, float]] = (),
        box: Region | None = None,
    ) -> SoftMask:
        """The single mask for one prompt of `positive` and `negative` (x, y) points, and `box`."""
        corners, labels = ([box[:2], box[2:]], [*BOX_CORNER_LABELS]) if box else ([], [])
        labels += [PointLabel.POSITIVE] * len(positive) + [PointLabel.NEGATIVE] * len(negative)
        [(logits, _)] = self._decode_prompts(np.array([[*corners, *positive, *negative]]), labels)
        return self._make_mask(logits[0])

    def select_box_mask(self, box: Region, logits: Logits, predicted_ious: Logits) -> int:
        """The index of the mask that maximizes predicted IoU x box IoU x stability score."""
        masks = map(self._make_mask, logits)
        box_ious = [box.iou(mask.bounds) if mask.bounds else 0.0 for mask in masks]
        stability = (logits > 1).sum(axis=(1, 2)) / (logits > -1).sum(axis=(1, 2)).clip(min=1)
        return int(np.argmax(predicted_ious * box_ious * stability))

    def normalize_points(self, points: Logits) -> Tensor:
        """(..., 2) frame coordinates x and y as fractions of the crop window."""
        region = self.crop_window.region
        return torch.from_numpy((points - region[:2]) / (region.width, region.height))

    def _predict_covering_masks(self, x: float, y: float) -> list[tuple[SoftMask, float]]:
        """The masks for a point that contain its pixel, or all three if none does."""
        predictions, pixel = self.predict_points([(x + 0.5, y + 0.5)]), Region(x, y, x + 1, y + 1)
        covering = [
            (mask, iou)
            for mask, iou in predictions
            if mask.resample_logits(pixel, (1, 1)).item() > 0
        ]
        return covering or predictions

    @torch.inference_mode()
    def _decode_prompts(
        self, points: Logits, labels: list[PointLabel]
    ) -> Iterator[tuple[Logits, Logits]]:
        """(4, 4h, 4w) logits and (4,) predicted IoUs for each of (B, P, 2) prompts."""
        batch_size = self._network.runtime.get_batch_size(_CPU_BATCH_SIZE)
        for start in range(0, len(points), batch_size):
            normalized_points = self.normalize_points(points[start : start + batch_size])
            output = self._network.decode_points(self.features, normalized_points, labels)
            yield from zip(
                copy_to_host(output.logits), copy_to_host(output.predicted_iou), strict=True
            )

    def _make_mask(self, logits: Logits) -> SoftMask:
        return SoftMask.from_logits(logits, self.crop_window.region, self._frame_size)


def segment_box(network: Sam2Network, pixels: Pixels, box: Region) -> SoftMask:
    """The mask of the object in `box`, predicted in a window around it."""
    [(mask, _)] = ImagePredictor.from_box(network, pixels, box).predict_boxes([box])
    return mask


def refine_mask(network: Sam2Network, pixels: Pixels, mask: SoftMask) -> SoftMask:
    """`mask` predicted again at a higher zoom; unchanged if that gains little or changes object."""
    if mask.bounds is None:
        return mask
    full_frame_zoom = make_window(Region.from_size(mask.size), _CONFIG).zoom
    zoom = make_window_around(mask.bounds, mask.size, _CONFIG).zoom
    if zoom < _CONFIG.min_refinement_zoom_gain * full_frame_zoom:
        return mask
    refined = segment_box(network, pixels, mask.bounds)
    return refined if refined.compute_iou(mask) > _CONFIG.min_refinement_iou else mask
