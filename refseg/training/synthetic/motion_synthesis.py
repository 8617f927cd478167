"""Synthesizes trajectories and motion features for static boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refseg.training.examples import BoolArray, IndexArray, Rng
from refseg.training.synthetic.concepts import BEHAVIORS, RELATIONS, SPATIAL_RANKS, Boxes
from refseg.training.synthetic.scene_synthesis import SyntheticScene

_EVENTS = {"stops", "starts", "left_then_right", "right_then_left", "first", "last", "leaves"}
# Each behavior's x velocity, y velocity, scale rate and deformation, in units of `speed`.
_BEHAVIOR_RATES = {
    "still": (0, 0, 0, 0),
    "deforming": (0, 0, 0, 0.7),
    "slow": (0.3, 0, 0, 0),
    "left": (-1, 0, 0, 0),
    "right": (1, 0, 0, 0),
    "up": (0, -1, 0, 0),
    "down": (0, 1, 0, 0),
    "coming": (0, 0.2, 1.5, 0),
    "going": (0, -0.2, -1.5, 0),
}


@dataclass(frozen=True)
class MotionConfig:
    """The limits of synthetic motion. Lengths are fractions of the frame."""

    speed_range: tuple[float, float] = (0.02, 0.7)
    """The log-uniform range of a scene's speed."""
    noise_range: tuple[float, float] = (0.0005, 0.04)
    """The log-uniform range of the noise in its motion features."""
    min_dominant_rate: float = 0.25
    """A behavior's rates above this are kept, and its other rates are randomized."""
    max_displacement: float = 0.12
    """How far an object moves from its mean position in the frame, apart from camera pan."""
    miss_probability: float = 0.08
    """A visible object is not detected on a keyframe."""
    always_visible_probability: float = 0.75
    """An object is visible on every keyframe."""


_CONFIG = MotionConfig()


def synthesize_motion(
    rng: Rng,
    bank_rows: IndexArray,
    boxes: Boxes,
    behaviors: Sequence[str],
    speed: float,
    visible: BoolArray,
) -> SyntheticScene:
    """Animate (M, 4) `boxes`. Each is observed where (M, T) `visible`, except for random misses."""
    object_count, keyframe_count = visible.shape
    timeline = [
        [_BEHAVIOR_RATES[steps[len(steps) * t // keyframe_count]] for t in range(keyframe_count)]
        for steps in map(str.split, behaviors)
    ]
    rates, signs = np.array(timeline, float), np.asarray(rng.choice([-1, 1], object_count))
    is_slow = np.equal(behaviors, "slow")
    rates[is_slow, :, 0] *= signs[is_slow, None]

    # Real motion has off-axis components: an approaching car also crosses the frame.
    is_dominant = abs(rates) > _CONFIG.min_dominant_rate
    magnitude = abs(rates).max(axis=-1, keepdims=True)
    per_object = object_count, 1, 1
    off_axis = rng.normal(size=(object_count, 1, 4)) * (0.8, 0.4, 0.8, 0) * rng.random(per_object)
    motion = np.where(is_dominant, rates, rates + off_axis * magnitude)
    motion[..., 3:] += magnitude * rng.uniform(0.05, 0.6, per_object)
    speeds = speed * rng.lognormal(0, 0.2, per_object)
    motion *= speeds * rng.lognormal(0, 0.25, motion.shape)
    # An approaching or receding object changes scale measurably, whatever the scene's speed.
    scale_rates = np.sign(rates[..., 2]) * sample_log_uniform(rng, 0.1, 0.9)
    motion[..., 2] = np.where(is_dominant[..., 2], scale_rates, motion[..., 2])

    displacement = motion.cumsum(axis=1) - motion / 2
    displacement -= displacement.mean(axis=1, keepdims=True)
    # The camera follows a moving object, which bounds its displacement, and may also pan.
    is_video, limit = keyframe_count > 1, _CONFIG.max_displacement
    pan = np.linspace(-1, 1, keyframe_count)[:, None] * rng.normal(0, (0.08, 0.02))
    pan = pan * rng.integers(2)
    shift = limit * np.tanh(displacement[..., :2] / limit) * rng.random() + pan * is_video
    centers = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2 + shift
    jitter = rng.normal(0, 0.08, (object_count, keyframe_count, 1)) * (magnitude > 0) * is_video
    scales = np.exp(np.tanh(displacement[..., 2:3]) + jitter)
    half_sizes = (boxes[:, None, 2:] - boxes[:, None, :2]) / 2 * scales
    centers = centers.clip(0.01, 0.99)
    moved_boxes = np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1).clip(0, 1)

    # Deformation, such as that of limbs, adds noise to each keyframe's optical flow.
    flow_noise = motion[..., 3:] * rng.random() * (0.5, 2, 8, 0)
    motion += flow_noise * rng.normal(size=motion.shape)

    scores = rng.random(visible.shape) * visible
    observed = (scores > _CONFIG.miss_probability) | (scores == scores.max(axis=1, keepdims=True))
    return SyntheticScene(bank_rows, moved_boxes, motion, observed)


def sample_log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_speed(rng: Rng) -> float:
    return sample_log_uniform(rng, *_CONFIG.speed_range)


def sample_motion_noise(rng: Rng, speed: float) -> float:
    """The scale of the noise in motion features, capped so that the dominant motion exceeds it."""
    return min(sample_log_uniform(rng, *_CONFIG.noise_range), speed / 4)


def sample_visibility(rng: Rng, concept: str, object_count: int, instance_count: int) -> BoolArray:
    """(M, T): the keyframes on which each object is visible. Object 0 is the target of an event."""
    keyframe_counts = [1, 2, 2, 3, 4, 6] if concept in BEHAVIORS else [1, 1, 1, 2, 3, 6]
    keyframe_count = int(rng.choice([3, 4, 6] if concept in _EVENTS else keyframe_counts))
    starts, ends = np.sort(rng.integers(keyframe_count, size=(2, object_count)), axis=0)
    always_visible = rng.random(object_count) < _CONFIG.always_visible_probability
    if concept in SPATIAL_RANKS or concept in RELATIONS or concept in _EVENTS:
        compared = slice(instance_count + 1)  # The target's class and a landmark.
        always_visible[compared] = always_visible[0] or concept in _EVENTS
        starts[compared], ends[compared] = starts[0], ends[0]
    starts[always_visible], ends[always_visible] = 0, keyframe_count - 1
    event_index = rng.integers(1, max(keyframe_count, 2))
    distractors, distractor_count = slice(1, instance_count), instance_count - 1
    if concept == "first":
        starts[0] = rng.integers(event_index)
        starts[distractors] = rng.integers(event_index, keyframe_count, distractor_count)
        ends[0] = rng.integers(starts[0], keyframe_count)
    elif concept == "last":
        starts[0] = event_index
        starts[distractors] = rng.integers(event_index, size=distractor_count)
        ends[distractors] = rng.integers(starts[distractors], keyframe_count)
    elif concept == "leaves":
        ends[0] = event_index - 1
    indices = np.arange(keyframe_count)
    return np.asarray((starts[:, None] <= indices) & (indices <= ends[:, None]))
