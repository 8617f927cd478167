"""The output of grounding and the input of tracking: which objects to segment, and where."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from refseg.structures.masks import SoftMask


class Heard(NamedTuple):
    """A sound event: its interval, class name and probability (`chance`)."""

    start: float
    end: float
    """`start` and `end` are in seconds from the first frame."""
    name: str
    chance: float


@dataclass(frozen=True)
class Anchor:
    """A mask on one frame, from which the object is tracked forward and backward over `span`."""

    frame: int
    mask: SoftMask
    span: range
    is_coarse: bool = False
    """Whether the mask must be refined on a zoomed crop before tracking."""
    observed_frames: tuple[int, ...] | None = None
    """The ascending frame indices of the object's tracklet, or None if there is no scene.

    After a long absence the tracker searches only near these frames, to avoid distractors.
    """


@dataclass(frozen=True)
class Query:
    """One object to segment."""

    anchors: tuple[Anchor, ...]
    """In descending order of quality. Their spans are disjoint; elsewhere the mask is empty."""
    score: float = 1.0
    label: str | None = None
    """The detector's class name, if any."""
    active: tuple[range, ...] | None = None
    """The ascending frame ranges in which a sound source is audible and masked. None means all."""


@dataclass(frozen=True, eq=False)
class Choice:
    """A candidate object for a prompt, shown on its best frame. It is also a valid prompt."""

    query: Query
    chosen: bool
    """Whether it matches the prompt. False for every candidate if the target is not found."""
    text: str | None = None
    heard: tuple[Heard, ...] = field(default=(), repr=False)
    """`text` and `heard` are the prompt's sentence and sound events. Its track inherits them."""

    @property
    def score(self) -> float:
        return self.query.score

    @property
    def label(self) -> str | None:
        return self.query.label

    @property
    def frame(self) -> int:
        return self.query.anchors[0].frame

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The (H, W) boolean mask on `frame`, at the video size."""
        return self.query.anchors[0].mask.binary()


def group_into_ranges(frame_indices: Iterable[int]) -> tuple[range, ...]:
    """Group consecutive indices into ascending ranges."""
    groups = groupby(enumerate(sorted(frame_indices)), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in group] for _, group in groups)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def is_in_ranges(frame_index: int, ranges: Sequence[range] | None) -> bool:
    """Whether one of the ascending `ranges` contains `frame_index`. None contains every frame."""
    if not ranges:
        return ranges is None
    return frame_index in ranges[bisect_right(ranges, frame_index, key=lambda run: run.start) - 1]
