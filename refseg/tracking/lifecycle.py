"""The state machine of one tracked object.

State       DETECTION   MISS                     IDENTITY_SWITCH   BACKFILL
TRACKED     TRACKED     MISSING                  MISSING
MISSING     TRACKED     MISSING, and then LOST   MISSING
LOST        RECOVERED   LOST                     MISSING
RECOVERED   RECOVERED   MISSING                  MISSING           TRACKED
"""

from enum import Enum, auto
from typing import NamedTuple

from refseg.tracking.thresholds import TRACKER_THRESHOLDS


class TrackState(Enum):
    TRACKED = auto()
    """Visible at the latest step."""
    MISSING = auto()
    """Missed at no more than `max_brief_miss_count` consecutive steps."""
    LOST = auto()
    """Missed for longer, so it may be back for some frames before it is re-identified."""
    RECOVERED = auto()
    """Visible after being lost. The preceding empty masks are still to be backfilled."""


class TrackEvent(Enum):
    DETECTION = auto()
    """A step gave a verified mask."""
    MISS = auto()
    """A step gave no mask, gave a rejected one, or was not run."""
    IDENTITY_SWITCH = auto()
    """The latest mask was of another object. The track restarts as after one miss."""
    BACKFILL = auto()
    """A recovered object is tracked back through the frames on which it was lost."""


class TrackStatus(NamedTuple):
    state: TrackState = TrackState.TRACKED
    miss_count: int = 0
    """Consecutive misses."""

    @property
    def is_visible(self) -> bool:
        return self.state in (TrackState.TRACKED, TrackState.RECOVERED)

    @property
    def is_full_frame_search(self) -> bool:
        """Searches alternate between a window at the last position and the full frame."""
        return not self.is_visible and self.miss_count % 2 == 0

    def apply_event(self, event: TrackEvent) -> "TrackStatus":
        """The status after `event`. Every transition is here."""
        match event, self.state:
            case TrackEvent.DETECTION, TrackState.LOST | TrackState.RECOVERED:
                return TrackStatus(TrackState.RECOVERED)
            case (TrackEvent.DETECTION, _) | (TrackEvent.BACKFILL, TrackState.RECOVERED):
                return TrackStatus(TrackState.TRACKED)
            case TrackEvent.MISS, _ if self.miss_count >= TRACKER_THRESHOLDS.max_brief_miss_count:
                return TrackStatus(TrackState.LOST, self.miss_count + 1)
            case TrackEvent.MISS, _:
                return TrackStatus(TrackState.MISSING, self.miss_count + 1)
            case TrackEvent.IDENTITY_SWITCH, _:
                return TrackStatus(TrackState.MISSING, 1)
        raise ValueError(f"event {event.name} is invalid in state {self.state.name}.")
