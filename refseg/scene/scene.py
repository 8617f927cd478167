"""The scene's data types: mask proposals, observations and tracklets."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from refseg.ops.color_histogram import ColorHistogram
from refseg.plugins import SimilarityThresholds
from refseg.scene.motion import Motion
from refseg.structures.masks import SoftMask

Shots = dict[range, list[int]]
"""Maps each shot's frame range to its keyframe indices."""


@dataclass(frozen=True, eq=False)
class MaskProposal:
    """A mask that may be an object."""

    mask: SoftMask
    quality: float
    """The mask decoder's predicted IoU."""
    label: str | None = None
    confidence: float = 0.0
    """The detector's confidence in `label`; 0 for a proposal from a point prompt."""


@dataclass(frozen=True, eq=False)
class Observation:
    """A proposal on one keyframe, with its features."""

    proposal: MaskProposal
    frame_index: int
    time: float
    """Seconds from the first frame."""
    appearance: NDArray[np.float32]
    """(A,): the backbone's unit-norm embedding."""
    color_histogram: ColorHistogram
    motion: Motion
    context: NDArray[np.float32] | None = None
    """(A,), with a `DenseBackbone`: the unit-norm embedding of the patches under the mask."""


@dataclass(frozen=True, eq=False)
class Tracklet:
    """One object's observations on the keyframes of one shot."""

    shot: range
    observations: Sequence[Observation]
    """In temporal order. They may be spooled to disk, so two reads can give distinct instances."""

    @cached_property
    def frame_indices(self) -> list[int]:
        return [observation.frame_index for observation in self.observations]

    @cached_property
    def label(self) -> str | None:
        """The most frequent detector label, or None if most observations have none."""
        return mode(observation.proposal.label for observation in self.observations)

    def get_observation(self, frame_index: int) -> Observation | None:
        index = bisect_left(self.frame_indices, frame_index)
        is_observed = self.frame_indices[index : index + 1] == [frame_index]
        return self.observations[index] if is_observed else None


@dataclass(frozen=True, eq=False)
class Scene:
    """A video's tracklets. It holds no reference to the video, a device or a model."""

    shots: Shots
    tracklets: tuple[Tracklet, ...]
    label_embeddings: dict[str, NDArray[np.float32]]
    """The (A,) embedding of each detector label that occurs."""
    thresholds: SimilarityThresholds
    """Those of the backbone that computed the embeddings."""
    patches: Sequence[NDArray[np.float16]] = ()
    """With a `DenseBackbone`: the (G, G, C) patch tokens of each of `keyframe_indices`."""

    @cached_property
    def keyframe_indices(self) -> list[int]:
        return [index for indices in self.shots.values() for index in indices]

    def get_proposals(self, frame_index: int) -> list[MaskProposal]:
        observations = (tracklet.get_observation(frame_index) for tracklet in self.tracklets)
        return [observation.proposal for observation in observations if observation]

    def merge_with(self, other: "Scene") -> "Scene":
        """Add the tracklets of another scene of the same video, and sort by first frame."""
        tracklets = sorted(
            self.tracklets + other.tracklets, key=lambda tracklet: tracklet.frame_indices[0]
        )
        label_embeddings = self.label_embeddings | other.label_embeddings
        return replace(self, tracklets=tuple(tracklets), label_embeddings=label_embeddings)
