"""What the boxes and sentences of the training images say is present in each, and absent."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from refseg.datasets.referring import ReferringImage
from refseg.scene.proposals import MAX_DETECTION_COUNT, MAX_PROPOSAL_COUNT
from refseg.training.images.vocabulary import get_word_groups, get_words

GENDER_WORDS = {word: gender for gender in ("male", "female") for word in get_words(gender)}

_MIN_BOX_AREA = 0.0006  # As a fraction of the image: the mask decoder's input is small.
_MIN_PROMINENT_AREA_RATIO = 0.1  # Relative to the largest instance. Annotators ignore the rest.
_HARD_NEGATIVE_PROBABILITY = 0.7
_SUPERCATEGORIES = get_word_groups("supercategories")
_CONFUSABLE_CLASSES = get_word_groups("confusable_classes")


class ImageIndex:
    """Images by class. Each of `images` keeps only the objects that get a slot."""

    def __init__(self, images: Sequence[ReferringImage]) -> None:
        self.images = list(map(_assign_slots, images))
        self._excluded_classes = [
            {*image.class_names}.union(
                *(group for group in _CONFUSABLE_CLASSES if {*group} & {*image.class_names})
            )
            for image in images
        ]
        self._images_by_class = defaultdict(list)
        for index, image in enumerate(self.images):
            for class_name in dict.fromkeys(image.class_names):
                self._images_by_class[class_name].append(index)
        self.classes = sorted(self._images_by_class)
        self._weights = [len(self._images_by_class[name]) ** 0.7 for name in self.classes]

    def list_slot_classes(self) -> list[list[int]]:
        """For each image and slot: 1 + the index into `classes`, or 0 if it is not annotated."""
        ids = {name: position + 1 for position, name in enumerate(self.classes)}
        rows = ([ids[name] for name in image.class_names] for image in self.images)
        return [row + [0] * (MAX_PROPOSAL_COUNT - len(row)) for row in rows]

    def sample_class(self, rng: random.Random) -> str:
        """The probability grows sublinearly with the class's image count."""
        return rng.choices(self.classes, self._weights)[0]

    def sample_image(self, rng: random.Random, class_name: str) -> int:
        return rng.choice(self._images_by_class[class_name])

    def sample_related_class(self, rng: random.Random, class_name: str) -> str:
        groups = [group for group in _SUPERCATEGORIES if class_name in group]
        related = [name for name in rng.choice(groups or [[]]) if name in self._images_by_class]
        return rng.choice(related or self.classes)

    def sample_negative_image(self, rng: random.Random, class_name: str) -> int | None:
        """An image without `class_name`, usually with a related class; None if sampling fails."""
        is_hard = rng.random() < _HARD_NEGATIVE_PROBABILITY
        for _ in range(10):
            other = (
                self.sample_related_class(rng, class_name) if is_hard else self.sample_class(rng)
            )
            if self.lacks_class(image := self.sample_image(rng, other), class_name):
                return image
        return None

    def lacks_class(self, image: int, class_name: str) -> bool:
        return class_name not in self._excluded_classes[image]


@lru_cache(2**16)
def get_class_slots(image: ReferringImage, class_name: str) -> list[int]:
    """The prominent instances of a class, by descending box area."""
    areas = (image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1)
    areas *= np.equal(image.class_names, class_name)
    order = np.argsort(-areas, kind="stable")
    return list(order[areas[order] > _MIN_PROMINENT_AREA_RATIO * areas.max()].tolist())


def collect_words(image: ReferringImage, slots: Iterable[int]) -> set[str]:
    """The words of the sentences about `slots`."""
    texts = (text for slot in slots for text in image.sentences.get(slot, ()))
    return {word for text in texts for word in text.split()}


def find_gender(text: str) -> str | None:
    """The gender that the first words of `text` name."""
    words = text.removeprefix("the ").split()[:2]
    return next((GENDER_WORDS[word] for word in words if word in GENDER_WORDS), None)


def get_gender(image: ReferringImage, slot: int) -> str | None:
    """The gender on which the object's sentences agree."""
    genders = set(filter(None, map(find_gender, image.sentences.get(slot, ()))))
    return next(iter(genders)) if len(genders) == 1 else None


def get_present_genders(image: ReferringImage) -> set[str]:
    """The genders that the prominent people have or, if one's is unknown, may have."""
    genders = [get_gender(image, slot) for slot in get_class_slots(image, "person")]
    return set(filter(None, genders)) if all(genders) else set(GENDER_WORDS.values())


def _assign_slots(image: ReferringImage) -> ReferringImage:
    """Keep the described objects and then the largest others, up to a scene's detection limit."""
    areas = (image.boxes[:, 2:] - image.boxes[:, :2]).prod(axis=1)
    order = sorted(range(len(areas)), key=lambda i: (i not in image.sentences, -areas[i]))
    kept = [i for i in order if i in image.sentences or areas[i] > _MIN_BOX_AREA]
    kept = kept[:MAX_DETECTION_COUNT]
    return replace(
        image,
        class_names=[image.class_names[index] for index in kept],
        boxes=image.boxes[kept],
        sentences={s: image.sentences[i] for s, i in enumerate(kept) if i in image.sentences},
    )
