"""A prompt about one image with its labels, and the columnar form that batches are sampled from."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from refseg.training.synthetic.concepts import BEHAVIORS

MOTION_CONCEPTS = ["", *BEHAVIORS]
"""The values of `PromptRow.motion`. The first leaves the objects' motion unconstrained."""

_SIDES = re.compile(r"(?<![a-z])(?:far|top|bottom|on)?(left|right)(?!over)")
# Mirroring would falsify clock positions, compass points and misspelled sides.
_UNMIRRORABLE = re.compile(
    r"clock|\d ?(o|[ap]m)\b|\bat \d|east|west|\b(l|r|lt|rt|lft|lef|let|lefr|letf|rght|righ|rigth"
    r"|rite|riht|rigt|ight|eft)\b"
)


class Group(IntEnum):
    """A kind of prompt. Each is sampled with a fixed probability, and validated apart."""

    HUMAN = 0
    ABSENT_CLASS = 1
    NEAR_MISS = 2
    NEGATION = 3
    CONJUNCTION = 4
    PERSON = 5
    GENERATED = 6
    MOTION = 7
    PART = 8
    OPEN_VOCABULARY = 9
    HELD_OUT_NAMES = 10


class PromptRow(NamedTuple):
    """Objects are identified by their slots: see `regions`."""

    group: Group
    image: int
    text: str
    targets: Sequence[int] = ()
    """Empty if the target is absent."""
    same_class: Sequence[int] = ()
    is_plural: int = False
    """0, 1 or `UNKNOWN`."""
    is_part: bool = False
    is_exhaustive: bool = True
    motion: int = 0
    """An index into `MOTION_CONCEPTS`."""


class PromptColumns(NamedTuple):
    """The fields of R `PromptRow`s as (R,) integers. A set of slots is a bit mask."""

    group: Tensor
    image: Tensor
    text: Tensor
    """An index into the `TextTable`."""
    mirrored_text: Tensor
    """The text that is true of the mirror image, or -1."""
    targets: Tensor
    same_class: Tensor
    is_plural: Tensor
    is_part: Tensor
    is_exhaustive: Tensor
    motion: Tensor


def mirror_text(row: PromptRow) -> str | None:
    """The text for the mirror image; None if it is uncertain or not worth encoding."""
    if row.motion or not (_SIDES.search(row.text) or _UNMIRRORABLE.search(row.text)):
        return row.text  # Motion is synthesized after mirroring.
    if row.group != Group.HUMAN or _UNMIRRORABLE.search(row.text):
        return None
    opposites = {"left": "right", "right": "left"}
    return _SIDES.sub(lambda match: match[0].replace(match[1], opposites[match[1]]), row.text)


def collate_rows(rows: Sequence[PromptRow]) -> tuple[list[str], PromptColumns]:
    """The unique texts in order of length, including mirrored ones, and the columns."""
    mirrored = list(map(mirror_text, rows))
    unique = {*(row.text for row in rows), *filter(None, mirrored)}
    texts = sorted(unique, key=lambda text: (text.count(" ") // 2, text))
    indices: dict[str | None, int] = {None: -1, **{text: i for i, text in enumerate(texts)}}
    table = [
        (
            row.group,
            row.image,
            indices[row.text],
            indices[mirrored_text],
            sum({1 << slot for slot in row.targets}),
            sum({1 << slot for slot in row.same_class}),
            *row[-4:],
        )
        for row, mirrored_text in zip(rows, mirrored, strict=True)
    ]
    return texts, PromptColumns(*torch.from_numpy(np.array(table, np.int64)).T)
