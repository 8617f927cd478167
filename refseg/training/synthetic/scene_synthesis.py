"""Adds the scene pipeline's errors to true boxes: parts, clutter, label noise, fragmentation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refseg.scene.proposals import MAX_PROPOSAL_COUNT
from refseg.training.examples import Arrays, BoolArray, IndexArray, Rng, choose_item
from refseg.training.synthetic.appearance_bank import AppearanceBank
from refseg.training.synthetic.concepts import Boxes


@dataclass(frozen=True)
class SceneNoiseConfig:
    """The simulated errors of detection and association."""

    missing_label_probability: float = 0.1
    """The target's whole class has no detector label. With `wrong_label_probability`, this imitates
    classes that the detector lacks, such as a camel or a trumpet, and keeps the vocabulary open."""
    wrong_label_probability: float = 0.1
    wrong_label_logit_scale: float = 25
    """Multiplies the label similarities from which the wrong label is sampled."""
    max_appearance_drift: float = 0.3
    """The scale of the change in appearance embedding between keyframes."""
    fragmentation_probability: float = 0.12
    """A track is split into two tracklets."""
    box_jitter: float = 0.02
    """The standard deviation of a box coordinate, as a fraction of the box's side."""
    min_box_side: float = 0.004
    """As a fraction of the frame."""


_NOISE = SceneNoiseConfig()


class SyntheticScene(NamedTuple):
    """M ground-truth objects over T keyframes."""

    bank_rows: IndexArray
    """(M,): the `AppearanceBank` row that supplies each object's features."""
    boxes: Boxes
    """(M, T, 4)."""
    motion: NDArray[Any]
    """(M, T, 4): as in `ObjectTokens.motion`."""
    observed: BoolArray
    """(M, T): true at least once per object."""


def synthesize_tokens(
    bank: AppearanceBank,
    rng: Rng,
    scene: SyntheticScene,
    same_class: BoolArray,
    motion_noise: float = 0.0,
) -> tuple[Arrays, IndexArray]:
    """The `ObjectTokens` arrays of N tracklets, and each one's (N,) index in `scene`.

    The index is -1 for a part or clutter. The objects in the (M,) mask `same_class` share one label
    error. `motion_noise` is the scale of the noise added to the motion features.
    """
    unmatched = _sample_unmatched_proposals(bank, rng, scene)
    tracks = SyntheticScene(*map(np.concatenate, zip(scene, unmatched, strict=True)))
    object_indices = np.r_[: len(scene.bank_rows), [-1] * len(unmatched.bank_rows)].astype(int)
    tracks, object_indices = _fragment_tracks(rng, tracks, object_indices)
    bank_rows, boxes, motion, observed = tracks
    tracklet_count, keyframe_count = observed.shape

    names, confidence = (bank.columns[name][bank_rows] for name in ("names", "confidence"))
    mislabeled, uniform = np.append(same_class, False)[object_indices], rng.random()
    error_probability = _NOISE.missing_label_probability + _NOISE.wrong_label_probability
    if uniform < _NOISE.missing_label_probability:
        names[mislabeled] = confidence[mislabeled] = 0
    elif uniform < error_probability and mislabeled.any():
        labels = bank.label_embeddings
        logits = _NOISE.wrong_label_logit_scale * labels @ names[mislabeled][0]
        # The runner-up, since the best match is usually the correct label.
        names[mislabeled] = labels[(logits + rng.gumbel(size=len(labels))).argsort()[-2:][0]]
        confidence[mislabeled] = rng.uniform(0.3, 1, np.count_nonzero(mislabeled)) ** 0.5

    embeddings = bank.columns["appearance"]
    appearance = embeddings[bank_rows][:, None]
    if keyframe_count > 1:
        others = embeddings[rng.integers(len(embeddings), size=tracklet_count + keyframe_count)]
        drift = others[:tracklet_count, None] - others[None, tracklet_count:]
        appearance = appearance + np.float32(_NOISE.max_appearance_drift * rng.random()) * drift
        appearance /= np.sqrt(np.einsum("nta,nta->nt", appearance, appearance))[..., None]

    jitter = _compute_box_scales(boxes) * rng.normal(0, _NOISE.box_jitter, boxes.shape)
    boxes = (boxes + jitter).clip(0, 1)
    boxes[..., 2:] = np.maximum(boxes[..., 2:], boxes[..., :2] + _NOISE.min_box_side)
    motion = add_motion_noise(rng, motion, motion_noise)

    # Along T, observations come first and padding is zero.
    rows, order = np.arange(tracklet_count)[:, None], np.argsort(~observed, axis=1, kind="stable")
    valid = observed[rows, order]
    columns = {
        "appearance": appearance[rows, order],
        "names": names[:, None],
        "confidence": confidence[:, None],
        "quality": bank.columns["quality"][bank_rows, None],
        "boxes": boxes[rows, order],
        "areas": (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)[rows, order]
        * bank.columns["fill_fractions"][bank_rows, None],
        "motion": motion[rows, order],
        "times": (order + 0.5) * rng.uniform(0.6, 1),
    }
    masked = {n: v * (valid if v.ndim == 2 else valid[..., None]) for n, v in columns.items()}
    return {"valid": valid, **masked}, object_indices


def add_motion_noise(rng: Rng, motion: NDArray[Any], scale: float) -> NDArray[Any]:
    """Add the heavy-tailed error of optical flow to (..., 4) `motion`."""
    noisy: NDArray[Any] = motion + scale * rng.standard_t(3, motion.shape) * (1, 1, 4, 0.7)
    noisy[..., 3] = abs(noisy[..., 3])
    return noisy


def _sample_unmatched_proposals(
    bank: AppearanceBank, rng: Rng, scene: SyntheticScene
) -> SyntheticScene:
    """The objects' parts, which move with them, and the clutter of two random images."""
    keyframe_count = scene.observed.shape[1]
    pairs = [
        (parent, part_row)
        for parent, row in enumerate(scene.bank_rows.tolist())
        for part_row in bank.part_rows.get(row, ())
    ]
    pairs += [(-1, row) for _ in range(2) for row in choose_item(rng, bank.clutter_rows).tolist()]
    max_count = min(MAX_PROPOSAL_COUNT - len(scene.bank_rows), int(rng.integers(6, 16)))
    selected = rng.permutation(len(pairs))[:max_count]
    parents, bank_rows = np.array(pairs, int).reshape(-1, 2)[selected].T

    # The parent of clutter (index -1) is the whole frame, which is static and always observed.
    frame_box = np.array([[0.0, 0, 1, 1]])
    source_boxes = np.r_[bank.columns["boxes"][scene.bank_rows], frame_box][parents]
    parent_boxes = np.r_[scene.boxes, frame_box[None].repeat(keyframe_count, axis=1)][parents]
    offsets = bank.columns["boxes"][bank_rows] - np.tile(source_boxes[:, :2], 2)
    relative_boxes = (offsets / _compute_box_scales(source_boxes))[:, None]
    boxes = np.tile(parent_boxes[..., :2], 2) + relative_boxes * _compute_box_scales(parent_boxes)
    parent_motion = np.r_[scene.motion, np.zeros((1, keyframe_count, 4))][parents]
    motion = parent_motion * rng.random((len(parents), 1, 1))
    observed = np.r_[scene.observed, np.ones((1, keyframe_count), bool)][parents]
    scores = rng.random(observed.shape) * observed
    miss_probabilities = rng.random((len(parents), 1))
    observed = (scores > miss_probabilities) | (scores == scores.max(axis=1, keepdims=True))
    return SyntheticScene(bank_rows, boxes, motion, observed)


def _fragment_tracks(
    rng: Rng, tracks: SyntheticScene, object_indices: IndexArray
) -> tuple[SyntheticScene, IndexArray]:
    """Split random tracks into two tracklets, as association does when an object turns around."""
    track_count, observed = len(object_indices), tracks.observed
    after_split = np.arange(observed.shape[1]) >= rng.integers(1, 6, (track_count, 1))
    is_split = rng.random(track_count) < _NOISE.fragmentation_probability
    is_split &= (observed & after_split).any(axis=1) & (observed & ~after_split).any(axis=1)
    rows = np.r_[:track_count, np.flatnonzero(is_split)]
    observed = np.r_[
        observed & ~(after_split & is_split[:, None]), (observed & after_split)[is_split]
    ]
    tracklets = SyntheticScene(*(column[rows] for column in tracks))._replace(observed=observed)
    return tracklets, object_indices[rows]


def _compute_box_scales(boxes: Boxes) -> Boxes:
    """(..., 4): width, height, width, height."""
    return np.tile(boxes[..., 2:] - boxes[..., :2], 2)
