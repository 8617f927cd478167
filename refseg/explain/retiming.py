"""Temporal ablation: runs a fusion on object tokens that are frozen or reversed in time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from refseg.plugins import Fusion, ObjectTokens, PromptTokens, Verdict

_OBSERVATION_FIELDS = (
    "appearance", "names", "confidence", "quality", "boxes", "areas", "motion", "times",
    "keyframes", "coverage", "context",
)  # fmt: skip


class RetimedFusion(Fusion):
    """Applies `transform` to the object tokens before `fusion`."""

    def __init__(self, fusion: Fusion, transform: Callable[[ObjectTokens], ObjectTokens]) -> None:
        super().__init__(fusion.runtime)
        self.fusion, self.transform = fusion, transform

    def forward(self, objects: ObjectTokens, prompts: Sequence[PromptTokens]) -> Verdict:
        retimed, original = (
            self.fusion.forward(tokens, prompts) for tokens in (self.transform(objects), objects)
        )
        # The per-observation logits index the scene, so they must keep its temporal order.
        return replace(retimed, sightings=original.sightings)


def freeze_time(objects: ObjectTokens) -> ObjectTokens:
    """Repeat each tracklet's middle observation, with zero motion and synchrony."""
    middle_indices = (_count_observations(objects) // 2).expand_as(objects.valid)
    frozen = _gather_observations(objects, middle_indices)
    synchrony = None if objects.synchrony is None else 0 * objects.synchrony
    return replace(frozen, times=objects.times, motion=0 * objects.motion, synchrony=synchrony)


def reverse_time(objects: ObjectTokens) -> ObjectTokens:
    """Reverse each tracklet's observations, their times and the direction of their motion."""
    steps = torch.arange(objects.valid.shape[-1], device=objects.valid.device)
    flipped = _gather_observations(objects, (_count_observations(objects) - 1 - steps).clamp(min=0))
    start, end = objects.times[objects.valid].aminmax()
    motion = flipped.motion * flipped.motion.new_tensor([-1, -1, -1, 1])  # Deformation is unsigned.
    return replace(flipped, times=(start + end - flipped.times) * objects.valid, motion=motion)


def _count_observations(objects: ObjectTokens) -> Tensor:
    return objects.valid.sum(dim=-1, keepdim=True)


def _gather_observations(objects: ObjectTokens, indices: Tensor) -> ObjectTokens:
    """Replace observation t of each tracklet with its observation `indices[..., t]`."""

    def gather_field(name: str) -> Tensor:
        values: Tensor = getattr(objects, name)
        shape = *indices.shape, *[1] * (values.ndim - 3)
        return values.take_along_dim(indices.reshape(shape), dim=2) * objects.valid.reshape(shape)

    names = objects.tensors().keys() & _OBSERVATION_FIELDS
    return replace(objects, **{name: gather_field(name) for name in names})
