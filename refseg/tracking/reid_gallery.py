"""Re-identification (re-ID): whether a mask is of the tracked object.

Like Deep SORT (Wojke et al., 2017, "Simple Online and Realtime Tracking with a Deep Association
Metric"), it matches against the nearest template in a per-track gallery. Deep SORT's threshold is
fixed. That fails here, because two objects in one pose can be more similar than one object in two
poses, so each track's threshold scales with the drift of its own appearance. The distance also has
a color term: the Bhattacharyya coefficient, as in Comaniciu et al., 2003, "Kernel-Based Object
Tracking", but of the pixels in the mask and with no spatial kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import Any

import numpy as np

from refseg.ops.color_histogram import ColorHistogram, compare_histograms
from refseg.ops.cutouts import cut_out
from refseg.ops.flow import Grid
from refseg.structures.geometry import Pixels
from refseg.tracking.flow_interpolation import MaskSample
from refseg.tracking.reid_embedder import REID_CROP_SIDE
from refseg.tracking.thresholds import REID_THRESHOLDS, TRACKER_THRESHOLDS


@dataclass
class ReidTemplate:
    frame_index: int
    image: Pixels
    """The masked crop."""
    histogram: ColorHistogram
    embedding: Grid | None = None
    """Computed lazily, when the histograms are inconclusive."""

    @classmethod
    def from_sample(cls, sample: MaskSample) -> "ReidTemplate":
        image = cut_out(sample.frame.pixels, sample.mask, REID_CROP_SIDE)
        return cls(sample.frame_index, image, sample.color_histogram)


class ReidGallery:
    """One object's appearance templates: the anchor's, and then the most recent."""

    def __init__(
        self, anchor: MaskSample, embed_crop: Callable[[Pixels], Grid], fps: float
    ) -> None:
        self._embed_crop = embed_crop
        self._interval_frames = REID_THRESHOLDS.template_interval_seconds * fps
        self._templates = [ReidTemplate.from_sample(anchor)]

    def get_state(self) -> list[Any]:
        return [(t.frame_index, t.image, t.histogram) for t in self._templates]

    def load_state(self, state: list[Any]) -> None:
        self._templates = [ReidTemplate(*row) for row in state]

    def add_template(self, sample: MaskSample) -> None:
        """Add a confident, unoccluded sample, unless the last template is too recent."""
        anchor, *recent = self._templates
        if abs(sample.frame_index - self._templates[-1].frame_index) >= self._interval_frames:
            retained = recent[2 - REID_THRESHOLDS.max_template_count :]
            self._templates = [anchor, *retained, ReidTemplate.from_sample(sample)]

    def matches_continuation(self, reference: MaskSample, sample: MaskSample) -> bool:
        """A lenient, color-only test for a mask that continues `reference` in space and time."""
        histogram = sample.color_histogram
        similarity = _compute_color_similarity(histogram, self._templates)
        max_area = max(
            REID_THRESHOLDS.max_growth * reference.mask.area, TRACKER_THRESHOLDS.tiny_mask_area
        )
        if sample.mask.area > max_area:  # The mask may be leaking onto an occluder.
            return similarity >= REID_THRESHOLDS.min_color_similarity
        similarity = max(similarity, compare_histograms(histogram, reference.color_histogram))
        return similarity >= REID_THRESHOLDS.min_continuation_color_similarity

    def reidentify(
        self, sample: MaskSample, reference: MaskSample, is_expected: bool = False
    ) -> bool:
        """The full test, for a mask after a cut, a jump or an absence.

        `is_expected` means that the mask is where the object should be, and relaxes the test.
        """
        query = ReidTemplate.from_sample(sample)
        templates = [ReidTemplate.from_sample(reference), *self._templates[::-1]]
        color_similarity = _compute_color_similarity(query.histogram, templates)
        if color_similarity < REID_THRESHOLDS.min_color_similarity:
            return False
        # The object may have rotated while it was occluded, which changes its embedding.
        if is_expected and color_similarity >= REID_THRESHOLDS.conclusive_color_similarity:
            return True
        max_distance = (
            REID_THRESHOLDS.max_distance_range[-1] if is_expected else self._compute_max_distance()
        )
        return any(self._compute_distance(query, other) <= max_distance for other in templates)

    def _compute_max_distance(self) -> float:
        max_gap = REID_THRESHOLDS.max_drift_interval_count * self._interval_frames + 1
        distances = [
            self._compute_distance(first, second)
            for first, second in pairwise(self._templates)
            if abs(first.frame_index - second.frame_index) <= max_gap
        ]
        drift = median_low(distances or [np.inf])
        return float(
            np.interp(drift, REID_THRESHOLDS.drift_range, REID_THRESHOLDS.max_distance_range)
        )

    def _compute_distance(self, first: ReidTemplate, second: ReidTemplate) -> float:
        color_similarity = compare_histograms(first.histogram, second.histogram)
        cosine_similarity = float(self._get_embedding(first) @ self._get_embedding(second))
        return 2 - color_similarity - cosine_similarity

    def _get_embedding(self, template: ReidTemplate) -> Grid:
        if template.embedding is None:
            template.embedding = self._embed_crop(template.image)
        return template.embedding


def _compute_color_similarity(histogram: ColorHistogram, templates: list[ReidTemplate]) -> float:
    return max(compare_histograms(histogram, template.histogram) for template in templates)
