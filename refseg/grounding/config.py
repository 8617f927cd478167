"""The thresholds of grounding.

Thresholds on embedding similarity depend on the backbone, and are in
`refseg.plugins.SimilarityThresholds`. Capacity limits and grid sizes are module constants.
Containment is the fraction of the smaller of two masks that lies in the larger.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TextGroundingConfig:
    """Thresholds for text and speech prompts. A margin is a logit minus the no-object logit."""

    min_nested_containment: float = 0.7
    """The mean containment above which two tracklets are not separate instances. Sound and
    automatic grounding use it too."""
    confident_margin: float = 1.0
    """The tiled search runs below this margin, and its result is used only above it."""
    instance_logit_bonus: float = 1.5
    """For a tracklet of the instance search. Fusions are trained on at most 11 large detections."""

    # parts
    min_detection_confidence: float = 0.5
    """Above this, a tracklet is a whole object, and never a detached part."""
    unambiguous_parent_score: float = 0.9
    """Above this score of a parent, a part on any other detected object is rejected."""
    confident_part_logit: float = 2.0
    """Above this, no further observation of the parent is searched."""
    detached_part_penalty: float = 1.25
    """Subtracted from the logit of a match that is not on the parent."""
    reference_part_quality: float = 0.75
    """The predicted IoU that adds nothing to a part's logit."""
    plural_part_logit_gap: float = 1.0
    """How far below the best part's logit the other parts of a plural may be."""
    max_part_containment: float = 0.3
    """Between two parts of a plural."""


@dataclass(frozen=True, kw_only=True)
class SoundGroundingConfig:
    """Thresholds for sound source localization."""

    min_event_probability: float = 0.3
    """For a sound event to be reported in `Track.heard`."""
    max_event_gap_seconds: float = 0.1
    """Events of one class that are closer than this are merged."""
    min_source_probability: float = 0.1
    """For a token to be listed in an explanation."""
    min_active_fraction: float = 0.2
    min_active_seconds: float = 2.0
    """A source must be active for that fraction of the main source's time, or for this long."""
    complete_detection_confidence: float = 0.9
    """Above this, a detection is a complete object, and no fragments are merged into it."""
    max_fragment_containment: float = 0.3
    """Between a source and a fragment that is merged into it."""
    min_merged_area_ratio: float = 1.1
    """The growth in area below which the merged mask is discarded."""


@dataclass(frozen=True, kw_only=True)
class AutomaticGroundingConfig:
    """Thresholds for `Primary` and `Everything`. Speeds are in frame sides per second.

    A companion is a detected object that moves with the primary object, such as a rider's bicycle.
    """

    min_object_confidence: float = 0.8
    """The mean detector confidence of an object of `Everything`."""
    reliable_observation_count: int = 3
    """A tracklet with fewer observations needs a higher confidence."""
    flow_noise_speed: float = 0.02
    """The speed that optical flow cannot distinguish from rest."""
    min_travel_speed: float = 0.12
    """The primary object has companions only above this speed."""
    min_companion_confidence: float = 0.5
    max_companion_velocity_difference: float = 0.5
    """As a fraction of the primary object's speed."""
    max_companion_offset: float = 0.5
    """Bounds the horizontal offset from the primary object, and the offset's range over time.
    The unit is half the longer side of their union box."""
    max_companion_containment: float = 0.9
    """Above this, a companion is a fragment of an object that is already selected."""


TEXT_CONFIG = TextGroundingConfig()
SOUND_CONFIG = SoundGroundingConfig()
AUTOMATIC_CONFIG = AutomaticGroundingConfig()
