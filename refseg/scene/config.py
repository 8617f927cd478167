"""The thresholds of scene construction.

Thresholds on embedding similarity depend on the backbone, and are in
`refseg.plugins.SimilarityThresholds`. Capacity limits and grid sizes are module constants.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SceneConfig:
    """Thresholds and weights, grouped by the module that reads them."""

    # shots
    keyframe_interval_seconds: float = 1.0
    min_cut_difference: float = 16.0
    """The mean absolute thumbnail difference across a cut, in 8-bit levels."""
    min_cut_ratio: float = 2.5
    """That difference, relative to the median difference of the neighboring frames."""
    repeated_frame_fraction: float = 0.1
    """A frame is a repeat if its difference is at most this fraction of `min_cut_difference`."""
    max_flash_frame_count: int = 3
    """A change that reverts within this many frames is a flash, not a cut."""
    transient_stride_seconds: float = 0.1
    """The spacing of the thumbnails that are searched for objects that the keyframes miss."""
    min_transient_ratio: float = 3.0
    """The changed pixels of such a thumbnail, relative to those between the adjacent keyframes."""

    # proposals
    min_predicted_iou: float = 0.6
    """For a mask from a point prompt."""
    nms_iou_threshold: float = 0.7
    """A proposal is suppressed at this mask IoU with a higher-ranked one."""
    border_margin: float = 0.02
    """A box within this fraction of the frame's side touches that border."""

    # build, motion
    motion_interval_seconds: float = 0.1
    """The time between the two frames from which velocity is estimated."""
    min_motion_cell_count: int = 8
    """The flow cells that both an object and its background need for a motion estimate."""
    min_reuse_iou: float = 0.9
    min_reuse_color_similarity: float = 0.9
    """A mask above both values against the previous keyframe reuses that appearance embedding."""

    # association
    appearance_weight: float = 0.6
    color_weight: float = 0.4
    """The weights of embedding cosine and color histogram similarity in `compute_similarity`."""
    distance_penalty: float = 0.15
    """The affinity lost per frame diagonal of displacement."""
    area_change_penalty: float = 0.03
    """The affinity lost per unit of absolute log area ratio."""
    distance_decay: float = 0.25
    """The displacement, in frame diagonals, at which a match's assignment weight falls to 1/e."""
    max_tracklet_age: int = 3
    """The number of keyframes after its last observation at which a tracklet can still match."""

    # tiled_search
    max_small_object_area: float = 0.005
    """As a fraction of the frame."""
    min_blob_contrast: float = 8.0
    """The Lab difference-of-Gaussians response of a blob that is used as a point prompt."""

    # instance_search
    min_instance_score: float = 0.7
    """The detector's confidence times the mask's predicted IoU."""
    min_instance_side: float = 0.15
    """Tiles are searched until the smaller instances would span this fraction of one."""
    max_instance_containment: float = 0.6
    """The fraction of the smaller mask in the larger above which two are one instance."""

    # heat_proposals
    min_peak_heat: float = 0.3
    sufficient_heat_iou: float = 0.5
    """A component of the heat map gets new proposals unless one has this soft IoU with it."""

    # part_proposals
    part_area_range: tuple[float, float] = 0.004, 0.5
    """As fractions of the parent object's area."""
    part_search_margin: float = 0.08
    """How far a part may extend past its parent's box, as a fraction of the longer side."""
    min_part_point_logit: float = -4.0
    """The parent's mask logit at a point that prompts for a part."""

    # audio_visual_sync
    min_sync_fps: float = 5.0
    min_sync_seconds: float = 1.5
    """Synchrony is zero below this frame rate or this duration."""
    sync_highpass_seconds: float = 0.25
    """The Gaussian sigma of the high-pass filter. Slower changes carry little timing."""
    sync_window_seconds: float = 1.5
    """The Gaussian sigma of the correlation window around each audio token."""
    sync_motion_lead_seconds: float = 0.04
    """The time by which a motion precedes its sound."""
    min_sync_deviation: float = 0.15
    """A floor on the null distribution's standard deviation, added in quadrature."""
    min_sync_mask_logit: float = -3.0
    """The mask logit above which a flow patch belongs to an object."""


SCENE_CONFIG = SceneConfig()
