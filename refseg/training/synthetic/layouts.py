"""Examples from RefCOCO's and ReferIt's expressions and boxes, with features from the bank."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from refseg.datasets.referring import ReferringExpression
from refseg.plugins import HEAD, WHOLE
from refseg.scene.proposals import MAX_DETECTION_COUNT
from refseg.training.examples import (
    ABSENT_PROBABILITY,
    EmbedText,
    Example,
    ExampleSource,
    Rng,
    choose_item,
)
from refseg.training.synthetic.appearance_bank import AppearanceBank
from refseg.training.synthetic.concepts import BACKGROUND_BEHAVIORS
from refseg.training.synthetic.motion_synthesis import (
    sample_motion_noise,
    sample_speed,
    synthesize_motion,
)
from refseg.training.synthetic.scene_synthesis import synthesize_tokens

_SPATIAL_WORDS = re.compile(
    r"\b(left|right|top|bottom|middle|center|front|back|corner|close|near|f[au]r)"
)
_APPEARANCE_WORDS = re.compile(
    r"red|blue|green|yellow|white|black|brown|pink|purple|orange|gr[ae]y|shirt|dark"
)


@dataclass(frozen=True)
class LayoutConfig:
    """How an annotated image becomes a synthetic scene."""

    text_bias_weight: float = 0.9
    """The weight of SigLIP's text similarity in sampling the target's appearance."""
    spatial_text_bias_weight: float = 0.35
    """The same for a purely spatial expression, whose similarity is mostly noise."""
    min_box_area: float = 0.001
    """The fraction of the image that a distractor's box must exceed."""
    motion_probability: float = 0.15
    """The image is animated into a clip."""


_CONFIG = LayoutConfig()


class BoxLayoutSource(ExampleSource):
    """Samples a bank row for each box: by class, or else by similarity to the box's description."""

    def __init__(self, bank: AppearanceBank, expressions: Sequence[ReferringExpression]) -> None:
        self._bank, self._expressions = bank, expressions

    def get_sentences(self) -> Iterable[str]:
        for expression in self._expressions:
            yield expression.text
            if not expression.has_class_names:
                yield from expression.object_names

    def draw(self, rng: Rng, embed_text: EmbedText) -> Example | None:
        bank = self._bank
        # A negative takes its boxes from another record.
        expression = choose_item(rng, self._expressions)
        layout = choose_item(rng, self._expressions)
        is_absent = expression.has_class_names and rng.random() < ABSENT_PROBABILITY
        if not is_absent:
            layout = expression
        elif expression.target_name in layout.object_names:
            return None
        if layout.has_class_names and layout.target_name not in bank.rows_by_class:
            return None

        # The target and the largest other boxes, up to a real scene's detection limit.
        names, areas = layout.object_names, (layout.boxes[:, 2:] - layout.boxes[:, :2]).prod(-1)
        distractors = [
            index
            for index in np.argsort(-areas * rng.lognormal(0, 0.5, len(areas))).tolist()
            if index != layout.target_index
            and (
                not layout.has_class_names
                or (names[index] in bank.rows_by_class and areas[index] > _CONFIG.min_box_area)
            )
        ]
        indices = [layout.target_index, *distractors][:MAX_DETECTION_COUNT]
        if layout.has_class_names:
            bias = 0.0 if is_absent else self._compute_text_bias(expression, embed_text)
            bank_rows = [
                bank.sample_row(rng, names[i], areas[i], bias if i == indices[0] else 0.0)
                for i in indices
            ]
        else:
            texts = [expression.text, *(names[index] for index in indices[1:])]
            bank_rows = [rng.choice(bank.find_nearest_rows(text, embed_text)) for text in texts]

        same_class = np.array([names[index] == layout.target_name for index in indices])
        keyframe_count, speed = 1, 0.0
        if rng.random() < _CONFIG.motion_probability:
            keyframe_count, speed = int(rng.choice([2, 3, 6])), sample_speed(rng)
        # The target's class shares one behavior, since the text may describe unannotated motion.
        behaviors = rng.choice(BACKGROUND_BEHAVIORS, len(indices))
        behaviors[same_class] = behaviors[0]
        visible = np.ones((len(indices), keyframe_count), bool)
        scene = synthesize_motion(
            rng, np.array(bank_rows), layout.boxes[indices], list(behaviors), speed, visible
        )
        motion_noise = sample_motion_noise(rng, speed)
        objects, object_indices = synthesize_tokens(bank, rng, scene, same_class, motion_noise)
        text, targets = expression.text, (object_indices == 0) & (not is_absent)
        if not expression.has_class_names:
            return Example(
                text, objects, targets, is_plural=None, is_part=None, has_presence_label=False
            )
        # RefCOCO may use a plural for one object, such as "bananas" for a bunch.
        is_plural = None if f"{expression.target_name.split()[-1]}s" in text else False
        same_class = np.append(same_class, False)[object_indices] & (not is_absent)
        return Example(text, objects, targets, same_class, is_plural)

    def _compute_text_bias(
        self, expression: ReferringExpression, embed_text: EmbedText
    ) -> NDArray[np.float32]:
        """The logit to add to each bank object of the target's class."""
        text = expression.text
        is_spatial = _SPATIAL_WORDS.search(text) and not _APPEARANCE_WORDS.search(text)
        embedding = embed_text(text)[[WHOLE, HEAD]].mean(axis=0)
        weight = _CONFIG.spatial_text_bias_weight if is_spatial else _CONFIG.text_bias_weight
        return self._bank.compute_similarity(expression.target_name, weight * embedding)
