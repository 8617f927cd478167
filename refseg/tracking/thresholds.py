"""The tracker's decision thresholds, which are the same for every preset.

Intensities are 8-bit levels. A confidence is SAM 2's predicted IoU.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrackerThresholds:
    """Mask verification, memory updates and the search for a lost object."""

    max_continuation_gap: int = 8
    """A mask continues a reference mask if they touch and are at most this many frames apart..."""
    max_continuation_growth: float = 3.0
    """...and its area is at most this multiple of the reference's."""
    tiny_mask_area: int = 32**2
    """Growth up to this area in pixels is ignored. A smaller mask's area flickers, and its color
    histogram is dominated by the background."""
    max_steady_growth: float = 1.1
    """The maximum area ratio between adjacent frames for `TrackerConfig.steady_box_iou`."""
    min_confidence: float = 0.5
    """Required of a mask that is not a continuation, since it may be of another object."""
    min_pixel_consistency: float = 0.7
    """If a smaller fraction of flow-warped pixels match, there may have been a cut."""
    size_decay: float = 0.97
    """The expected box size shrinks by at most this factor per frame, so that an object keeps its
    crop window while it is being occluded."""
    min_memory_confidence_ratio: float = 0.7
    """The fraction of the mean confidence that a mask needs to enter the memory."""
    confidence_smoothing: float = 0.2
    """The weight of a new confidence in the exponential moving average."""
    min_template_area_ratio: float = 0.9
    """A box with this fraction of the expected area is unoccluded, and may become a template."""
    occluded_area_ratio: float = 0.7
    """A box with less than this fraction of the expected area is partly occluded."""
    border_pixels: int = 2
    """An object this close to the frame's border may have left the frame."""
    max_brief_miss_count: int = 2
    """An object is lost after more consecutive misses than this."""
    search_timeout_seconds: float = 1.5
    """After a longer absence, an object is searched for only where the scene may contain it."""
    backfill_timeout_ratio: float = 2
    """A recovered object is tracked back for this multiple of the search timeout."""
    max_search_stride: int = 8
    """The maximum distance in frames between searches, for presets that skip frames."""
    window_edge_pixels: int = 8
    """A mask this close to its window's edge, in input pixels, is predicted again."""
    min_retry_zoom_gain: float = 1.5
    """A mask found by a search is predicted again if a window around it has this much more zoom."""
    duplicate_iou: float = 0.7
    """Above this IoU, the masks of two tracks are of one object."""


@dataclass(frozen=True)
class FlowThresholds:
    """Flow interpolation and the adaptive stride."""

    max_photometric_error: int = 40
    """The maximum difference, in any channel, between a warped pixel and its target."""
    min_confidence_scale: float = 0.7
    """The lower bound of the confidence that scales `TrackerConfig.min_flow_iou`."""
    stride_growth_error_ratio: float = 0.75
    """The stride doubles if the flow error (1 - IoU) is within this fraction of its limit."""


@dataclass(frozen=True)
class ReidThresholds:
    """Re-identification.

    Color similarity is the Bhattacharyya coefficient of two histograms. Appearance distance is
    (1 - color similarity) + (1 - cosine similarity of the embeddings).
    """

    min_continuation_color_similarity: float = 0.35
    """Required of a mask that continues the previous one."""
    min_color_similarity: float = 0.68
    """Required of any other mask, and of a continuation that grows by more than `max_growth`."""
    conclusive_color_similarity: float = 0.92
    """Sufficient, with no embedding, for a mask at an expected position."""
    max_growth: float = 1.25
    """A mask whose area grows by a larger factor may be leaking onto an occluder."""
    max_template_count: int = 9
    template_interval_seconds: float = 0.3
    """The minimum time between templates."""
    max_drift_interval_count: int = 4
    """Consecutive templates that are more intervals apart do not count towards the drift."""
    drift_range: tuple[float, float] = (0.03, 0.08)
    """Drift, the median distance between consecutive templates, maps linearly from this range..."""
    max_distance_range: tuple[float, float] = (0.15, 0.65)
    """...to the maximum appearance distance of a match."""


@dataclass(frozen=True)
class MotionThresholds:
    """The constant-velocity model. Lengths are in object sizes: square roots of the box area."""

    min_fit_frame_count: int = 6
    """The minimum time span of the boxes that a trajectory is fitted to."""
    min_displacement: float = 0.5
    """A trajectory is used only if the object has moved further than this..."""
    max_residual: float = 0.15
    """...and the median residual of the fit is less than this."""
    max_lag: float = 0.3
    """A box deviates if it is further behind the trajectory than this..."""
    max_area_ratio: float = 1.5
    """...or if its area exceeds this multiple of the fitted box's."""
    separation_iou: float = 0.05
    """At or below this IoU, the predicted box has separated from the mask's."""
    min_trajectory_iou: float = 0.35
    """The IoU with the predicted box that a mask needs to be kept after an identity switch."""
    max_search_count: int = 3
    """The number of searches at the predicted box before a deviation is accepted as real."""
    min_velocity_ratio: float = 0.4
    """The fraction of the predicted displacement that a candidate's optical flow must exceed."""
    same_object_iou: float = 0.8
    """At or above this IoU, a candidate is the object that is already tracked."""
    part_containment: float = 0.5
    """At or above this containment, a candidate is a part of the tracked mask."""
    min_component_ratio: float = 0.3
    """A mask is split if its second largest component exceeds this fraction of the largest."""


@dataclass(frozen=True)
class CutThresholds:
    """Cut detection. A difference is the mean absolute difference between adjacent frames."""

    min_difference: float = 10.0
    """A cut's difference exceeds this..."""
    spike_ratio: float = 2.5
    """...and this multiple of the recent maximum."""
    steady_ratio: float = 1.3
    """Up to this multiple of the recent maximum, a difference is not even a weak cut."""
    history_length: int = 6
    """The frames that the recent maximum covers. Frame rate conversion repeats some of them."""
    history_cap_ratio: float = 0.7
    """The history is capped at this fraction of the threshold, so a cut cannot hide the next."""


@dataclass(frozen=True)
class WindowThresholds:
    """Crop windows that are enlarged for a thin object, or shared between objects."""

    thin_object_pixels: int = 20
    """An object is thin if its mean thickness in input pixels is less than this."""
    max_shared_pixel_ratio: float = 1.3
    """A shared window has at most this multiple of the pixels of one object's window."""
    min_shared_zoom_ratio: float = 0.75
    """Each object in a shared window keeps this fraction of its zoom..."""
    sufficient_zoom: float = 2.0
    """...or this zoom, above which masks barely improve."""


@dataclass(frozen=True)
class CorrectionThresholds:
    """The interpretation of corrective clicks."""

    max_part_area_ratio: float = 0.7
    """A clicked segment below this fraction of an adjacent mask's area is a missing part of it."""
    default_area_fraction: float = 0.1
    """The expected area, as a fraction of the frame, of an object whose track is empty."""
    min_remaining_fraction: float = 0.2
    """If a negative click leaves no more than this fraction of a mask, all of it is removed."""
    same_object_containment: float = 0.5
    """Above this containment, two masks are of one object."""


TRACKER_THRESHOLDS = TrackerThresholds()
FLOW_THRESHOLDS = FlowThresholds()
REID_THRESHOLDS = ReidThresholds()
MOTION_THRESHOLDS = MotionThresholds()
CUT_THRESHOLDS = CutThresholds()
WINDOW_THRESHOLDS = WindowThresholds()
CORRECTION_THRESHOLDS = CorrectionThresholds()
