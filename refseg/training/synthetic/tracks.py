"""Synthetic scenes for generated expressions: position, motion, event order, plurals, absence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from refseg.plugins import HEAD
from refseg.training.data.color_names import COLOR_NAMES
from refseg.training.examples import (
    ABSENT_PROBABILITY,
    EmbedText,
    Example,
    ExampleSource,
    IndexArray,
    Rng,
    choose_item,
)
from refseg.training.synthetic.appearance_bank import AppearanceBank
from refseg.training.synthetic.concepts import (
    BACKGROUND_BEHAVIORS,
    BEHAVIORS,
    MOTIONS,
    RELATIONS,
    SPATIAL_RANKS,
    Boxes,
    resolve_spatial_concept,
)
from refseg.training.synthetic.grammar import GeneratedExpression
from refseg.training.synthetic.motion_synthesis import (
    sample_log_uniform,
    sample_motion_noise,
    sample_speed,
    sample_visibility,
    synthesize_motion,
)
from refseg.training.synthetic.scene_synthesis import synthesize_tokens


@dataclass(frozen=True)
class TrackProbabilities:
    """The probabilities of a synthetic scene's variations."""

    wrong_color: float = 0.25
    """No object has the color in the expression, which makes the example a negative."""
    single_object: float = 0.12
    """The target is alone in its class, and is correct whatever its position or motion."""
    single_object_for_color: float = 0.5
    """The same for the concept "color"."""
    unrelated_behavior: float = 0.5
    """Such a single object's behavior is independent of the expression."""
    zero_motion: float = 0.7
    """A scene with one keyframe and no motion concept has zero motion, as a still image does."""
    tiny_objects: float = 0.08
    """The range of box areas extends down to `min_tiny_area`."""
    identical_appearance: float = 0.35
    """All objects of the target's class use one bank row."""
    vertical_layout: float = 0.2
    """They are arranged along y instead of x."""
    vertical_layout_for_x_rank: float = 0.05
    vertical_layout_for_y_rank: float = 0.9


@dataclass(frozen=True)
class TrackAppearanceConfig:
    """The size and appearance of the objects of the target's class. Areas are frame fractions."""

    min_area: float = 0.005
    min_tiny_area: float = 0.0002
    max_total_area: float = 0.45
    """The limit on the sum of the box areas, before each is perturbed."""
    max_area: float = 0.6
    """The limit on one box's area, after it is perturbed."""
    text_bias_weight: float = 0.6
    """The weight of the head phrase's similarity in sampling a bank row."""
    min_color_fraction: float = 0.33
    """An object has a color if more than this fraction of its mask does."""
    max_absent_color_fraction: float = 0.05
    """An object lacks a color if less than this fraction of its mask has it."""


_PROBABILITIES = TrackProbabilities()
_APPEARANCE = TrackAppearanceConfig()


class SyntheticTrackSource(ExampleSource):
    """Builds a scene to fit each expression.

    The objects are ordered: the target's class, with those that match the expression first; then
    the landmark of a relation; then other classes.
    """

    def __init__(self, bank: AppearanceBank, expressions: Sequence[GeneratedExpression]) -> None:
        self._bank, self._expressions = bank, expressions
        self._classes = list(bank.rows_by_class)
        weights = np.sqrt([len(rows) for rows in bank.rows_by_class.values()])
        self._class_probabilities = weights / weights.sum()

    def get_sentences(self) -> Iterable[str]:
        return (expression.text for expression in self._expressions)

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        expression = choose_item(rng, self._expressions)
        concept, is_absent = expression.concept, rng.random() < ABSENT_PROBABILITY
        is_wrong_color = "color" in concept and rng.random() < _PROBABILITIES.wrong_color
        instance_count = _sample_instance_count(rng, concept)
        match_count = instance_count if concept in {"any", "all"} else 1
        if concept.startswith("all_"):
            match_count = int(rng.integers(1, instance_count + 1))

        sampled_classes = rng.choice(self._classes, 5, p=self._class_probabilities)
        other_classes = [str(name) for name in sampled_classes if name != expression.class_name]
        if not other_classes:
            return None
        class_name = other_classes.pop() if is_absent else expression.class_name
        other_classes = [expression.landmark] * (concept in RELATIONS) + [
            name for name in other_classes[: rng.integers(4)] if name != expression.landmark
        ]
        color_count = match_count * (not is_wrong_color)
        boxes, bank_rows = self._sample_instances(
            rng, expression, class_name, instance_count, color_count, embed_text
        )
        if bank_rows is None:
            return None
        for name in other_classes:
            area = sample_log_uniform(rng, 0.003, 0.3)
            bank_rows = np.append(bank_rows, self._bank.sample_row(rng, name, area))
            box = self._create_box(bank_rows[-1], rng.uniform(0.1, 0.9, 2), area)
            boxes = np.r_[boxes, box[None]]

        behaviors = [choose_item(rng, BACKGROUND_BEHAVIORS) for _ in bank_rows]
        if concept in BEHAVIORS:
            behaviors[:instance_count] = [
                choose_item(rng, BEHAVIORS[concept][index >= match_count])
                for index in range(instance_count)
            ]
            if instance_count == 1 and rng.random() < _PROBABILITIES.unrelated_behavior:
                behaviors[0] = choose_item(rng, ["still", *MOTIONS])
        visible = sample_visibility(rng, concept, len(bank_rows), instance_count)
        speed = sample_speed(rng)
        is_static = (
            visible.shape[1] == 1
            and concept not in BEHAVIORS
            and rng.random() < _PROBABILITIES.zero_motion
        )
        scene = synthesize_motion(
            rng, bank_rows, boxes, behaviors, speed * (not is_static), visible
        )

        is_target = np.arange(len(bank_rows)) < match_count
        if instance_count > 1 and (concept in SPATIAL_RANKS or concept in RELATIONS):
            mean_boxes = scene.boxes.mean(axis=1)
            landmark_box = mean_boxes[instance_count] if concept in RELATIONS else None
            index = resolve_spatial_concept(concept, mean_boxes[:instance_count], landmark_box)
            if index is None:
                return None
            is_target = np.arange(len(bank_rows)) == index
        is_instance = np.arange(len(bank_rows)) < instance_count
        noise = sample_motion_noise(rng, speed) * (not is_static)
        objects, object_indices = synthesize_tokens(self._bank, rng, scene, is_instance, noise)
        targets = np.append(is_target, False)[object_indices] & (not (is_absent or is_wrong_color))
        same_class = np.append(is_instance, False)[object_indices] & (not is_absent)
        return expression.create_example(objects, targets, same_class)

    def _sample_instances(
        self,
        rng: Rng,
        expression: GeneratedExpression,
        class_name: str,
        count: int,
        color_count: int,
        embed_text: EmbedText,
    ) -> tuple[Boxes, IndexArray | None]:
        """The boxes and bank rows of `count` objects of one class; no rows to reject the sample.

        For a color concept, only the first `color_count` objects have the expression's color.
        """
        bank, axis = self._bank, getattr(SPATIAL_RANKS.get(expression.concept), "axis", None)
        is_color_concept = "color" in expression.concept
        is_tiny = rng.random() < _PROBABILITIES.tiny_objects
        min_area = _APPEARANCE.min_tiny_area if is_tiny else _APPEARANCE.min_area
        area = sample_log_uniform(rng, min_area, _APPEARANCE.max_total_area / count)
        is_identical = rng.random() < _PROBABILITIES.identical_appearance and not is_color_concept
        log_area_std = 0.7 if axis in {"size", "nearness"} else 0.4 * (not is_identical)
        areas = (area * rng.lognormal(0, log_area_std, count)).clip(max=_APPEARANCE.max_area)

        class_rows = bank.rows_by_class[class_name]
        biases = np.zeros((count, len(class_rows)))
        if class_name == expression.class_name and not expression.is_part:
            similarities = bank.compute_similarity(class_name, embed_text(expression.text)[HEAD])
            biases += _APPEARANCE.text_bias_weight * similarities
        if class_name == expression.class_name and is_color_concept:
            color_index = COLOR_NAMES.index(expression.color)
            fractions = bank.columns["color_fractions"][class_rows, color_index]
            has_color = fractions > _APPEARANCE.min_color_fraction
            lacks_color = fractions < _APPEARANCE.max_absent_color_fraction
            # A class and color that always have one label could be learned from the text alone.
            if not (has_color.any() and lacks_color.any()):
                return np.zeros((0, 4)), None
            biases[:color_count] += np.where(has_color, 0, -np.inf)
            biases[color_count:] = np.where(lacks_color, 0, -np.inf)
        bank_rows = np.array(
            [bank.sample_row(rng, class_name, *pair) for pair in zip(areas, biases, strict=True)]
        )
        if is_identical:
            bank_rows[:] = bank_rows[0]

        # The centers are stratified along a main axis, and nearly aligned on the cross axis.
        main = (rng.permutation(count) + rng.uniform(0.2, 0.8, count)) / count
        span = rng.uniform(0.4, 1)
        main = main * span + rng.uniform(0, 1 - span)
        cross = rng.uniform(0.25, 0.75) + rng.normal(0, rng.choice([0.01, 0.05, 0.2]), count)
        vertical_probability = {
            "x": _PROBABILITIES.vertical_layout_for_x_rank,
            "y": _PROBABILITIES.vertical_layout_for_y_rank,
        }.get(str(axis), _PROBABILITIES.vertical_layout)
        is_vertical = rng.random() < vertical_probability
        centers = np.stack([cross, main] if is_vertical else [main, cross], -1).clip(0.04, 0.96)
        aspect_scale = sample_log_uniform(rng, 0.4, 1.8)  # Covers landscape and portrait frames.
        instances = zip(bank_rows.tolist(), centers, areas, strict=True)
        boxes = [self._create_box(*instance, aspect_scale) for instance in instances]
        return np.array(boxes), bank_rows

    def _create_box(
        self, bank_row: int, center: Boxes, area: float, aspect_scale: float = 1.0
    ) -> Boxes:
        """A box with `aspect_scale` times the bank row's aspect ratio, clipped to the frame."""
        x1, y1, x2, y2 = self._bank.columns["boxes"][bank_row]
        aspect = aspect_scale * (x2 - x1) / (y2 - y1)
        half_size = np.sqrt([area * aspect, area / aspect]) / 2
        return np.concatenate([center - half_size, center + half_size]).clip(0, 1)


def _sample_instance_count(rng: Rng, concept: str) -> int:
    """The number of objects of the target's class."""
    if concept == "any":
        return int(rng.choice([1, 1, 1, 1, 2, 3]))
    if concept.startswith("all"):
        return int(rng.integers(1, 8))
    if concept == "middle":
        return 3
    min_count = SPATIAL_RANKS[concept].min_object_count if concept in SPATIAL_RANKS else 2
    single_probability = (
        _PROBABILITIES.single_object_for_color
        if concept == "color"
        else _PROBABILITIES.single_object
    )
    if rng.random() < single_probability and min_count == 2:
        return 1
    extra_counts = [0, 1, 1, 2, 3] if concept.startswith("second") else [0, 0, 0, 1, 1, 2]
    return min_count + int(rng.choice(extra_counts))
