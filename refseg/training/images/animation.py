"""Turns the proposals of still images into tracklets, with a pool of synthetic trajectories."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from refseg.training.examples import Rng, choose_item
from refseg.training.images.rows import MOTION_CONCEPTS
from refseg.training.synthetic.concepts import BACKGROUND_BEHAVIORS, BEHAVIORS
from refseg.training.synthetic.motion_synthesis import (
    sample_motion_noise,
    sample_speed,
    sample_visibility,
    synthesize_motion,
)
from refseg.training.synthetic.scene_synthesis import add_motion_noise

_CLIPS_PER_CONCEPT, _KEYFRAME_COUNT = 400, 6
_ROLE_COUNT, _INSTANCE_ROLE_COUNT = 18, 6
"""Role 0 matches the concept, the other instance roles do not, and the rest are background."""
_UNIT_BOX_SIDE = 0.02
_STILL_IMAGE_PROBABILITY = 0.8  # For a clip with one keyframe and no motion concept.


class Tracks(NamedTuple):
    """(B, N, T, ...) values as in `ObjectTokens`."""

    valid: Tensor
    boxes: Tensor
    areas: Tensor
    motion: Tensor
    times: Tensor


class Animator:
    def __init__(self, device: torch.device) -> None:
        rng = np.random.default_rng(0)
        clips = [[_create_clip(rng, c) for _ in range(_CLIPS_PER_CONCEPT)] for c in MOTION_CONCEPTS]
        self._clips = torch.stack([torch.stack(row) for row in clips]).to(device)

    def animate_slots(
        self,
        concepts: Tensor,
        targets: Tensor,
        same_class: Tensor,
        parents: Tensor,
        is_persistent: Tensor,
        boxes: Tensor,
        areas: Tensor,
    ) -> Tracks:
        """`concepts` is (B,), `boxes` is (B, N, 4), and the others are (B, N)."""
        slots = torch.arange(targets.shape[1], device=targets.device)
        background = _INSTANCE_ROLE_COUNT + 1 + slots % (_ROLE_COUNT - _INSTANCE_ROLE_COUNT - 1)
        roles = torch.where(same_class, 1 + slots % (_INSTANCE_ROLE_COUNT - 1), background)
        roles = roles.masked_fill(targets & (concepts > 0)[:, None], 0).gather(1, parents)
        variants = torch.randint_like(concepts, _CLIPS_PER_CONCEPT)
        values = self._clips[concepts[:, None], variants[:, None], roles]

        # Other proposals, like most from point prompts, recur on only some keyframes.
        scores = (torch.rand_like(values[..., 0]) + 1e-3) * values[..., 0]
        thresholds = (torch.rand_like(areas) * ~is_persistent)[..., None]
        observed = (scores > thresholds) | (scores == scores.amax(dim=2, keepdim=True))
        valid, order = observed.byte().sort(dim=2, descending=True, stable=True)
        values = values.take_along_dim(order[..., None], dim=2)
        _, shifts, scales, motion, times = values.split([1, 2, 1, 4, 1], dim=-1)
        centers = (boxes[..., :2] + boxes[..., 2:])[:, :, None] / 2 + shifts
        half_sizes = (boxes[..., 2:] - boxes[..., :2])[:, :, None] / 2 * scales
        centers = centers.clamp(0.01, 0.99)
        moved = torch.cat([centers - half_sizes, centers + half_sizes], dim=-1).clamp(0, 1)
        fill_fractions = areas / (boxes[..., 2:] - boxes[..., :2]).prod(dim=-1)
        moved_areas = fill_fractions[..., None] * (moved[..., 2:] - moved[..., :2]).prod(dim=-1)
        return Tracks(valid.bool(), moved, moved_areas, motion, times[..., 0])


def _create_clip(rng: Rng, concept: str) -> Tensor:
    """(roles, T, 9): whether a role is observed, its x and y shift, scale, motion and time."""
    behaviors = [choose_item(rng, BACKGROUND_BEHAVIORS) for _ in range(_ROLE_COUNT)]
    if concept:
        for role in range(_INSTANCE_ROLE_COUNT):
            behaviors[role] = choose_item(rng, BEHAVIORS[concept][role > 0])
    # Without a concept, the instances stay comparable by position, as for "left".
    visible = sample_visibility(rng, concept or "left", _ROLE_COUNT, _INSTANCE_ROLE_COUNT)
    keyframe_count = visible.shape[1]
    is_still = keyframe_count == 1 and not concept and rng.random() < _STILL_IMAGE_PROBABILITY
    speed = sample_speed(rng) * (not is_still)
    unit_boxes = np.tile(0.5 + _UNIT_BOX_SIDE / 2 * np.array([-1, -1, 1, 1]), (_ROLE_COUNT, 1))
    _, boxes, motion, observed = synthesize_motion(
        rng, np.arange(_ROLE_COUNT), unit_boxes, behaviors, speed, visible
    )
    times = (np.arange(keyframe_count) + 0.5) * rng.uniform(0.6, 1) * (not is_still)
    channels = [
        observed[..., None],
        (boxes[..., :2] + boxes[..., 2:]) / 2 - 0.5,
        (boxes[..., 2:3] - boxes[..., :1]) / _UNIT_BOX_SIDE,
        add_motion_noise(rng, motion, sample_motion_noise(rng, speed)),
        np.broadcast_to(times, observed.shape)[..., None],
    ]
    clip = torch.from_numpy(np.concatenate(channels, axis=-1)).float()
    return F.pad(clip, (0, 0, 0, _KEYFRAME_COUNT - keyframe_count))
