"""The words of `vocabulary.toml`, from which training prompts are generated."""

import random
import re
import tomllib
from pathlib import Path

from refseg.training.synthetic.grammar import Noun

_TABLES = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text("utf-8"))


def get_words(key: str) -> list[str]:
    return re.split(r",\s+", _TABLES[key].strip())


def get_word_groups(key: str) -> list[list[str]]:
    return [group.split(", ") for group in _TABLES[key]]


def get_synonyms(class_name: str) -> list[str]:
    """Nouns that are true of every instance. Repeated entries are sampled more often."""
    return str(_TABLES["synonyms"].get(class_name, class_name)).split(", ")


def sample_noun(rng: random.Random, class_name: str) -> Noun:
    singular = rng.choice(get_synonyms(class_name))
    return singular, pluralize_noun(singular)


def pluralize_noun(noun: str) -> str:
    *modifiers, head = noun.split()
    regular = re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(ss|us|x|ch|sh)$", r"\1e", head))
    plural = _TABLES["plurals"].get(head) or (regular if regular[-1] == "s" else f"{regular}s")
    return " ".join([*modifiers, plural])
