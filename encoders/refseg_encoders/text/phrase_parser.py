"""A rule-based parser that extracts the target and the landmark of a referring expression."""

import re
from itertools import pairwise

# Determiners and adjectives that precede a noun, so a noun phrase cannot end with one.
PREMODIFIERS = set(
    """a all an and are both her his is it its my some that the their there this
    beige big black blue bright brown dark empty first golden gray green grey huge large left light
    little long metal middle new old orange pink plastic purple red right second short silver small
    tall third tiny white wooden yellow young""".split()  # noqa: SIM905
)
_NOUN_PREMODIFIERS = {"light", "orange"}
RELATION_WORDS = set(
    """above across against along among around at atop away behind being below beneath beside
    between by close closest down driven from has held in inside into is near nearest next of off on
    onto outside over ridden that through to toward towards under underneath up wears which who
    whose with without worn""".split()  # noqa: SIM905
)
_ING_NOUNS = set(
    """building ceiling clothing darling duckling dumpling earring icing king painting pudding
    railing ring seedling sibling spring string swing thing wing""".split()  # noqa: SIM905
)
_TRANSITIVE_VERBS = set(
    """carrying drinking driving eating holding performing playing pulling pushing reading riding
    using watching wearing""".split()  # noqa: SIM905
)


_PARTITIVE_NOUNS = set(
    """bowl bunch couple flock glass group herd pair piece pile plate row set slice
    stack""".split()  # noqa: SIM905
)
# Words that select among the instances of one category, and that an object's crop cannot show.
SELECTOR_WORDS = set(
    """a all an any both each every half her his its my of one our that the their these this those
    your
    2nd 3rd 4th first second third fourth fifth last two three four
    back bottom center central centre far farther farthest front further furthest higher highest
    left leftmost lower lowest middle most near nearer nearest closer closest right rightmost top
    topmost upper uppermost big bigger biggest large larger largest little shorter shortest small
    smaller smallest taller tallest tiniest tiny approaching faster fastest motionless moving parked
    slower slowest stationary still frozen idle receding static""".split()  # noqa: SIM905
)
_COLOR_WORDS = set(
    """beige black blue bright brown colored coloured dark golden gray green grey light orange pink
    purple red silver white yellow""".split()  # noqa: SIM905
)
_NON_OBJECT_NOUNS = set(
    """background camera corner distance edge end foreground frame hand image it me motion other
    part photo pic picture place rest scene shot side them us video view viewer way""".split()  # noqa: SIM905
)


def extract_target_phrases(sentence: str) -> tuple[str, str]:
    """Return the target's noun phrase with and without color words.

    "The boy's red hat" gives "a red hat" and "a hat".
    """
    head_phrase = extract_head_phrase(_normalize_sentence(sentence))
    words = re.findall(r"\w+", re.split(r"'s\s+(?=\w)", head_phrase)[-1])
    kept = [
        word
        for previous, word in pairwise(["", *words])
        if word not in SELECTOR_WORDS or (word == "of" and previous in _PARTITIVE_NOUNS)
    ]
    if not kept:
        return sentence, sentence
    # The last word is the noun, as in "an orange" and "a traffic light".
    without_colors = [*(word for word in kept[:-1] if word not in _COLOR_WORDS), kept[-1]]
    return _add_article(kept), _add_article(without_colors)


def extract_landmark_phrase(sentence: str) -> str:
    """Return the first object named after the target, or "" if there is none.

    "The cup to the left of the laptop" gives "a laptop".
    """
    normalized = _normalize_sentence(sentence)
    head_length = len(re.findall(r"\w+", extract_head_phrase(normalized)))
    words = re.findall(r"\w+", normalized)[head_length:]
    follows_relation = False
    for position, word in enumerate(words):
        if word in RELATION_WORDS or word in _TRANSITIVE_VERBS:
            follows_relation = word not in {"that", "which", "who"}
        elif (
            follows_relation
            and word not in SELECTOR_WORDS | _NON_OBJECT_NOUNS
            and not _is_verb(word, "")
        ):
            return extract_target_phrases(" ".join(words[position:]))[0]
    return ""


def _normalize_sentence(sentence: str) -> str:
    return re.sub(r"\b(that|who)'s|-\s*hand\b", r"\1", sentence.lower().replace("\u2019", "'"))


def _add_article(words: list[str]) -> str:
    phrase = " ".join(words)
    if re.search(r"[^su]s$|\b(people|men|women|children)$", phrase):
        return phrase
    return f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"


def extract_head_phrase(sentence: str) -> str:
    """Return the words before the first preposition or verb: "a man" in "a man riding a horse"."""
    words = re.findall(r"[^\s,;:]+", sentence.lower())
    if words[:1] and words[0] in RELATION_WORDS - PREMODIFIERS:
        return sentence  # "In the middle is a goldfish" names its target last.
    for position in range(1, len(words)):
        previous, word, following = [*words, ""][position - 1 : position + 2]
        if word == "of" and (
            previous in SELECTOR_WORDS
            or (previous in _PARTITIVE_NOUNS and following not in PREMODIFIERS)
        ):
            continue  # "One of the dogs" and "a plate of food", but not "the plate of the car".
        if previous not in PREMODIFIERS - _NOUN_PREMODIFIERS and (
            word in RELATION_WORDS or _is_verb(word, following)
        ):
            return " ".join(words[:position])
    return sentence


def _is_verb(word: str, following: str) -> bool:
    """An -ing word directly before a noun is an adjective, as in "a cute sleeping cat"."""
    word = word.rstrip(".!?")
    precedes_noun = following and following not in PREMODIFIERS | RELATION_WORDS | SELECTOR_WORDS
    is_participle = word.endswith("ing") and word not in _ING_NOUNS
    return word in _TRANSITIVE_VERBS or (is_participle and not precedes_noun)
