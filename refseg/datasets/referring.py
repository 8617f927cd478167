"""Referring expressions with boxes: RefCOCO, with or without its images, and ReferIt."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refseg.datasets.coco import normalize_xywh_boxes
from refseg.storage.input_files import require_path, translate_read_errors
from refseg.structures.geometry import Size

_MAX_WORD_COUNT = 25
_MAX_BOX_ERROR = 0.01  # As a fraction of the image: two rows round one box differently.


@dataclass(frozen=True, eq=False)
class ReferringExpression:
    text: str
    image_id: int
    boxes: NDArray[np.float64]
    """(M, 4) for all M annotated objects: x1, y1, x2, y2, normalized by the image size."""
    object_names: list[str]
    """Each object's class name if `has_class_names`, or else an expression that refers to it."""
    target_index: int
    has_class_names: bool

    @property
    def target_name(self) -> str:
        return self.object_names[self.target_index]


@dataclass(frozen=True, eq=False)
class ReferringImage:
    id: int
    file: Path
    size: Size
    """The original height and width, to which the file's pixels are stretched."""
    class_names: list[str]
    boxes: NDArray[np.float64]
    """(M, 4), as in `ReferringExpression`."""
    sentences: dict[int, list[str]]
    """By object index, for the objects that have any."""


def read_refcoco(file: Path) -> list[ReferringExpression]:
    """Reads gzipped JSON Lines.

    Each row has `image_id`, `width`, `height`, `sentences`, `objects` and `target`.
    """
    return [expression for _, expressions in _iter_rows(file) for expression in expressions]


def read_refcoco_images(file: Path, image_directory: Path) -> list[ReferringImage]:
    """Groups the rows of `read_refcoco` by image. Files are named by 12-digit id, as in COCO."""
    groups, sizes = defaultdict(list), {}
    for size, expressions in _iter_rows(file):
        for expression in expressions:
            groups[expression.image_id].append(expression)
            sizes[expression.image_id] = size
    images = []
    for image_id, expressions in groups.items():
        # The rows of one image may list different subsets of its objects.
        longest, sentences = max(expressions, key=lambda item: len(item.boxes)), defaultdict(list)
        for expression in expressions:
            errors = abs(longest.boxes - expression.boxes[expression.target_index]).max(axis=1)
            if errors.min() < _MAX_BOX_ERROR:
                sentences[int(errors.argmin())].append(expression.text)
        image_file = require_path(image_directory / f"{image_id:012}.jpg")
        objects = longest.object_names, longest.boxes, dict(sentences)
        images.append(ReferringImage(image_id, image_file, sizes[image_id], *objects))
    return images


def _iter_rows(file: Path) -> Iterator[tuple[Size, list[ReferringExpression]]]:
    with translate_read_errors(file, "gzipped RefCOCO rows"), gzip.open(file) as lines:
        for row in map(json.loads, filter(bytes.strip, lines)):
            object_names = [item[0] for item in row["objects"]]
            size = row["height"], row["width"]
            boxes = normalize_xywh_boxes([item[1:] for item in row["objects"]], size)
            yield (
                size,
                [
                    ReferringExpression(
                        text, row["image_id"], boxes, object_names, row["target"], True
                    )
                    for text in _clean_sentences(row["sentences"])
                ],
            )


def read_referit(root: Path) -> list[ReferringExpression]:
    """Reads the training split from the `referit_*.json` files."""

    def read_json_table(name: str) -> Any:
        with translate_read_errors(root / f"referit_{name}.json", "a ReferIt table") as file:
            return json.loads(file.read_bytes())

    boxes = read_json_table("bbox")
    sizes = read_json_table("imsize")
    queries = read_json_table("query_train")
    expressions = []
    with translate_read_errors(root, "ReferIt"):
        for image_name, keys in read_json_table("imcrop").items():
            texts_by_region = {
                key: texts for key in keys if (texts := _clean_sentences(queries.get(key, [])))
            }
            inclusive_boxes = np.reshape([boxes[key] for key in texts_by_region], (-1, 4))
            normalized_boxes = np.add(inclusive_boxes, (0, 0, 1, 1)) / np.tile(sizes[image_name], 2)
            object_names = [texts[0] for texts in texts_by_region.values()]
            expressions += [
                ReferringExpression(
                    text,
                    int(Path(image_name).stem),
                    normalized_boxes,
                    object_names,
                    target_index,
                    False,
                )
                for target_index, texts in enumerate(texts_by_region.values())
                for text in texts
            ]
    return expressions


def _clean_sentences(sentences: list[str]) -> list[str]:
    """Normalizes case and whitespace, and drops sentences that are too long or have no letter."""
    word_lists = (sentence.lower().split() for sentence in sentences)
    texts = [" ".join(words) for words in word_lists if len(words) <= _MAX_WORD_COUNT]
    return [text for text in texts if re.search("[a-z]", text) and len(text) < 160]
