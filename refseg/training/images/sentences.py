"""Prompts from the human sentences: as written, made false, negated, and conjoined.

An annotation never says what is absent. A near miss assumes that a color or garment is absent if no
sentence about the image names it, so a few percent of them are in fact true.
"""

import random
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from refseg.datasets.referring import ReferringImage
from refseg.training.examples import UNKNOWN
from refseg.training.images.annotations import (
    GENDER_WORDS,
    ImageIndex,
    collect_words,
    find_gender,
    get_class_slots,
    get_present_genders,
)
from refseg.training.images.rows import Group, PromptRow
from refseg.training.images.vocabulary import (
    get_synonyms,
    get_word_groups,
    get_words,
    pluralize_noun,
    sample_noun,
)
from refseg.training.synthetic.grammar import expand_template, fill_slots, normalize_text

_COLORS = {word: group[0] for group in get_word_groups("colors") for word in group}
_GARMENTS = {word: group[0] for group in get_word_groups("garments") for word in group}
_SIMILAR_COLORS = get_word_groups("similar_colors")
_CLOTHES = {*_GARMENTS, *get_words("common_garments")}
_PERSON_NOUNS = {*GENDER_WORDS, *get_words("roles")}
_OPPOSITE_NOUNS = {"man": "woman", "guy": "lady", "boy": "girl"}
_OPPOSITE_NOUNS |= {second: first for first, second in _OPPOSITE_NOUNS.items()}
_ATTRIBUTE = re.compile(r"^(?:(?:the |a )?\w+ )?(in|with|wearing|holding) ((?:\w+ ?){1,4})$")
_UNCOMPOSABLE = re.compile(r"\b(not?|and|without|but|other)\b|[^\w ]")
_PREDICATE = re.compile(r"(?:the |a )?\w+ (\w+ing(?: \w+){0,3}|(?:on|in|at) the \w+)")
# Wordings of a relation to X, as (affirmed, negated).
_RELATION_TEMPLATES = {
    "wearing": (
        "(wearing|who is wearing|who wears|in|that has) X",
        "(not wearing|who is not wearing|who isn't wearing|who does not wear|without|not in) X",
    ),
    "with": ("(with|that has) X", "(without|with no|that has no|that does not have) X"),
    "holding": ("(holding|who is holding) X", "(not holding|who is not holding|without) X"),
    "is": (
        "(that is|which is|who is|) X",
        "(that is not|that isn't|which is not|who is not|not) X",
    ),
}


class SentenceGenerator:
    def __init__(self, index: ImageIndex, rng: random.Random) -> None:
        self._index, self._images, self._rng = index, index.images, rng
        self.rows = [
            self._create_row(image_index, slot, text)
            for image_index, image in enumerate(self._images)
            for slot, texts in image.sentences.items()
            for text in texts
        ]
        """One row per human sentence."""
        self.named_rows = [row for row in self.rows if self._names_class(row)] or self.rows
        """Those whose first words name the target's class, or all if there are none."""
        self._named_by_image = defaultdict(list)
        for row in self.named_rows:
            if row.text.count(" ") < 7 and not _UNCOMPOSABLE.search(row.text):
                self._named_by_image[row.image].append(row)
        words = [word for row in self.rows for word in row.text.split()]
        # Substitutes follow the corpus's frequencies, so that no word alone predicts absence.
        self._colors = [word for word in words if word in _COLORS]
        self._garments = [word for word in words if word in _GARMENTS]

    def get_class_name(self, row: PromptRow) -> str:
        return self._images[row.image].class_names[row.targets[0]]

    def iter_absent_classes(self) -> Iterator[PromptRow]:
        """A sentence with another image, or a sentence with another class as its noun."""
        rng, row = self._rng, self._rng.choice(self.named_rows)
        class_name = self.get_class_name(row)
        if rng.random() < 0.8:
            if (image := self._index.sample_negative_image(rng, class_name)) is not None:
                yield PromptRow(Group.ABSENT_CLASS, image, row.text)
        elif class_name != "person" and class_name in row.text:
            other = self._index.sample_related_class(rng, class_name)
            if other != "person" and self._index.lacks_class(row.image, other):
                text = row.text.replace(class_name, sample_noun(rng, other)[0], 1)
                yield PromptRow(Group.ABSENT_CLASS, row.image, normalize_text(text))

    def iter_near_misses(self) -> Iterator[PromptRow]:
        """A sentence with one attribute replaced, or with another image of the same class."""
        rng, row = (
            self._rng,
            self._rng.choice(self.rows if self._rng.random() < 0.4 else self.named_rows),
        )
        words, class_name, image = row.text.split(), self.get_class_name(row), row.image
        if _UNCOMPOSABLE.search(row.text.replace(" and ", " ")):
            return
        if rng.random() < 0.5:
            image = self._index.sample_image(rng, class_name)
            suspects = words
        else:
            substitutes = [self._sample_substitute(word, class_name) for word in words]
            if not (positions := [i for i, word in enumerate(substitutes) if word]):
                return
            position = rng.choice(positions)
            words[position] = substitutes[position]
            suspects = words[position : position + 1]
        is_false = any(self._is_absent(word, image, class_name) for word in suspects)
        gender = find_gender(" ".join(words)) if class_name == "person" else None
        if is_false or (gender and gender not in get_present_genders(self._images[image])):
            slots = get_class_slots(self._images[image], class_name)
            yield PromptRow(Group.NEAR_MISS, image, normalize_text(" ".join(words)), (), slots)

    def iter_negations(self) -> Iterator[PromptRow]:
        """For one of two instances: a description of it, and its negation for the other."""
        rng, row = self._rng, self._rng.choice(self.rows)
        image, class_name = self._images[row.image], self.get_class_name(row)
        slots = get_class_slots(image, class_name)
        if len(slots) != 2 or row.targets[0] not in slots or _UNCOMPOSABLE.search(row.text):
            return
        others = [slot for slot in slots if slot not in row.targets]
        nouns = [self._sample_shared_noun(image, slots), "one"]
        noun = rng.choices(nouns, [6, 1])[0]
        if not (parsed := _parse_attribute(row.text, class_name)):
            if self._names_class(row) and row.text.count(" ") < 5 and rng.random() < 0.25:
                template = "(the N (that is not|other than|who is not)|not|the other N, not) X"
                text = fill_slots(expand_template(rng, template), N=noun, X=_add_article(row.text))
                yield PromptRow(Group.NEGATION, row.image, text, others, slots)
            return
        relation, value = parsed
        affirmed, negated = _RELATION_TEMPLATES[relation]
        for template, targets in [(negated, others), (affirmed, row.targets)][: rng.choice([1, 2])]:
            text = fill_slots(expand_template(rng, f"(the|the|the|) N {template}"), N=noun, X=value)
            text = re.sub(r"\bno (an?|the) ", "no ", normalize_text(text))
            yield PromptRow(Group.NEGATION, row.image, text, targets, slots)

    def iter_conjunctions(self) -> Iterator[PromptRow]:
        """Two sentences about different objects, or a sentence and another object's class."""
        rng, image_index = self._rng, self._rng.randrange(len(self._images))
        image, phrases = self._images[image_index], defaultdict(list)
        for row in self._named_by_image[image_index]:
            phrases[row.targets[0]].append(row.text)
        phrases = defaultdict(list, {s: sorted(texts, key=len)[:3] for s, texts in phrases.items()})
        for slot, class_name in enumerate(image.class_names):
            if image.class_names.count(class_name) == 1:
                phrases[slot].append(sample_noun(rng, class_name)[0])
        if len(phrases) < 2:
            return
        slots = rng.sample(sorted(phrases), min(rng.choices([2, 3], [9, 1])[0], len(phrases)))
        texts = [rng.choice(phrases[slot]) for slot in slots]
        if len(set(texts)) == len(texts):
            if rng.random() < 0.85:
                texts = list(map(_add_article, texts))
            template = "(||||both) X (and|and|and|and|and|and also|as well as|plus) Y"
            text = fill_slots(expand_template(rng, template), X=", ".join(texts[:-1]), Y=texts[-1])
            same_class = [
                other for slot in slots for other in get_class_slots(image, image.class_names[slot])
            ]
            yield PromptRow(
                Group.CONJUNCTION, image_index, text.strip(), slots, [*slots, *same_class], True
            )

    def _create_row(self, image_index: int, slot: int, text: str) -> PromptRow:
        image = self._images[image_index]
        class_name = image.class_names[slot]
        # RefCOCO may use a plural for one object, such as "bananas" for a bunch.
        is_plural = UNKNOWN if pluralize_noun(class_name) in text else False
        same_class = [slot, *get_class_slots(image, class_name)]
        row = PromptRow(Group.HUMAN, image_index, text, [slot], same_class, is_plural)
        # Annotators omit the article that users write.
        if self._names_class(row) and zlib.crc32(text.encode()) % 5 < 2:
            return row._replace(text=_add_article(text))
        return row

    def _names_class(self, row: PromptRow) -> bool:
        class_name = self.get_class_name(row)
        nouns = {name.split()[-1] for name in (class_name, *get_synonyms(class_name))}
        words = row.text.removeprefix("the ").split()[:3]
        if class_name == "person":
            nouns |= _PERSON_NOUNS
        return words[0] not in {"on", "in", "at"} and not nouns.isdisjoint(words)

    def _sample_substitute(self, word: str, class_name: str) -> str:
        """A word of the same category as `word`, or "" if it has none."""
        if word in _COLORS and word != class_name:
            return self._rng.choice(self._colors)
        if word in _CLOTHES and class_name == "person" and word != "top" and self._garments:
            return self._rng.choice(self._garments) * (self._rng.random() < 0.4)
        return _OPPOSITE_NOUNS.get(word, "")

    def _is_absent(self, word: str, image: int, class_name: str) -> bool:
        """Whether `word` is a color or garment that the image's sentences imply is absent."""
        mentioned, annotation = self._mentioned_attributes[image], self._images[image]
        if not annotation.sentences.keys() >= set(get_class_slots(annotation, class_name)):
            return False
        if word in _GARMENTS:
            return class_name == "person" and _GARMENTS[word] not in mentioned
        if word not in _COLORS or word == class_name or mentioned.isdisjoint(_COLORS):
            return False
        similar = (color for group in _SIMILAR_COLORS if _COLORS[word] in group for color in group)
        return mentioned.isdisjoint([_COLORS[word], *similar])

    @cached_property
    def _mentioned_attributes(self) -> list[set[str]]:
        """For each image, the first word of each color and garment group that it mentions."""
        groups = _COLORS | _GARMENTS
        return [
            {groups[word] for word in collect_words(image, image.sentences) if word in groups}
            for image in self._images
        ]

    def _sample_shared_noun(self, image: ReferringImage, slots: Sequence[int]) -> str:
        """A noun that is true of all `slots`, which have one class."""
        shared = set.intersection(_PERSON_NOUNS, *(collect_words(image, [s]) for s in slots))
        if image.class_names[slots[0]] == "person" and shared and self._rng.random() < 0.7:
            return self._rng.choice(sorted(shared))
        return sample_noun(self._rng, image.class_names[slots[0]])[0]


def _parse_attribute(text: str, class_name: str) -> tuple[str, str] | None:
    """A key of `_RELATION_TEMPLATES` and its value: ("wearing", "a red hat") for "red hat"."""
    words = text.removeprefix("the ").split()
    is_person, match = class_name == "person", _ATTRIBUTE.match(text)
    value = match[2].split() if match else words
    is_clothing = value[-1] in _CLOTHES and all(
        w in _COLORS or w in ("a", "the") for w in value[:-1]
    )
    if is_person and is_clothing and value[-1] != "top":
        value = [word for word in value if word not in ("a", "the")]
        return "wearing", " ".join(
            value if value[-1].endswith("s") and value[-1] != "dress" else ["a", *value]
        )
    if words[0] in _COLORS and len(words) <= 2 and not is_person:
        return "is", words[0]
    if match and is_person and match[2] in _COLORS:
        return "wearing", match[2]
    if match and match[1] != "in":
        return match[1], match[2]
    predicate = _PREDICATE.fullmatch(text)
    return ("is", predicate[1]) if predicate else None


def _add_article(text: str) -> str:
    return text if re.match(r"(the|an?|this|that) ", text) else f"the {text}"
