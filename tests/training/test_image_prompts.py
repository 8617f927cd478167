"""The prompts that are generated from annotations, checked against the annotations themselves."""

from pathlib import Path

import numpy as np
import pytest

from refseg.datasets.referring import ReferringImage
from refseg.training.images.annotations import ImageIndex
from refseg.training.images.dataset import generate_rows
from refseg.training.images.rows import Group, PromptRow, collate_rows, mirror_text
from refseg.training.images.vocabulary import pluralize_noun

LEFT, RIGHT = [0.05, 0.2, 0.36, 0.9], [0.6, 0.2, 0.9, 0.9]  # The larger box takes slot 0.
ANNOTATIONS = [
    ("person", ["man in a red shirt", "left guy"], ["man with a hat", "man in blue"]),
    ("person", ["woman in green", "left woman"], ["woman in a yellow dress"]),
    ("dog", ["brown dog"], ["white dog", "dog on the right"]),
    ("cat", ["black cat"], ["cat on the right"]),
]
MEN, WOMEN, DOGS, CATS = range(4)


@pytest.fixture(scope="module")
def rows():
    images = [
        ReferringImage(0, Path(), (480, 640), [name] * 2, np.array([LEFT, RIGHT]), {0: a, 1: b})
        for name, a, b in ANNOTATIONS
    ]
    rows = generate_rows(ImageIndex(images * 10))
    return [row._replace(image=row.image % len(images)) for row in rows]


def select_rows(rows, group, word):
    selected = [row for row in rows if row.group == group and word in row.text.split()]
    assert selected
    return selected


def test_absent_class_is_never_paired_with_its_own_image(rows):
    pairs = {(row.image, len(row.targets)) for row in select_rows(rows, Group.ABSENT_CLASS, "dog")}
    assert (CATS, 0) in pairs and pairs <= {(MEN, 0), (WOMEN, 0), (CATS, 0)}


def test_no_near_miss_is_a_true_sentence(rows):
    near_misses = {(row.image, row.text) for row in rows if row.group == Group.NEAR_MISS}
    assert near_misses.isdisjoint((row.image, row.text) for row in rows if row.targets)
    assert any(image == MEN and "woman" in text for image, text in near_misses)


def test_gendered_noun_is_absent_exactly_where_nobody_has_that_gender(rows):
    selected = select_rows(rows, Group.PERSON, "woman")
    assert {(row.image, bool(row.targets)) for row in selected} == {(MEN, False), (WOMEN, True)}


def test_negation_selects_the_other_instance(rows):
    for row in select_rows(rows, Group.NEGATION, "hat"):
        is_negated = any(word in row.text for word in ("not", "n't", "no ", "without", "other"))
        assert list(row.targets) == [0 if is_negated else 1], row.text


def test_conjunction_is_a_plural_of_both_instances(rows):
    for row in select_rows(rows, Group.CONJUNCTION, "and"):
        assert row.is_plural and sorted(row.targets) == [0, 1]


def test_spatial_template_follows_the_boxes(rows):
    for word, slot in ("left", 0), ("right", 1):
        for row in select_rows(rows, Group.GENERATED, word):
            is_second = any(ordinal in row.text for ordinal in ("second", "2nd"))
            assert list(row.targets) in ([], [slot ^ is_second]), row.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("leftmost man, right arm up", "rightmost man, left arm up"),
        ("bright upright leftover pizza", "bright upright leftover pizza"),
        ("farleft zebra", "farright zebra"),
        ("apple at 5 o clock", None),
        ("guy on rigth", None),
    ],
)
def test_mirroring_swaps_sides_or_is_refused(text, expected):
    assert mirror_text(PromptRow(Group.HUMAN, 0, text)) == expected


def test_columns_hold_slots_as_bits_and_texts_as_indices():
    texts, columns = collate_rows([PromptRow(Group.HUMAN, 7, "left dog", [2], [0, 2, 2])])
    assert [texts[columns.text], texts[columns.mirrored_text]] == ["left dog", "right dog"]
    assert (columns.image, columns.targets, columns.same_class) == (7, 0b100, 0b101)


def test_plurals():
    singulars = "bus", "puppy", "toy", "steak knife", "skis", "bench"
    expected = ["buses", "puppies", "toys", "steak knives", "skis", "benches"]
    assert list(map(pluralize_noun, singulars)) == expected
