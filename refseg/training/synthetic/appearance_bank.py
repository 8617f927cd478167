"""A bank of real mask proposals, which supplies features to scenes that have no pixels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refseg.datasets.coco import CocoImage
from refseg.plugins import WHOLE
from refseg.training.data.scenes import MIN_MATCH_IOU
from refseg.training.examples import Arrays, EmbedText, IndexArray, Rng
from refseg.training.synthetic.concepts import Boxes

_COLUMNS = "appearance", "names", "confidence", "quality", "boxes", "areas", "color_fractions"
_NEIGHBOR_COUNT = 12


@dataclass(frozen=True)
class UnmatchedProposalThresholds:
    """Classify a proposal that represents no ground-truth object as a part or as clutter."""

    min_part_containment: float = 0.9
    """The fraction of its box inside an object's box above which it is a part."""
    min_part_iou: float = 0.2
    """The ground-truth IoU above which it is an inaccurate mask, which also counts as a part."""
    max_clutter_confidence: float = 0.7
    """The detector confidence from which it may be an unannotated object, and is not clutter."""


_THRESHOLDS = UnmatchedProposalThresholds()


class AppearanceBank:
    """The mask proposals of a set of images. Each of `columns` has one row per proposal."""

    def __init__(self, images: Sequence[tuple[CocoImage, Arrays]]) -> None:
        self.columns = {
            name: np.concatenate([scene[name][:, 0] for _, scene in images]) for name in _COLUMNS
        }
        self.part_rows: defaultdict[int, list[int]] = defaultdict(list)
        """By a matched object's row: the rows of its parts, duplicates and inaccurate masks."""
        self.clutter_rows: list[IndexArray] = []
        """By image: the rows of its background proposals."""
        rows_by_class, offset = defaultdict(list), 0
        for image, scene in images:
            ious, boxes, areas = (scene[name][:, 0] for name in ("overlaps", "boxes", "areas"))
            # Among an object's duplicates, the best by IoU plus confidence represents it.
            match_scores = np.where(ious > MIN_MATCH_IOU, ious + scene["confidence"], 0)
            matched = np.unique(match_scores.argmax(axis=0)[match_scores.any(axis=0)])
            for row in matched.tolist():
                rows_by_class[image.class_names[ious[row].argmax()]].append(offset + row)
            clutter = []
            for row in np.setdiff1d(np.arange(len(boxes)), matched).tolist():
                containment = _compute_containment(boxes[row], boxes[matched])
                area_ratios = np.minimum(areas[row] / areas[matched], areas[matched] / areas[row])
                part_scores = containment * area_ratios
                part_scores *= (containment > _THRESHOLDS.min_part_containment) | (
                    ious[row].max() > _THRESHOLDS.min_part_iou
                )
                if part_scores.any():
                    self.part_rows[offset + int(matched[part_scores.argmax()])].append(offset + row)
                elif scene["confidence"][row, 0] < _THRESHOLDS.max_clutter_confidence:
                    clutter.append(offset + row)
            self.clutter_rows.append(np.array(clutter, int))
            offset += len(boxes)

        box_sizes = self.columns["boxes"][:, 2:] - self.columns["boxes"][:, :2]
        self._log_box_areas = np.log(box_sizes.prod(axis=-1))
        self.columns["fill_fractions"] = self.columns["areas"] / box_sizes.prod(axis=-1)
        self.rows_by_class = {name: np.array(rows) for name, rows in sorted(rows_by_class.items())}
        """The rows of the matched objects of each class."""
        self._appearance_by_class = {
            name: self.columns["appearance"][rows] for name, rows in self.rows_by_class.items()
        }
        self.label_embeddings = np.unique(
            self.columns["names"][self.columns["confidence"] > 0], axis=0
        )
        self.find_nearest_rows = lru_cache(maxsize=None)(self._find_nearest_rows)

    def sample_row(self, rng: Rng, class_name: str, area: float, bias: Any = 0.0) -> int:
        """Gumbel-max sample an object of the class, preferring a box area near `area`.

        `bias` is added to the logits: a scalar, or one value per object of the class.
        """
        rows = self.rows_by_class[class_name]
        logits = bias - abs(self._log_box_areas[rows] - np.log(area + 1e-6))
        return int(rows[(logits + rng.gumbel(size=len(rows))).argmax()])

    def compute_similarity(self, class_name: str, embedding: NDArray[np.float32]) -> NDArray[Any]:
        """100 times the dot product of `embedding` with each object of the class."""
        return np.asarray(np.dot(self._appearance_by_class[class_name], 100 * embedding))

    def _find_nearest_rows(self, sentence: str, embed_text: EmbedText) -> IndexArray:
        """The proposals of any class whose appearance is most similar to the sentence."""
        similarities = self.columns["appearance"] @ embed_text(sentence)[WHOLE]
        return np.argsort(similarities)[-_NEIGHBOR_COUNT:].copy()


def _compute_containment(box: Boxes, others: Boxes) -> NDArray[Any]:
    """The fraction of `box`'s area inside each of the (K, 4) `others`."""
    sizes = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    return np.asarray(sizes.clip(min=0).prod(axis=-1) / (box[2:] - box[:2]).prod())
