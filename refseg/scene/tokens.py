"""Converts tracklets to the fusion's `ObjectTokens`, in chunks of bounded size."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from refseg.plugins import ObjectTokens
from refseg.scene.scene import Observation, Scene, Tracklet
from refseg.structures.geometry import Region
from refseg.structures.masks import SoftMask

MAX_TRACKLET_COUNT = 256  # Per chunk: N in `ObjectTokens`.
MAX_OBSERVATION_COUNT = 16  # Per tracklet: T in `ObjectTokens`.
_SAMPLES_PER_PATCH_SIDE = 8


def iter_token_chunks(
    scene: Scene, device: torch.device
) -> Iterator[tuple[list[Tracklet], ObjectTokens]]:
    """Yield chunks of tracklets in order of first frame, each with its tokens (B = 1)."""
    for start in range(0, len(scene.tracklets), MAX_TRACKLET_COUNT):
        tracklets = list(scene.tracklets[start : start + MAX_TRACKLET_COUNT])
        yield tracklets, build_object_tokens(tracklets, scene, device)


def sample_observations(tracklet: Tracklet) -> list[Observation]:
    """Return the evenly spaced observations that become the tracklet's tokens."""
    return [tracklet.observations[index] for index in _sample_indices(len(tracklet.observations))]


def list_token_keyframes(tracklets: Sequence[Tracklet]) -> list[int]:
    """The sorted frame indices of the tracklets' tokens: the axis F of `ObjectTokens`."""
    indices = (tracklet.frame_indices for tracklet in tracklets)
    return sorted({frames[index] for frames in indices for index in _sample_indices(len(frames))})


def get_token_observation(tracklet: Tracklet, token_index: int) -> Observation:
    return tracklet.observations[_sample_indices(len(tracklet.observations))[token_index]]


def _sample_indices(length: int) -> list[int]:
    sample_count = min(length, MAX_OBSERVATION_COUNT)
    return [round(index) for index in np.linspace(0, length - 1, sample_count)]


def build_object_tokens(
    tracklets: Sequence[Tracklet], scene: Scene, device: torch.device
) -> ObjectTokens:
    observations = list(map(sample_observations, tracklets))
    grid_side = len(scene.patches[0]) if scene.patches else 0
    sequences = [
        [_extract_features(item, scene, grid_side) for item in items] for items in observations
    ]

    def collate_field(name: str) -> torch.Tensor:
        values = [np.array([row[name] for row in sequence], np.float32) for sequence in sequences]
        return pad_sequence(list(map(torch.from_numpy, values)), batch_first=True)[None].to(device)

    fields = {name: collate_field(name) for name in sequences[0][0]}
    if scene.patches:
        frame_indices = list_token_keyframes(tracklets)
        positions = [
            torch.tensor([bisect_left(frame_indices, item.frame_index) for item in items])
            for items in observations
        ]
        grids = np.stack(
            [scene.patches[bisect_left(scene.keyframe_indices, index)] for index in frame_indices]
        )
        fields["patches"] = torch.from_numpy(grids)[None].to(device).float()
        fields["keyframes"] = pad_sequence(positions, batch_first=True)[None].to(device)
    return ObjectTokens(valid=fields["areas"] > 0, **fields)


def compute_coverage(mask: SoftMask, grid_side: int) -> NDArray[Any]:
    """(`grid_side`, `grid_side`): the fraction of each cell of the frame that `mask` covers."""
    side = grid_side * _SAMPLES_PER_PATCH_SIDE
    foreground = mask.resample_logits(Region.from_size(mask.size), (side, side)) > 0
    if mask.bounds and not foreground.any():  # A tiny mask can lie between the samples.
        x, y = np.multiply(mask.bounds.center, side) // mask.size[::-1]
        foreground[min(int(y), side - 1), min(int(x), side - 1)] = True
    shape = grid_side, grid_side
    return cv2.resize(foreground.astype(np.float32), shape, interpolation=cv2.INTER_AREA)


def _extract_features(observation: Observation, scene: Scene, grid_side: int) -> dict[str, Any]:
    """One observation's values, by field of `ObjectTokens`."""
    proposal, label = observation.proposal, observation.proposal.label
    height, width = proposal.mask.size
    assert proposal.mask.bounds is not None
    dense_features: dict[str, Any] = {}
    if grid_side:
        coverage = compute_coverage(proposal.mask, grid_side)
        dense_features = {"coverage": coverage, "context": observation.context}
    return dense_features | {
        "appearance": observation.appearance,
        "names": scene.label_embeddings[label] if label else 0 * observation.appearance,
        "confidence": proposal.confidence,
        "quality": proposal.quality,
        "boxes": np.divide(proposal.mask.bounds, (width, height, width, height)),
        "areas": proposal.mask.area / (width * height),
        "motion": observation.motion,
        "times": observation.time,
    }
