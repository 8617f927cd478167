"""Prompts from the grammar's templates, whose targets follow from an image's true boxes."""

import random
import re
from collections.abc import Iterator

from refseg.training.images.annotations import (
    GENDER_WORDS,
    ImageIndex,
    collect_words,
    get_class_slots,
    get_gender,
    get_present_genders,
)
from refseg.training.images.rows import MOTION_CONCEPTS, Group, PromptRow
from refseg.training.images.vocabulary import get_words, pluralize_noun, sample_noun
from refseg.training.synthetic.concepts import (
    BEHAVIORS,
    RELATIONS,
    SPATIAL_RANKS,
    resolve_spatial_concept,
)
from refseg.training.synthetic.grammar import (
    GeneratedExpression,
    Noun,
    expand_concept,
    expand_template,
    fill_slots,
    generate_part_expression,
    list_movable_classes,
    list_parts,
    normalize_text,
    sample_concept,
)

_STATIC_CONCEPTS = ["any", "any", "any", "all", "all", *SPATIAL_RANKS, *sorted(RELATIONS)]
_PERSON_NOUNS = [
    "man",
    "man",
    "woman",
    "woman",
    "boy",
    "girl",
    "lady",
    "guy",
    "child",
    "kid",
    "baby",
]
_YOUNG_WORDS = set(get_words("young"))
_EVERYONE = "(everyone|everybody|anyone) (|||in the <frame>|here)"
_ABSENT_PROBABILITY = 0.2
_MAX_ATTEMPTS = 30  # To find an image in which a concept is unambiguous.


class TemplateGenerator:
    def __init__(self, index: ImageIndex, rng: random.Random) -> None:
        self._index, self._rng = index, rng
        self._movable_classes = list_movable_classes(index.classes) or index.classes
        self._parts = list_parts(index.classes)

    def iter_static_rows(self) -> Iterator[PromptRow]:
        """A class, a plural, a spatial rank or a relation."""
        concept = sample_concept(self._rng, _STATIC_CONCEPTS)
        yield from self._iter_rows(Group.GENERATED, concept, self._index.sample_class(self._rng))

    def iter_motion_rows(self) -> Iterator[PromptRow]:
        concept = sample_concept(self._rng, list(BEHAVIORS))
        is_movable = self._rng.random() < 0.85
        class_name = self._rng.choice(self._movable_classes if is_movable else self._index.classes)
        yield from self._iter_rows(Group.MOTION, concept, class_name)

    def iter_part_rows(self) -> Iterator[PromptRow]:
        """The targets are the parent objects."""
        if not self._parts:
            return
        rng, (class_name, part) = self._rng, self._rng.choice(self._parts)
        concept = rng.choice(["any"] * 6 + ["all", "all", "left", "right", "larger"])
        for row in self._iter_rows(Group.PART, concept, class_name):
            image, noun = self._index.images[row.image], sample_noun(rng, class_name)
            pronoun, described = "their", [slot for slot in row.targets if slot in image.sentences]
            if concept == "any" and described and (gender := get_gender(image, described[0])):
                pronoun, singular = ("his", "man") if gender == "male" else ("her", "woman")
                noun = singular, pluralize_noun(singular)
                slots = [slot for slot in row.same_class if get_gender(image, slot) == gender]
                row = row._replace(text=f"the {singular}", targets=slots or row.targets)
            color = rng.choice(["black", "white", "blue", "red"])
            parent = GeneratedExpression(row.text, concept, class_name, color, "", concept == "all")
            expression = generate_part_expression(rng, parent, part, lambda *_, noun=noun: noun)
            text = re.sub(r"^(his|her|their)\b", pronoun, expression.text)
            if "/" in part and not expression.is_plural and rng.random() < 0.15:
                text = re.sub(
                    rf"\b(?={part.partition('/')[0]}\b)", rng.choice(["left ", "right "]), text
                )
            yield row._replace(
                text=normalize_text(text), is_plural=expression.is_plural, is_part=True
            )

    def iter_person_rows(self) -> Iterator[PromptRow]:
        """A noun with a gender or an age, where every prominent person has sentences."""
        if "person" not in self._index.classes:
            return
        rng, image_index = self._rng, self._index.sample_image(self._rng, "person")
        image, noun = self._index.images[image_index], rng.choice(_PERSON_NOUNS)
        slots, gender = get_class_slots(image, "person"), GENDER_WORDS.get(noun)
        if not all(slot in image.sentences for slot in slots):
            return
        words = {slot: collect_words(image, [slot]) for slot in slots}
        genders = {slot: get_gender(image, slot) for slot in slots}
        matches = [
            slot
            for slot in slots
            if gender in (None, genders[slot])
            and (
                noun in words[slot]
                or (noun not in _YOUNG_WORDS and _YOUNG_WORDS.isdisjoint(words[slot]))
            )
        ]
        is_absent = bool(gender and gender not in get_present_genders(image)) or (
            noun in _YOUNG_WORDS
            and all(genders[s] and _YOUNG_WORDS.isdisjoint(words[s]) for s in slots)
        )
        if matches or (is_absent and rng.random() < 0.5):
            concept = "all" if all(genders.values()) and rng.random() < 0.4 else "any"
            text = normalize_text(expand_concept(rng, concept, (noun, pluralize_noun(noun))))
            is_plural = concept == "all"
            yield PromptRow(
                Group.PERSON, image_index, text, matches, slots, is_plural, False, is_plural
            )

    def _iter_rows(self, group: Group, concept: str, class_name: str) -> Iterator[PromptRow]:
        """Yield at most one row."""
        rng, noun = self._rng, sample_noun(self._rng, class_name)
        if rng.random() < _ABSENT_PROBABILITY * (1 if concept in ("any", "all") else 0.4):
            image_index = self._index.sample_negative_image(rng, class_name)
            if image_index is not None:
                landmark = rng.choice(self._index.images[image_index].class_names)
                yield self._create_row(group, concept, image_index, noun, landmark)
            return
        for attempt in range(_MAX_ATTEMPTS):
            image_index = self._index.sample_image(rng, class_name)
            image = self._index.images[image_index]
            slots, landmark = get_class_slots(image, class_name), rng.choice(image.class_names)
            same_class = [slot for slot, name in enumerate(image.class_names) if name == class_name]
            targets: list[int] = []
            if concept == "all":
                targets = same_class
            elif concept == "any":
                targets = slots
            elif len(same_class) == 1 and not attempt and rng.random() < 0.25:
                # The only instance is the answer, whatever its position or motion.
                is_ordinal = concept in SPATIAL_RANKS and SPATIAL_RANKS[concept].rank not in (0, -1)
                targets = [] if is_ordinal or concept in RELATIONS else slots
            elif concept in BEHAVIORS and len(slots) > 1:
                count = rng.randint(1, len(slots)) if concept.startswith("all") else 1
                targets = rng.sample(slots, count)
            elif concept in SPATIAL_RANKS or image.class_names.count(landmark) == 1:
                landmark_box = image.boxes[image.class_names.index(landmark)]
                if concept not in BEHAVIORS:
                    choice = resolve_spatial_concept(concept, image.boxes[slots], landmark_box)
                    targets, same_class = [] if choice is None else [slots[choice]], slots
            if targets:
                genders = {get_gender(image, slot) for slot in slots}
                if class_name == "person" and concept != "all" and rng.random() < 0.7:
                    names = {"male": ["man", "guy"], "female": ["woman", "girl"]}
                    if len(genders) == 1 and (gender := genders.pop()):
                        noun = (name := rng.choice(names[gender])), pluralize_noun(name)
                row = self._create_row(group, concept, image_index, noun, landmark)
                if len(same_class) == 1 and rng.random() < 0.5:
                    row = row._replace(motion=0)
                is_exhaustive = concept != "any"
                yield row._replace(
                    targets=targets, same_class=same_class, is_exhaustive=is_exhaustive
                )
                return

    def _create_row(
        self, group: Group, concept: str, image: int, noun: Noun, landmark: str
    ) -> PromptRow:
        rng = self._rng
        if concept == "all" and noun[0] == "person" and rng.random() < 0.4:
            text = expand_template(rng, _EVERYONE)
        else:
            text = fill_slots(expand_concept(rng, concept, noun), L=sample_noun(rng, landmark)[0])
        motion = MOTION_CONCEPTS.index(concept) if concept in BEHAVIORS else 0
        is_plural = concept.startswith("all")
        return PromptRow(group, image, normalize_text(text), is_plural=is_plural, motion=motion)
