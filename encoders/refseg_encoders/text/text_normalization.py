"""Removes request wording from a prompt, leaving the referring expression.

Otherwise the parser would read "the dog" in "outline the dog" as the landmark.
"""

import re

from refseg_encoders.text.phrase_parser import (
    PREMODIFIERS,
    RELATION_WORDS,
    SELECTOR_WORDS,
    extract_head_phrase,
)

_COMMAND_VERBS = """blur|detect|erase|extract|find|follow|grab|highlight|identify|isolate|locate
    |outline|remove|segment|select|show|track"""
# These are as often nouns or adjectives, unless a word such as "the" comes next.
_AMBIGUOUS_VERBS = "choose|crop|get|hide|mark|mask|pick"
_DETERMINERS = "the|an?|this|these|those|all|both|each|every|my|his|her|their"
_DESCRIPTIVE_WORDS = PREMODIFIERS | RELATION_WORDS | SELECTOR_WORDS | {"not", "except"}
_REQUEST_PREFIX = re.compile(
    rf"""^(\W*(
    please|ok|okay|hey|now|so|just|only|let's|go\ ahead\ and|try\ (to|and)|help\ me|(give\ )?me
    |(can|could|would|will)\ (you|i|we)(\ (see|get|have))?|i('m|\ am)\ looking\ for
    |i(\ want|\ need|'d\ like|\ would\ like)(\ you)?(\ to(\ see)?)?
    |(where|which(\ one)?)('s|\ is|\ are)|(is|are)\ there|what\ about|(this|that)\ is
    |((make|draw|create|generate)\ )?(an?\ )?(mask|segmentation)s?\ (of|for)
    |(draw|put|make)\ an?\ \w+\ a?round|(keep\ track|get\ rid)\ of|look\ (at|for)|search\ for
    |(focus|click|zoom\ in|keep\ an\ eye)\ on|(cut|pick|point|mask|blur)\ out|point\ (at|to)
    |({_COMMAND_VERBS})(?!\ ({"|".join(sorted(RELATION_WORDS - PREMODIFIERS))})\b)
    |({_AMBIGUOUS_VERBS})(?=\ \W?({_DETERMINERS})\b)
    )[,.:!]*\ (?!of\b)(?=\W?\w))*""",
    re.VERBOSE | re.IGNORECASE,
)
_REQUEST_SUFFIX = re.compile(
    r"""(?<=\w)(,?\ (please|thanks|thank\ you|for\ me|only|(in|on|from|across|through(out)?)
    \ ((the|this|my)(\ whole|\ entire)?\ (video|clip|footage)|(every|each|all(\ the)?)\ frames?)
    ))+\W*$""",
    re.VERBOSE | re.IGNORECASE,
)
# Matches unlisted verbs and transcription errors, as in "Fine, the motorcycle".
_LEADING_WORD = re.compile(r"([\w']+)[,.:!]* ((the|this|these|those) \w.*)", re.IGNORECASE)
_FINITE_VERB = re.compile(r"(?<!that)(?<!who)(?<!which) (is|are|has)\b|^the \w+ \w+s$")


def strip_request(sentence: str) -> str:
    """Return the referring expression: "the dog" in "OK, outline the dog in this video, please"."""
    normalized = " ".join(sentence.replace("\u2019", "'").split())
    rest = _REQUEST_SUFFIX.sub("", _REQUEST_PREFIX.sub("", normalized))
    match = _LEADING_WORD.fullmatch(rest)
    return match[2] if match and _is_request_word(match[1].lower(), match[2].lower()) else rest


def _is_request_word(word: str, rest: str) -> bool:
    is_descriptive = word in _DESCRIPTIVE_WORDS or word.endswith("ing")
    # The word is the target in "zebra, the left one", "chair the man is on", "ball the dog chases".
    noun, last_word = (re.findall(r"\w+", text)[-1] for text in (extract_head_phrase(rest), rest))
    is_target = (
        noun in PREMODIFIERS | SELECTOR_WORDS
        or last_word in RELATION_WORDS
        or _FINITE_VERB.search(rest)
    )
    return not (is_descriptive or is_target)
