"""Generates referring expressions with known semantics from the templates in `wordings.toml`."""

import random
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refseg.training.data.color_names import COLOR_NAMES
from refseg.training.examples import Arrays, BoolArray, Example
from refseg.training.synthetic.concepts import BEHAVIORS

Noun = tuple[str, str]
"""The singular and the plural."""

_GRAMMAR = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text("utf-8"))
# Sampling weights above the default of 1, for concepts that are common or have many templates.
_CONCEPT_WEIGHTS: dict[str, float] = {
    **dict.fromkeys(["any", "color", "all"], 4),
    **dict.fromkeys(["moving", "still", "goes_left", "goes_right", "coming", "going"], 3),
    **dict.fromkeys(["left", "right", "larger", "smaller"], 2),
    **dict.fromkeys(["top", "bottom"], 1.5),
}


@dataclass(frozen=True)
class GrammarProbabilities:
    """The probabilities of the grammar's optional branches."""

    movable_class: float = 0.4
    """A concept without motion is restricted to the classes that can move."""
    part: float = 0.1
    """The expression refers to a part of the object."""
    plural_part: float = 0.2
    """The part of a single object is plural."""
    part_color: float = 0.2
    """A template with a color adjective is offered for the part."""
    modifier: float = 0.12
    """The noun gets a modifier that does not discriminate the target."""
    phrase_modifier: float = 0.4
    """That modifier is a phrase, not a color. A person's is always a phrase."""


_PROBABILITIES = GrammarProbabilities()


@dataclass(frozen=True)
class GeneratedExpression:
    text: str
    concept: str
    class_name: str
    """The class of the target or, if `is_part`, of the object that the part belongs to."""
    color: str
    landmark: str
    """The class of the reference object in a relation."""
    is_plural: bool = False
    is_part: bool = False

    def create_example(self, objects: Arrays, targets: BoolArray, same_class: BoolArray) -> Example:
        return Example(
            self.text,
            objects,
            targets,
            same_class,
            self.is_plural,
            self.is_part,
            is_exhaustive=True,
        )


def generate_expressions(
    classes: Sequence[str], count: int, unseen: bool
) -> list[GeneratedExpression]:
    """Deterministic, so that features can be cached. `unseen` selects the validation templates."""
    rng = random.Random(unseen)
    concepts = list(_GRAMMAR["concepts"])
    movable, parts = list_movable_classes(classes), list_parts(classes)
    expressions = []
    for _ in range(count):
        concept = sample_concept(rng, concepts)
        must_move = concept in BEHAVIORS or rng.random() < _PROBABILITIES.movable_class
        class_name, part = rng.choice(movable if must_move and movable else classes), None
        if parts and rng.random() < _PROBABILITIES.part:
            class_name, part = rng.choice(parts)
            concept = rng.choice(
                ["any"] * 5 + ["all", "left", "right", "larger", "moving", concept]
            )
        if class_name == "person" and "color" in concept:  # It would describe their clothes.
            concept = "any"
        expression = _generate_object_expression(rng, concept, class_name, classes, unseen)
        if part:
            expression = generate_part_expression(rng, expression, part, _sample_noun)
        text = normalize_text(f"{expand_template(rng, '<ask>')} {expression.text}")
        expressions.append(replace(expression, text=text))
    return expressions


def sample_concept(rng: random.Random, concepts: Sequence[str]) -> str:
    return rng.choices(concepts, [_CONCEPT_WEIGHTS.get(concept, 1) for concept in concepts])[0]


def list_movable_classes(classes: Sequence[str]) -> list[str]:
    """Those of `classes` that can move. Repeated entries are sampled more often."""
    return [name for name in _split_list(_GRAMMAR["classes"]["moving"]) if name in classes]


def list_parts(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Each class with each of its parts, as singular/plural. A person's are repeated."""
    return [
        (class_name, part)
        for class_names, part_names in _GRAMMAR["parts"].items()
        for class_name in _split_list(class_names)
        for part in _split_list(part_names) * (4 if class_name == "person" else 1)
        if class_name in classes
    ]


def expand_concept(rng: random.Random, concept: str, nouns: Noun, unseen: bool = False) -> str:
    """A random wording of `concept`, in which the slots C and L are not filled."""
    template = rng.choice(_GRAMMAR["concepts"][concept]["unseen" if unseen else "seen"])
    return expand_template(rng, fill_slots(template, N=nouns[0], NS=nouns[1]))


def normalize_text(text: str) -> str:
    """Collapse whitespace, and correct the indefinite article."""
    return re.sub(r"\ba (?=[aeiou])", "an ", " ".join(text.split()))


def _generate_object_expression(
    rng: random.Random, concept: str, class_name: str, classes: Sequence[str], unseen: bool
) -> GeneratedExpression:
    color = rng.choice(COLOR_NAMES)
    landmark = rng.choice([other for other in classes if other != class_name] or classes)
    singular, plural = _sample_noun(rng, class_name)
    if "color" not in concept and rng.random() < _PROBABILITIES.modifier:
        phrase = _GRAMMAR["details"].get(class_name, _GRAMMAR["details"]["other"])
        use_phrase = class_name == "person" or rng.random() < _PROBABILITIES.phrase_modifier
        noun_format = f"{{}} {phrase}" if use_phrase else "C {}"
        singular, plural = noun_format.format(singular), noun_format.format(plural)
    text = expand_concept(rng, concept, (singular, plural), unseen)
    text = fill_slots(text, C=color, L=_sample_noun(rng, landmark)[0])
    is_plural = concept.startswith("all")
    return GeneratedExpression(text, concept, class_name, color, landmark, is_plural)


def generate_part_expression(
    rng: random.Random,
    parent: GeneratedExpression,
    part: str,
    sample_noun: Callable[[random.Random, str], Noun],
) -> GeneratedExpression:
    """Slots: P is the part, O the parent's expression, N its noun and C its color."""
    singular, _, plural = part.partition("/")
    is_plural = bool(plural) and (parent.is_plural or rng.random() < _PROBABILITIES.plural_part)
    noun = sample_noun(rng, parent.class_name)[0]
    templates = ["the P (of|on) O"]
    if parent.concept == "any":
        has_color = rng.random() < _PROBABILITIES.part_color
        templates += ["(the|the|a) P", "(the|the|) C P" if has_color else "the P"]
        templates += [
            "the N's P",
            "(his|her|their) P" if parent.class_name == "person" else "(its|the N) P",
        ] * 2
    elif parent.concept == "all":
        templates += ["(all the|all) P" if plural else "(every|each) P"] * 3
    elif (
        re.search(r"(left|right|\w+er|\w+st|ing) \w+$", parent.text) and parent.text.count(" ") < 3
    ):
        templates += ["O's P"] * 2
    text = expand_template(rng, rng.choice(templates))
    text = fill_slots(
        text, P=plural if is_plural else singular, O=parent.text, N=noun, C=parent.color
    )
    return replace(parent, text=text, is_plural=is_plural or parent.is_plural, is_part=True)


def _sample_noun(rng: random.Random, class_name: str) -> Noun:
    """The singular and plural of a random synonym of the class."""
    synonyms = _split_list(_GRAMMAR["nouns"].get(class_name, class_name))
    singular, _, plural = rng.choice(synonyms).partition("/")
    return singular, plural or f"{singular}s"


def expand_template(rng: random.Random, template: str) -> str:
    """Substitute each `<name>` and sample each `(a|b)`, innermost first, until none is left."""

    def expand_match(match: re.Match[str]) -> str:
        return _GRAMMAR["words"][match[1]] if match[1] else rng.choice(match[2].split("|"))

    change_count = 1
    while change_count:
        template, change_count = re.subn(r"<(\w+)>|\(([^()<>]*)\)", expand_match, template)
    return template


def fill_slots(template: str, **slots: str) -> str:
    return re.sub(r"\b[A-Z]+\b", lambda match: slots.get(match[0], match[0]), template)


def _split_list(text: str) -> list[str]:
    return text.split(", ")
