"""Hand-crafted geometry, motion and similarity features: the scene input of a learned fusion.

Appearance enters only as similarities to the prompt, so the vocabulary stays as open as the
backbone's. Shapes follow `refseg.plugins.contracts`. The constants in the formulas scale each
feature to about unit range; trained weights depend on them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from refseg.plugins import NOUN, ObjectTokens
from refseg_fusion.similarity import compute_name_similarity

OBSERVATION_FEATURE_COUNT = 28
TRACKLET_FEATURE_COUNT = 5
PAIR_FEATURE_COUNT = 19
RANK_ATTRIBUTE_COUNT = 14
"""R: the attributes that objects are ranked by, such as x, y, size, speed and entry time."""

_MOTION_NOISE = 0.02, 0.02, 0.08, 0.01  # For each channel of `ObjectTokens.motion`.
_OVERLAP_TOLERANCE_SECONDS = 0.25


class ObjectFeatures(NamedTuple):
    observations: Tensor
    """(B, N, T, `OBSERVATION_FEATURE_COUNT`)."""
    weights: Tensor
    """(B, N, T): weights that average over an object's observations; zero on padding."""
    track_positions: Tensor
    """(B, N, T): from -1 at an object's first observation to 1 at its last."""
    scene_times: Tensor
    """(B, N, T): from 0 at the scene's first observation to 1 at its last."""
    tracklets: Tensor
    """(B, N, `TRACKLET_FEATURE_COUNT`): length, entry and exit times, and size trend."""
    pairs: Tensor
    """(B, N, N, `PAIR_FEATURE_COUNT`): the second object relative to the first."""
    margins: Tensor
    """(B, N, N, R): the second object's value of each rank attribute, minus the first's."""
    comparison_weights: Tensor
    """(B, N, N, R): the weight of each margin; near zero for objects that never co-occur."""


def compute_object_features(objects: ObjectTokens, embeddings: Tensor) -> ObjectFeatures:
    """`embeddings` is the (B, 4, A) result of `refseg.plugins.meanings`."""
    valid = objects.valid
    counts = valid.sum(dim=-1, keepdim=True)
    weights = valid / counts.clamp(min=1)
    indices = torch.arange(valid.shape[-1], device=valid.device)
    track_positions = (2 * indices - counts + 1) / (counts - 1).clamp(min=1) * valid

    x1, y1, x2, y2 = objects.boxes.unbind(dim=-1)
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1 + 1e-3, y2 - y1 + 1e-3
    log_area = objects.areas.clamp(min=1e-6).log()
    channels = zip(objects.motion.unbind(dim=-1), _MOTION_NOISE, strict=True)
    motion = torch.stack([channel / noise for channel, noise in channels], dim=-1)
    speed = motion[..., :2].norm(dim=-1).asinh()
    velocity_x, velocity_y, scale_rate, deformation = motion.asinh().unbind(dim=-1)
    # Scaled cosine similarities to the sentence, its head phrase and its noun.
    sentence, head, noun, _ = 20 * torch.einsum("bnta,bka->kbnt", objects.appearance, embeddings)
    has_label = objects.confidence > 0
    observation_features = [
        *(sentence, head, noun, 2 * (head - noun), 2 * (sentence - head)),
        compute_name_similarity(objects.names, embeddings[:, NOUN]).clamp(min=-1) * has_label,
        20 * torch.linalg.vecdot(objects.appearance, objects.names),
        *(has_label, objects.confidence, objects.confidence**16, 4 * objects.quality - 3),
        *(4 * coordinate - 2 for coordinate in (x1, y1, x2, y2, x, y)),
        *(2 * width, 2 * height, log_area / 2 + 2, objects.areas / (width * height)),
        (width / height).log(),
        *(
            velocity_x / 2,
            velocity_y / 2,
            scale_rate / 2,
            deformation / 2,
            speed / 2,
            track_positions,
        ),
    ]

    entry_times = objects.times[..., 0]
    exit_times = objects.times.masked_fill(~valid, 0).amax(dim=-1)
    scene_start = entry_times.masked_fill(~valid[..., 0], torch.inf).amin(dim=1, keepdim=True)
    scene_end = exit_times.amax(dim=1, keepdim=True)
    # These saturate, so that minutes of video stay in the range of the seconds-long training clips.
    tracklet_features = [
        (counts[..., 0] / 3).tanh(),
        counts[..., 0].clamp(max=6) / counts.amax(dim=1).clamp(max=6),
        ((entry_times - scene_start) / 2).tanh(),
        ((scene_end - exit_times) / 2).tanh(),
        size_trend := (4 * (log_area * track_positions * weights).sum(dim=-1)).tanh(),
    ]

    # Each rank attribute is in units of its just-noticeable difference.
    attributes = [x / 0.03, y / 0.03, y2 / 0.03, log_area / 0.15, height.log() / 0.08]
    attributes += [
        value / 0.3 for value in (speed, deformation, velocity_x, velocity_y, scale_rate)
    ]
    attributes.append(head / 0.15)
    attributes += [
        value[..., None].expand_as(x)
        for value in (size_trend / 0.2, entry_times / 0.3, exit_times / 0.3)
    ]
    scene_duration = scene_end - scene_start + 1e-3
    return ObjectFeatures(
        torch.stack(observation_features, dim=-1) * valid[..., None],
        weights,
        track_positions,
        (objects.times - scene_start[..., None]) / scene_duration[..., None] * valid,
        torch.stack(tracklet_features, dim=-1) * valid[..., :1],
        *_compare_pairs(objects, weights, torch.stack(attributes, dim=-1), entry_times, exit_times),
    )


def _compare_pairs(
    objects: ObjectTokens,
    weights: Tensor,
    attributes: Tensor,
    entry_times: Tensor,
    exit_times: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `pairs`, `margins` and `comparison_weights` of `ObjectFeatures`.

    Two objects are compared over the interval in which both are visible, since the camera may move.
    """
    times = objects.times[:, :, None]
    in_interval = (times > entry_times[:, None, :, None] - _OVERLAP_TOLERANCE_SECONDS) & (
        times < exit_times[:, None, :, None] + _OVERLAP_TOLERANCE_SECONDS
    )
    pair_weights = weights[:, :, None] * (in_interval + 1e-3)
    cooccurrence = pair_weights.sum(dim=-1, keepdim=True)
    values = torch.cat([objects.boxes, attributes], dim=-1)
    first = pair_weights / cooccurrence.clamp(min=1e-9) @ values
    second = first.transpose(1, 2)
    margins = (second - first)[..., 4:]

    def compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        return (bottom_right - top_left).clamp(min=0).prod(dim=-1, keepdim=True)

    intersection = compute_area(
        first[..., :2].maximum(second[..., :2]), first[..., 2:4].minimum(second[..., 2:4])
    )
    coverage = intersection / (compute_area(first[..., :2], first[..., 2:4]) + 1e-6)
    distance = margins[..., :2].norm(dim=-1, keepdim=True)
    pairs = [
        margins.asinh() / 2,
        coverage,
        coverage.transpose(1, 2),
        distance.log1p() / 2,
        cooccurrence,
        coverage * coverage.transpose(1, 2),
    ]

    object_valid = objects.valid[..., 0]
    diagonal = torch.eye(object_valid.shape[1], dtype=torch.bool, device=margins.device)
    pair_valid = object_valid[:, None] & ~diagonal
    comparison_weights = (2 * cooccurrence).clamp(max=1).repeat(1, 1, 1, RANK_ATTRIBUTE_COUNT)
    comparison_weights[..., -2:] = 1  # Entry and exit times also order objects that never co-occur.
    return torch.cat(pairs, dim=-1), margins, comparison_weights * pair_valid[..., None]
