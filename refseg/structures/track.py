"""The segmentation results of the public API: `Track`, `Instance` and `Update`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from refseg.structures.geometry import Size
from refseg.structures.masks import SoftMask
from refseg.structures.prompts import Click
from refseg.structures.query import Choice, Heard, is_in_ranges
from refseg.structures.signature import Signature

# The thresholds of `Track.frames_to_check`.
_MIN_CONFIDENCE = 0.6
_MAX_AREA_RATIO = 2.0  # Between consecutive frames.


@dataclass(frozen=True)
class Instance:
    """One object's masks over the whole video. A mask is empty where the object is not visible."""

    id: int
    score: float
    masks: Sequence[SoftMask] = field(repr=False)
    confidences: Sequence[float] = field(repr=False)
    """The decoder's predicted IoU for each frame, in [0, 1]. 0 where the object is not visible."""
    active: tuple[range, ...] | None = field(default=None, repr=False)
    """For a sound source, the frame ranges in which it is audible."""
    label: str | None = None
    """Its class name, if the prompt does not name it."""

    def is_active(self, frame: int) -> bool:
        return is_in_ranges(frame, self.active)

    def mask(self, frame: int) -> NDArray[np.bool_]:
        """The (H, W) boolean mask at the video size."""
        return self.masks[frame].binary()

    def box(self, frame: int) -> tuple[int, int, int, int] | None:
        """(x1, y1, x2, y2), with x2 and y2 exclusive. None if the object is not visible."""
        return self.masks[frame].box()


@dataclass(frozen=True)
class Track:
    """The result of one prompt. If nothing matches, `found` is false and every mask is empty."""

    text: str | None
    score: float
    instances: tuple[Instance, ...]
    alternatives: tuple[Choice, ...] = field(repr=False)
    """The candidates that were not chosen, best first. `Clip.segment` accepts one as a prompt."""
    size: Size
    length: int
    heard: tuple[Heard, ...] = field(default=(), repr=False)
    """For a sound prompt, the detected sound events, including those with no visible source."""
    given_frames: tuple[int, ...] = field(default=(), repr=False)
    """The key frames, and those with a user-supplied mask. Corrections elsewhere preserve them."""
    corrections: tuple[Click, ...] = field(default=(), repr=False)
    """The correction clicks applied so far, including the prompt if that was a click."""
    frame_range: range | None = field(default=None, repr=False)
    """The frames that were processed. None means all."""
    signature: Signature | None = field(default=None, repr=False, compare=False)
    """Identifies the video's content. None if the track was constructed or stored without one."""
    label: str | None = field(default=None, repr=False)
    """The class name in exports. None means `text`."""

    @property
    def found(self) -> bool:
        return bool(self.instances)

    @property
    def is_sound_result(self) -> bool:
        return bool(self.heard) or any(instance.active is not None for instance in self.instances)

    @property
    def has_instance_labels(self) -> bool:
        return any(instance.label for instance in self.instances)

    def __len__(self) -> int:
        return self.length

    def mask(self, frame: int) -> NDArray[np.bool_]:
        """The (H, W) union of the instances' masks, at the video size."""
        union = np.zeros(self.size, np.bool_)
        for mask in self.get_instance_masks(frame):
            union |= mask.binary()
        return union

    def probability(self, frame: int) -> NDArray[np.float32]:
        """The (H, W) maximum of the instances' foreground probabilities."""
        maximum = np.zeros(self.size, np.float32)
        for mask in self.get_instance_masks(frame):
            np.maximum(maximum, mask.probability(), out=maximum)
        return maximum

    def confidence(self, frame: int) -> float:
        """The minimum confidence of the visible instances, or 0 if none is visible."""
        return min(
            (each.confidences[frame] for each in self.instances if each.masks[frame]), default=0.0
        )

    def frames_to_check(self) -> list[int]:
        """Frames where an instance has low confidence, appears, disappears or jumps in area."""
        frames, frame_range = set[int](), self.frame_range or range(self.length)
        for instance in self.instances:
            areas = np.array(
                [mask.area for mask in instance.masks[frame_range.start : frame_range.stop]]
            )
            is_area_jump = np.maximum(areas[1:], areas[:-1]) > _MAX_AREA_RATIO * np.minimum(
                areas[1:], areas[:-1]
            )
            is_uncertain = (areas > 0) & np.less(
                instance.confidences[frame_range.start : frame_range.stop], _MIN_CONFIDENCE
            )
            flagged = np.flatnonzero(
                is_uncertain | np.r_[False, is_area_jump] | np.r_[is_area_jump, False]
            )
            frames.update(frame_range[index] for index in flagged)
        return sorted(frames)

    def get_instance_masks(self, frame: int) -> list[SoftMask]:
        """Each instance's mask on `frame`. Raise `IndexError` if there is no such frame."""
        if not -self.length <= frame < self.length:
            raise IndexError(f"There is no frame {frame}: frames run from 0 to {self.length - 1}.")
        return [instance.masks[frame] for instance in self.instances]


def list_object_masks(tracks: Iterable[Track]) -> list[Sequence[SoftMask]]:
    return [instance.masks for track in tracks for instance in track.instances]


@dataclass(frozen=True)
class Update:
    """One instance's mask on one frame, as `Clip.stream` yields it."""

    prompt: int
    instance: int
    frame: int
    soft_mask: SoftMask
    confidence: float

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The (H, W) boolean mask at the video size."""
        return self.soft_mask.binary()
