"""Masks for the frames that the network skips, by warping with optical flow.

The flow is DIS (Kroeger et al., 2016, "Fast Optical Flow using Dense Inverse Search"). Running a
network on sparse frames and warping to the rest follows Zhu et al., 2017, "Deep Feature Flow for
Video Recognition". They warp features from the preceding key frame with a learned flow. This
warps mask logits from both ends of an interval, and measures whether the result can be accepted.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from refseg.media import Frame
from refseg.ops.color_histogram import ColorHistogram, compute_color_histogram
from refseg.ops.flow import Grid, compute_flow_map, compute_flow_shape
from refseg.structures.geometry import Pixels, crop
from refseg.structures.masks import Logits, SoftMask, compute_mask_iou
from refseg.tracking.thresholds import FLOW_THRESHOLDS

_MARGIN_FRACTION, _MARGIN_PIXELS = 0.1, 8  # Context around the two boxes; the terms are added.


@dataclass(frozen=True, eq=False)
class MaskSample:
    """An object's mask, with the decoded frame that it belongs to."""

    frame: Frame
    mask: SoftMask
    confidence: float

    @property
    def frame_index(self) -> int:
        return self.frame.frame_index

    @cached_property
    def color_histogram(self) -> ColorHistogram:
        return compute_color_histogram(self.frame.pixels, self.mask)


class FlowInterpolator:
    """Warps the non-empty masks of two samples to the frames between them."""

    def __init__(self, start: MaskSample, end: MaskSample, flow_side: int) -> None:
        assert start.mask.bounds is not None and end.mask.bounds is not None
        union_box = start.mask.bounds.union(end.mask.bounds)
        margin = _MARGIN_FRACTION * max(union_box.width, union_box.height) + _MARGIN_PIXELS
        self._start, self._end = start, end
        self._region = region = union_box.pad(margin, margin).clip_to_image(start.mask.size)
        self._shape = shape = compute_flow_shape(region, flow_side)
        self._images = [crop(sample.frame.pixels, region, shape) for sample in (start, end)]
        self._logits = [sample.mask.resample_logits(region, shape) for sample in (start, end)]

    def measure_consistency(self) -> tuple[float, float]:
        """Warp the start to the end: the mask IoU, and the fraction of pixels that match."""
        logits, errors = self._warp_endpoint(0, self._images[1])
        pixel_consistency = float(np.mean(errors <= FLOW_THRESHOLDS.max_photometric_error))
        return compute_mask_iou(logits > 0, self._logits[1] > 0), pixel_consistency

    def interpolate_mask(self, frame: Frame) -> tuple[MaskSample, float]:
        """The sample on an intermediate frame, and its reliability in [0, 1].

        That is the lesser of the two warped masks' IoU and the mask's unoccluded fraction.
        """
        start, end, image = self._start, self._end, crop(frame.pixels, self._region, self._shape)
        start_logits, start_errors = self._warp_endpoint(0, image)
        end_logits, end_errors = self._warp_endpoint(1, image)
        weight = (frame.frame_index - start.frame_index) / (end.frame_index - start.frame_index)
        logits = start_logits + weight * (end_logits - start_logits)
        foreground = logits > 0
        # Pixels that match neither endpoint belong to an occluder.
        is_occluded = np.minimum(start_errors, end_errors) > FLOW_THRESHOLDS.max_photometric_error
        occluded_count = np.count_nonzero(foreground & is_occluded)
        reliability = min(
            compute_mask_iou(start_logits > 0, end_logits > 0),
            1 - float(occluded_count / (foreground.sum() or 1)),
        )
        mask = SoftMask.from_logits(logits, self._region, start.mask.size)
        return MaskSample(frame, mask, min(start.confidence, end.confidence)), reliability

    def _warp_endpoint(self, endpoint_index: int, image: Pixels) -> tuple[Logits, Grid]:
        """One endpoint's logits warped onto `image`, and the (h, w) photometric error."""
        flow_map = compute_flow_map(image, self._images[endpoint_index])
        logits, warped_image = (
            cv2.remap(layer, flow_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for layer in (self._logits[endpoint_index], self._images[endpoint_index])
        )
        return logits, np.maximum.reduce(cv2.split(cv2.absdiff(warped_image, image)))
